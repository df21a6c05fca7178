"""Teaches other libraries about FP8 layers, from the moment that a program makes its first one.

A layer cannot see the model that holds it, and a library's hooks belong to the model. So a few methods are wrapped in
their classes. For a model without FP8 layers, each wrapper only calls the method.
"""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import nn

from fp8mm.torch._layers.frozen import FrozenModule
from fp8mm.torch._layers.weight import may_be_data
from fp8mm.torch._libraries import adapters, big_models, data_parallel, parameter_adapters, pretrained

_METHODS = (
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained", pretrained.save_pretrained),
    ("peft.peft_model", "PeftModel", "save_pretrained", pretrained.save_adapter),
    ("peft.tuners.tuners_utils", "BaseTuner", "inject_adapter", parameter_adapters.inject_adapter),
    ("peft.tuners.lora.layer", "ParamWrapper", "forward", parameter_adapters.forward),
    ("diffusers.models.modeling_utils", "ModelMixin", "save_pretrained", pretrained.save_as_floats),
    ("huggingface_hub.hub_mixin", "ModelHubMixin", "save_pretrained", pretrained.save_as_floats),
    ("sentence_transformers", "SentenceTransformer", "save", pretrained.save_as_floats),
    ("sentence_transformers", "CrossEncoder", "save", pretrained.save_as_floats),
    ("sentence_transformers", "SparseEncoder", "save", pretrained.save_as_floats),
    ("sentence_transformers", "MultiVectorEncoder", "save", pretrained.save_as_floats),
    ("accelerate.utils", "modeling", "load_state_dict", big_models.load_state_dict),
)


def integrate() -> None:
    """Imports nothing. A library that is imported later is seen when it builds a module."""
    _hook_pytorch()
    for module, owner, name, wrapper in _METHODS:
        if (cls := getattr(sys.modules.get(module), owner, None)) is not None:
            _wrap(cls, name, wrapper)


@cache
def _hook_pytorch() -> torch.library.Library:
    """The cache keeps the library alive. Only calls with subclasses of Tensor, or under a mode, have its key."""
    nn.modules.module.register_module_module_registration_hook(_on_registration)
    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    library.impl("_has_compatible_shallow_copy_type", may_be_data, "PythonTLSSnapshot")  # type: ignore[no-untyped-call]
    return library


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    # The compiler traces this when a model slices its list of layers.
    if not torch.compiler.is_compiling() and child is not None:
        integrate()
        adapters.on_registration(parent, name, child)
        data_parallel.on_registration(parent, name, child)


@cache
def _wrap(cls: type, name: str, wrapper: Callable[..., Any]) -> None:
    method = getattr(cls, name)

    @wraps(method)
    def wrapped(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        return wrapper(method, self, *arguments, **options)

    setattr(cls, name, wrapped)


FrozenModule.integrations.append(integrate)
