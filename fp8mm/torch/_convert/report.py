"""What `convert` says that it did."""

import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from torch import nn

_LARGE = 0.01  # Matrices that differ only by their layer's number count together against this share of a model.
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


class FloatMatrix(NamedTuple):
    name: str
    nbytes: int
    reason: str


@dataclass(frozen=True)
class Conversion:
    """Names the layers that `convert` swapped, and says why it left each of the others.

    The bytes are those of all the parameters and buffers. `left` has each parameter of two axes or more that remains.
    """

    converted: list[str]
    skipped: dict[str, str]
    bytes_before: int = field(default=0, compare=False)
    bytes_after: int = field(default=0, compare=False)
    left: tuple[FloatMatrix, ...] = field(default=(), compare=False)

    def __str__(self) -> str:
        lines = [f"Converted {len(self.converted)} of {len(self.converted) + len(self.skipped)} linear layers to FP8."]
        if self.bytes_before:
            lines[0] += f" The model went from {_size(self.bytes_before)} to {_size(self.bytes_after)}."
        sizes = Counter({(_pattern(name), reason): 0 for name, reason in self.skipped.items()})
        layers = set(sizes)
        for name, nbytes, reason in self.left:
            owner = name.rpartition(".")[0]
            sizes[_pattern(owner if owner in self.skipped else name), reason] += nbytes
        for (name, reason), nbytes in sizes.most_common():
            if (name, reason) in layers or nbytes >= _LARGE * self.bytes_after:
                lines.append(f"  left {name}{f' ({_size(nbytes)})' if nbytes else ''}: {reason}")
        return "\n".join(lines)


def bytes_of(model: nn.Module) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in chain(model.parameters(), model.buffers()))


def float_matrices(model: nn.Module, reasons: dict[str, str]) -> tuple[FloatMatrix, ...]:
    """`reasons` is by the name of a module."""
    matrices = []
    for name, parameter in model.named_parameters():
        if parameter.dim() >= 2 and not name.endswith("bias"):
            owner = name.rpartition(".")[0]
            reason = reasons.get(owner) or _reason_by_kind(model.get_submodule(owner))
            matrices.append(FloatMatrix(name, parameter.numel() * parameter.itemsize, reason))
    return tuple(matrices)


def _reason_by_kind(owner: nn.Module) -> str:
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag):
        return "an embedding is looked up, not multiplied"
    if isinstance(owner, _CONVOLUTIONS):
        return "fp8mm has no convolution"
    return f"{type(owner).__name__} uses it directly; to convert a product, call fp8mm.torch.linear there"


def _pattern(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def _size(nbytes: int) -> str:
    for unit, size in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes} bytes"
