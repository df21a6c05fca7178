"""Hopper's FP8 arithmetic on the CPU, bit for bit.

The tensor cores take 32 of K at a time, and keep a running sum c:

1. The 32 products are formed exactly. A product's exponent is the sum of its operands' exponents, not renormalized;
   a subnormal operand counts with its format's least exponent. Zeros take no part.
2. E is the largest of these exponents and c's.
3. Each product, and c, is truncated toward zero to a multiple of 2**(E - 13). They are added exactly.
4. The sum, truncated toward zero to 14 significant bits, is the new c.

Fast accumulation carries c through all of K. Accurate accumulation adds c into a float32 total after every 128 of K,
and restarts it from zero. With block scales, that step is `total = fma(c, scale_a * scale_b, total)` in every mode.
NaN and the infinities follow IEEE 754, and a NaN result has every bit set but the sign.
"""

from collections.abc import Callable
from typing import Any

import fp8mm

__all__ = ["grouped_matmul", "linear", "matmul", "matmul_topk", "moe"]

_DLPACK_CUDA = 2


def _emulate(operation: Callable[..., Any], name: str, first: Any, /, *others: Any, **options: Any) -> Any:
    from fp8mm._cpu import emulating_tensor_cores  # NumPy and ml_dtypes are slow to import.

    array = first.data if isinstance(first, fp8mm.Quantized) else first
    kind, ordinal = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (None, None)
    if kind == _DLPACK_CUDA:
        raise ValueError(
            f"{name} is on cuda:{ordinal}, but the reference runs on the CPU. Copy the arrays to the host."
        )
    with emulating_tensor_cores():
        return operation(first, *others, **options, device="cpu")


def matmul(a: Any, b: Any, scale_a: Any = None, scale_b: Any = None, **options: Any) -> Any:
    """Returns what `fp8mm.matmul` gives on a Hopper GPU when it does not split K.

    It takes the same keywords, except device and stream. The arrays must be on the host.
    "accurate" and "invariant" are the same here, and "fast" never promotes: `Plan.promotes` says which of the two a
    call on the GPU follows. The results of gelu, gelu_tanh and silu may differ from the GPU's in their last bits.
    """
    return _emulate(fp8mm.matmul, "a", a, b, scale_a, scale_b, **options)


def matmul_topk(a: Any, b: Any, k: int, scale_a: Any = None, scale_b: Any = None, **options: Any) -> Any:
    """Is to `fp8mm.matmul_topk` what `matmul` is to `fp8mm.matmul`."""
    return _emulate(fp8mm.matmul_topk, "a", a, b, k, scale_a, scale_b, **options)


def grouped_matmul(
    a: Any, b: Any, scale_a: Any = None, scale_b: Any = None, offsets: Any = None, **options: Any
) -> Any:
    """Is to `fp8mm.grouped_matmul` what `matmul` is to `fp8mm.matmul`."""
    return _emulate(fp8mm.grouped_matmul, "a", a, b, scale_a, scale_b, offsets, **options)


def linear(x: Any, weight: Any, weight_scale: Any = None, bias: Any = None, **options: Any) -> Any:
    """Is to `fp8mm.linear` what `matmul` is to `fp8mm.matmul`. With rms_weight, a code may differ from the GPU's."""
    return _emulate(fp8mm.linear, "x", x, weight, weight_scale, bias, **options)


def moe(x: Any, gate_up: Any, down: Any, expert_ids: Any, expert_weights: Any, **options: Any) -> Any:
    """Is to `fp8mm.moe` what `matmul` is to `fp8mm.matmul`. An activation's last bits can change a hidden code."""
    return _emulate(fp8mm.moe, "x", x, gate_up, down, expert_ids, expert_weights, **options)
