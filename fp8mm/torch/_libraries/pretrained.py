"""Makes the models of other libraries save their FP8 layers so that those libraries load them rightly.

A transformers model becomes a compressed-tensors checkpoint. Any other is saved as floats.
"""

import copy
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp8mm.torch._formats.configurations import WIDENED_KEY, Description, Scheme, describe
from fp8mm.torch._formats.scales import AMAX_LIMIT_KEY, INPUT_KEYS, PASSED_OVER, ROWS, WHOLE, Grid, read_grid
from fp8mm.torch._layers.experts import Experts, may_be_experts
from fp8mm.torch._layers.frozen import FrozenModule
from fp8mm.torch._libraries.folders import holds_quantized, staged
from fp8mm.torch._ops.functions import quantize

# Here a model keeps the scales that its checkpoint had for an FP8 attention cache, and that cache's scheme.
CACHE_SCALES = "_fp8mm_cache_scales"


def save_as_floats(method: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
    """These libraries build float layers when they load, and would take FP8 codes for the weights."""
    if not isinstance(model, nn.Module) or not (modules := _fp8_modules(model)):
        return method(model, *arguments, **options)
    state = model.state_dict()
    if lost := [key for name in modules for ending in INPUT_KEYS if (key := f"{name}.{ending}") in state]:
        raise ValueError(f"{type(model).__name__} would load without {lost[0]}. Save the model's state_dict() instead.")
    return method(_in_floats(model, state), *arguments, **options)


def save_pretrained(method: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
    """Without this, transformers would later take the saved FP8 codes for floats, and drop their scales."""
    modules, quantizer = _fp8_modules(model), getattr(model, "hf_quantizer", None)
    call = inspect.signature(method).bind(model, *arguments, **options)
    given, folder = call.arguments.get("state_dict"), Path(call.arguments["save_directory"])
    if given is not None and quantizer is None:
        _check_codes_have_layers(given, modules)
    if not modules:
        # The FP8 layers may be gone, or the configuration may come from another model.
        _forget_format(model.config)
        # Over an FP8 model, a save that fails midway would leave codes that the new configuration takes for floats.
        if quantizer is not None or not holds_quantized(folder):
            return method(model, *arguments, **options)
    elif quantizer is not None:
        raise ValueError(
            f"The model has FP8 layers, but {type(quantizer).__name__} loaded it, and a checkpoint has only one "
            "format. Save its state_dict() instead."
        )
    elif getattr(model, "_hf_peft_config_loaded", False):  # Of such a model, only the adapter is saved.
        call.arguments["state_dict"] = _with_float_head(model, given)
    else:
        export = _Export(model, model.state_dict() if given is None else given)
        call.arguments.update(self=export.skeleton, state_dict=export.state)
    with staged(folder) as staging:
        call.arguments["save_directory"] = str(staging)
        return method(*call.args, **call.kwargs)


def save_adapter(method: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
    if _fp8_modules(model):
        options["state_dict"] = _with_float_head(model, options.get("state_dict"))
    return method(model, *arguments, **options)


def _with_float_head(model: Any, given: dict[str, Tensor] | None) -> dict[str, Tensor]:
    """peft saves a head that was adapted or resized, and a float base model would take its codes for the weight."""
    state = dict(model.state_dict() if given is None else given)
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    for prefix, module in _fp8_modules(model).items():
        if head is not None and module in head.modules() and _is_fp8(state.get(key := f"{prefix}.weight")):
            weight: Any = module.weight
            state[key] = _grid(key, module, state).combine(torch.mul, state[key], weight.dtype)
            for name in "weight_scale", *INPUT_KEYS:
                state.pop(f"{prefix}.{name}", None)
    return state


def _forget_format(config: Any) -> None:
    """The parts of a model share their configurations with it, and each may have been saved by itself."""
    vars(config).pop(WIDENED_KEY, None)
    if isinstance(vars(config).get("quantization_config"), Description):
        del config.quantization_config
    for part in filter(None, (getattr(config, name, None) for name in getattr(config, "sub_configs", ()))):
        _forget_format(part)


def _fp8_modules(model: nn.Module) -> dict[str, FrozenModule]:
    return {name: each for name, each in model.named_modules(remove_duplicate=False) if isinstance(each, FrozenModule)}


def _weight_keys(prefix: str, module: FrozenModule) -> list[str]:
    for name in module.weight_names:
        module._quantized(name)  # This refuses a layer that was loaded by half.
    return [f"{prefix}.{name}" for name in module.weight_names]


def _check_codes_have_layers(state: dict[str, Any], modules: dict[str, FrozenModule]) -> None:
    for key, tensor in state.items():
        if _is_fp8(tensor) and (key.rpartition(".")[0] in modules) != (f"{key}_scale" in state):
            lack = "its layer is not in FP8 here" if f"{key}_scale" in state else f"not {key}_scale"
            raise ValueError(f"state_dict holds the FP8 codes of {key}, but {lack}.")


def _is_fp8(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype == torch.float8_e4m3fn


def _grid(key: str, module: FrozenModule, state: dict[str, Tensor]) -> Grid:
    block, advice = module.block or ROWS, f"since its layer has block={module.block}."
    blocks = [block] if module.block else [ROWS, WHOLE]
    return read_grid(f"{key}_scale", state[f"{key}_scale"], state[key].shape, blocks, advice).by(block)


def _in_floats(module: nn.Module | None, state: dict[str, Tensor] | None, prefix: str = "") -> Any:
    """Returns a shallow copy with float parameters where the FP8 layers are. Without a state they are meta."""
    if module is None:
        return None
    if isinstance(module, FrozenModule):
        result = nn.Module()
        result._parameters.update(module._parameters)
        for key in _weight_keys(prefix[:-1], module):
            view = getattr(module, key.removeprefix(prefix))
            floats = torch.empty(view.shape, dtype=view.dtype, device="meta")
            if state is not None:
                floats = _grid(key, module, state).combine(torch.mul, state[key].cpu(), floats.dtype)
            floats = floats.mT.contiguous() if module._was_transposed else floats
            result.register_parameter(key.removeprefix(prefix), nn.Parameter(floats, requires_grad=False))
        return result
    result = object.__new__(type(module))
    children = {name: _in_floats(each, state, f"{prefix}{name}.") for name, each in module._modules.items()}
    vars(result).update(vars(module), _modules=children)
    return result


class _Export:
    """Brings a state dict into the checkpoint's layout, and describes it in the model's configuration."""

    def __init__(self, model: Any, state: dict[str, Tensor]) -> None:
        import transformers

        self._model, self._modules = model, _fp8_modules(model)
        # transformers looks up parameters' shapes as it renames and splits them, so it saves a model that has them.
        self.skeleton = _in_floats(model, None)
        vars(self.skeleton).pop("hf_device_map", None)
        self.state = {key: _fetched(model, key, tensor) for key, tensor in state.items()}
        self._renames = not transformers.__version__.startswith("4.")  # That version keeps the model's names.
        self._converters = list(self._reverse_converters()) if self._renames else []
        self._schemes: dict[str, Scheme] = {}
        self._widened: dict[str, dict[str, Any]] = {}
        ties = getattr(model, "all_tied_weights_keys", {})
        holds = self._format_holds(ties)
        for prefix, module in self._modules.items():
            keys = _weight_keys(prefix, module)
            if any(key in self.state and not _is_fp8(self.state[key]) for key in keys):  # The given state has floats.
                self._widen(prefix, module, keys, is_recorded=False)
            elif holds(prefix, module):
                self._keep(prefix, module, keys)
            else:
                self._widen(prefix, module, keys, is_recorded=True)
        self._record(unties=any(name.rpartition(".")[0] in self._schemes for name in ties))

    def _reverse_converters(self) -> Iterator[Any]:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        transforms = get_model_conversion_mapping(self._model, add_legacy=False)
        return (each.reverse_transform() for each in transforms if isinstance(each, WeightConverter))

    def _converter(self, key: str) -> Any:
        return next((each for each in self._converters if each.rename_source_key(key)[1] is not None), None)

    def _format_holds(self, ties: dict[str, str]) -> Callable[[str, FrozenModule], bool]:
        from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

        # For this format, transformers rebuilds some modules, such as Llama 4's experts, with weights of other names.
        is_rebuilt = any(type(each).__name__ in MODULES_TO_PATCH_FOR_QUANTIZATION for each in self._model.modules())
        # The configuration can undo only all ties at once. A weight that has to stay tied cannot be FP8.
        has_one_tie = len(ties) == 1 and next(iter(ties.values())).rpartition(".")[0] not in self._modules
        tied = set() if has_one_tie else {*ties, *ties.values()}

        def holds(prefix: str, module: FrozenModule) -> bool:
            # The format has only linear layers, so it holds the experts that transformers stores one by one.
            expected = {"SplitModulelist"} if isinstance(module, Experts) else {"Identity"}
            for key in _weight_keys(prefix, module):
                converter = self._converter(key)
                kinds = {type(each).__name__ for each in converter.operations} if converter else {"Identity"}
                if key in tied or kinds - {"Chunk"} != expected:
                    return False
            # vLLM takes only floats for the gate of a shared expert, which has one output.
            return not is_rebuilt and not module._was_transposed and getattr(module, "out_features", None) != 1

        return holds

    def _keep(self, prefix: str, module: FrozenModule, keys: list[str]) -> None:
        # The gate and the up projection are saved apart, so no block may hold rows of both.
        straddles = isinstance(module, Experts) and module.gated and module.intermediate_size % 128
        block = (1, 128) if module.block and straddles else module.block
        self._schemes[prefix] = block, f"{prefix}.input_scale" in self.state
        if (limit := f"{prefix}.{AMAX_LIMIT_KEY}") in self.state:
            self.state[limit + PASSED_OVER] = self.state.pop(limit)
        for key in filter(self.state.__contains__, keys):
            scale = _grid(key, module, self.state).by(block or ROWS).values
            del self.state[f"{key}_scale"]
            self.state |= self._split(key, self.state.pop(key))
            for name, part in self._split(key, scale).items():  # Splitting drops every axis of length 1.
                self.state[f"{name}_scale"] = part.reshape(-1, scale.shape[-1]).contiguous()

    def _split(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Returns a stack of experts, or of their scales, under the names of the single experts' weights."""
        if (converter := copy.deepcopy(self._converter(name))) is None:
            return {name: tensor}
        key, pattern = converter.rename_source_key(name)
        converter.add_tensor(key, name, pattern, tensor)
        return dict(converter.convert(key, model=self.skeleton, config=self._model.config))

    def _widen(self, prefix: str, module: FrozenModule, keys: list[str], is_recorded: bool) -> None:
        """Saves a layer as floats, with a record from which fp8mm finds the same codes and scales again."""
        record: dict[str, Any] = {"block": module.block}
        for name in INPUT_KEYS:
            if (key := f"{prefix}.{name}") in self.state:
                record[name] = float(value := self.state.pop(key))
                if self._converter(keys[0]) is None:  # This is for load_state_dict. A converter would merge it.
                    self.state[key + PASSED_OVER] = value
        for key in keys:
            if not _is_fp8(self.state.get(key)):
                continue
            grid = _grid(key, module, self.state)
            floats = grid.combine(torch.mul, self.state[key], self._model.dtype)
            # Floats give back the scales that fp8mm found for them, but not those that another program chose.
            if not torch.equal(quantize(floats, block=module.block).scale, self.state.pop(f"{key}_scale")):
                # The name has only numbers, since transformers would rewrite any part of a layer's name.
                extra = record[key.rpartition(".")[2]] = f"fp8mm_{len(self._widened)}_{keys.index(key)}"
                self.state[extra + PASSED_OVER] = grid.values.clone()
            self.state[key] = (floats.mT if module._was_transposed else floats).contiguous().cpu()
        if is_recorded:
            self._widened[prefix.removeprefix(f"{self._model.base_model_prefix}.")] = record

    def _record(self, unties: bool) -> None:
        model, body = self._model, self._model.base_model_prefix
        members: dict[Scheme | None, list[str]] = defaultdict(list)
        for prefix, module in self.skeleton.named_modules(remove_duplicate=False):
            for key, weight in module.named_parameters(prefix, recurse=False):
                is_layer = may_be_experts(module) or (key.endswith(".weight") and not isinstance(module, nn.Embedding))
                if is_layer and weight.ndim > 1:
                    members[self._schemes.get(prefix)].append(key)
        # A layer has another name if only the body is loaded, and a model without a head may be loaded with one.
        ignore = []
        for name in self._layer_names(members.pop(None, [])):
            ignore += [_pattern(body, name)] if "*" in name else [name, name.removeprefix(f"{body}.")]
        is_uniform = len(members) == 1 and model.base_model is not model
        targets = {
            scheme: ["Linear"] if is_uniform else [_pattern(body, name) for name in self._layer_names(keys)]
            for scheme, keys in members.items()
            if scheme is not None
        }
        cache_scales, cache_scheme = vars(model.base_model).get(CACHE_SCALES, ({}, None))
        self.state |= {
            key if model.base_model is model else f"{body}.{key}": each for key, each in cache_scales.items()
        }
        _forget_format(model.config)
        for config in model.config, model.config.get_text_config(decoder=True):
            vars(config).pop("quantization_config", None)
            if unties:
                config.tie_word_embeddings = False
        if self._widened:
            setattr(model.config, WIDENED_KEY, self._widened)
        if targets:
            description = model.config.quantization_config = describe(targets, list(dict.fromkeys(ignore)))
            description |= {"kv_cache_scheme": cache_scheme} if cache_scheme else {}
            # Otherwise transformers decompresses in the model's forward, before which `generate` runs the encoder.
            # It can do so for only one kind of scale.
            description |= {"dequantize": True} if model.config.is_encoder_decoder and len(targets) == 1 else {}

    def _layer_names(self, keys: Iterable[str]) -> list[str]:
        """Returns the layers of these weights, by the model's names and the checkpoint's. A star stands for experts."""
        weights = {key: torch.empty_like(self.skeleton.get_parameter(key), device="meta") for key in keys}
        names = [re.sub(r"\.\w+$", "" if key.endswith(".weight") else ".*", key) for key in weights]
        if self._renames:
            from transformers.core_model_loading import revert_weight_conversion

            for key in sorted(revert_weight_conversion(self.skeleton, dict(weights)).keys() - weights.keys()):
                names.append(re.sub(r"(?<=\.experts\.)(\d+\..*|\w+)$", "*", key).removesuffix(".weight"))
        return list(dict.fromkeys(names))


def _fetched(model: nn.Module, key: str, tensor: Tensor) -> Tensor:
    if hasattr(tensor, "device_mesh"):
        raise ValueError(f"{key} is sharded. Save the model before sharding it, or with torch.distributed.checkpoint.")
    if not isinstance(tensor, Tensor) or not tensor.is_meta:
        return tensor
    from transformers.integrations.accelerate import load_offloaded_parameter

    offloaded: Tensor = load_offloaded_parameter(model, key)
    return offloaded


def _pattern(body: str, name: str) -> str:
    """Matches a name with or without the prefix of the model's body. A star stands for the layers of single experts."""
    rest = re.escape(name.removeprefix(f"{body}.")).replace(re.escape("*"), ".*")
    return rf"re:({re.escape(body)}\.)?{rest}$"
