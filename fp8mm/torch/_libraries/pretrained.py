"""Makes a transformers model with FP8 layers save itself as a compressed-tensors checkpoint."""

import copy
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from fp8mm._ops.quantized import pack
from fp8mm.torch._formats.checkpoints import AMAX_LIMIT_KEY
from fp8mm.torch._layers.experts import Experts, may_be_experts
from fp8mm.torch._layers.linear import Linear
from fp8mm.torch._ops.functions import dequantize

# A layer's block, and whether its input has a fixed scale.
_Scheme: TypeAlias = tuple[tuple[int, int] | None, bool]
_FLOAT8 = {"type": "float", "num_bits": 8, "symmetric": True}


class _Description(dict[str, Any]):
    """A quantization_config that was written here, and so may be taken back."""


def save_pretrained(method: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
    """Without this, transformers would later take the saved FP8 codes for floats, and drop their scales."""
    if not any(fp8_weights(model)):
        # The FP8 layers may be gone, or the configuration may come from another model.
        if isinstance(getattr(model.config, "quantization_config", None), _Description):
            _set_format(model.config, None)
        return method(model, *arguments, **options)
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError(
            f"The model has FP8 layers, but {type(model.hf_quantizer).__name__} loaded it, and a checkpoint has only "
            "one format. Save its state_dict() instead."
        )
    call = inspect.signature(method).bind(model, *arguments, **options)
    given = call.arguments.get("state_dict")
    call.arguments["state_dict"] = _export(model, dict(model.state_dict() if given is None else given))
    return method(*call.args, **call.kwargs)


def record_format(model: Any) -> None:
    """Describes the model in its configuration, as it would be saved now."""
    state = model.state_dict()
    _record(model, _Layout(model, state), state)


def fp8_weights(model: nn.Module) -> Iterator[tuple[str, Linear | Experts, str]]:
    """Yields each FP8 weight's name in the model, its module, and its name there."""
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Linear | Experts):
            for attribute in module.weight_names if isinstance(module, Experts) else ["weight"]:
                yield f"{name}.{attribute}", module, attribute


def _export(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Describes the state dict in the model's configuration, and returns it in the checkpoint's layout."""
    layout = _Layout(model, state)
    has_one_limit = _record(model, layout, state)
    for name, module, _ in fp8_weights(model):
        prefix = name.rpartition(".")[0]
        if has_one_limit or prefix not in layout.schemes:
            state.pop(f"{prefix}.{AMAX_LIMIT_KEY}", None)
        if name not in state or not _is_fp8(state[name]):
            continue
        if f"{name}_scale" not in state:
            raise ValueError(f"state_dict holds the FP8 codes of {name}, but not {name}_scale. Add that.")
        data, scale = state.pop(name), state.pop(f"{name}_scale")
        if module.block is None:
            scale = scale.expand(*data.shape[:-1], 1)
        if prefix not in layout.schemes:
            state.pop(f"{prefix}.input_scale", None)
            floats = dequantize(pack(data.cpu(), scale.cpu(), "e4m3", module.block)).to(model.dtype)
            state[name] = floats.mT if _was_transposed(module) else floats
            continue
        if layout.schemes[prefix][0] != module.block:
            scale = scale.repeat_interleave(128, -2)[..., : data.shape[-2], :]
        state |= layout.split(name, data)
        for key, part in layout.split(name, scale).items():  # Splitting drops every axis of length 1.
            state[f"{key}_scale"] = part.reshape(-1, scale.shape[-1]).contiguous()
    return state


class _Layout:
    """Knows which modules of a state dict a compressed-tensors checkpoint can hold in FP8: `schemes` has those."""

    def __init__(self, model: Any, state: dict[str, Tensor]) -> None:
        import transformers
        from transformers.quantizers import base

        self._model, self._converters = model, []
        if not transformers.__version__.startswith("4."):  # That version stores every weight as the model has it.
            from transformers.conversion_mapping import get_model_conversion_mapping
            from transformers.core_model_loading import WeightConverter

            transforms = get_model_conversion_mapping(model, add_legacy=False)
            self._converters = [each.reverse_transform() for each in transforms if isinstance(each, WeightConverter)]
        self.schemes: dict[str, _Scheme] = {}
        self.unties = False
        # For this format, transformers rebuilds some modules, such as Llama 4's experts, with weights of other names.
        if any(type(module).__name__ in base.MODULES_TO_PATCH_FOR_QUANTIZATION for module in model.modules()):
            return
        ties = getattr(model, "all_tied_weights_keys", {})
        # The configuration can undo only all ties at once. A weight that has to stay tied cannot be FP8.
        has_one_tie = len(ties) == 1 and not {*ties.values()} & {name for name, *_ in fp8_weights(model)}
        floats = set() if has_one_tie else {name.rpartition(".")[0] for name in (*ties, *ties.values())}
        for name, module, _ in fp8_weights(model):
            prefix, match = name.rpartition(".")[0], self._match(name)
            if isinstance(module, Linear):
                fits = match is None
            else:  # The format holds each expert as linear layers of its own.
                kinds = {type(operation).__name__ for operation in match[0].operations} if match else set()
                fits = kinds - {"Chunk"} == {"SplitModulelist"}
            self.schemes[prefix] = _scheme(module, f"{prefix}.input_scale" in state)
            if not fits or _was_transposed(module) or (name in state and not _is_fp8(state[name])):
                floats.add(prefix)
        self.schemes = {name: scheme for name, scheme in self.schemes.items() if name not in floats}
        self.unties = any(name.rpartition(".")[0] in self.schemes for name in ties)

    def split(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Returns a stack of experts, or of their scales, under the names of the single experts' weights."""
        if (match := self._match(name)) is None:
            return {name: tensor}
        converter, key, pattern = copy.deepcopy(match[0]), *match[1:]
        converter.add_tensor(key, name, pattern, tensor)
        return dict(converter.convert(key, model=self._model, config=self._model.config))

    def _match(self, name: str) -> tuple[Any, str, str] | None:
        for converter in self._converters:
            key, pattern = converter.rename_source_key(name)
            if pattern is not None:
                return converter, key, pattern
        return None


def _is_fp8(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float8_e4m3fn


def _was_transposed(module: nn.Module) -> bool:
    return bool(vars(module).get("_was_transposed"))


def _scheme(module: Linear | Experts, is_static: bool) -> _Scheme:
    if isinstance(module, Linear):
        return module.block, is_static
    # The gate and the up projection are saved apart, so no block may hold rows of both.
    straddles = module.block == (128, 128) and module.gated and module.intermediate_size % 128
    return (1, 128) if straddles else module.block, False


def _record(model: Any, layout: _Layout, state: dict[str, Tensor]) -> bool:
    """Returns whether the configuration holds every layer's amax_limit, for which the format has no tensor."""
    floats, targets, limits = [], {}, set()
    body = model.base_model_prefix
    for name, module in model.named_modules(remove_duplicate=False):
        is_experts = isinstance(module, Experts) or may_be_experts(module)
        if name in layout.schemes:
            targets[_pattern(body, f"{name}.*" if is_experts else name)] = layout.schemes[name]
            limit = state.get(f"{name}.{AMAX_LIMIT_KEY}")
            limits |= set() if is_experts else {None if limit is None else float(limit)}
        elif is_experts:
            floats.append(_pattern(body, f"{name}.*"))
        elif isinstance(module, nn.Linear | Linear):  # The second name is the layer's if only the body is loaded.
            floats += dict.fromkeys([name, name.removeprefix(f"{body}.")])
    description = _describe(targets, floats, has_head=model.base_model is not model)
    if layout.unties:
        model.config.tie_word_embeddings = model.config.get_text_config(decoder=True).tie_word_embeddings = False
    if description and len(limits) == 1 and None not in limits:
        description["activation_scale_ub"] = next(iter(limits))
    _set_format(model.config, description)
    return len(limits) == 1


def _set_format(config: Any, description: dict[str, Any] | None) -> None:
    vars(config.get_text_config(decoder=True)).pop("quantization_config", None)
    vars(config).pop("quantization_config", None)
    if description is not None:
        config.quantization_config = _Description(description)


def _describe(schemes: dict[str, _Scheme], floats: list[str], has_head: bool) -> dict[str, Any] | None:
    """`floats` names the other linear layers. A model without a head may be loaded into one that has more of them."""
    groups = defaultdict(list)
    for pattern, scheme in schemes.items():
        groups[scheme].append(pattern)
    if not groups:
        return None
    is_uniform = has_head and len(groups) == 1
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{index}": {"targets": ["Linear"] if is_uniform else targets, **_describe_scheme(*scheme)}
            for index, (scheme, targets) in enumerate(groups.items())
        },
        "ignore": floats,
    }


def _describe_scheme(block: tuple[int, int] | None, is_static: bool) -> dict[str, Any]:
    by_groups = {"strategy": "group", "group_size": 128}
    weights: dict[str, Any] = {"strategy": "channel"}
    inputs: dict[str, Any] = {"strategy": "tensor" if is_static else "token"}
    if block is not None:
        weights = by_groups if block[0] == 1 else {"strategy": "block", "block_structure": list(block)}
        inputs = by_groups
    return {
        "weights": _FLOAT8 | weights | {"dynamic": False},
        "input_activations": _FLOAT8 | inputs | {"dynamic": not is_static},
    }


def _pattern(body: str, name: str) -> str:
    """Matches a name with or without the prefix of the model's body. A star stands for the layers of single experts."""
    rest = re.escape(name.removeprefix(f"{body}.")).replace(re.escape("*"), ".*")
    return rf"re:({re.escape(body)}\.)?{rest}$"
