from collections.abc import Iterable
from typing import Literal, SupportsIndex, final

__all__ = ["TensorMap", "encode_tiled", "entry_point", "version"]

@final
class TensorMap:
    @property
    def address(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

def version() -> int: ...
def entry_point(name: str, version: int) -> int: ...
def encode_tiled(
    address: SupportsIndex,
    dtype: object,
    shape: Iterable[SupportsIndex],
    strides: Iterable[SupportsIndex],
    box: Iterable[SupportsIndex],
    *,
    element_strides: Iterable[SupportsIndex] | None = None,
    interleave: Literal[16, 32] | None = None,
    swizzle: Literal[32, 64, 128] | None = None,
    l2_promotion: Literal[64, 128, 256] | None = None,
    oob_fill: Literal["zero", "nan"] = "zero",
) -> TensorMap: ...
