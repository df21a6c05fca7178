"""Layers that take the same input, with their weights end to end so that one product serves them all."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8mm._ops.quantized import pack
from fp8mm.torch._layers.frozen import zero_weight
from fp8mm.torch._ops.functions import linear


class SharedInput:
    """Each layer's buffers are views of `weight` and `scale`, so sharing takes no memory and sees loads in place.

    The layers refer to this object. It knows only their dictionaries of members, since a cycle would keep the
    weights alive after their model is deleted.
    """

    def __init__(self, layers: Sequence[Any]) -> None:
        self.buffers: list[dict[str, Any]] = [layer._buffers for layer in layers]
        self.parameters = [layer._parameters for layer in layers]
        self.sizes = [layer.out_features for layer in layers]
        self.block = layers[0].block
        self.is_open = False  # The layers share a product only while their parent's forward runs.
        self.pending: dict[int, tuple[Tensor, Tensor]] = {}
        self.whole: tuple[Tensor, Tensor] | None = None
        self.views: list[tuple[Tensor, Tensor]] = []
        self.join()

    def join(self) -> None:
        """Moves the weights together again, after they were moved or loaded. It waits until all are on one device."""
        if self._is_joined() or not self.sizes:
            return
        self.whole, self.views = None, []
        weights, scales = ([each[name] for each in self.buffers] for name in ("weight", "weight_scale"))
        kinds = {(type(each), each.device, each.dim()) for each in (*weights, *scales)}
        if kinds != {(Tensor, weights[0].device, 2)} or [len(weight) for weight in weights] != self.sizes:
            return
        self.whole = zero_weight((sum(self.sizes), weights[0].shape[1]), weights[0].device), torch.cat(scales)
        parts = self.whole[0].split_with_sizes(self.sizes), self.whole[1].split_with_sizes([len(s) for s in scales])
        for buffers, weight, scale in zip(self.buffers, *parts, strict=True):
            self.views.append((weight.detach().copy_(buffers["weight"]), scale.detach()))
            buffers["weight"], buffers["weight_scale"] = self.views[-1]

    def dissolve(self) -> None:
        """Ends the sharing for good, so that the joined weight is freed with the last layer that views it."""
        self.whole, self.views, self.sizes = None, [], []

    def _is_joined(self) -> bool:
        if self.whole is None:
            return False
        for buffers, (weight, scale) in zip(self.buffers, self.views, strict=True):
            if buffers["weight"] is not weight or buffers["weight_scale"] is not scale:
                return False
        if torch.compiler.is_compiling() or self.whole[0].is_meta:
            return True
        # Assigning to `data` keeps a tensor's identity, and changes only its address.
        weights, scales = self.whole[0].data_ptr(), self.whole[1].data_ptr()
        for weight, scale in self.views:
            if weight.data_ptr() != weights or scale.data_ptr() != scales:
                return False
            weights, scales = weights + weight.shape[0] * weight.stride(0), scales + scale.nbytes
        return True

    def serves(self, layers: Sequence[Any]) -> bool:
        """Says whether one product would compute what calling each of these modules does."""
        if not self._is_joined():
            if not torch.compiler.is_compiling():  # The old weights may be all that is left on their device.
                self.whole, self.views = None, []
            return False
        first = layers[0]
        for layer, buffers in zip(layers, self.buffers, strict=True):
            if getattr(layer, "_shared", None) is not self or layer._buffers["weight"] is not buffers["weight"]:
                return False
            if not is_undisturbed(layer) or buffers["input_scale"] is not None:
                return False
            if _options(layer) != _options(first):
                return False
        return len({each["bias"] is None for each in self.parameters}) == 1

    def multiply(self, x: Tensor, layer: Any, **epilogue: Any) -> Tensor:
        """Returns all the layers' results side by side, under the options of any one of them."""
        assert self.whole is not None
        biases: list[Any] = [each["bias"] for each in self.parameters]
        bias = None if biases[0] is None else torch.cat(biases) if len(biases) > 1 else biases[0]
        weight = pack(*self.whole, "e4m3", self.block)
        return linear(x, weight, None, bias, **_options(layer), **epilogue)

    def result_for(self, layer: Any, x: Tensor) -> Tensor | None:
        """The first layer computes for all. Another gets its part if it was given the very same tensor."""
        if not isinstance(x, Tensor):  # torch.fx records each layer's own call.
            return None
        if layer._shared_index == 0:
            # Models view these results in any shape, so each must be contiguous. A single row already is.
            results = [each.contiguous() for each in self.multiply(x, layer).split_with_sizes(self.sizes, -1)]
            self.pending = {index: (x, results[index]) for index in range(1, len(results))}
            return results[0]
        entry = self.pending.pop(layer._shared_index, None)
        return entry[1] if entry is not None and entry[0] is x else None


def _options(layer: Any) -> dict[str, Any]:
    return {"amax_limit": layer.amax_limit, "accumulation": layer.accumulation, "fp8_backward": layer.fp8_backward}


def is_undisturbed(module: nn.Module) -> bool:
    """Says whether calling the module does nothing but run its class's forward."""
    every = nn.modules.module
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
        or "forward" in module.__dict__
    )
