"""grouped_matmul against torch._scaled_grouped_mm, with uneven routing."""

from collections.abc import Iterator

import numpy as np
import torch

import fp8mm
from fp8mm._measure.timer import cold_copies, graph_calls
from harness import shapes
from harness.operands import cold, quantize_rows
from harness.results import Row, case
from harness.rig import Entrant, Rig
from harness.shapes import Shape

# Of the Dirichlet distribution that the experts' popularity is drawn from: it varies by about half its mean.
CONCENTRATION = 4.0


def grouped(rig: Rig) -> Iterator[Row]:
    for groups, shape in shapes.GROUPED + shapes.MORE_GROUPED:
        yield _race(rig, groups, shape)


def _race(rig: Rig, groups: int, shape: Shape) -> Row:
    rng = np.random.default_rng(0)
    counts = rng.multinomial(groups * shape.m, rng.dirichlet([CONCENTRATION] * groups))
    offsets = torch.tensor(counts.cumsum(), dtype=torch.int32, device=rig.device)
    torch.manual_seed(0)
    a, scale_a = quantize_rows(torch.randn(groups * shape.m, shape.k, device=rig.device))
    w, scale_w = quantize_rows(torch.randn(groups, shape.n, shape.k, device=rig.device))
    pieces = zip(torch.split(a.float() * scale_a, counts.tolist()), w, scale_w, strict=True)
    expected = torch.cat([rows @ (weight.float() * scale).T for rows, weight, scale in pieces])

    weight_bytes = int(np.count_nonzero(counts)) * shape.n * shape.k
    copies = cold_copies(weight_bytes)
    b, scales = cold(w.mT, copies), (scale_a[:, 0], scale_w[:, :, 0])
    entrants = {
        "fp8mm": Entrant(lambda i: fp8mm.grouped_matmul(a, b(i), *scales, offsets), expected),
        "torch": Entrant(
            lambda i: torch._scaled_grouped_mm(a, b(i), *scales, offs=offsets, out_dtype=torch.bfloat16), expected
        ),
    }
    row = case(shape) | {"case": f"{groups} of {shape}", "groups": groups, "rows": counts.tolist()}
    return row | rig.race(entrants, graph_calls(groups * shape.flops, weight_bytes, copies))
