from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias, TypedDict, TypeVar, Unpack, overload

from fp8mm._arrays.device_array import DeviceArray
from fp8mm._ops.quantized import Quantized
from fp8mm._plan import Plan

_Array = TypeVar("_Array")
_AnyArray: TypeAlias = Any
_Scale: TypeAlias = float | _AnyArray

class _Options(TypedDict, total=False):
    activation: str | None
    gated: bool
    residual: _AnyArray | None
    out_dtype: object
    out_scale: _Scale | None
    accumulation: str
    format: str | tuple[str, str] | None

class _BiasedOptions(_Options, total=False):
    bias: _AnyArray | None

class _LinearOptions(_Options, total=False):
    input_scale: _Scale | None
    amax_limit: float | None
    rms_weight: _AnyArray | None
    rms_eps: float

def matmul(
    a: Quantized[_Array] | _Array,
    b: _AnyArray,
    scale_a: _Scale | None = None,
    scale_b: _Scale | None = None,
    *,
    out: _AnyArray | None = None,
    device: object = None,
    stream: object = None,
    **options: Unpack[_BiasedOptions],
) -> _Array: ...
def matmul_topk(
    a: Quantized[_Array] | _Array,
    b: _AnyArray,
    k: SupportsIndex,
    scale_a: _Scale | None = None,
    scale_b: _Scale | None = None,
    *,
    bias: _AnyArray | None = None,
    accumulation: str = "accurate",
    format: str | tuple[str, str] | None = None,
    device: object = None,
    stream: object = None,
) -> tuple[_Array, _Array]: ...
def grouped_matmul(
    a: Quantized[_Array] | _Array,
    b: _AnyArray,
    scale_a: _Scale | None = None,
    scale_b: _Scale | None = None,
    offsets: _AnyArray = ...,
    *,
    out: _AnyArray | None = None,
    device: object = None,
    stream: object = None,
    **options: Unpack[_BiasedOptions],
) -> _Array: ...
def linear(
    x: Quantized[_Array] | _Array,
    weight: _AnyArray,
    weight_scale: _Scale | None = None,
    bias: _AnyArray | None = None,
    *,
    out: _AnyArray | None = None,
    device: object = None,
    stream: object = None,
    **options: Unpack[_LinearOptions],
) -> _Array: ...
def add_and_linear(
    x: _Array,
    addend: _Array,
    weight: _AnyArray,
    weight_scale: _Scale | None = None,
    bias: _AnyArray | None = None,
    *,
    rms_weight: _AnyArray,
    rms_eps: float = 1e-6,
    out_dtype: object = None,
    activation: str | None = None,
    gated: bool = False,
    input_scale: _Scale | None = None,
    device: object = None,
) -> tuple[_Array, _Array]: ...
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
def explain(
    a: _AnyArray,
    b: _AnyArray,
    scale_a: _Scale | None = None,
    scale_b: _Scale | None = None,
    offsets: _AnyArray | None = None,
    *,
    out: _AnyArray | None = None,
    device: object = None,
    stream: object = None,
    **options: Unpack[_BiasedOptions],
) -> Plan: ...
def quantize(
    x: _Array,
    *,
    axis: SupportsIndex | None = -1,
    block: Sequence[int] | None = None,
    format: str = "e4m3",
    amax_limit: float | None = None,
    rms_weight: _AnyArray | None = None,
    rms_eps: float = 1e-6,
    device: object = None,
    stream: object = None,
) -> Quantized[_Array]: ...
def quantize_both_ways(x: _Array, *, device: object = None) -> tuple[_Array, _Array, _Array, _Array]: ...
def dequantize(
    data: Quantized[_Array] | _Array,
    scale: _Scale | None = None,
    *,
    out_dtype: object = "float32",
    format: str | None = None,
    device: object = None,
    stream: object = None,
) -> _Array: ...
@overload
def to_device(x: Quantized[Any], device: object = "cuda") -> Quantized[DeviceArray]: ...
@overload
def to_device(x: _AnyArray, device: object = "cuda") -> DeviceArray: ...
