"""Follows a checkpoint's keys through the renamings, merges and splits by which transformers loads them."""

import copy
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    Interleave,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from fp8mm.torch._formats.scales import Grid, common_block
from fp8mm.torch._layers.experts import may_be_experts


@dataclass
class Route:
    """Stored tensors that make one or more of the model's, of which `name` is the first."""

    model: Any
    name: str
    converter: Any
    # Each key comes with the converter's pattern that it matches.
    patterns: dict[str, str] = field(default_factory=dict)

    def convert(self, tensors: dict[str, Tensor], operations: list[Any] | None = None) -> dict[str, Tensor]:
        if self.converter is None or operations == []:
            return {self.name: tensors[next(iter(self.patterns))]}
        converter = copy.deepcopy(self.converter)
        converter.operations = operations or converter.operations
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.name, key, pattern, tensors[key])
        return dict(converter.convert(self.name, model=self.model, config=self.model.config))

    def check_numbers(self) -> None:
        """transformers stacks experts in the order of their keys, whatever their numbers are."""
        for pattern in {each for each in self.patterns.values() if each and "*" in each}:
            for index, key in enumerate(key for key, each in self.patterns.items() if each == pattern):
                if re.findall(r"[._](\d+)(?=\.)", key)[-1:] != [str(index)]:
                    raise ValueError(f"The checkpoint has {key} where part {index} of {self.name} should be.")

    def transposes(self, shape: tuple[int, ...]) -> bool:
        """Says whether the last step swaps the last two axes of a stored tensor of this shape."""
        last = self.converter and self.converter.operations[-1]
        if not isinstance(last, Transpose):
            return False
        target = self.model.get_parameter(self.name)
        is_last_two = {last.dim0 % target.ndim, last.dim1 % target.ndim} == {target.ndim - 2, target.ndim - 1}
        return is_last_two and not (last.check_dims and shape == target.shape)

    def convert_grids(self, grids: dict[str, Grid], shapes: dict[str, tuple[int, ...]]) -> dict[str, Grid]:
        """Moves scales as their weights move. `shapes` are the results'."""
        first = next(iter(grids.values()))
        operations = [] if self.converter is None else self.converter.operations
        transposes = self.transposes(first.shape)
        if transposes or (len(operations) == 1 and getattr(operations[0], "check_dims", False)):
            operations = operations[:-1]
        if not operations:
            return {self.name: first.transposed if transposes else first}
        # Most operations move whole rows. Any other may move single elements, so each then needs its own scale.
        ndim, block = len(shapes[self.name]), common_block(grid.block for grid in grids.values())
        by_rows = all(getattr(each, "dim", -1) % ndim != ndim - 1 for each in operations)
        fine = 1, block[1] if by_rows else 1
        result = {}
        for name, values in self.convert(
            {key: grid.by(fine).values for key, grid in grids.items()}, operations
        ).items():
            *stack, rows, columns = shapes[name]
            grid = Grid(values, fine, (*stack, columns, rows) if transposes else shapes[name])
            grid = next(grid.by(each) for each in (block, (1, block[1]), fine) if grid.fits(each))
            result[name] = grid.transposed if transposes else grid
        return result


class Router:
    """`added` has converters for experts that are stored one by one, if the model has none of its own."""

    def __init__(self, model: Any, key_mapping: dict[str, str] | None) -> None:
        transforms = get_model_conversion_mapping(model, key_mapping)
        self._model, self.targets = model, model.state_dict()
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        is_stacking = any(isinstance(each.operations[0], MergeModulelist) for each in self._converters)
        experts = None if is_stacking else next(filter(may_be_experts, model.modules()), None)
        self.added = [] if experts is None else _stacking_converters(experts)
        self._converters += self.added

    def renamed(self, key: str) -> str:
        return str(rename_source_key(key, self._renamings, [])[0])

    def routes(self, keys: set[str]) -> list[Route]:
        by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}
        prefix = self._model.base_model_prefix
        routes: dict[str, Route] = {}
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self.targets)
            if name not in self.targets and key in self.targets:
                name, pattern = key, None
            routes.setdefault(name, Route(self._model, name, by_pattern.get(pattern))).patterns[key] = pattern
        return list(routes.values())


def _stacking_converters(experts: torch.nn.Module) -> list[Any]:
    """llm-compressor writes each expert as three linear layers, however the model keeps them."""
    converters = []
    for name, parameter in experts.named_parameters(recurse=False):
        stack, kind = name.removesuffix("_bias"), "bias" if name.endswith("_bias") else "weight"
        parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        operations = [MergeModulelist(dim=0), *([Concatenate(dim=1)] if len(parts) == 2 else [])]
        if len(parts) == 2 and not getattr(experts, "is_concatenated", True):
            operations.append(Interleave(dim=1, inverse=True))
        if parameter.ndim == 3 and getattr(experts, "is_transposed", False):
            operations.append(Transpose(1, 2))
        converters.append(
            WeightConverter([f".experts.*.{part}.{kind}" for part in parts], f".experts.{name}", operations)
        )
    return converters
