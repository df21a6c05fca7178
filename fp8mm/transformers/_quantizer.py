"""The hooks by which transformers builds FP8 layers on the meta device, and then fills them one weight at a time."""

import re
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightRenaming
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fp8mm._ops.quantized import pack
from fp8mm.torch import Linear, convert, dequantize, quantize
from fp8mm.torch._convert.fusion import fuse
from fp8mm.torch._convert.swap import _matcher, _names_by_layer
from fp8mm.torch._layers.frozen import FrozenModule, zero_weight
from fp8mm.torch._libraries.pretrained import fp8_weights, record_format
from fp8mm.transformers._checkpoint import Checkpoint, Weight
from fp8mm.transformers._formats import Format

_METHOD = "fp8mm"
_IGNORED_KEY = "fp8mm_scale_read_already"


@register_quantization_config(_METHOD)
class Options(QuantizationConfigMixin):  # type: ignore[misc]
    """The arguments of `from_pretrained`, on their way to the quantizer. `format` is None for floats."""

    def __init__(
        self,
        format: Format | None,
        skip: Any,
        block: tuple[int, int] | None,
        for_layers: dict[str, Any],
        key_mapping: dict[str, str] | None,
    ) -> None:
        self.quant_method = _METHOD
        self.format, self.skip, self.block = format, skip, block
        self.for_layers, self.key_mapping = for_layers, key_mapping

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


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
        with torch.device("cpu"):  # The default device is meta here.
            checkpoint = Checkpoint(model, checkpoint_files, options.format, options.key_mapping)
            self._weights, self._scale_keys = checkpoint.weights, checkpoint.scale_keys
            self._convert(model)
        self._fp8 = {name: (module, attribute) for name, module, attribute in fp8_weights(model)}
        scaled = {name for name, weight in self._weights.items() if weight.scale is not None}
        if widened := sorted(scaled - self._fp8.keys()):
            warnings.warn(
                f"{len(widened)} of the checkpoint's {len(scaled)} FP8 weights are loaded as floats, since skip names "
                f"their layers or fp8mm.torch.convert leaves them: {', '.join(widened[:3])}.",
                stacklevel=1,
            )
        self._placed = {self._weights[name].leader for name in scaled | self._fp8.keys()} | self._fp8.keys()
        self._placed |= {f"{name}_scale" for name in self._fp8}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), _IGNORED_KEY}

    def _convert(self, model: Any) -> None:
        """Each layer gets the kind of scale that the checkpoint has for it."""
        options = self.quantization_config
        aliases = _names_by_layer(model)
        is_skipped = _matcher(options.skip, aliases)
        # transformers ties weights only after loading, so convert cannot see yet which are shared.
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        blocks: dict[str, tuple[int, int] | None] = {}
        for names in aliases:
            layer = model.get_submodule(names[0])
            matrices = [name for name, _ in layer.named_parameters(names[0]) if not name.endswith("bias")]
            # A layer that the checkpoint lacks is a new head, which has yet to be trained.
            if any(name in tied or name not in self._weights for name in matrices):
                continue
            if any(is_skipped(name, layer) for name in names):
                continue
            if options.format is None:
                blocks |= dict.fromkeys(names, options.block)
            elif all(self._weights[name].scale is not None for name in matrices):
                blocks |= dict.fromkeys(names, self._common_block(matrices))
        for block in set(blocks.values()):
            skip = partial(_is_not_among, {name for name, each in blocks.items() if each == block})
            convert(model, skip, scope="all", block=block, **options.for_layers)

    def _common_block(self, names: list[str]) -> tuple[int, int] | None:
        """The two weights of an experts module share a kind of scale, and 1x128 blocks can stand for any kind."""
        scales = {name: scale for name in names if (scale := self._weights[name].scale) is not None}
        blocks = {scale.block for scale in scales.values()}
        if len(blocks) == 1:
            return blocks.pop()
        for name, scale in scales.items():
            self._weights[name] = replace(self._weights[name], scale=scale.by_groups(self._weights[name].shape))
        return 1, 128

    def update_weight_conversions(self, conversions: list[Any], *_model: Any) -> list[Any]:
        """Renames the checkpoint's scales out of the way, since the model's own patterns would match them too."""
        endings = sorted({re.escape(key.rpartition(".")[2]) for key in self._scale_keys})
        return [*(WeightRenaming(rf"^.*\.{ending}$", _IGNORED_KEY) for ending in endings), *conversions]

    def param_needs_quantization(self, _model: Any, name: str, **_others: Any) -> bool:
        return name in self._placed

    def param_element_size(self, _model: Any, name: str, tensor: Tensor) -> int:
        return 1 if name in self._fp8 else tensor.element_size()

    def get_quantize_ops(self) -> Any:
        return _Place(self)

    def place(self, model: Any, name: str, value: Tensor) -> dict[str, Tensor]:
        """Returns what the model keeps for one tensor of the checkpoint."""
        if name.removesuffix("_scale") in self._fp8 and name not in self._fp8:
            return {}  # A scale comes with its weight.
        weight = self._weights[name]
        module = self._fp8[name][0] if name in self._fp8 else None
        if module is None and weight.scale is None:
            return {name: value}
        value = value.mT if weight.is_transposed else value
        if value.shape != weight.shape:
            raise ValueError(f"{name} has shape {tuple(value.shape)} in the checkpoint, and {weight.shape} here.")
        if weight.scale is None:
            assert module is not None
            data, scale = quantize(value, block=module.block)
        else:
            # Codes that transformers has widened are still exact.
            data, scale = zero_weight(value.shape, value.device).copy_(value), weight.scale.values.to(value.device)
        if module is not None:
            return {name: data, f"{name}_scale": scale} | _input_scaling(name, module, weight, value.device)
        assert weight.scale is not None
        floats = dequantize(pack(data, scale, "e4m3", weight.scale.block))
        floats = floats.mT if weight.is_transposed else floats
        return {name: floats.to(model.get_parameter_or_buffer(name).dtype).contiguous()}

    def _process_model_after_weight_loading(self, model: Any, **_others: Any) -> None:
        self.validate_environment(device_map=getattr(model, "hf_device_map", None))
        for name, (module, _) in self._fp8.items():
            module.requires_grad_(False)  # transformers has made the biases trainable.
            for key, bias in module.named_parameters(name.rpartition(".")[0]):
                if key not in self._weights:  # transformers initializes only the kinds of module that it knows.
                    bias.zero_()
        fuse(model)  # The weights of layers that share an input were loaded apart.
        self.remove_quantization_config(model)  # The model is now like any other that convert was given.
        record_format(model)


def _is_not_among(names: set[str], name: str, _layer: nn.Module) -> bool:
    return name not in names


def _input_scaling(name: str, module: FrozenModule, weight: Weight, device: torch.device) -> dict[str, Tensor]:
    """Experts, and layers with block scales, always find their input's scales themselves."""
    if not isinstance(module, Linear):
        return {}
    if weight.input_scale is None or module.block is not None:
        module.amax_limit = weight.amax_limit
        return {}
    module.input_scale = weight.input_scale.to(device)  # transformers loads nothing into a buffer that is None.
    return {f"{name.removesuffix('weight')}input_scale": module.input_scale}


class _Place(ConversionOps):  # type: ignore[misc]
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def convert(self, tensors: dict[str, Any], *, model: nn.Module, **_others: Any) -> dict[str, Tensor]:
        placed: dict[str, Tensor] = {}
        for name, value in tensors.items():
            placed |= self._loader.place(model, name, value[0] if isinstance(value, list) else value)
        return placed
