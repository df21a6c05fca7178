"""Times Llama's MLP block: RMSNorm, the gate and up projections, SwiGLU, the down projection and the residual."""

from collections.abc import Iterator

import torch
from torch.nn import functional

import fp8mm
from harness import shapes
from harness.operands import Operands, quantize_rows
from harness.results import Row
from harness.rig import Entrant, Rig, compiled
from harness.shapes import Shape

# Two roundings to e4m3 move a result by about 5% of the typical one. This leaves room for the worst of 10^7 results.
TOLERANCE = 0.5


def mlp_block(rig: Rig) -> Iterator[Row]:
    for m in shapes.MLP_ROWS:
        yield {"case": f"{m} rows", "m": m} | _race(rig, m)


def _race(rig: Rig, m: int) -> Row:
    width, inner = shapes.MLP
    # The two weights together are several times the size of L2, so one copy of each is cold.
    up, down = Operands(Shape(m, 2 * inner, width), rig.device, 1), Operands(Shape(m, width, inner), rig.device, 1)
    x, rms_weight = up.x, torch.rand_like(up.x[0]) + 0.5
    scales = up.scale_w * width**-0.5, down.scale_w * inner**-0.5
    floats = [each.w.float() * scale for each, scale in zip((up, down), scales, strict=True)]
    expected = _float_block(x.float(), rms_weight.float(), *floats)
    bfloat16 = [weight.bfloat16() for weight in floats]
    gemms = up.ours(), down.ours()

    def ours(_: int) -> object:
        hidden = fp8mm.linear(x, up.w, scales[0], rms_weight=rms_weight, activation="silu", gated=True)
        return fp8mm.linear(hidden, down.w, scales[1], residual=x)

    float_block, fp8_block = compiled(_float_block), compiled(_fp8_block)
    entrants = {
        "fp8mm": Entrant(ours, expected, TOLERANCE),
        "fp8mm GEMMs alone": Entrant(lambda i: [gemm.call(i) for gemm in gemms][-1], gemms[1].expected),
        "compiled bfloat16": Entrant(lambda _: float_block(x, rms_weight, *bfloat16), expected, TOLERANCE),
        "compiled rowwise": Entrant(lambda _: fp8_block(x, rms_weight, up.w, down.w, *scales), expected, TOLERANCE),
    }
    return rig.race(entrants, max(2, up.calls // 2))


def _swiglu(both: torch.Tensor) -> torch.Tensor:
    gate, up = both.chunk(2, -1)
    return functional.silu(gate) * up


def _float_block(x: torch.Tensor, rms_weight: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    return x + _swiglu(functional.rms_norm(x, x.shape[-1:], rms_weight, 1e-6) @ up.T) @ down.T


def _fp8_block(x: torch.Tensor, rms_weight: torch.Tensor, *weights_and_scales: torch.Tensor) -> torch.Tensor:
    def linear(values: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        codes, row_scale = quantize_rows(values)
        return torch._scaled_mm(codes, weight.T, row_scale, scale.T, out_dtype=torch.bfloat16)

    up, down, up_scale, down_scale = weights_and_scales
    hidden = _swiglu(linear(functional.rms_norm(x, x.shape[-1:], rms_weight, 1e-6), up, up_scale))
    return x + linear(hidden, down, down_scale)
