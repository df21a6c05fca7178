"""Times whole searches, from bfloat16 queries to each one's best vectors, beside the product alone."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fp8mm
from fp8mm._measure.timer import graph_calls
from harness.results import Row, case
from harness.rig import Entrant, Rig
from harness.shapes import BLOCK, Shape

CHECKED_QUERIES = 64
# The best scores lie close together, so only a tight bound tells them from the next best.
TOLERANCE, BFLOAT16_TOLERANCE = 0.002, 0.01
HOST_CALLS = 10


class Search(NamedTuple):
    shape: Shape
    """It has the queries, the vectors and their width."""
    k: int
    kind: str = ""


CASES = [
    Search(Shape(1, 1_000_000, 768), 10),
    Search(Shape(1, 1_000_000, 384), 100),
    Search(Shape(8, 500_000, 1024), 1),
    Search(Shape(64, 1_000_000, 768), 10),
    Search(Shape(64, 500_000, 384), 100),
    Search(Shape(256, 500_000, 1024), 32),
    Search(Shape(1024, 200_000, 1536), 10),
    Search(Shape(2048, 300_000, 512), 100),
    Search(Shape(4096, 100_000, 768), 1),
    Search(Shape(20_000, 20_000, 256), 16),
    Search(Shape(200_000, 4096, 256), 1),
    Search(Shape(200_000, 1024, 512), 8),
    Search(Shape(64, 1_000_000, 768), 10, "block scales"),
    Search(Shape(64, 1_000_000, 768), 10, "ascending"),
    Search(Shape(1, 1_000_000, 768), 10, "from NumPy"),
]


def searches(rig: Rig) -> Iterator[Row]:
    for search in CASES:
        name = ", ".join(filter(None, [str(search.shape), f"best {search.k}", search.kind]))
        yield case(search.shape) | {"case": name, "top": search.k, "kind": search.kind} | _race(rig, search)


def _data(search: Search, device: torch.device) -> tuple[Tensor, Tensor, fp8mm.Quantized[Tensor]]:
    """Returns the queries, the vectors, and those as an FP8 index."""
    torch.manual_seed(0)
    m, n, width = search.shape
    queries, vectors = (torch.randn(rows, width, dtype=torch.bfloat16, device=device) for rows in (m, n))
    if search.kind != "ascending":
        return (
            queries,
            vectors,
            fp8mm.quantize(vectors, block=(BLOCK, BLOCK) if search.kind == "block scales" else None),
        )
    # Every vector beats all before it, for every query.
    codes = vectors[0].abs().to(torch.float8_e4m3fn).view(torch.uint8).repeat(n, 1).view(torch.float8_e4m3fn)
    index = fp8mm.Quantized(codes, torch.linspace(1 / n, 1, n, device=device)[:, None])
    return queries.abs(), index.dequantize(out_dtype="bfloat16"), index


def _race(rig: Rig, search: Search) -> Row:
    queries, vectors, index = _data(search, rig.device)
    checked = torch.linspace(0, len(queries) - 1, min(len(queries), CHECKED_QUERIES), device=rig.device).long()
    exact = queries[checked].float() @ vectors.float().T
    rounded = fp8mm.quantize(queries[checked], block=index.block and (1, BLOCK)).dequantize() @ index.dequantize().T

    def finding(call: Callable[[int], object], scores: Tensor, tolerance: float) -> Entrant:
        """Both the returned scores and the true ones at the returned places must be the best."""

        def decode(result: Any) -> Tensor:
            values, places = (torch.as_tensor(part, device=rig.device)[checked] for part in result)
            return torch.stack([values.float(), scores.gather(1, places)])

        return Entrant(call, scores.topk(search.k).values.expand(2, -1, -1), tolerance, decode)

    def in_pytorch(queries: Tensor) -> tuple[Tensor, ...]:
        scores = queries @ vectors.T
        return tuple(scores.max(1, keepdim=True) if search.k == 1 else scores.topk(search.k))

    if search.kind == "from NumPy":
        on_host = queries.float().cpu().numpy()
        # Only an index in DeviceArrays takes queries from the host.
        stored = fp8mm.Quantized(index.data.view(torch.uint8).cpu().numpy(), index.scale.cpu().numpy(), index.format)
        resident = fp8mm.to_device(stored) if queries.is_cuda else stored

        def round_trip(_: int) -> object:
            return [part.cpu() for part in in_pytorch(torch.from_numpy(on_host).to(rig.device).bfloat16())]

        ours = finding(lambda _: fp8mm.matmul_topk(on_host, resident.T, search.k), rounded, TOLERANCE)
        return rig.race_uncaptured(
            {"fp8mm": ours, "bfloat16": finding(round_trip, exact, BFLOAT16_TOLERANCE)}, HOST_CALLS
        )
    entrants = {
        "fp8mm": finding(lambda _: fp8mm.matmul_topk(queries, index.T, search.k), rounded, TOLERANCE),
        "bfloat16": finding(lambda _: in_pytorch(queries), exact, BFLOAT16_TOLERANCE),
        "fp8mm product alone": Entrant(
            lambda _: fp8mm.matmul(queries, index.T), rounded, decode=lambda scores: scores[checked].float()
        ),
    }
    return rig.race(entrants, graph_calls(search.shape.flops, search.shape.traffic, 1))
