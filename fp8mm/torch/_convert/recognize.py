"""Finds out what a module computes, by running its forward on small weights.

Comparing numbers names the formula. The forward must also keep to smooth operations, the same in every floating type,
since only those cannot agree on a probe and differ elsewhere. This needs none of the module's own weights.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from inspect import ismethod
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn

from fp8mm.torch._convert.probing import agrees, attributes_read, operations, probing, random, tokens, with_parameters
from fp8mm.torch._layers.linear import Linear
from fp8mm.torch._layers.shared_input import is_undisturbed
from fp8mm.torch._ops.gradients import ACTIVATIONS, activate

_WIDTH, _INNER = 8, 6
_PRODUCTS = {"linear", "matmul", "mm", "addmm", "einsum", "T", "mT", "t", "transpose", "add", "radd", "iadd"}
_RESHAPES = {"shape", "size", "dim", "ndim", "view", "reshape", "flatten", "unflatten"}
_SMOOTH = {"mul", "rmul", "imul", "div", "truediv", "neg", "pow", "exp", "erf", "tanh", "sigmoid", "silu", "gelu"}
_SPLITS = {"chunk", "split", "tensor_split", "getitem"}
_LIMITS = {"clamp", "clip", "clamp_min", "clamp_max", "minimum", "maximum", "hardtanh", "nan_to_num"}
_KEPT_BY_LINEAR = {"in_features", "out_features", "nx", "nf"}


@dataclass(frozen=True)
class ExpertsForm:
    """Says how a module that computes what `Experts` does keeps its weights, and what lies between its products."""

    first_name: str
    is_transposed: bool
    activation: str | Callable[[Tensor], Tensor] | None


@dataclass(frozen=True)
class GatedForm:
    """Names the children of a gated MLP. `first` is the gate and the up layer, or one layer that holds both."""

    first: tuple[str, ...]
    down: str
    activation: str | None
    reads: tuple[tuple[str, str, Any], ...] = ()  # The form holds while these children's attributes have these values.


def may_be_linear(module: nn.Module) -> bool:
    """Says whether this is an nn.Linear, or has the attributes of transformers' Conv1D."""
    if isinstance(module, nn.Linear):
        return not isinstance(module, Linear)
    return {"nf", "nx"} <= vars(module).keys() and "weight" in module._parameters


def linear_weight(layer: Any) -> Tensor:
    """Returns the weight as [N, K], given that `may_be_linear`."""
    weight: Tensor = layer.weight
    return weight if isinstance(layer, nn.Linear) else weight.T


def computes_linear(layer: Any) -> bool:
    with probing():
        weight, bias = random(_INNER, _WIDTH), None if layer.bias is None else random(_INNER)
        probe = with_parameters(layer, weight=weight if isinstance(layer, nn.Linear) else weight.T, bias=bias)
        vars(probe).update(in_features=_WIDTH, nx=_WIDTH, out_features=_INNER, nf=_INNER)
        formula = partial(nn.functional.linear, weight=weight, bias=bias)
        x = tokens(_WIDTH)
        if not all(agrees(probe, formula, each) for each in (x, x.view(2, -1, _WIDTH))):
            return False
        performed = operations(probe, x)
        is_plain = performed is not None and performed.keys() <= _PRODUCTS | _RESHAPES
        return is_plain and all(
            name in _KEPT_BY_LINEAR or ismethod(value) for (_, name), value in attributes_read(probe, x).items()
        )


def experts_form(module: nn.Module) -> ExpertsForm | None:
    """Returns None if the module computes something else than `Experts` can."""
    names = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    first_name = "gate_up_proj" if "gate_up_proj" in names else "up_proj"
    weights = {first_name, "down_proj"}
    if names not in (weights, weights | {f"{name}_bias" for name in weights}):
        return None
    first, down = getattr(module, first_name), module.get_parameter("down_proj")
    if first.dim() != 3 or first.shape[0] != down.shape[0]:
        return None
    # transformers gives experts with a gate of their own this method. If it is renamed, they are left in float.
    stripped = with_parameters(module)
    own = getattr(stripped, "_apply_gate" if first_name == "gate_up_proj" else "act_fn", None)
    for is_transposed in False, True:
        for activation in [*ACTIVATIONS, *([own] if own else [])]:
            form = ExpertsForm(first_name, is_transposed, activation)
            if _computes_experts(module, form, has_bias=names != weights):
                return form
    return None


def _computes_experts(module: nn.Module, form: ExpertsForm, has_bias: bool) -> bool:
    count, gated = module.get_parameter("down_proj").shape[0], form.first_name == "gate_up_proj"
    between = form.activation if callable(form.activation) else partial(activate, form.activation, gated)
    with probing():
        first, down = random(count, _INNER * (2 if gated else 1), _WIDTH), random(count, _WIDTH, _INNER)
        first_bias, down_bias = (random(*weight.shape[:2]) * has_bias for weight in (first, down))
        weights = {form.first_name: first, "down_proj": down}
        parameters = {name: weight.mT if form.is_transposed else weight for name, weight in weights.items()}
        if has_bias:
            parameters |= {f"{form.first_name}_bias": first_bias, "down_proj_bias": down_bias}

        def formula(x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
            hidden = torch.einsum("tk,tsnk->tsn", x, first[ids]) + first_bias[ids]
            y = torch.einsum("tsk,tsnk->tsn", between(hidden), down[ids]) + down_bias[ids]
            return (y * shares[..., None]).sum(1)

        x = tokens(_WIDTH)
        ids = torch.tensor([[0, count - 1], [count - 1, count // 2]]).repeat(len(x) // 2, 1)[:, :count]
        probe, inputs = with_parameters(module, **parameters), (x, ids, random(*ids.shape))
        if not agrees(probe, formula, *inputs) or (performed := operations(probe, *inputs)) is None:
            return False
        # A capacity or a factor may do nothing on a probe. Those that an activation reads stay in force.
        settings = attributes_read(probe, *inputs).items()
        if callable(form.activation):
            name = "_apply_gate" if gated else "act_fn"
            inner = attributes_read(probe, random(1, first.shape[1]), method=name)
            settings = {key: value for key, value in settings if key not in inner}.items()
        sizes = {*module.get_parameter("down_proj").shape, *getattr(module, form.first_name).shape}
        if not all(_is_structural(value, sizes) for _, value in settings):
            return False
        return callable(form.activation) or not performed.keys() & _LIMITS


def _is_structural(value: object, sizes: set[int]) -> bool:
    return isinstance(value, bool | str | None) or callable(value) or (isinstance(value, int) and value in sizes)


def gated_form(module: nn.Module) -> GatedForm | None:
    """Returns None unless the module computes `down(activation(gate(x)) * up(x))` with FP8 layers."""
    layers = {name: child for name, child in module._modules.items() if type(child) is Linear}
    others = {name: child for name, child in module._modules.items() if name not in layers}
    if len(layers) not in (2, 3) or len(others) > 1 or module._parameters or module._buffers:
        return None
    if any(each is None or each.state_dict() or each._modules or not is_undisturbed(each) for each in others.values()):
        return None
    for *first, down in permutations(layers):
        rows = 2 * layers[down].in_features // len(first)
        if all(layers[name].out_features == rows for name in first):
            for activation in ACTIVATIONS:
                if form := _confirmed(module, GatedForm(tuple(first), down, activation)):
                    return form
    return None


def _confirmed(module: nn.Module, form: GatedForm) -> GatedForm | None:
    with probing():
        first = {name: _RandomLinear(2 * _INNER // len(form.first), _WIDTH) for name in form.first}
        down, probe = _RandomLinear(_WIDTH, _INNER), with_parameters(module)
        probe._modules.update(layers := first | {form.down: down})

        def formula(x: Tensor) -> Tensor:
            sums = torch.cat([layer.forward(x) for layer in first.values()], -1)
            return down.forward(activate(form.activation, True, sums))

        x = tokens(_WIDTH)
        if not all(agrees(probe, formula, each) for each in (x, x.view(2, -1, _WIDTH))):
            return None
        if (performed := operations(probe, x)) is None or performed.pop("relu", 0) > (form.activation == "relu"):
            return None
        found = [(*key, value) for key, value in attributes_read(probe, x).items() if key[0] not in layers]
    reads = tuple((path, name, value) for path, name, value in found if not (path and ismethod(value)))
    # Whatever could change inside, such as a configuration or a helper method, cannot be checked on each call.
    is_checkable = all(
        isinstance(value, float | int | str | None) or (callable(value) and not ismethod(value)) for *_, value in reads
    )
    return replace(form, reads=reads) if is_checkable and performed.keys() <= _PRODUCTS | _SMOOTH | _SPLITS else None


class _RandomLinear(nn.Module):
    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.weight = random(rows, columns)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight.T.to(x.dtype)
