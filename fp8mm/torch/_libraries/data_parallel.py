"""Keeps DistributedDataParallel from broadcasting the frozen weights before every step, which gloo cannot even do."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from fp8mm.torch._layers.frozen import FrozenModule

_IGNORED = "_ddp_params_and_buffers_to_ignore"


class _Ignored:
    """Names the frozen buffers when it is asked. A stored name might since have passed to a trainable weight."""

    def __init__(self, model: nn.Module, others: Iterable[str]) -> None:
        self._model = weakref.ref(model)  # A cycle would keep the weights alive.
        self._others = list(others)

    def __iter__(self) -> Iterator[str]:
        yield from self._others
        for name, module in self._owner().named_modules():
            if isinstance(module, FrozenModule):
                yield from (key for key, _ in module.named_buffers(name))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Ignored, (self._owner(), self._others)

    def _owner(self) -> nn.Module:
        model = self._model()
        return nn.Module() if model is None else model  # A shallow copy of a model may outlive it.


def exempt_from_broadcast(model: nn.Module) -> None:
    if any(isinstance(module, FrozenModule) for module in model.modules()):
        _exempt(model)


def on_registration(parent: nn.Module, child: nn.Module) -> None:
    """DistributedDataParallel asks only the outermost module, so whatever wraps a converted model has to answer."""
    if isinstance(vars(child).get(_IGNORED), _Ignored):
        _exempt(parent)


def _exempt(model: nn.Module) -> None:
    if not isinstance(own := vars(model).get(_IGNORED, getattr(type(model), _IGNORED, ())), _Ignored):
        vars(model)[_IGNORED] = _Ignored(model, own)
