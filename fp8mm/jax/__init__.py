"""The operations as XLA custom calls, which work under JAX's transformations on a Hopper GPU and on the CPU."""

import jax

from fp8mm.jax import _exporting  # noqa: F401
from fp8mm.jax._functions import dequantize, grouped_matmul, linear, matmul, matmul_topk, quantize
from fp8mm.jax._handlers import HANDLERS
from fp8mm.jax._training import dot_general, moe

__all__ = ["dequantize", "dot_general", "grouped_matmul", "linear", "matmul", "matmul_topk", "moe", "quantize"]

for (_target, _platform), _handler in HANDLERS.items():
    jax.ffi.register_ffi_target(_target, _handler, platform=_platform)
for _name in __all__:
    globals()[_name].__module__ = __name__  # Pickles store this name.
