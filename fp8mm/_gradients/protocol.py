"""What the rules need from a framework, and what a framework needs to know of a rule."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol, TypeAlias

Array: TypeAlias = Any
Arguments: TypeAlias = dict[str, Any]


class Arrays(Protocol):
    """A framework's side of the rules, which otherwise use only the operators and methods that all arrays share."""

    float32: Any
    bfloat16: Any

    # These are the framework's own versions of fp8mm's functions.
    matmul: Callable[..., Array]
    grouped_matmul: Callable[..., Array]
    linear: Callable[..., Array]
    dequantize: Callable[..., Array]

    def quantize_both_ways(self, x: Array) -> tuple[Any, Any]:
        """Returns `quantize(x)` and `quantize(x, axis=0)` of a matrix."""

    def times_dequantized(self, a: Array, b: Any, offsets: Array) -> Array:
        """Multiplies each group of rows of `a` by its matrix of `b`, without quantizing `a`. Later rows are zero.

        `b` is floats or a Quantized, [G, K, N], and the result has a's type.
        """

    def sum_groups(self, x: Array, offsets: Array) -> Array:
        """Returns the float32 sum of each group of rows."""

    def route(self, x: Array, sources: Array, targets: Array) -> Array:
        """Returns `x[sources].sum(1)`. Its gradient is `route(gradient, targets, sources)`, which needs no atomics."""

    def sort(self, keys: Array) -> tuple[Array, Array, Array]:
        """Sorts a vector of small integers stably. Returns them, the order, and the inverse of that permutation."""

    def count_up_to(self, ordered: Array, limit: int) -> Array:
        """Returns, for each of 0 to `limit - 1`, how many of these sorted integers do not exceed it, as int32."""

    def is_transposed(self, x: Array) -> bool:
        """Says whether memory runs down the columns of these matrices, as it then should in their gradient."""

    def astype(self, x: Array, dtype: Any) -> Array: ...

    def where(self, condition: Array, x: Array, other: int, /) -> Array: ...

    def halves(self, x: Array) -> tuple[Array, Array]:
        """Splits the last axis."""

    def activation(self, name: str | None, x: Array) -> Array: ...

    def vjp(self, function: Callable[..., Array], *inputs: Array) -> tuple[Array, Callable[[Array], Any]]:
        """This is `jax.vjp`."""


class Rule(NamedTuple):
    """The two passes of one function, given the names of the arguments whose gradients are wanted.

    Arguments go by the function's own names. A Quantized is given as its parts: the data, the scale under the name
    that it has beside bare data, and the block as `<name>_block`. Scales are arrays, and FP8 data is not uint8.

    forward: also takes the function bound to its arguments, which it may call. It returns the result, and what to keep.
        Each kept value is an array or a constant.
    backward: takes what was kept and the result's gradient. It returns the gradients by name, in their arguments'
        shapes and types.
    """

    forward: Callable[[Arrays, Arguments, Collection[str], Callable[[], Array]], tuple[Array, Arguments]]
    backward: Callable[[Arrays, Arguments, Collection[str], Array], Arguments]
