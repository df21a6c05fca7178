"""What JAX's transformations need to know of a call whose arguments have passed the checks."""

import abc
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax

Arrays: TypeAlias = dict[str, Any]
Labels: TypeAlias = tuple[str | None, ...]
# For each label that is split over devices, these are the mesh's axes that split it.
Splits: TypeAlias = Mapping[str, tuple[str, ...]]


class Axes(NamedTuple):
    """Labels each axis that may be split over devices, as einsum would. An axis of size 1 is never split."""

    # Where two operands' shardings conflict, the earlier one stays. One that is left out is whole on every device.
    operands: Mapping[str, Labels]
    results: tuple[Labels, ...]
    multiples: Mapping[str, int] = {}  # A shard's length along the label must be a multiple of this.


class Call(abc.ABC):
    """Holds all that is static, and is hashable."""

    @abc.abstractmethod
    def run(self, arrays: Arrays) -> list[jax.Array]:
        """Makes XLA's custom calls, for arrays that are on one device."""

    @abc.abstractmethod
    def axes(self, arrays: Arrays) -> Axes: ...

    @abc.abstractmethod
    def run_shard(self, arrays: Arrays, splits: Splits) -> list[jax.Array]:
        """Gives this device's shard of each result, from its shard of each array."""

    @abc.abstractmethod
    def fold(self, arrays: Arrays, mapped: Collection[str], size: int) -> list[jax.Array] | None:
        """Does the work of vmap in one call, or returns None if no one call can. The mapped axes come first."""
