"""Gives gated MLPs the gated epilogue, and layers that share an input one product.

A parent keeps its children and their names, and becomes an instance of a subclass whose forward takes the shortcut.
Every call checks that the shortcut still holds, and otherwise runs the parent's own forward.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

from torch import Tensor, nn

from fp8mm.torch._convert.calls import children_called_alike
from fp8mm.torch._convert.recognize import GatedForm, gated_form
from fp8mm.torch._layers.linear import Linear
from fp8mm.torch._layers.shared_input import SharedInput, is_undisturbed

_GATE_ALIGNMENT = 8  # A gated product would repack a weight whose halves have any other multiple of rows.


@dataclass
class _GatedMlp:
    form: GatedForm
    shared: SharedInput
    others: dict[str, Any]  # These children are never called, since the epilogue stands in for them.

    def run(self, parent: Any, forward: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        children = parent._modules
        layers = [children[name] for name in self.form.first]
        if (
            len(arguments) == 1
            and not options
            and isinstance(arguments[0], Tensor)
            and self.shared.serves(layers)
            and all(children[name] is other and is_undisturbed(other) for name, other in self.others.items())
            and all(getattr(children.get(path, parent), name, None) == value for path, name, value in self.form.reads)
        ):
            hidden = self.shared.multiply(arguments[0], layers[0], activation=self.form.activation, gated=True)
            if hidden is not None:
                return children[self.form.down](hidden)
        return forward(parent, *arguments, **options)


@dataclass
class _SharedInputs:
    groups: list[tuple[tuple[str, ...], SharedInput]]

    def run(self, parent: Any, forward: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if parent.training:  # A compiled, checkpointed region may not change objects outside it.
            return forward(parent, *arguments, **options)
        for names, shared in self.groups:
            shared.layers = [parent._modules[name] for name in names]
        try:
            return forward(parent, *arguments, **options)
        finally:
            for _, shared in self.groups:
                shared.layers, shared.pending = (), {}


def fuse(model: nn.Module) -> None:
    """The model itself keeps its class. On a model that is fused already, this joins weights that were assigned."""
    for parent in list(model.modules())[1:]:
        layers = {name: child for name, child in parent._modules.items() if type(child) is Linear}
        for layer in layers.values():
            layer._align_weights()
        if not layers or "_fusion" in vars(parent) or "forward" in vars(parent):
            continue
        fusion: _GatedMlp | _SharedInputs
        if (form := gated_form(parent)) and _can_gate(first := [layers[name] for name in form.first]):
            others = {name: child for name, child in parent._modules.items() if name not in layers}
            fusion = _GatedMlp(form, _share(first), others)
        else:
            groups = children_called_alike(inspect.unwrap(type(parent).forward), set(layers))
            members = ((names, [layers[name] for name in names]) for names in groups)
            fusion = _SharedInputs([(names, _share(each)) for names, each in members if _can_share(each)])
            if not fusion.groups:
                continue
        vars(parent)["_fusion"] = fusion
        parent.__class__ = _fused_class(type(parent), type(parent).forward)  # type: ignore[arg-type]


def _can_share(layers: Sequence[Linear]) -> bool:
    kinds = {(layer.in_features, layer.block, layer._shared) for layer in layers}
    rows = layers[0].block[0] if layers[0].block else 1
    is_aligned = not any(layer.out_features % rows for layer in layers[:-1])
    return kinds == {(layers[0].in_features, layers[0].block, None)} and is_aligned and len({*layers}) == len(layers)


def _can_gate(layers: Sequence[Linear]) -> bool:
    rows = max(_GATE_ALIGNMENT, layers[0].block[0] if layers[0].block else 1)
    return _can_share(layers) and sum(layer.out_features for layer in layers) % (2 * rows) == 0


def _share(layers: Sequence[Linear]) -> SharedInput:
    shared = SharedInput(layers)
    for index, layer in enumerate(layers):
        layer._shared, layer._shared_index = shared, index
    return shared


@cache
def _fused_class(base: Any, judged: Any) -> Any:
    """The subclass has its base's name, since transformers and accelerate look up a module's class by that."""

    def forward(self: Any, *arguments: Tensor, **options: Any) -> Any:
        if base.forward is not judged:  # A program has patched the class since.
            return base.forward(self, *arguments, **options)
        return self._fusion.run(self, judged, arguments, options)

    def reduce(self: Any, _protocol: int) -> tuple[Any, ...]:
        return _new_fused, (base,), self.__getstate__()

    # The compiler keeps a limited number of graphs for each code object, so each class gets its own.
    forward.__code__ = forward.__code__.replace(co_name=f"{base.__name__}_forward")
    members = {"forward": wraps(base.forward)(forward), "__reduce_ex__": reduce, "__module__": base.__module__}
    return type(base)(base.__name__, (base,), members)


def _new_fused(base: Any) -> Any:
    """Pickles name this function, since they cannot name the subclass."""
    return object.__new__(_fused_class(base, base.forward))
