"""The hooks by which transformers hands over each weight as it loads a model.

The model stays as transformers built it, since its converters look up the float parameters. A layer is swapped for an
FP8 one as soon as all of its weights have come.
"""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightRenaming
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.utils.quantization_config import QuantizationConfigMixin

from fp8mm.torch import Linear, quantize
from fp8mm.torch._convert.swap import choose, finish, install, replacement
from fp8mm.torch._formats.configurations import Description, Format
from fp8mm.torch._formats.scales import AMAX_LIMIT_KEY, PASSED_OVER, ROWS, Grid, exact_block, read_grid
from fp8mm.torch._layers.frozen import FrozenModule, parse_block, zero_weight
from fp8mm.torch._layers.weight import E4M3
from fp8mm.torch._libraries.pretrained import CACHE_SCALES
from fp8mm.transformers._checkpoint import Checkpoint

_METHOD = "fp8mm"
_IGNORED_KEY = "fp8mm_read_already"


@register_quantization_config(_METHOD)
@dataclass(kw_only=True)
class Options(QuantizationConfigMixin):  # type: ignore[misc]
    """The arguments of `from_pretrained`, on their way to the quantizer. `format` is None for floats."""

    format: Format | None
    widened: dict[str, dict[str, Any]]
    skip: Any
    scope: str
    block: tuple[int, int] | None
    for_layers: dict[str, Any]
    key_mapping: dict[str, str] | None
    quant_method: str = _METHOD

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@dataclass
class _Swap:
    """An FP8 layer on the meta device, and its entries that have come so far."""

    names: list[str]
    layer: FrozenModule
    record: dict[str, Any]
    entries: dict[str, Tensor] = field(default_factory=dict)


@register_quantizer(_METHOD)
class Loader(HfQuantizer):  # type: ignore[misc]
    """transformers takes every checkpoint for an unquantized one, so it passes each weight through `place` in turn."""

    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *_arguments: Any, device_map: Any = None, **_others: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError(
                'device_map puts layers on "disk", which fp8mm does not support. Put them on a GPU or on "cpu"; under '
                '"auto", raise max_memory.'
            )

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: list[str], **_others: Any) -> None:
        options = self.quantization_config
        for name, module in list(model.named_modules()):  # compressed-tensors has Llama 4's experts as linear layers.
            patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__)
            if patch and options.format and options.format.method in patch["quantization_methods"]:
                install(model, [name], patch["module_name"](model.config.get_text_config()))
        self._swaps: dict[str, _Swap] = {}
        self._damage: list[str] = []
        with torch.device("cpu"):  # The default device is meta here.
            self._checkpoint = Checkpoint(model, checkpoint_files, options.format, options.key_mapping)
            self._weights = self._checkpoint.weights
            if options.format or options.widened:
                self._checkpoint.check_nothing_is_missing()
            for names in choose(model, options.skip, options.scope)[0]:
                self._plan(model, names)
        scaled = {name: weight.grid for name, weight in self._weights.items() if weight.grid is not None}
        if options.block and scaled and all(exact_block([grid]) for grid in scaled.values()):
            raise ValueError(f"block is {options.block}, but this checkpoint has its scales already. Leave it out.")
        if widened := sorted(scaled.keys() - self._swaps.keys()):
            warnings.warn(
                f"{len(widened)} of the checkpoint's {len(scaled)} FP8 weights are loaded as floats, such as "
                f"{widened[0]}. Either skip, scope or fp8mm.torch.convert leaves their layers, or no kernel takes "
                "their scales, in which case block=(128, 128) would quantize them again.",
                stacklevel=1,
            )
        self._placed = {self._weights[name].leader for name in [*scaled, *self._swaps]}
        for name in scaled.keys() & self._swaps.keys():  # transformers casts a weight to its parameter's type.
            model.get_parameter(name).data = model.get_parameter(name).data.to(E4M3)
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), _IGNORED_KEY}

    def _plan(self, model: Any, names: list[str]) -> None:
        """Gives a layer the kind of scale that the checkpoint has for it, or leaves it in floats."""
        options, layer, ties = self.quantization_config, model.get_submodule(names[0]), model.all_tied_weights_keys
        keys = [key for key, _ in layer.named_parameters(names[0]) if not key.endswith("bias")]
        # A layer that the checkpoint lacks is a new head. transformers ties weights only after loading.
        if any(key not in self._weights or key in ties.values() for key in keys):
            return
        record = options.widened.get(names[0].removeprefix(f"{model.base_model_prefix}."), {})
        grids = [grid for key in keys if (grid := self._weights[key].grid)]
        block = parse_block(record["block"]) if record else options.block
        fp8 = replacement(layer, block, **options.for_layers)
        if len(grids) == len(keys):
            exact: Any = exact_block([grid.transposed if fp8._was_transposed else grid for grid in grids])
            if exact is not None:
                fp8 = replacement(layer, None if exact == ROWS else exact, **options.for_layers)
            elif block is None:
                return
        elif not record and (options.format or options.widened or any(key in ties for key in keys)):
            return
        for key in keys:
            ties.pop(key, None)
        self._swaps |= dict.fromkeys(keys, _Swap(names, fp8, record))

    def update_weight_conversions(self, conversions: list[Any], *_model: Any) -> list[Any]:
        return [_Ignoring(self._checkpoint.taken), *conversions, *self._checkpoint.router.added]

    def param_needs_quantization(self, _model: Any, name: str, **_others: Any) -> bool:
        return name in self._placed

    def param_element_size(self, _model: Any, name: str, tensor: Tensor) -> int:
        return 1 if name in self._swaps else tensor.element_size()

    def get_quantize_ops(self) -> Any:
        return _Place(self)

    def place(self, model: Any, name: str, value: Tensor) -> dict[str, Tensor]:
        """Returns the float parameter for one tensor of the checkpoint, or nothing if an FP8 layer has taken it."""
        grid, swap = self._weights[name].grid, self._swaps.get(name)
        if grid is not None and _is_damaged(value := value.to(E4M3), grid):  # Codes that were widened are still exact.
            self._damage.append(name)  # transformers would swallow an exception here.
        if swap is None:
            dtype = model.get_parameter_or_buffer(name).dtype
            return {name: value if grid is None else grid.combine(torch.mul, value, dtype)}
        layer, attribute = swap.layer, name.rpartition(".")[2]
        block = layer.block or ROWS
        if layer._was_transposed:
            value, grid = value.mT, grid and grid.transposed
        if attribute in swap.record and (scale := self._checkpoint.read_extra(swap.record[attribute])) is not None:
            grid = read_grid(swap.record[attribute], scale, value.shape, [block], f"since it belongs to {name}.")
            value = grid.combine(lambda floats, scales: (floats / scales).where(scales != 0, 0), value, E4M3)
        if grid is not None and grid.fits(block):
            data, scale = zero_weight(value.shape, value.device).copy_(value), grid.by(block).values.to(value.device)
        else:
            floats = value if grid is None else grid.combine(torch.mul, value, torch.float32)
            data, scale = quantize(floats, block=layer.block)
        swap.entries |= {attribute: data, f"{attribute}_scale": scale.contiguous()}
        if all(each in swap.entries for each in layer.weight_names):
            self._swap_in(model, swap, self._weights[name].inputs | swap.record, value.device)
        return {}

    def _swap_in(self, model: Any, swap: _Swap, inputs: dict[str, Any], device: torch.device) -> None:
        # Experts and block-scaled layers find their input's scales themselves. A fixed scale leaves nothing to cap.
        key = "input_scale" if "input_scale" in inputs and swap.layer.block is None else AMAX_LIMIT_KEY
        if key in inputs and isinstance(swap.layer, Linear):
            swap.entries[key] = torch.tensor([inputs[key]], dtype=torch.float32, device=device)
        floats = model.get_submodule(swap.names[0])
        for name, _ in list(swap.layer.named_parameters()):  # A bias may have come already.
            swap.layer.register_parameter(name, floats.get_parameter(name))
        swap.layer.load_state_dict(swap.entries, strict=False, assign=True)
        swap.entries.clear()
        vars(swap.layer)["_is_hf_initialized"] = True
        install(model, swap.names, swap.layer)

    def _process_model_after_weight_loading(self, model: Any, **_others: Any) -> None:
        if self._damage:
            raise ValueError(f"{self._damage[0]} is damaged: it has NaN, or values whose scale is zero.")
        self.validate_environment(device_map=getattr(model, "hf_device_map", None))
        for swap in self._swaps.values():
            swap.layer.requires_grad_(False)  # transformers has made the biases trainable.
            for key, bias in swap.layer.named_parameters(swap.names[0]):
                if key not in self._weights:
                    bias.zero_()
        options = self.quantization_config
        finish(model, options.scope)
        self.remove_quantization_config(model)  # The model is now like any other that convert was given.
        vars(model).pop("_weight_conversions", None)  # save_pretrained would reverse the added converters too.
        settings = options.format.settings if options.format else {}
        # Other formats' schemes would make the loaders of compressed-tensors look for scales under other names.
        scheme = settings.get("kv_cache_scheme") if settings.get("quant_method") == "compressed-tensors" else None
        vars(model.base_model)[CACHE_SCALES] = self._checkpoint.cache_scales, scheme
        if "quant_method" in settings:
            model.config.quantization_config = Description(settings)


def _is_damaged(codes: Tensor, grid: Grid) -> bool:
    has_nan = ((codes.view(torch.uint8) & 0x7F) == 0x7F).any()
    is_lost = (
        not grid.values.all() and grid.combine(lambda each, scale: (each != 0) & (scale == 0), codes, torch.bool).any()
    )
    return bool(has_nan or is_lost)


class _Ignoring(WeightRenaming):  # type: ignore[misc]
    """Renames the scales out of the way, since the model's own patterns would match them too."""

    def __init__(self, keys: set[str]) -> None:
        super().__init__(_IGNORED_KEY, _IGNORED_KEY)
        self._keys = keys

    def rename_source_key(self, key: str) -> tuple[str, str | None]:
        return (_IGNORED_KEY, _IGNORED_KEY) if key.removesuffix(PASSED_OVER) in self._keys else (key, None)


class _Place(ConversionOps):  # type: ignore[misc]
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def convert(self, tensors: dict[str, Any], *, model: nn.Module, missing_keys: set[str], **_others: Any) -> Any:
        placed: dict[str, Tensor] = {}
        for name, value in tensors.items():
            placed |= self._loader.place(model, name, value[0] if isinstance(value, list) else value)
            missing_keys.discard(name)
        return placed
