"""Tells the frameworks about Quantized, whether they are imported before fp8mm or after it. It imports none."""

import functools
import importlib.util
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeAlias

from fp8mm._ops.indexing import Block
from fp8mm._ops.quantized import Quantized, pack

_Kind: TypeAlias = tuple[str, Block]
_Registration: TypeAlias = Callable[[Any], None]

SERIALIZED_NAME = "fp8mm.Quantized"


def _flatten(pair: Quantized[Any]) -> tuple[list[Any], _Kind]:
    return [pair.data, pair.scale], (pair.format, pair.block)


def unflatten(kind: _Kind, leaves: Iterable[Any]) -> Quantized[Any]:
    data, scale = leaves
    return pack(data, scale, *kind)


def parse_kind(text: str | bytes) -> _Kind:
    format, block = json.loads(text)
    return format, block and tuple(block)


def _flatten_with(key: Callable[[str], Any]) -> Callable[[Quantized[Any]], tuple[list[Any], _Kind]]:
    return lambda pair: ([(key("data"), pair.data), (key("scale"), pair.scale)], (pair.format, pair.block))


def _register_with_torch(torch: Any) -> None:
    if torch.__version__ < "2.6":  # An error here would fail the user's `import torch`.
        return
    trees = torch.utils._pytree
    trees.register_pytree_node(
        Quantized,
        _flatten,
        lambda leaves, kind: unflatten(kind, leaves),
        serialized_type_name=SERIALIZED_NAME,
        to_dumpable_context=json.dumps,
        from_dumpable_context=parse_kind,
        flatten_with_keys_fn=_flatten_with(trees.GetAttrKey),
    )
    # The constructor only checks its arguments and keeps them, so torch.load may call it on any file.
    # With its name, the entry outlasts a caller's own `with safe_globals([Quantized])`.
    torch.serialization.add_safe_globals([(Quantized, SERIALIZED_NAME)])


def _register_with_jax(jax: Any) -> None:
    jax.tree_util.register_pytree_with_keys(Quantized, _flatten_with(jax.tree_util.GetAttrKey), unflatten, _flatten)


def _register_with_flax(serialization: Any) -> None:
    serialization.register_serialization_state(
        Quantized,
        lambda pair: {"data": pair.data, "scale": pair.scale},
        lambda target, state: pack(state["data"], state["scale"], target.format, target.block),
    )


_REGISTRATIONS = {"torch": _register_with_torch, "jax": _register_with_jax, "flax.serialization": _register_with_flax}


class _LoaderThatRegisters:
    """Stands in for a module's loader until the module is run."""

    def __init__(self, spec: ModuleSpec, register: _Registration) -> None:
        self.spec, self.register = spec, register
        self.loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self.spec.loader = self.loader
        self.loader.exec_module(module)
        self.register(module)


class _Watcher:
    """A finder that leaves the finding to the others, and calls `register` once the named module has been run."""

    def __init__(self, name: str, register: _Registration) -> None:
        self.name, self.register, self.is_searching = name, register, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name or self.is_searching or name in sys.modules:
            return None
        self.is_searching = True  # Python holds its import lock around a finder.
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None and spec.origin is not None:  # A mere folder of that name has no origin.
            loader: Any = _LoaderThatRegisters(spec, self.register)
            spec.loader = loader
        return spec


@functools.cache
def register_with_frameworks() -> None:
    for name, register in _REGISTRATIONS.items():
        if getattr(sys.modules.get(name), "__file__", None) is not None:
            register(importlib.import_module(name))  # This waits if another thread is still importing it.
        else:
            sys.meta_path.insert(0, _Watcher(name, register))
