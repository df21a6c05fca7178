"""Times a whole mixture-of-experts layer against vLLM's, and against one made of PyTorch's grouped products."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import fp8mm
from fp8mm._measure.timer import cold_copies, graph_calls
from harness import shapes
from harness.expert_peers import Layer, VllmExperts
from harness.operands import quantize_rows
from harness.peers import E4M3_MAX
from harness.results import Row
from harness.rig import Entrant, Rig
from harness.shapes import BLOCK, Experts

# Two roundings to e4m3 move a result by about 5% of the typical one. This leaves room for the worst of 10^8 results.
TOLERANCE = 0.6
# The expert of rank r is chosen in proportion to r to the power of minus this.
SKEWS = {"uniform": 0.0, "skewed": 1.0}

Product = Callable[[Tensor, Tensor], Tensor]


class Weight:
    """Holds one stack of matrices with row scales, with block scales and in bfloat16, all for the same values."""

    def __init__(self, experts: int, n: int, k: int, device: torch.device) -> None:
        values = torch.randn(experts, n, k, dtype=torch.bfloat16, device=device).mul_(E4M3_MAX / 8)
        self.codes = values.to(torch.float8_e4m3fn)
        scales = (torch.rand(experts, n // BLOCK, 1, device=device) + 0.5) * 8 / E4M3_MAX * k**-0.5
        self.row_scales = scales.repeat_interleave(BLOCK, 1)
        self.by_rows = fp8mm.Quantized(self.codes, self.row_scales)
        self.by_blocks = fp8mm.Quantized(self.codes, scales.repeat(1, 1, k // BLOCK), block=(BLOCK, BLOCK))
        self.bfloat16 = values.copy_(self.codes).mul_(self.row_scales)

    def multiply_in_float32(self, rows: Tensor, offsets: Tensor) -> Tensor:
        groups = zip(rows.tensor_split(offsets[:-1].tolist()), self.codes, self.row_scales, strict=True)
        return torch.cat([group.float() @ codes.float().T * scale.T for group, codes, scale in groups if len(group)])

    def multiply_in_bfloat16(self, rows: Tensor, offsets: Tensor) -> Tensor:
        return torch._grouped_mm(rows, self.bfloat16.mT, offs=offsets)

    def multiply_in_fp8(self, rows: Tensor, offsets: Tensor) -> Tensor:
        codes, scale = quantize_rows(rows)
        scales = scale[:, 0], self.row_scales[:, :, 0]
        return torch._scaled_grouped_mm(codes, self.codes.mT, *scales, offs=offsets, out_dtype=torch.bfloat16)


def layers(rig: Rig) -> Iterator[Row]:
    for model in shapes.MOE:
        torch.manual_seed(0)
        gate_up = Weight(model.experts, 2 * model.inner, model.width, rig.device)
        down = Weight(model.experts, model.width, model.inner, rig.device)
        vllm = VllmExperts(model, gate_up.by_rows, down.by_rows).layers()
        vllm |= VllmExperts(model, gate_up.by_blocks, down.by_blocks).layers()
        for routing, skew in SKEWS.items():
            for tokens in shapes.MOE_TOKENS:
                row = {"case": f"{tokens} tokens, {model}, {routing}", "m": tokens, "routing": routing}
                yield row | _race(rig, model, gate_up, down, vllm, tokens, skew)


def _race(
    rig: Rig, model: Experts, gate_up: Weight, down: Weight, vllm: dict[str, Layer], tokens: int, skew: float
) -> Row:
    x = torch.randn(tokens, model.width, dtype=torch.bfloat16, device=rig.device)
    weights = torch.rand(tokens, model.top, device=rig.device).softmax(-1)
    popularity = torch.arange(1.0, model.experts + 1, device=rig.device) ** -skew
    touched, chosen = torch.unique(popularity.repeat(tokens, 1).multinomial(model.top), return_inverse=True)
    expert_size = 3 * model.width * model.inner
    flops, weight_bytes = 2 * tokens * model.top * expert_size, len(touched) * expert_size
    # Each call moves the same routing on to other experts, so that none finds its weights in L2.
    copies, order = cold_copies(weight_bytes), torch.randperm(model.experts, device=rig.device)
    routings = [order[(chosen + copy * len(touched)) % model.experts] for copy in range(copies)]

    narrow = [routing.int() for routing in routings]

    def theirs(layer: Layer, index: int) -> object:
        return layer(x, narrow[index % copies], weights)

    def ours(first: fp8mm.Quantized[Tensor], second: fp8mm.Quantized[Tensor], index: int) -> Tensor:
        return fp8mm.moe(x, first, second, routings[index % copies], weights)

    def unfused(first: Product, second: Product, index: int) -> Tensor:
        ids, slots = routings[index % copies].ravel().sort()
        offsets = torch.searchsorted(ids, torch.arange(model.experts, device=rig.device), right=True, out_int32=True)
        gate, up = first(x[slots // model.top], offsets).chunk(2, -1)
        results = second(functional.silu(gate) * up, offsets)[slots.argsort()]
        return torch.bmm(weights[:, None].to(results.dtype), results.view(tokens, model.top, -1))[:, 0]

    expected = unfused(gate_up.multiply_in_float32, down.multiply_in_float32, 0)
    calls: dict[str, Callable[[int], object]] = {
        "fp8mm": partial(ours, gate_up.by_rows, down.by_rows),
        "fp8mm blocks": partial(ours, gate_up.by_blocks, down.by_blocks),
        "torch rowwise": partial(unfused, gate_up.multiply_in_fp8, down.multiply_in_fp8),
        "torch bfloat16": partial(unfused, gate_up.multiply_in_bfloat16, down.multiply_in_bfloat16),
        **{name: partial(theirs, layer) for name, layer in vllm.items()},
    }
    entrants = {name: Entrant(call, expected, TOLERANCE) for name, call in calls.items()}
    row = rig.race(entrants, graph_calls(flops, weight_bytes, copies, graph_us=600))
    return {"flops": flops, "weight_bytes": weight_bytes} | row
