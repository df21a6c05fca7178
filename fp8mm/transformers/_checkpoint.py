"""Finds which of a model's weights a checkpoint holds, and the scales of those that it holds in FP8.

This reads no weight, so a checkpoint that cannot be loaded is refused at once.
"""

import re
from dataclasses import dataclass, field
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from torch import Tensor, nn

from fp8mm.torch._formats import scales
from fp8mm.torch._formats.configurations import Format
from fp8mm.torch._formats.scales import AMAX_LIMIT_KEY, PASSED_OVER, ROWS, WHOLE, Grid
from fp8mm.torch._layers.experts import may_be_experts
from fp8mm.transformers._routes import Route, Router

# These belong to an FP8 attention cache or to a quantized output, and both stay in floats here.
_CACHE_SCALE = re.compile(r"\.([qkv]|kv|prob|output)_scale$")
_BYTES = "I8", "U8", "torch.int8", "torch.uint8"


@dataclass
class Weight:
    """One of the model's tensors, as the checkpoint has it. A tensor that is stored in floats has no grid."""

    # transformers asks about a group of tensors that are split from one by the name of the first.
    leader: str
    grid: Grid | None = None
    inputs: dict[str, float] = field(default_factory=dict)


class Checkpoint:
    """`weights` has the model's names. `taken` has the checkpoint's, for what transformers must not load."""

    def __init__(self, model: Any, files: list[str], format: Format | None, key_mapping: dict[str, str] | None) -> None:
        self._model, self._format, self.router = model, format, Router(model, key_mapping)
        stored = _open_all(files)
        self._tensors = {key.removesuffix(PASSED_OVER): tensor for key, tensor in stored.items()}
        self._by_name = {self._in_body(self.router.renamed(key)): key for key in self._tensors}
        # transformers widens FP8 tensors that are plain values: vectors, and the matrices of a model that was cast.
        self._fp8_keys = {key for key, tensor in self._tensors.items() if _is_fp8(key, tensor) and self._shape(key)[1:]}
        if format is None and self._fp8_keys and self._was_cast():
            self._fp8_keys = set()
        if format is None and self._fp8_keys:
            raise ValueError(
                f"{min(self._fp8_keys)} is FP8, but the checkpoint has no quantization_config to say how it is scaled."
            )
        if format is not None and not self._fp8_keys:
            raise ValueError(
                f"The checkpoint's quant_method is {format.method!r}, but it holds no FP8 weight. Save it "
                "compressed, or remove its quantization_config to have it quantized on the way."
            )
        self.weights: dict[str, Weight] = {}
        self.taken = self._tensors.keys() - stored.keys()
        self.cache_scales: dict[str, Tensor] = {}
        self._companions = {key: self._find_companions(key, self.router.renamed(key)) for key in self._fp8_keys}
        for route in self.router.routes(self._fp8_keys):
            self._companions.setdefault(route.name, self._find_companions(route.name, route.name))
        shapes = {self._shape(each["scale"]) for each in self._companions.values() if "scale" in each}
        self._is_by_tensor = shapes <= {(), (1,)}
        self._homeless: list[str] = []
        integers: list[str] = []
        for route in self.router.routes(self._tensors.keys() - self.taken):
            if route.name in self.router.targets:
                self._add(route)
                if self.router.targets[route.name].is_floating_point():
                    integers += [key for key in route.patterns if _dtype(self._tensors[key]) in _BYTES]
            else:
                self._homeless += route.patterns
        for key in self._homeless:
            self._take_or_refuse(key)
        if integers:
            raise ValueError(f"{integers[0]} holds integers; fp8mm loads only floats and e4m3fn weights.")

    def read_extra(self, name: str) -> Tensor | None:
        """Returns a tensor that fp8mm saved for a layer in floats. Other programs drop it when they save again."""
        return next((self._read(key) for key in self.taken if key.endswith(name)), None)

    def _was_cast(self) -> bool:
        """Scaling brings a matrix's largest code near 448."""
        has_scales = any(
            each in self._tensors for key in self._fp8_keys for each in scales.companion_keys(key)["scale"]
        )
        return not has_scales and bool(self._read(min(self._fp8_keys)).float().abs().max() < 64)

    def _in_body(self, name: str) -> str:
        return name.removeprefix(f"{self._model.base_model_prefix}.")

    def _read(self, key: str) -> Tensor:
        tensor: Tensor = self._tensors[key][...].clone()
        return tensor

    def _shape(self, key: str) -> tuple[int, ...]:
        tensor = self._tensors[key]
        return tuple(tensor.shape if isinstance(tensor, Tensor) else tensor.get_shape())

    def _find_companions(self, key: str, name: str) -> dict[str, str]:
        """Returns the keys of the tensors that go with a weight, by role. A renaming may have reached only one side."""
        found = {}
        for (role, keys), names in zip(
            scales.companion_keys(key).items(), scales.companion_keys(name).values(), strict=True
        ):
            candidates = sorted({*keys, *(self._by_name.get(self._in_body(each), "") for each in names)})
            present = [each for each in candidates if each in self._tensors]
            self.taken.update(present)
            if role == "zero_point":
                for each in present:
                    scales.check_zero_point(each, self._read(each))
            elif only := scales.one_key(present):
                found[role] = only
        return found

    def _take_or_refuse(self, key: str) -> None:
        """The model has no place for this tensor. Dropping it must not change what a weight means."""
        layer, _, ending = key.rpartition(".")
        weight = f"{layer}.weight"
        if ending in scales.INPUT_KEYS:  # Its layer is in floats.
            self.taken.add(key)
        elif _CACHE_SCALE.search(key):
            self.taken.add(key)
            self.cache_scales[self._in_body(self.router.renamed(key))] = self._read(key)
        elif weight in self._fp8_keys and re.search("scale|g_idx", ending):
            raise ValueError(f"{weight} comes with {ending}, which fp8mm cannot apply.")
        elif self._format is not None and re.search(r"(\.weight|_proj)(_weight)?_scale(_inv)?$", key):
            raise ValueError(f"{key} is a scale, but its weight is missing or is not FP8; fp8mm loads only e4m3fn.")
        elif self._format is not None and ending == "scale" and weight in self._tensors and self._shape(weight)[1:]:
            raise ValueError(f"{weight} has a scale, but is not FP8; fp8mm loads only e4m3fn weights.")

    def _add(self, route: Route) -> None:
        floats = [key for key in route.patterns if key not in self._fp8_keys]
        if floats and len(floats) < len(route.patterns):
            raise ValueError(f"{floats[0]} is not FP8, unlike other parts of {route.name}; all must be alike.")
        route.check_numbers()
        shapes = self._check_shapes(route)
        if floats:
            self.weights |= {name: Weight(route.name) for name in shapes}
            return
        assert self._format is not None
        companions = [self._companions[key] for key in route.patterns]
        if "scale" in companions[0] or "scale" not in self._companions[route.name]:
            stored = {key: self._read_grid(key, self._shape(key), route) for key in route.patterns}
            grids = route.convert_grids(stored, shapes)
        else:  # transformers 5.27 saves experts one by one, but their scales as one stack.
            grids = {route.name: self._read_grid(route.name, shapes[route.name], route)}
        inputs = {AMAX_LIMIT_KEY: self._format.amax_limit} if self._format.amax_limit else {}
        is_static = any(group.is_static for group in self._format.groups_of([*route.patterns, route.name][-2:]))
        for role in scales.INPUT_KEYS if is_static else [AMAX_LIMIT_KEY]:
            # Parts that are merged share one input, and the largest of their scales clips nothing that another keeps.
            if keys := [each[role] for each in companions if role in each]:
                inputs[role] = max(self._read_input_scale(key) for key in keys)
        self.weights |= {name: Weight(route.name, grid, inputs) for name, grid in grids.items()}

    def _read_input_scale(self, key: str) -> float:
        values = self._read(key).float()
        scales.check_input_scale(key, largest := values.max() if values.numel() else torch.tensor(torch.nan))
        return float(largest)

    def _check_shapes(self, route: Route) -> dict[str, tuple[int, ...]]:
        """transformers compares no shapes when it loads through a quantizer."""
        try:
            results = route.convert({key: torch.empty(self._shape(key), device="meta") for key in route.patterns})
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"The checkpoint's parts of {route.name} do not fit each other: {error}") from error
        shapes = {name: tuple(each.shape) for name, each in results.items() if name in self.router.targets}
        for name, shape in shapes.items():
            if shape != (expected := tuple(self.router.targets[name].shape)):
                raise ValueError(
                    f"{name} has shape {shape} in the checkpoint, and {expected} in the model. fp8mm does not support "
                    "ignore_mismatched_sizes; replace that layer after loading."
                )
        return shapes

    def _read_grid(self, key: str, shape: tuple[int, ...], route: Route) -> Grid:
        assert self._format is not None
        if (scale_key := self._companions[key].get("scale")) is None:
            raise ValueError(f"{key} is FP8, but the checkpoint has neither {key}_scale nor {key}_scale_inv.")
        scale, module = self._read(scale_key), self._model.get_submodule(route.name.rpartition(".")[0])
        if key.endswith("qkv_proj.weight") and scale.shape == (3,):  # Each part of the fused layer has one.
            config = self._model.config.get_text_config()
            queries = config.num_attention_heads
            heads = torch.tensor([queries, *[getattr(config, "num_key_value_heads", None) or queries] * 2])
            scale = scale.repeat_interleave(heads * shape[0] // heads.sum())
            return scales.read_grid(scale_key, scale, shape, [ROWS], "by the numbers of heads.")
        flips = (hasattr(module, "nf") or getattr(module, "is_transposed", False)) != route.transposes(shape)
        blocks = [group.block for group in self._format.groups_of([key, route.name])]
        # A configuration's blocks may be a default, and are not an embedding's. Among grids, a single scale is damage.
        if len(scale.shape) < 2 and (
            self._is_by_tensor or not (isinstance(module, nn.Linear) or may_be_experts(module))
        ):
            blocks.append(WHOLE)
        return self._format.read_grid(scale_key, scale, shape, blocks, flips)

    def check_nothing_is_missing(self) -> None:
        """transformers would give random values to what is missing. Only another class has new parts, such as heads."""
        model = self._model
        ties = model.all_tied_weights_keys
        present = {ties.get(name, name) for name in self.weights}
        is_saved_class = type(model).__name__ in (model.config.architectures or ())
        body = "" if model.base_model is model else f"{model.base_model_prefix}."
        for name in self.router.targets:
            is_optional = any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ())
            layer = name.rpartition(".")[0]
            is_embedding = isinstance(model.get_submodule(layer), nn.Embedding)
            is_shared = name.startswith(body) and (is_embedding or re.search(r"\.\d+\.", name))
            if ties.get(name, name) not in present and (is_saved_class or is_shared) and not is_optional:
                near = [key for key in self._homeless if self.router.renamed(key).startswith(f"{layer}.")]
                raise ValueError(f"The checkpoint has {near[0] if near else 'nothing'} where the model has {name}.")


def _open_all(files: list[str]) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for file in files:
        for key, tensor in _open(file).items():
            first = tensors.setdefault(key, tensor)
            if first is not tensor and not torch.equal(first[...].float(), tensor[...].float()):
                raise ValueError(f"{key} has one value in {file}, and another in an earlier shard.")
    return tensors


def _open(file: str) -> dict[str, Any]:
    """Returns a file's tensors unread. Indexing one with `...` reads it."""
    if not file.endswith(".safetensors"):
        return dict(torch.load(file, map_location="cpu", mmap=is_zipfile(file), weights_only=True))
    reader: Any = safe_open(file, framework="pt")
    return {key: reader.get_slice(key) for key in reader.keys()}  # noqa: SIM118


def _dtype(tensor: Any) -> str:
    return str(tensor.dtype if isinstance(tensor, Tensor) else tensor.get_dtype())


def _is_fp8(key: str, tensor: Any) -> bool:
    dtype = _dtype(tensor)
    if not dtype.startswith(("F8_", "torch.float8")) or "e8m0" in dtype.lower() or key.endswith("zero_point"):
        return False
    if dtype not in ("F8_E4M3", "torch.float8_e4m3fn"):
        raise ValueError(f"{key} has dtype {dtype}; fp8mm loads only e4m3fn weights.")
    return True
