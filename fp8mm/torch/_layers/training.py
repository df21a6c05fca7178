"""Layers that keep their float parameters, and run their products and all gradients in FP8."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fp8mm._gradients import Stack
from fp8mm.torch._layers.experts import Activation, Experts, run_mlps
from fp8mm.torch._ops.functions import linear

# torch.fx.symbolic_trace then records each call of this function, and does not look inside.
torch.fx.wrap("_forward")


class TrainingLinear(nn.Linear):
    """An `nn.Linear` whose three products run in e4m3. Each operand is scaled along the axis that its product sums."""

    def forward(self, input: Tensor) -> Tensor:
        return _forward(input, self.weight, self.bias)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear(x, weight, None, bias, fp8_backward=True)


class TrainingExperts(nn.Module):
    """What `convert_for_training` makes of experts. It is called as `Experts` is, and keeps the parameters' layout.

    A float module becomes an instance of a subclass of both this and its own class, which libraries may look for.
    """

    # These are the first weight's name, whether the weights are [E, K, N], and what lies between the products.
    _form: tuple[str, bool, Activation]
    _origin: type = nn.Module

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        first_name, is_transposed, activation = self._form
        stacks = []
        for name in first_name, "down_proj":
            weight = getattr(self, name)
            stacks.append(Stack(weight.mT if is_transposed else weight, getattr(self, f"{name}_bias", None)))
        gated = first_name == "gate_up_proj"
        return run_mlps(hidden_states, top_k_index, top_k_weights, stacks, activation, gated, fp8_backward=True)

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        return TrainingExperts._new, (self._origin,), self.__getstate__()  # type: ignore[no-untyped-call]

    @classmethod
    def _new(cls, origin: type) -> Any:
        """Pickles name this method, since they cannot name the subclass."""
        return object.__new__(_training_class(origin))


@cache
def _training_class(origin: type) -> Any:
    if origin is nn.Module:
        return TrainingExperts
    return type(origin.__name__, (TrainingExperts, origin), {"_origin": origin, "__module__": origin.__module__})


def train_experts(module: Any, first_name: str, is_transposed: bool, activation: Activation) -> None:
    """Changes a float module in place."""
    vars(module)["_form"] = first_name, is_transposed, activation
    module.__class__ = _training_class(module.__class__)


def thaw_experts(experts: Experts) -> None:
    """Changes FP8 experts into `TrainingExperts` in place, with parameters laid out as the float module's were."""
    is_transposed, weights = experts._was_transposed, {}
    for name in experts.weight_names:
        floats = getattr(experts, name).clone()
        weights[name] = nn.Parameter(floats.mT.contiguous() if is_transposed else floats)
    experts._list_as_parameters(weights)
    form = experts.weight_names[0], is_transposed, experts.activation
    vars(experts).update(_form=form, _buffers={})
    experts.is_transposed = experts.is_transposed != is_transposed  # peft finds what the float module had.
    experts.__class__ = TrainingExperts  # type: ignore[assignment]
    experts.requires_grad_()
