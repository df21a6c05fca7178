"""Runs a module's forward on small weights, to see which operations it performs and which attributes it reads."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

# The tokens' magnitudes span this range, so that no two activations look alike.
_MAGNITUDES = 1e-2, 0.3, 1.0, 3.0, 1e2, 1e5
_FLOATING_TYPES = torch.float64, torch.float32, torch.bfloat16, torch.float16
_CASTS = {"dtype", "to", "type", "type_as", "float", "contiguous", "clone"}
_MODULE_MEMBERS = {*dir(nn.Module), *vars(nn.Module())}


@contextmanager
def probing() -> Iterator[None]:
    with torch.device("cpu"), torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64)


def tokens(width: int) -> Tensor:
    return random(len(_MAGNITUDES), width) * torch.tensor(_MAGNITUDES, dtype=torch.float64)[:, None]


def with_parameters(module: nn.Module, **parameters: Tensor | None) -> nn.Module:
    result = object.__new__(type(module))
    for name, value in vars(module).items():  # A probe must not add to the module's own lists.
        vars(result)[name] = copy.copy(value) if name[0] == "_" or type(value) is list else value
    vars(result)["_parameters"] = parameters
    return result


def agrees(probe: nn.Module, formula: Callable[..., Tensor], *inputs: Tensor) -> bool:
    """Says which formula a forward computes. Only its operations can say that it does so for every input."""
    try:
        expected = formula(*inputs)
        for probe.training in True, False:
            result = _forward(probe, *(each.clone() for each in inputs))
            tolerance = 1e-5 * expected.abs().amax(-1, keepdim=True)
            if (result.shape, result.dtype) != (expected.shape, expected.dtype):
                return False
            if not ((result - expected).abs() <= tolerance).all():
                return False
    except Exception:  # A forward that cannot take these arguments computes something else.
        return False
    return True


def operations(probe: nn.Module, *inputs: Tensor) -> Counter[str] | None:
    """Counts by name what the forward performs, less casts, or None if that depends on the floating type.

    It is None too if the forward keeps something on the module, which no shortcut would do.
    """
    names = Counter[str]()
    for training in True, False:
        runs = []
        for dtype in _FLOATING_TYPES:
            cast = {name: each if each is None else each.to(dtype) for name, each in probe._parameters.items()}
            typed, arguments = with_parameters(probe, **cast), [each.clone() for each in inputs]
            typed.training = training
            arguments = [each.to(dtype) if each.is_floating_point() else each for each in arguments]
            before = dict(vars(typed))
            try:
                with _Recorder() as recorder:
                    _forward(typed, *arguments)
            except Exception:
                return None
            if any(name not in before or value is not before[name] for name, value in vars(typed).items()):
                return None
            runs.append(recorder.calls)
        if any(run != runs[0] for run in runs):
            return None
        names |= Counter(name for name, _ in runs[0])
    return names


def attributes_read(probe: nn.Module, *inputs: Tensor, method: str = "") -> dict[tuple[str, str], Any]:
    """Returns the attributes that a method or else the forward reads, by a child's name or "", and their own."""
    reads: set[tuple[str, str]] = set()

    def watched(module: Any, path: str) -> nn.Module:
        def get(self: nn.Module, name: str) -> Any:
            reads.add((path, name))
            return object.__getattribute__(self, name)

        result = with_parameters(module, **module._parameters)
        result.__class__ = type(type(module).__name__, (type(module),), {"__getattribute__": get})
        return result

    whole = watched(probe, "")
    whole._modules.update({name: watched(child, name) for name, child in probe.named_children()})
    for whole.training in True, False:
        (getattr(whole, method) if method else partial(_forward, whole))(*(each.clone() for each in inputs))
    values = {}
    for path, name in sorted(reads):
        owner = probe.get_submodule(path)
        if name not in {*_MODULE_MEMBERS, *owner._modules, *owner._parameters}:
            values[path, name] = getattr(owner, name, None)
    return values


def _forward(probe: nn.Module, *inputs: Tensor) -> Any:
    """transformers wraps the forward of experts in a choice of kernels, which do not take float64."""
    forward = type(probe).forward
    return (inspect.unwrap(forward) if "is_concatenated" in vars(probe) else forward)(probe, *inputs)


class _Recorder(TorchFunctionMode):
    """Lists each call of PyTorch, and each attribute of a tensor that is read, with the numbers that it was given."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, list[Any]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (func.__self__.__name__ if func.__name__ == "__get__" else func.__name__).strip("_")
        if name not in _CASTS:
            self.calls.append((name, [each for each in tree_leaves((args, kwargs)) if isinstance(each, float | int)]))
        return func(*args, **kwargs or {})
