"""Layers that take the same input. With few rows one product serves them all, and with many they share its codes."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from fp8mm._ops.quantized import pack
from fp8mm.torch._layers.frozen import zero_weight
from fp8mm.torch._ops.capture import is_capturing
from fp8mm.torch._ops.dispatch import needs_operator
from fp8mm.torch._ops.functions import linear, matmul, quantize, result_types
from fp8mm.torch._ops.joined import LINEAR_JOINED, concatenated, view_of_all

MOST_JOINED_ROWS = 64  # Beyond this, copying the results apart costs more than the one product saves.
# Below this many multiplications, an eager model may wait for the host, to which sharing codes adds work.
LEAST_SHARED_EAGERLY = 1 << 36


class SharedInput:
    """On a GPU, the layers' buffers are views of two tensors, so that one product reads them in place.

    On the host each keeps its own memory, which `share_memory` may move. The layers refer to this object. It knows
    only their dictionaries of members, since a cycle would keep the weights alive after their model is deleted.
    """

    def __init__(self, layers: Sequence[Any]) -> None:
        self.buffers: list[dict[str, Any]] = [layer._buffers for layer in layers]
        self.parameters = [layer._parameters for layer in layers]
        self.sizes = [layer.out_features for layer in layers]
        self.block = layers[0].block
        self.layers: Sequence[Any] = ()  # They are here, and share their work, only while their parent's forward runs.
        self.pending: dict[int, tuple[Tensor, int, Any]] = {}
        self.views: list[tuple[Tensor, Tensor]] = []
        self.whole: tuple[list[int], Any] | None = None
        self.join()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, layers=(), whole=None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"whole": None}

    def join(self) -> None:
        """Moves the weights together again, after they were moved or loaded. It waits until all are on one device."""
        if self._is_joined() or not self.sizes:
            return
        self.views, self.whole = [], None
        weights, scales = ([each[name] for each in self.buffers] for name in ("weight", "weight_scale"))
        kinds = {(type(each), each.device, each.dim()) for each in (*weights, *scales)}
        if kinds != {(Tensor, weights[0].device, 2)} or [len(weight) for weight in weights] != self.sizes:
            return
        if weights[0].is_cuda and (view_of_all(weights) is None or view_of_all(scales) is None):
            whole = zero_weight((sum(self.sizes), weights[0].shape[1]), weights[0].device)
            parts = whole.split_with_sizes(self.sizes)
            weights = [part.detach().copy_(weight) for part, weight in zip(parts, weights, strict=True)]
            scales = [part.detach() for part in torch.cat(scales).split_with_sizes([len(each) for each in scales])]
        self.views = list(zip(weights, scales, strict=True))
        for buffers, view in zip(self.buffers, self.views, strict=True):
            buffers["weight"], buffers["weight_scale"] = view

    def dissolve(self) -> None:
        """Ends the sharing for good, so that the joined weight is freed with the last layer that views it."""
        self.views, self.whole, self.sizes = [], None, []

    def _is_joined(self) -> bool:
        if not self.views:
            return False
        for buffers, (weight, scale) in zip(self.buffers, self.views, strict=True):
            if buffers["weight"] is not weight or buffers["weight_scale"] is not scale:
                return False
        return True

    def serves(self, layers: Sequence[Any]) -> bool:
        """Says whether one product would compute what calling each of these modules does."""
        if not self._is_joined():
            if not torch.compiler.is_compiling():  # The old weights may be all that is left on their device.
                self.views, self.whole = [], None
            return False
        if len(layers) != len(self.sizes):  # Another thread has left the parent.
            return False
        first = layers[0]
        for layer, buffers in zip(layers, self.buffers, strict=True):
            if getattr(layer, "_shared", None) is not self or layer._buffers["weight"] is not buffers["weight"]:
                return False
            if not is_undisturbed(layer) or buffers["input_scale"] is not None or layer._awaited:
                return False
            if _options(layer) != _options(first) or "bias" not in layer._parameters:
                return False
        return len({each["bias"] is None for each in self.parameters}) == 1

    def multiply(self, x: Tensor, layer: Any, **epilogue: Any) -> Tensor | None:
        """Returns all the layers' results side by side, under the options of any one of them, or else None."""
        biases: list[Any] = [each["bias"] for each in self.parameters]
        is_traced = x.is_meta or needs_operator((x,), counts_autograd=False)
        if is_traced and self._needs_gradient(x):  # The backward pass would keep a joined copy of the weights.
            return None
        bias = None if biases[0] is None else torch.cat(biases) if len(biases) > 1 else biases[0]
        amax_limit, accumulation, fp8_backward = _options(layer)
        if is_traced:
            dtype, written = result_types(x, None)
            weights, scales = [view[0] for view in self.views], [view[1] for view in self.views]
            operands = x, weights, scales, bias, amax_limit, written, accumulation
            return LINEAR_JOINED.overload(*operands, tile=self.block, **epilogue).to(dtype)  # type: ignore[no-any-return]
        options = {"amax_limit": amax_limit, "accumulation": accumulation, "fp8_backward": fp8_backward}
        return linear(x, self._whole(), None, bias, **options, **epilogue)

    def _whole(self) -> Any:
        """Assigning to `data` keeps a tensor's identity, and changes only its address."""
        addresses = [each.data_ptr() for view in self.views for each in view]
        if self.whole is not None and self.whole[0] == addresses:
            return self.whole[1]
        weight, scale = (concatenated(parts) for parts in zip(*self.views, strict=True))
        whole = pack(weight, scale, "e4m3", self.block)
        is_view = [weight.data_ptr(), scale.data_ptr()] == addresses[:2]
        self.whole = (addresses, whole) if is_view else None
        return whole

    def result_for(self, layer: Any, x: Tensor) -> Tensor | None:
        """The first layer works for all. Another gets its part if it was given the very same tensor, unchanged."""
        if not isinstance(x, Tensor) or not x.dim():  # torch.fx records each layer's own call.
            return None
        if layer._shared_index == 0 and (parts := self._share(x, layer)):
            self.pending = {index: (x, _version_of(x), each) for index, each in enumerate(parts)}
        entry = self.pending.pop(layer._shared_index, None)
        if entry is None or entry[0] is not x or entry[1] != _version_of(x):
            return None
        if isinstance(entry[2], Tensor):
            return entry[2]
        weight, scale = self.views[layer._shared_index]
        options = {"out_dtype": result_types(x, None)[0], "accumulation": layer.accumulation}
        y = matmul(entry[2], pack(weight, scale, "e4m3", self.block).mT, bias=layer._parameters["bias"], **options)
        return y.view(*x.shape[:-1], weight.shape[0])

    def _share(self, x: Tensor, layer: Any) -> Sequence[Any]:
        """Returns for each layer its result, or else x as a Quantized. It is empty if they have nothing to share."""
        rows: Any = prod(x.shape[:-1])
        has_few_rows, is_compiling = rows <= MOST_JOINED_ROWS, torch.compiler.is_compiling()
        if is_compiling:  # A graph for any number of rows must not depend on it.
            has_few_rows = torch.fx.experimental.symbolic_shapes.statically_known_true(has_few_rows)
        # The compiler drops the copies below, and autograd gains one backward product. A single row needs no copy.
        if has_few_rows and (needs_operator((x,)) or rows == 1):
            whole = self.multiply(x, layer) if self.serves(self.layers) else None
            # Models view these results in any shape, and autograd lets them change only a copy in place.
            parts = [] if whole is None else whole.split_with_sizes(self.sizes, -1)
            if whole is not None and whole.requires_grad:
                return [each.clone(memory_format=torch.contiguous_format) for each in parts]
            return [each.contiguous() for each in parts]
        if x.is_cuda and not (is_compiling or x.numel() * sum(self.sizes) >= LEAST_SHARED_EAGERLY or is_capturing()):
            return []
        if not self.serves(self.layers) or self._needs_gradient(x) or x.itemsize == 1 or not x.is_floating_point():
            return []
        matrix = x.reshape(-1, x.shape[-1])
        return [quantize(matrix, amax_limit=layer.amax_limit, block=self.block and (1, 128))] * len(self.sizes)

    def _needs_gradient(self, x: Tensor) -> bool:
        operands = x, *(each["bias"] for each in self.parameters)
        return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in operands)


def _version_of(x: Tensor) -> int:
    return 0 if torch.compiler.is_compiling() or x.is_inference() else x._version


def _options(layer: Any) -> tuple[Any, ...]:
    return layer.amax_limit, layer.accumulation, layer.fp8_backward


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
