from typing import Any, TypeAlias

import jax
import numpy as np

_Arrays: TypeAlias = dict[str, Any]
_Block: TypeAlias = tuple[int, int] | None

MOST_AXES: int
MOST_MATRICES: int

def read_gemm(function: str, /, **arguments: Any) -> tuple[_Arrays, int, jax.ShapeDtypeStruct]: ...
def trace_gemm(function: str, /, **arguments: Any) -> list[jax.Array]: ...
def read_moe(
    operands: tuple[object, ...], activation: str | None, out_dtype: object, accumulation: str
) -> tuple[_Arrays, tuple[int, int], np.dtype[Any]]: ...
def trace_moe(
    operands: tuple[object, ...], activation: str | None, out_dtype: object, accumulation: str
) -> list[jax.Array]: ...
def read_quantize(
    x: object, axis: object, block: object, format: object, amax_limit: object, rms_weight: object, rms_eps: object
) -> tuple[_Arrays, int | None, _Block, str]: ...
def trace_quantize(
    x: object,
    axis: int | None,
    block: _Block,
    format: str,
    amax_limit: float | None,
    rms_weight: object,
    rms_eps: float,
) -> list[jax.Array]: ...
def trace_dequantize(data: object, scale: object, out_dtype: object, format: object) -> jax.Array: ...
