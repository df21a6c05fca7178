from typing import Any, TypeAlias, TypeVar

from fp8mm._ops.quantized import Quantized

_Array = TypeVar("_Array")
_AnyArray: TypeAlias = Any

def moe(
    x: _Array,
    gate_up: Quantized[Any] | tuple[_AnyArray, _AnyArray],
    down: Quantized[Any] | tuple[_AnyArray, _AnyArray],
    expert_ids: _AnyArray,
    expert_weights: _AnyArray,
    *,
    activation: str | None = "silu",
    residual: _AnyArray | None = None,
    out_dtype: object = None,
    out: _AnyArray | None = None,
    accumulation: str = "accurate",
    device: object = None,
    stream: object = None,
) -> _Array: ...
