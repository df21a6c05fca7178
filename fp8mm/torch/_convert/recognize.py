"""Finds out what a module computes, by running its forward on small weights and comparing with a formula.

This needs none of the module's own weights, so it works on the meta device and costs the same for any model.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn

from fp8mm.torch._layers.linear import Linear
from fp8mm.torch._layers.shared_input import is_undisturbed
from fp8mm.torch._ops.gradients import ACTIVATIONS, activate

_WIDTH, _INNER = 8, 6
# The tokens' magnitudes span this range, so that a clamp shows.
_MAGNITUDES = 1e-2, 0.3, 1.0, 3.0, 1e2, 1e5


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
    with _probing():
        weight, bias = _random(_INNER, _WIDTH), None if layer.bias is None else _random(_INNER)
        probe = _with_parameters(layer, weight=weight if isinstance(layer, nn.Linear) else weight.T, bias=bias)
        vars(probe).update(in_features=_WIDTH, nx=_WIDTH, out_features=_INNER, nf=_INNER)
        formula = partial(nn.functional.linear, weight=weight, bias=bias)
        return all(_agrees(probe, formula, x) for x in (_tokens(_WIDTH), _tokens(_WIDTH).view(2, -1, _WIDTH)))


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
    stripped = _with_parameters(module)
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
    with _probing():
        first, down = _random(count, _INNER * (2 if gated else 1), _WIDTH), _random(count, _WIDTH, _INNER)
        first_bias, down_bias = (_random(*weight.shape[:2]) * has_bias for weight in (first, down))
        weights = {form.first_name: first, "down_proj": down}
        parameters = {name: weight.mT if form.is_transposed else weight for name, weight in weights.items()}
        if has_bias:
            parameters |= {f"{form.first_name}_bias": first_bias, "down_proj_bias": down_bias}

        def formula(x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
            hidden = torch.einsum("tk,tsnk->tsn", x, first[ids]) + first_bias[ids]
            y = torch.einsum("tsk,tsnk->tsn", between(hidden), down[ids]) + down_bias[ids]
            return (y * shares[..., None]).sum(1)

        x = _tokens(_WIDTH)
        ids = torch.tensor([[0, count - 1], [count - 1, count // 2]]).repeat(len(x) // 2, 1)[:, :count]
        return _agrees(_with_parameters(module, **parameters), formula, x, ids, _random(*ids.shape))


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
                if _computes_gated(module, form := GatedForm(tuple(first), down, activation)):
                    return form
    return None


def _computes_gated(module: nn.Module, form: GatedForm) -> bool:
    with _probing():
        first = {name: _RandomLinear(2 * _INNER // len(form.first), _WIDTH) for name in form.first}
        down, probe = _RandomLinear(_WIDTH, _INNER), _with_parameters(module)
        probe._modules.update(first | {form.down: down})

        def formula(x: Tensor) -> Tensor:
            sums = torch.cat([layer.forward(x) for layer in first.values()], -1)
            return down.forward(activate(form.activation, True, sums))

        is_dropout = any("Dropout" in type(child).__name__ for child in probe.children())
        inputs = _tokens(_WIDTH), _tokens(_WIDTH).view(2, -1, _WIDTH)
        return not is_dropout and all(_agrees(probe, formula, x) for x in inputs)


class _RandomLinear(nn.Module):
    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.weight = _random(rows, columns)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight.T


@contextmanager
def _probing() -> Iterator[None]:
    with torch.device("cpu"), torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64)


def _tokens(width: int) -> Tensor:
    return _random(len(_MAGNITUDES), width) * torch.tensor(_MAGNITUDES, dtype=torch.float64)[:, None]


def _with_parameters(module: nn.Module, **parameters: Tensor | None) -> nn.Module:
    result = object.__new__(type(module))
    vars(result).update({name: copy.copy(value) if name[0] == "_" else value for name, value in vars(module).items()})
    vars(result)["_parameters"] = parameters
    return result


def _agrees(probe: nn.Module, formula: Callable[..., Tensor], *inputs: Tensor) -> bool:
    """transformers wraps the forward of experts in a choice of kernels, which do not take float64."""
    forward = type(probe).forward
    if hasattr(probe, "is_concatenated"):
        forward = inspect.unwrap(forward)
    try:
        expected = formula(*inputs)
        for probe.training in True, False:
            result = forward(probe, *(each.clone() for each in inputs))
            tolerance = 1e-5 * expected.abs().amax(-1, keepdim=True)
            if (result.shape, result.dtype) != (expected.shape, expected.dtype):
                return False
            if not ((result - expected).abs() <= tolerance).all():
                return False
    except Exception:  # A forward that cannot take these arguments computes something else.
        return False
    return True
