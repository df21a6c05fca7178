"""matmul, linear and matmul_topk, under JAX's transformations."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fp8mm._base.blocks import SCALE_BLOCK
from fp8mm._gradients.operands import is_fp8, packed
from fp8mm.jax._call import Arrays, Axes, Call, Labels, Splits
from fp8mm.jax._primitive import bind, with_first_axis
from fp8mm.jax._quantization import Quantization
from fp8mm.jax._sharding import on_first_shard, start_of_shard
from fp8mm.jax._tracing import MOST_AXES, MOST_MATRICES, trace_gemm

OF_ROWS, OF_COLUMNS = ("a", "scale_a", "residual"), ("b", "scale_b", "bias")

_NAMES_IN_LINEAR = {"a": "x", "b": "weight", "scale_a": "input_scale", "scale_b": "weight_scale"}


@dataclass(frozen=True)
class Product(Call):
    """Its arrays go by matmul's names. Neither operand is a vector, and if b has batch axes then a has as many.

    The scale of FP8 data has its rank, and the bias has b's. Under linear, b and its scale are transposed.
    """

    function: str
    block_columns: int  # This many of b's columns share a block scale. It is 0 if there are none.
    out_dtype: Any
    activation: str | None = None
    gated: bool = False
    accumulation: str = "accurate"
    amax_limit: float | None = None
    rms_eps: float | None = None
    k: int | None = None
    fp8_backward: bool = False

    def start(self, arrays: Arrays) -> list[jax.Array]:
        """Takes arrays of any shapes that passed the checks. The results keep the axes that a vector would lose."""
        a, b = arrays["a"], arrays["b"]
        arrays = {role: self._with_unit_axes(role, array, a, b) for role, array in arrays.items()}
        if b.ndim == 1:
            arrays |= {role: arrays[role][..., None] for role in (*OF_COLUMNS, "residual") if role in arrays}
        if a.ndim == 1 and "residual" in arrays:
            arrays["residual"] = arrays["residual"][..., None, :]
        rank = max(a.ndim, b.ndim, 2)
        ranks = dict.fromkeys(("a", "scale_a") if is_fp8(a) else ("a",), rank)
        ranks |= dict.fromkeys(OF_COLUMNS, rank if b.ndim > 2 else 2)
        if "offsets" not in arrays:
            arrays = {role: _raised(array, ranks.get(role, 0), 0) for role, array in arrays.items()}
        return self._bind_as_matmul(arrays) if is_fp8(a) else bind(self, arrays)

    def _with_unit_axes(self, role: str, array: Any, a: Any, b: Any) -> Any:
        """Gives a scale or a bias the rank of its operand. A block scale has that already."""
        if role == "scale_a" and not is_fp8(a):
            return array.reshape(())
        if role not in ("scale_a", "scale_b", "bias") or (self.block_columns and role != "bias"):
            return array
        rank = a.ndim if role == "scale_a" else b.ndim
        if array.size == 1 or (rank == 1 and role != "scale_a"):
            return array.reshape((1,) * rank)
        if role == "scale_b" and self.function == "linear":
            return array.reshape(array.size, 1)
        return array if array.ndim == rank else jnp.expand_dims(array, -1 if role == "scale_a" else -2)

    def _bind_as_matmul(self, arrays: Arrays) -> list[jax.Array]:
        """The call must have no option that only linear takes."""
        if self.function != "linear":
            return bind(self, arrays)
        transposed = {role: arrays[role].mT for role in ("b", "scale_b") if role in arrays}
        return bind(replace(self, function="matmul", rms_eps=None), arrays | transposed)

    def name_of(self, role: str) -> str:
        return _NAMES_IN_LINEAR.get(role, role) if self.function == "linear" else role

    def options(self) -> dict[str, Any]:
        names = ["k"] if self.k else ["out_dtype", "activation", "gated", "amax_limit", "rms_eps"]
        return {name: getattr(self, name) for name in ["accumulation", *names] if getattr(self, name) is not None}

    def blocks(self, arrays: Arrays) -> dict[str, tuple[int, int] | None]:
        """Returns the block of each operand that is a Quantized."""
        of_b = (self.block_columns, SCALE_BLOCK) if self.function == "linear" else (SCALE_BLOCK, self.block_columns)
        blocks = {"a": (1, SCALE_BLOCK), "b": of_b}
        return {role: block if self.block_columns else None for role, block in blocks.items() if is_fp8(arrays[role])}

    def _may_share_codes(self, arrays: Arrays) -> bool:
        """Says whether a and b could be floats that are each other's transpose, as in X.T @ X."""
        a, b = arrays["a"], arrays["b"]
        is_plain = self.function in ("matmul", "matmul_topk") and not {"scale_a", "scale_b"} & arrays.keys()
        return (
            is_plain and a.dtype == b.dtype and a.shape == (*b.shape[:-2], b.shape[-1], b.shape[-2]) and a.shape[-2] > 1
        )

    def run(self, arrays: Arrays) -> list[jax.Array]:
        if self._may_share_codes(arrays):  # b's codes come from a call like this one, and XLA merges equal calls.
            codes, scale = Quantization().run({"x": arrays["a"]})
            arrays = arrays | {"a": codes, "scale_a": scale}
        operands = dict(arrays)
        for role, block in self.blocks(arrays).items():
            operands[role] = packed(arrays[role], operands.pop(f"scale_{role}"), block)
        arguments = {self.name_of(role): operand for role, operand in operands.items()}
        return trace_gemm(self.function, **arguments, **self.options())

    def axes(self, arrays: Arrays) -> Axes:
        # A shard of a gated weight would hold gates without the columns that they multiply.
        labels = self._labels(arrays, None if self.gated else "n", "k" if self._adds_up(arrays) else None)
        result = labels["residual"]
        operands = {role: each for role, each in labels.items() if role in arrays and arrays[role].ndim}
        multiples = {"n": self.block_columns, "k": SCALE_BLOCK} if self.block_columns else {}
        return Axes(operands, ((*result[:-1], None),) * 2 if self.k else (result,), multiples)

    def _labels(self, arrays: Arrays, n: str | None, k: str | None) -> dict[str, Labels]:
        batch = tuple(f"batch{axis}" for axis in range(arrays["a"].ndim - 2))
        stack = batch[: arrays["b"].ndim - 2]
        a, b = (*batch, "m", k), (n, k) if self.function == "linear" else (*stack, k, n)
        return {"a": a, "b": b, "scale_a": a, "scale_b": b, "bias": (*stack, None, n), "residual": (*batch, "m", n)}

    def _adds_up(self, arrays: Arrays) -> bool:
        """Says whether the result is the sum of those of any parts of K."""
        is_linear = not (self.activation or self.gated or self.k or "rms_weight" in arrays)
        return is_linear and self.out_dtype.itemsize > 1 and self.accumulation != "invariant"

    def run_shard(self, arrays: Arrays, splits: Splits) -> list[jax.Array]:
        if "k" in splits:
            return [self._sum_of_shards(arrays, splits["k"])]
        return self._best_of_shards(arrays, splits) if self.k and "n" in splits else self.run(arrays)

    def _sum_of_shards(self, arrays: Arrays, mesh_axes: tuple[str, ...]) -> Any:
        """Floats get the codes that they would get on one device."""
        call = replace(self, out_dtype=np.dtype("float32"))
        arrays = on_first_shard(arrays, ["bias", "residual"], mesh_axes)
        if not self.block_columns and "scale_a" not in arrays:
            quantization, call = Quantization(amax_limit=self.amax_limit), replace(call, amax_limit=None)
            arrays["a"], arrays["scale_a"] = quantization.run_jointly(arrays["a"], mesh_axes)
        if not self.block_columns and "scale_b" not in arrays:
            quantization = Quantization(-1 if self.function == "linear" else -2)
            arrays["b"], arrays["scale_b"] = quantization.run_jointly(arrays["b"], mesh_axes)
        return jax.lax.psum(call.run(arrays)[0], mesh_axes).astype(self.out_dtype)  # type: ignore[no-untyped-call]

    def _best_of_shards(self, arrays: Arrays, splits: Splits) -> list[jax.Array]:
        columns = arrays["b"].shape[-1]
        values, indices = replace(self, k=min(self.k or 0, columns)).run(arrays)
        own = values, indices + start_of_shard(splits, "n", columns)
        gathered = [jax.lax.all_gather(each, splits["n"], axis=each.ndim - 1, tiled=True) for each in own]
        # This order too puts NaN first, and ties in the order of their columns.
        order = jnp.argsort(gathered[0], stable=True, descending=True)[..., : self.k]
        return [jnp.take_along_axis(each, order, -1) for each in gathered]

    def fold(self, arrays: Arrays, mapped: Collection[str], size: int) -> list[jax.Array] | None:
        of_rows = OF_ROWS if is_fp8(arrays["a"]) else ("a", "residual")  # A scale of floats is one number.
        if not folds(mapped, of_rows):
            return None
        if self._maps_a_column(arrays, mapped):
            return [self._fold_into_columns(arrays, mapped, size)]
        # Where b is mapped and a is not, all its matrices read the same rows.
        count = 1 if "b" in mapped and "scale_a" not in mapped else size
        arrays = with_first_axis(arrays, mapped, dict.fromkeys(of_rows, 1) | {"a": count, "residual": size})
        a = arrays["a"]
        if a.ndim > MOST_AXES:
            return None
        if "b" not in mapped and arrays["b"].ndim == 2:
            return bind(self, arrays)
        arrays = with_first_axis(arrays, mapped, dict.fromkeys(OF_COLUMNS, 1))
        arrays |= {role: _raised(arrays[role], a.ndim, 1) for role in OF_COLUMNS if role in arrays}
        has_input_options = self.amax_limit is not None or any(role in arrays for role in ("scale_a", "rms_weight"))
        matrices = math.prod(np.broadcast_shapes(a.shape[:-2], arrays["b"].shape[:-2]))
        if matrices > MOST_MATRICES or (self.function == "linear" and has_input_options):
            return None
        return self._bind_as_matmul(arrays)

    def _column_axis(self, role: str) -> int:
        return -2 if self.function == "linear" and role in ("b", "scale_b") else -1

    def _maps_a_column(self, arrays: Arrays, mapped: Collection[str]) -> bool:
        """Says whether each example is one column for the same a, as in `w @ x`. A batch would read a for each."""
        b = arrays["b"]
        is_column = "b" in mapped and b.ndim == 3 and b.shape[self._column_axis("b")] == 1
        return is_column and not (self.k or self.block_columns > 1 or "a" in mapped or "scale_a" in mapped)

    def _fold_into_columns(self, arrays: Arrays, mapped: Collection[str], size: int) -> Any:
        roles = [role for role in (*OF_COLUMNS, "residual") if role in arrays]
        arrays = with_first_axis(arrays, mapped, dict.fromkeys(roles, size))
        (result,) = bind(self, arrays | {role: arrays[role].swapaxes(0, self._column_axis(role))[0] for role in roles})
        return result[None].swapaxes(0, -1)


def folds(mapped: Collection[str], of_rows: Collection[str]) -> bool:
    """A batch has one scale and one bias for each matrix of b, and copies of b could fill the memory."""
    others = set(mapped) - set(of_rows)
    return not others or ("b" in others and others <= set(OF_COLUMNS))


def _raised(array: Any, rank: int, position: int) -> Any:
    """Inserts axes of size 1."""
    return array if array.ndim >= rank else jnp.expand_dims(array, range(position, position + rank - array.ndim))
