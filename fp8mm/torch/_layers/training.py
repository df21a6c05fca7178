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


def thaw(layer: Any) -> None:
    """Changes a `Linear` or `Experts` in place into a float layer, whose weights need no gradient yet.

    The parameters have the layout and the order of the original's, by which adapters and optimizers' states are stored.
    """
    is_transposed, weights = vars(layer).pop("_was_transposed", False), {}
    for name in layer.weight_names:
        floats = getattr(layer, name).clone()
        weights[name] = nn.Parameter(floats.mT.contiguous() if is_transposed else floats, requires_grad=False)
    for each in layer, *weights.values():  # transformers would otherwise fill the weights with random values.
        vars(each)["_is_hf_initialized"] = True
    if isinstance(layer, Experts):
        layer._list_as_parameters(weights)
        vars(layer).update(_form=(layer.weight_names[0], is_transposed, layer.activation), _buffers={})
        layer.is_transposed = layer.is_transposed != is_transposed  # peft finds what the float module had.
        layer.__class__ = TrainingExperts  # type: ignore[assignment]
        return
    layer.weight = weights["weight"]
    layer._parameters["bias"] = layer._parameters.pop("bias")
    if is_transposed:
        from transformers.pytorch_utils import Conv1D

        layer.__class__, (layer.nx, layer.nf) = Conv1D, layer.weight.shape
