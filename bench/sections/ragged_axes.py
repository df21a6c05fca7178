"""Uneven groups along K and along N, against PyTorch's grouped kernels for FP8 and for bfloat16."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch

import fp8mm
from fp8mm._measure.timer import graph_calls
from harness.operands import quantize_rows
from harness.results import Row, case
from harness.rig import Rig, near
from harness.shapes import Shape
from sections.grouped import CONCENTRATION

# Each case is a number of groups and the shape of a mean one. Along K they are the gradients of experts' weights.
# The operands are larger than L2, so they need no cold copies.
ALONG_K = [
    (8, Shape(8192, 4096, 2048)),
    (64, Shape(2816, 2048, 384)),
    (128, Shape(1536, 2048, 512)),
    (32, Shape(4096, 7168, 4096)),
]
ALONG_N = [(8, Shape(8192, 2048, 4096)), (64, Shape(2816, 384, 2048)), (128, Shape(1536, 64, 2048))]
SIZE_STEP = 16  # PyTorch takes only groups whose sizes are multiples of this.
TOLERANCE = 0.045  # Rounding both operands to FP8 costs 3.7%.


def along_k(rig: Rig) -> Iterator[Row]:
    for groups, shape in ALONG_K:
        offsets, parts = _cut(rig, groups, shape.k)
        dy, x = (_normal(rig, groups * shape.k, width) for width in (shape.m, shape.n))
        expected = torch.stack([dy[part].T.float() @ x[part].float() for part in parts])
        yield _race(rig, groups, shape, dy.T, x, offsets, expected)


def along_n(rig: Rig) -> Iterator[Row]:
    for groups, shape in ALONG_N:
        offsets, parts = _cut(rig, groups, shape.n)
        weights, x = _normal(rig, groups, shape.m, shape.k), _normal(rig, groups * shape.n, shape.k)
        expected = torch.cat([w.float() @ x[part].T.float() for w, part in zip(weights, parts, strict=True)], 1)
        yield _race(rig, groups, shape, weights, x.T, offsets, expected)


def _cut(rig: Rig, groups: int, mean: int) -> tuple[torch.Tensor, list[slice]]:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    steps = 1 + rng.multinomial(groups * (mean // SIZE_STEP - 1), rng.dirichlet([CONCENTRATION] * groups))
    ends = (SIZE_STEP * steps).cumsum().tolist()
    parts = list(itertools.starmap(slice, itertools.pairwise([0, *ends])))
    return torch.tensor(ends, dtype=torch.int32, device=rig.device), parts


def _normal(rig: Rig, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=rig.device)


def _race(
    rig: Rig, groups: int, shape: Shape, a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor, expected: torch.Tensor
) -> Row:
    (a8, scale_a), (b8, scale_b) = quantize_rows(a.contiguous()), quantize_rows(b.T.contiguous())
    ours = theirs = scale_a[..., 0], scale_b[:, 0]
    if a.dim() == 2:
        ours = scale_a.T.repeat(groups, 1), scale_b.T.repeat(groups, 1)
        theirs = ours[0].flatten(), ours[1].flatten()
    calls = {
        "fp8mm": lambda _: fp8mm.grouped_matmul(a8, b8.T, *ours, offsets),
        "torch": lambda _: torch._scaled_grouped_mm(a8, b8.T, *theirs, offs=offsets, out_dtype=torch.bfloat16),
        "fp8mm from floats": lambda _: fp8mm.grouped_matmul(a, b, offsets=offsets),
        "torch bfloat16": lambda _: torch._grouped_mm(a, b, offs=offsets),
    }
    entrants = {name: near(call, expected, TOLERANCE) for name, call in calls.items()}
    row = case(shape) | {"case": f"{groups} of {shape}", "groups": groups, "offsets": offsets.tolist()}
    return row | rig.race(entrants, graph_calls(groups * shape.flops, a8.numel() + b8.numel(), 1))
