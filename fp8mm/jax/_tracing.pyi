from typing import Any, TypeAlias

import jax

# The arguments, the results' types (scratch last) and the attributes.
_Call: TypeAlias = tuple[list[jax.Array], list[jax.ShapeDtypeStruct], dict[str, Any]]

def trace_gemm(
    a: object,
    b: object,
    scale_a: object,
    scale_b: object,
    *,
    bias: object,
    activation: object,
    out_dtype: object,
    accumulation: object,
    format: object,
    offsets: object = None,
    amax_limit: object = None,
    is_grouped: bool = False,
    is_linear: bool = False,
) -> _Call: ...
def trace_quantize(x: object, axis: object, format: object, amax_limit: object) -> _Call: ...
