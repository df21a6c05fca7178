"""Binds the rules of `fp8mm._gradients` to PyTorch, and gives them to the operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import fp8mm
from fp8mm import _gradients
from fp8mm._gradients import Arguments, weight_of
from fp8mm._ops.quantized import Quantized, pack
from fp8mm.torch._ops import functions
from fp8mm.torch._ops.dispatch import Operator, data_of, needs_operator
from fp8mm.torch._ops.operators import LINEAR, MATMUL, QUANTIZE_BOTH_WAYS

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda sums: sums,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
# PyTorch's grouped product takes fewer than 1024 groups, and rows of whole 16-byte chunks.
_MOST_GROUPS, _CHUNK = 1023, 8
# On a GPU, PyTorch reaches the memory's speed on strided or broadcast operands only with elements of this size.
_WORD = torch.int64
_LEAST_COPIED = 2**26  # With fewer elements, launching the copies of two halves takes longer than they save.


def _times_dequantized(a: Tensor, b: Any, scale_b: Tensor | None, offsets: Tensor, **place: Any) -> Tensor:
    """On a GPU, PyTorch's grouped product would wait for the device in any type but bfloat16."""
    dtype, (count, depth, width) = torch.bfloat16 if a.is_cuda else torch.float32, b.shape
    if not a.numel() or not data_of(b).numel():
        return a.new_zeros(len(a), width)
    b = fp8mm.dequantize(b, scale_b, out_dtype=dtype, **place) if data_of(b).itemsize == 1 else b.to(dtype)
    rows, b = a.to(dtype).contiguous(), b if b.mT.is_contiguous() else b.contiguous()
    if depth % _CHUNK or width % _CHUNK or rows.data_ptr() % 16 or b.data_ptr() % 16:
        rows = functional.pad(rows, (0, -depth % _CHUNK))
        b = functional.pad(b, (0, -width % _CHUNK, 0, -depth % _CHUNK)).contiguous()
    ends = offsets.clamp(0, len(a)).cummax(0).values.int()
    indices = torch.arange(len(a), dtype=torch.int32, device=a.device)[:, None]
    result = rows.new_zeros((), dtype=_WORD)
    for first in reversed(range(0, count, _MOST_GROUPS)):
        own = slice(first, first + _MOST_GROUPS)
        # The product leaves the rows past its last offset uninitialized.
        result = functional.grouped_mm(rows, b[own], offs=ends[own]).view(_WORD).where(indices < ends[own][-1], result)
    return result.view(dtype)[:, :width].to(a.dtype).contiguous()


_TIMES_DEQUANTIZED = Operator(
    "_times_dequantized(Tensor a, Tensor b, Tensor? scale_b, Tensor offsets, int[]? b_block=None) -> Tensor",
    _times_dequantized,
    lambda a, b, **_others: a.new_empty(a.shape[0], b.shape[2]),
)


def _keep_all_but_a(arguments: Arguments, _wanted: Any, run: Callable[[], Tensor]) -> tuple[Tensor, Arguments]:
    return run(), {name: value for name, value in arguments.items() if name != "a"}


def _times_transpose(kept: Arguments, _wanted: Any, gradient: Tensor) -> Arguments:
    """This serves second derivatives. `b` is frozen, or its product would have run in FP8."""
    weight = weight_of(kept["b"], kept["scale_b"], kept.get("b_block"))
    return {"a": ARRAYS.times_dequantized(gradient, weight.mT, kept["offsets"])}


_TIMES_DEQUANTIZED.forward, _TIMES_DEQUANTIZED.backward = _keep_all_but_a, _times_transpose


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(targets)
        return _sum_rows(x, sources)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _sum_rows(gradient, *ctx.saved_tensors), None, None


class _ContiguousHalves(torch.autograd.Function):
    """The gate's four passes then run three times as fast, which more than pays for this copy."""

    @staticmethod
    def forward(_ctx: Any, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(half.contiguous().view(x.dtype) for half in x.view(_WORD).chunk(2, -1))

    @staticmethod
    def backward(_ctx: Any, *gradients: Tensor) -> Tensor:
        return torch.cat(gradients, -1)


def _sum_rows(x: Tensor, sources: Tensor) -> Tensor:
    rows = x.index_select(0, sources.flatten())
    return rows if sources.shape[1] == 1 else rows.view(*sources.shape, x.shape[1]).sum(1, dtype=x.dtype)


class _Tensors:
    """PyTorch's `Arrays`."""

    float32, bfloat16 = torch.float32, torch.bfloat16

    def __init__(self) -> None:
        self.matmul: Callable[..., Any] = functions.matmul
        self.grouped_matmul: Callable[..., Any] = functions.grouped_matmul
        self.linear: Callable[..., Any] = functions.linear
        self.dequantize: Callable[..., Any] = functions.dequantize

    def quantize_both_ways(self, x: Tensor) -> tuple[Quantized[Tensor], Quantized[Tensor]]:
        x = x.resolve_neg()
        rows, row_scales, columns, column_scales = QUANTIZE_BOTH_WAYS.choose({}, x)(x)
        return pack(rows, row_scales, "e4m3", None), pack(columns, column_scales, "e4m3", None)

    def times_dequantized(self, a: Tensor, b: Any, offsets: Tensor) -> Any:
        return _TIMES_DEQUANTIZED.choose({}, a, b, offsets)(a, b, None, offsets)

    def sum_groups(self, x: Tensor, offsets: Tensor) -> Tensor:
        bounds = functional.pad(offsets.clamp(0, x.shape[0]), (1, 0)).cummax(0).values
        return torch.segment_reduce(x.float(), "sum", offsets=bounds, unsafe=True, initial=0)

    def route(self, x: Tensor, sources: Tensor, targets: Tensor) -> Any:
        if x.requires_grad and torch.is_grad_enabled():
            return _Route.apply(x, sources, targets)  # type: ignore[no-untyped-call]
        return _sum_rows(x, sources)

    def sort(self, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ordered, order = keys.int().sort(stable=True)
        return ordered, order, order.scatter(0, order, torch.arange(keys.shape[0], device=keys.device))

    def count_up_to(self, ordered: Tensor, limit: int) -> Tensor:
        bounds = torch.arange(limit, dtype=ordered.dtype, device=ordered.device)
        return torch.searchsorted(ordered.contiguous(), bounds, right=True, out_int32=True)

    def is_transposed(self, x: Tensor) -> bool:
        return bool(x.stride(-1) != 1)

    def astype(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x if x.dtype is dtype else x.to(dtype)

    def where(self, condition: Tensor, x: Tensor, other: int, /) -> Tensor:
        return x.where(condition, other)

    def halves(self, x: Tensor) -> Any:
        """The gradient of a split is one concatenation, where each slice's would fill a whole tensor."""
        is_large = not needs_operator((x,), counts_autograd=False) and x.numel() >= _LEAST_COPIED
        if is_large and x.is_contiguous() and x.shape[-1] % _CHUNK == x.storage_offset() == 0:
            return _ContiguousHalves.apply(x)  # type: ignore[no-untyped-call]
        return x.split([x.shape[-1] // 2] * 2, -1)  # type: ignore[no-untyped-call]

    def activation(self, name: str | None, x: Tensor) -> Tensor:
        if name not in ACTIVATIONS:
            raise ValueError(f"activation is {name!r}; it must be one of {list(ACTIVATIONS)}.")
        return ACTIVATIONS[name](x)

    def vjp(self, function: Callable[..., Tensor], *inputs: Tensor) -> tuple[Tensor, Callable[[Tensor], Any]]:
        keeps_graph = torch.is_grad_enabled()
        inputs = tuple(
            each if keeps_graph and each.requires_grad else each.detach().requires_grad_() for each in inputs
        )
        with torch.enable_grad():
            result = function(*inputs)
        pull_back = partial(torch.autograd.grad, result, inputs, create_graph=keeps_graph)
        return result if keeps_graph else result.detach(), pull_back


ARRAYS: _gradients.Arrays = _Tensors()


def activate(activation: str | None, gated: bool, sums: Tensor) -> Tensor:
    result: Tensor = _gradients.activate(ARRAYS, activation, gated, sums)
    return result


def differentiate(operator: Operator, rule: _gradients.Rule) -> None:
    operator.forward, operator.backward = partial(rule.forward, ARRAYS), partial(rule.backward, ARRAYS)


differentiate(MATMUL, _gradients.MATMUL)
differentiate(LINEAR, _gradients.LINEAR)
