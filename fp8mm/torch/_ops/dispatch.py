"""Makes a PyTorch operator of a plain function, and decides for each call which of the two it needs."""

import functools
import sys
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _dispatch_tls_is_dispatch_key_included,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Parameter

from fp8mm._gradients import Arguments
from fp8mm._ops.quantized import KINDS, Quantized, pack
from fp8mm.torch._ops.capture import is_capturing, mark_captured

FP8_TYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
# An operator takes a Quantized as three arguments: its data, its scale and its block.
_PARTS = (
    ("a", "scale_a", "a_block"),
    ("b", "scale_b", "b_block"),
    ("weight", "weight_scale", "weight_block"),
    ("data", "scale", "data_block"),
    ("gate_up", "gate_up_scale", "gate_up_block"),
    ("down", "down_scale", "down_block"),
)
_BACKWARD_OPTION = "fp8_backward"  # The plain functions have no backward pass, so they do not take this.
_LIBRARY = torch.library.Library("fp8mm", "FRAGMENT")  # type: ignore[no-untyped-call]
_PRE_DISPATCH = torch.DispatchKey.PreDispatch


def is_watched() -> bool:
    """Says whether a dispatch mode, a tracer or a transform has to see every call. The compiler must not get here."""
    return (
        _len_torch_dispatch_stack() > 0
        or _is_tracing()
        or _are_functorch_transforms_active()
        or _dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def needs_operator(operands: tuple[object, ...], counts_autograd: bool = True) -> bool:
    """Says whether a tracer, a transform, a subclass of Tensor or autograd has to see a call with these operands."""
    if is_compiling() or is_watched():
        return True
    for operand in operands:
        if type(operand) is Tensor or type(operand) is Parameter:
            if counts_autograd and operand.requires_grad and torch.is_grad_enabled():
                return True
        elif operand is None:
            continue
        elif isinstance(operand, Tensor) or (
            isinstance(operand, Quantized) and needs_operator((operand.data, operand.scale), counts_autograd)
        ):
            return True
    return False


def _only_autograd_watches(operands: tuple[object, ...]) -> bool:
    return not needs_operator(operands, counts_autograd=False) and forward_ad._current_level < 0


class Operator:
    """Registers `torch.ops.fp8mm.<name>`. Each function below takes the arguments by their names in the schema.

    function: computes the result. It also takes `device`.
    fake: returns an empty result with the right shape, type and strides.

    `forward` and `backward` are the passes of a `Rule`. Rules call operators, so they are assigned afterwards.
    """

    def __init__(self, schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> None:
        self.function, self.fake = function, fake
        self.forward: Callable[..., tuple[Any, Arguments]] = lambda _arguments, _wanted, run: (run(), {})
        self.backward: Callable[..., Arguments] = self._refuse_gradient
        # By default fp8mm sends host arrays to a GPU, while PyTorch computes where its tensors are.
        self.function_on_cpu = functools.partial(function, device="cpu")
        # custom_op would wrap each call in checks of its own, which compiled code pays for on every step.
        self.name = _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])  # type: ignore[no-untyped-call]
        self.overload = getattr(torch.ops.fp8mm, self.name).default
        declared = self.overload._schema.arguments
        # Keywords are matched much faster when they are interned.
        self.names = tuple(sys.intern(argument.name) for argument in declared)
        self.parts = tuple(names for names in _PARTS if names[0] in self.names)
        self.options = tuple(name for name in self.names if not name.endswith("_block"))
        self.tensor_names = tuple(argument.name for argument in declared if "Tensor" in str(argument.type))
        self.kernels: dict[Any, Callable[..., Any]] = {
            torch.DispatchKey.CUDA: function,
            torch.DispatchKey.CPU: self.function_on_cpu,
        }
        for key, kernel in self.kernels.items():
            _LIBRARY.impl(self.name, functools.partial(self._run_positional, kernel), key.name)  # type: ignore[no-untyped-call]
        torch.library.register_fake(self.overload, self._run_fake, lib=_LIBRARY)
        # register_autograd's kernel drops forward-mode tangents, which leaves a derivative of zero.
        _LIBRARY.impl(self.name, self._run_autograd, "Autograd", with_keyset=True)  # type: ignore[no-untyped-call]

    def check(self, options: Arguments, first: Any) -> None:
        if not isinstance(first, Tensor):
            raise TypeError(not_a_tensor(self.names[0], first))
        for name in options:
            if name not in self.options:
                raise TypeError(f"{name} is not an option in fp8mm.torch, whose {self.name} takes {self.options}.")

    def choose(self, options: Arguments, *operands: Any) -> Callable[..., Any]:
        """Returns the operator if PyTorch has to see this call, and otherwise the much cheaper plain function.

        It removes from `options` what that function would not take.
        """
        first = data_of(operands[0])
        self.check(options, first)
        operands += tuple(options.values())
        if is_plain := not needs_operator(operands):
            options.pop(_BACKWARD_OPTION, None)
        if not (first.is_cuda or first.is_cpu) or not (is_plain or _only_autograd_watches(operands)):
            return self._dispatch
        if first.is_cuda and is_capturing():
            mark_captured(operands)
        function = self.function if first.is_cuda else self.function_on_cpu
        return function if is_plain else functools.partial(self._run_eagerly, function)

    def _dispatch(self, *values: Any, **options: Any) -> Any:
        return self.overload(**self._as_in_schema(values, options))

    def _run_eagerly(self, function: Callable[..., Any], *values: Any, **options: Any) -> Any:
        """Only autograd has to see this call, and two trips through the dispatcher would double its time."""
        arguments = self._as_in_schema(values, options)
        for name, value in arguments.items():
            # The dispatcher names a tensor that was never loaded, resolves a negated view, and reads a number from one.
            if type(value) in (Tensor, Parameter) and (value.is_meta or value.is_neg() or name == "amax_limit"):
                return self.overload(**arguments)
        return self._record(arguments, lambda: self._run(function, dict(arguments)))

    def _as_in_schema(self, values: tuple[Any, ...], options: Arguments) -> Arguments:
        """The schema has no place for a Quantized, or for a scale that is a number."""
        arguments = self.named(values) | options
        for name, scale_name, block_name in self.parts:
            if isinstance(pair := arguments.get(name), Quantized):
                if arguments.get(scale_name) is not None:
                    raise TypeError(f"{scale_name} is given, but {name} is a Quantized, which has one. Leave it out.")
                data, dtype = pair.data, FP8_TYPES[pair.format]
                arguments[name] = data.view(dtype) if data.dtype == torch.uint8 else data
                arguments[scale_name], arguments[block_name] = pair.scale, pair.block
        for name in self.tensor_names:
            value = arguments.get(name)
            if value is None or isinstance(value, Tensor):
                continue
            if not isinstance(value, Real) or "scale" not in name:
                raise TypeError(not_a_tensor(name, value))
            device = arguments[self.names[0]].device
            arguments[name] = torch.full((), float(value), dtype=torch.float32, device=device)
        return arguments

    def named(self, values: tuple[Any, ...]) -> Arguments:
        """The dispatcher leaves out trailing arguments that have their default values."""
        return dict(zip(self.names, values, strict=False))

    def _run_positional(self, function: Callable[..., Any], *values: Any) -> Any:
        return self._run(function, self.named(values))

    def _run(self, function: Callable[..., Any], arguments: Arguments) -> Any:
        if function is self.function and is_capturing():
            mark_captured(arguments.values())
        arguments.pop(_BACKWARD_OPTION, None)
        for name, scale_name, block_name in self.parts:
            if (block := arguments.pop(block_name, None)) is not None:
                arguments[name], arguments[scale_name] = _packed(arguments[name], arguments[scale_name], block), None
        return function(**arguments)

    def _run_fake(self, *values: Any) -> Any:
        """One meta tensor sends a whole call here, which would return uninitialized memory on a real device."""
        first = values[0]
        for name, tensor in self._tensors(values):
            if tensor.is_meta and not first.is_meta:
                raise ValueError(
                    f"{name} is on meta and {self.names[0]} is on {first.device}; all arrays must be on one device. "
                    f"Load {name}, which holds no data yet."
                )
        return self.fake(**self.named(values))

    def _run_autograd(self, keys: Any, *values: Any) -> Any:
        if forward_ad._current_level >= 0:
            for name, tensor in self._tensors(values):
                if forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
                    raise ValueError(
                        f"{name} has a forward-mode tangent, and fp8mm has no forward-mode derivatives. Use reverse "
                        f"mode, or pass {name}.detach()."
                    )
        if not torch.is_grad_enabled():
            return self._run_below_autograd(keys, values)
        return self._record(self.named(values), lambda: self._run_below_autograd(keys, values))

    def _tensors(self, values: tuple[Any, ...]) -> list[tuple[str, Tensor]]:
        return [(name, value) for name, value in self.named(values).items() if isinstance(value, Tensor)]

    def _run_below_autograd(self, keys: Any, values: tuple[Any, ...]) -> Any:
        keys &= torch._C._after_autograd_keyset
        # Compiled code comes this way on every step, and usually nothing is left between here and the kernel.
        if kernel := self.kernels.get(keys.highestPriorityTypeId()):
            return self._run(kernel, self.named(values))
        with torch._C._AutoDispatchBelowAutograd():
            return self.overload.redispatch(keys, *values)

    def _record(self, arguments: Arguments, compute: Callable[[], Any]) -> Any:
        wanted = {
            name: tensor
            for name in self.tensor_names
            if (tensor := arguments.get(name)) is not None and tensor.requires_grad
        }
        if not wanted or not torch.is_grad_enabled():
            return compute()
        return Fp8Function.apply(self, arguments, compute, tuple(wanted), *wanted.values())  # type: ignore[no-untyped-call]

    def _refuse_gradient(self, _kept: Arguments, wanted: tuple[str, ...], _gradient: Tensor) -> Arguments:
        raise RuntimeError(
            f"A gradient is wanted for {' and '.join(wanted)}, but {self.name} has none. Detach it, or pass floats "
            "straight to a product, which gives their gradient."
        )


class Fp8Function(torch.autograd.Function):
    """Records a call of any `Operator` for reverse-mode differentiation."""

    @staticmethod
    def forward(
        ctx: Any,
        operator: Operator,
        arguments: Arguments,
        compute: Callable[[], Any],
        wanted: tuple[str, ...],
        *_: Tensor,
    ) -> Any:
        """The last arguments are the tensors that `wanted` names."""
        result, kept = operator.forward(arguments, wanted, compute)
        saved = {name: kept.pop(name) for name, value in list(kept.items()) if isinstance(value, Tensor)}
        ctx.operator, ctx.call = operator, (wanted, kept, tuple(saved))
        ctx.save_for_backward(*saved.values())
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_others: Tensor) -> tuple[Tensor | None, ...]:
        wanted, options, saved_names = ctx.call
        if torch.is_grad_enabled() and ("weight" in wanted or "b" in wanted):
            raise RuntimeError("FP8 training has no second derivatives. Leave out create_graph, or skip this layer.")
        # The backward pass of a complex conjugate gives a negated view, which the plain functions refuse.
        kept = options | {name: each.resolve_neg() for name, each in zip(saved_names, ctx.saved_tensors, strict=True)}
        gradients = ctx.operator.backward(kept, wanted, gradient.resolve_neg())
        return None, None, None, None, *(gradients[name] for name in wanted)


def data_of(operand: Any) -> Any:
    return operand.data if isinstance(operand, Quantized) else operand


def _packed(data: Tensor, scale: Tensor, block: list[int]) -> Quantized[Tensor]:
    """The constructor's checks are slow, and the plain function repeats them. They run only to refuse a block."""
    kind: Any = "e5m2" if data.dtype == torch.float8_e5m2 else "e4m3", tuple(block)
    return pack(data, scale, *kind) if kind in KINDS else Quantized(data, scale, block=block)


def not_a_tensor(name: str, value: object) -> str:
    return f"{name} is a {type(value).__name__}; it must be a tensor. Wrap it in torch.as_tensor."
