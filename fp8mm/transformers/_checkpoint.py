"""Finds which of a model's weights a checkpoint holds, and the scales of those that it holds in FP8.

transformers renames, merges and splits weights as it loads them. Here their scales take the same route, before any
weight is read, so that a checkpoint which cannot be loaded is refused at once.
"""

import copy
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from fp8mm.torch._convert.recognize import experts_form, may_be_linear
from fp8mm.torch._formats.checkpoints import AMAX_LIMIT_KEY
from fp8mm.torch._layers.experts import may_be_experts
from fp8mm.transformers._formats import Format
from fp8mm.transformers._scales import Scale, fit, spread

# These follow the weight's own key. The last is for a stack of experts, whose key does not end in "weight".
_SCALE_SUFFIXES = "_scale", "_scale_inv", "_weight_scale"
_INPUT_SCALE_NAMES = "input_scale", "activation_scale"
# These belong to an FP8 attention cache or to a quantized output, and both stay in floats here.
_UNUSED_SCALE = re.compile(r"\.([qkv]|kv|prob|output)_scale$")


@dataclass
class Weight:
    """One of the model's tensors, as the checkpoint has it. A tensor that is stored in floats has no scale."""

    # transformers asks about a group of tensors that are split from one by the name of the first.
    leader: str
    # This is [..., N, K]. Conv1D and some experts keep the last two axes the other way round.
    shape: tuple[int, ...]
    is_transposed: bool
    scale: Scale | None = None
    input_scale: Tensor | None = None
    amax_limit: float | None = None


class Checkpoint:
    """`weights` has the model's names. `scale_keys` has the checkpoint's, for what transformers must not load."""

    def __init__(self, model: Any, files: list[str], format: Format | None, key_mapping: dict[str, str] | None) -> None:
        self._model, self._format = model, format
        self._tensors = {key: tensor for file in files for key, tensor in _open(file).items()}
        self._targets = model.state_dict()
        self._transposed = {
            name
            for prefix, module in model.named_modules(remove_duplicate=False)
            if _is_transposed(module)
            for name, _ in module.named_parameters(prefix)
            if not name.endswith("bias")
        }
        self.weights: dict[str, Weight] = {}
        self.scale_keys: set[str] = set()
        self._stacked_scales: dict[str, str] = {}

        fp8_keys = {key for key, tensor in self._tensors.items() if _is_fp8(key, tensor)}
        self._check_format(fp8_keys)
        self._companions = {key: self._find_companions(key) for key in sorted(fp8_keys)}
        if format is not None:
            self._check_no_scale_is_left()
            self.scale_keys |= {key for key in self._tensors if _UNUSED_SCALE.search(key)}
        homeless = []
        for (name, converter), sources in self._group(get_model_conversion_mapping(model, key_mapping)).items():
            if name in self._targets:
                self._add(name, converter, sources)
            elif format is not None:
                homeless.append(name)
        self._check_nothing_is_lost(homeless)

    def _check_format(self, fp8_keys: set[str]) -> None:
        if self._format is None and fp8_keys:
            raise ValueError(
                f"{min(fp8_keys)} is FP8, but the checkpoint has no quantization_config to say how it is scaled."
            )
        if self._format is not None and not fp8_keys:
            raise ValueError(
                f"The checkpoint's quant_method is {self._format.method!r}, but it holds no FP8 weight. Save it "
                "compressed, or remove its quantization_config to have it quantized on the way."
            )

    def _check_no_scale_is_left(self) -> None:
        """A weight of another type would be read as floats, without its scale."""
        for key in sorted(self._tensors.keys() - self.scale_keys):
            layer, _, ending = key.rpartition(".")
            weight = f"{layer}.weight"
            # A norm may have a "scale" of its own.
            is_beside_matrix = ending == "scale" and weight in self._tensors and len(self._shape(weight)) > 1
            if ending in ("weight_scale", "weight_scale_inv") or is_beside_matrix:
                raise ValueError(f"{weight} has a scale, but is not FP8; fp8mm loads only e4m3fn weights.")

    def _find_companions(self, key: str) -> dict[str, str]:
        """Returns the keys of the tensors that go with an FP8 weight, by their role."""
        stem = key.removesuffix("weight") if key.endswith(".weight") else f"{key}_"
        candidates = {
            "scale": [*(key + suffix for suffix in _SCALE_SUFFIXES), f"{stem}scale"],
            "input_scale": [stem + name for name in _INPUT_SCALE_NAMES],
            "amax_limit": [stem + AMAX_LIMIT_KEY],
            "weight_zero_point": [f"{key}_zero_point"],
            "input_zero_point": [f"{stem}input_zero_point"],
        }
        found = {role: name for role, names in candidates.items() for name in names[::-1] if name in self._tensors}
        for role, name in found.items():
            if role.endswith("zero_point") and self._read(name).any():
                raise ValueError(f"{name} is not zero; fp8mm loads only symmetric quantization.")
        self.scale_keys.update(found.values())
        return found

    def _group(self, transforms: list[Any]) -> dict[tuple[str, Any], dict[str, str]]:
        """Maps a name in the model, with its converter, to the keys that it is made of and the patterns they match."""
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        prefix = self._model.base_model_prefix
        groups: dict[tuple[str, Any], dict[str, str]] = defaultdict(dict)
        for key in sorted(self._tensors.keys() - self.scale_keys, key=dot_natural_key):
            if self._format is not None and key.endswith("_proj_scale_inv"):
                # transformers 5.27 saves experts one by one, but their scales as one stack.
                name, _ = rename_source_key(key.removesuffix("_scale_inv"), renamings, [], prefix, self._targets)
                self._stacked_scales[name] = key
                self.scale_keys.add(key)
                continue
            name, pattern = rename_source_key(key, renamings, converters, prefix, self._targets)
            if name not in self._targets and key in self._targets:
                name, pattern = key, None
            groups[name, by_pattern.get(pattern)][key] = pattern
        return groups

    def _add(self, name: str, converter: Any, sources: dict[str, str]) -> None:
        floats = [key for key in sources if key not in self._companions]
        # transformers compares no shapes when it loads through a quantizer.
        if floats and converter is None and (shape := self._shape(floats[0])) != self._targets[name].shape:
            raise ValueError(
                f"{name} has shape {shape} in the checkpoint, and {tuple(self._targets[name].shape)} in the model. "
                "fp8mm does not support ignore_mismatched_sizes; replace that layer after loading."
            )
        if len(floats) == len(sources):
            if name in self._stacked_scales:
                raise ValueError(f"{name} has a scale, but is not FP8; fp8mm loads only e4m3fn weights.")
            patterns = [name] if converter is None else converter.target_patterns
            targets = {name.replace(patterns[0], pattern) for pattern in patterns} & self._targets.keys()
            self.weights |= {target: self._describe(target, name) for target in targets}
            return
        if floats:
            raise ValueError(f"{name} is made of FP8 tensors and of {floats[0]}, which is not FP8; all must be alike.")
        converted = self._convert_scales(name, converter, sources)
        assert self._format is not None
        if sum(math.prod(self._shape(key)) for key in sources) != sum(
            self._targets[each].numel() for each in converted
        ):
            raise ValueError(f"The checkpoint's {name} does not have the size of the model's.")
        input_scale, limit = self._largest(sources, "input_scale"), self._largest(sources, "amax_limit")
        for target, scale in converted.items():
            weight = self.weights[target] = self._describe(target, name)
            weight.scale = fit(
                target, scale.mT if weight.is_transposed else scale, weight.shape, self._format.has_blocks
            )
            weight.input_scale = input_scale
            weight.amax_limit = self._format.amax_limit if limit is None else float(limit)

    def _convert_scales(self, name: str, converter: Any, sources: dict[str, str]) -> dict[str, Tensor]:
        """Returns the spread scales of each of the model's weights that are made of these sources."""
        # Stacking moves whole rows. Any other conversion may move single elements, so each then needs its own scale.
        operations = [] if converter is None else converter.operations
        by_rows = all(type(operation) in (Concatenate, MergeModulelist) for operation in operations)
        by_rows &= name not in self._transposed
        if key := self._stacked_scales.get(name):
            return {name: spread(key, self._read_scale(key), self._targets[name].shape, by_rows)}
        scales = {key: self._spread_scale(key, by_rows) for key in sources}
        if converter is None:
            return {name: scales.popitem()[1]}
        converter = copy.deepcopy(converter)
        for key, pattern in sources.items():
            converter.add_tensor(name, key, pattern, scales.pop(key))
        return dict(converter.convert(name, model=self._model, config=self._model.config))

    def _describe(self, name: str, leader: str) -> Weight:
        tensor, is_transposed = self._targets[name], name in self._transposed
        return Weight(leader, tuple((tensor.mT if is_transposed else tensor).shape), is_transposed)

    def _read_scale(self, key: str) -> Tensor:
        scale: Tensor = self._tensors[key][...]
        scale = (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).to(torch.float32, copy=True)
        if not scale.isfinite().all():
            raise ValueError(f"{key} is not finite.")
        return scale

    def _spread_scale(self, key: str, by_rows: bool) -> Tensor:
        if (scale_key := self._companions[key].get("scale")) is None:
            raise ValueError(f"{key} is FP8, but the checkpoint has neither {key}_scale nor {key}_scale_inv.")
        shape, scale = self._shape(key), self._read_scale(scale_key)
        if len(shape) == 2 and scale.ndim == 1 and (parts := self._fused_rows(key, shape[0], len(scale))):
            scale = scale.repeat_interleave(torch.tensor(parts))
        return spread(scale_key, scale, shape, by_rows)

    def _shape(self, key: str) -> tuple[int, ...]:
        tensor = self._tensors[key]
        return tuple(tensor.shape if isinstance(tensor, Tensor) else tensor.get_shape())

    def _fused_rows(self, key: str, rows: int, count: int) -> list[int] | None:
        """Returns the rows in each part of a fused layer that has one scale for each part."""
        if count == 2 and key.endswith("gate_up_proj.weight"):
            return [rows // 2] * 2
        if count == 3 and key.endswith("qkv_proj.weight"):
            config = self._model.config.get_text_config()
            queries = config.num_attention_heads
            heads = [queries, *[getattr(config, "num_key_value_heads", None) or queries] * 2]
            return [rows * part // sum(heads) for part in heads]
        return None

    def _largest(self, sources: dict[str, str], role: str) -> Tensor | None:
        """Parts that are merged share one input, and the largest of their scales clips nothing that another keeps."""
        keys = [self._companions[key][role] for key in sources if role in self._companions[key]]
        if not keys:
            return None
        largest = torch.stack([self._read(key).max() for key in keys]).max().reshape(1)
        if not (largest > 0 and largest.isfinite() and largest.reciprocal().isfinite()):
            raise ValueError(f"{keys[0]} is {largest.item()}; it and its reciprocal must be positive and finite.")
        return largest

    def _read(self, key: str) -> Tensor:
        tensor: Tensor = self._tensors[key][...]
        return tensor.float()

    def _check_nothing_is_lost(self, homeless: list[str]) -> None:
        """transformers would give random values to a module whose weights are stored under names it does not know."""
        for name in self._targets.keys() - self.weights.keys():
            module = name.rpartition(".")[0]
            if self._targets[name].ndim > 1 and (keys := [key for key in homeless if key.startswith(f"{module}.")]):
                raise ValueError(f"The checkpoint has {keys[0]} where the model has {name}; fp8mm cannot map the two.")


def _is_transposed(module: nn.Module) -> bool:
    if may_be_experts(module):
        return (form := experts_form(module)) is not None and form.is_transposed
    return may_be_linear(module) and not isinstance(module, nn.Linear)


def _open(file: str) -> dict[str, Any]:
    """Returns a file's tensors unread. Indexing one with `...` reads it."""
    if not file.endswith(".safetensors"):
        return dict(torch.load(file, map_location="cpu", mmap=is_zipfile(file), weights_only=True))
    reader: Any = safe_open(file, framework="pt")
    return {key: reader.get_slice(key) for key in reader.keys()}  # noqa: SIM118


def _is_fp8(key: str, tensor: Any) -> bool:
    dtype = str(tensor.dtype) if isinstance(tensor, Tensor) else tensor.get_dtype()
    if not dtype.startswith(("F8_", "torch.float8")) or "e8m0" in dtype.lower() or key.endswith("zero_point"):
        return False
    if dtype not in ("F8_E4M3", "torch.float8_e4m3fn"):
        raise ValueError(f"{key} has dtype {dtype}; fp8mm loads only e4m3fn weights.")
    return True
