"""`from_pretrained`, which hands transformers a quantizer in place of the checkpoint's own."""

import copy
import json
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.integrations.peft import maybe_load_adapters
from transformers.utils import cached_file

from fp8mm._ops.options import check_linear_options
from fp8mm.torch._formats.configurations import WIDENED_KEY, Format, read_format
from fp8mm.torch._layers.frozen import parse_block
from fp8mm.transformers._quantizer import Options

_HUB_ARGUMENTS = "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"
# transformers would use these to choose another quantizer or to shard the layers, and would not find the scales.
_REFUSED_ARGUMENTS = "quantization_config", "gguf_file", "state_dict", "tp_plan", "tp_size", "distributed_config"


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    model_class: Any = AutoModelForCausalLM,
    *,
    skip: str | Iterable[str] | Callable[[str, nn.Module], bool] | None = None,
    scope: str = "all",
    block: Sequence[int] | None = None,
    accumulation: str = "accurate",
    fp8_backward: bool = False,
    **kwargs: Any,
) -> Any:
    """Loads a model into FP8 layers. An FP8 checkpoint keeps its codes and scales; any other is quantized on the way.

    skip: the layers to leave in floats, as in `fp8mm.torch.convert`. By default these are the ones that an FP8
        checkpoint holds in floats, or else "lm_head".
    block: (128, 128) or (1, 128), for the weights that are quantized on the way: those of an unquantized checkpoint,
        and FP8 ones whose scales no kernel takes, which otherwise become floats.
    scope, accumulation, fp8_backward: as in `fp8mm.torch.convert`.
    kwargs: the arguments of `model_class.from_pretrained`, such as `device_map` and `dtype`.
    """
    if scope not in ("linear", "all"):
        raise ValueError(f"scope is {scope!r}; it must be 'linear' or 'all'.")
    check_linear_options(None, accumulation)
    block = parse_block(block)
    for name in _REFUSED_ARGUMENTS:
        if kwargs.pop(name, None) is not None:
            raise TypeError(f"fp8mm.transformers.from_pretrained does not take {name}. Leave it out.")
    hub = {name: kwargs.pop(name) for name in _HUB_ARGUMENTS if name in kwargs}
    # A folder with a peft adapter names the model that it belongs to.
    base = maybe_load_adapters(name_or_folder, dict(hub), **kwargs.get("adapter_kwargs") or {})[1]
    # The class of a part, such as CLIP's text model, keeps only that part of config.json.
    whole = {} if kwargs.get("config") else PreTrainedConfig.get_config_dict(base, **hub)[0]
    config, kwargs = _read_config(base, model_class, hub, kwargs)
    format, widened = _take_format(base, config, whole, hub), vars(config).pop(WIDENED_KEY, {})
    if format is None and block is not None:
        widened = {}
    if skip is None:
        skip = () if format or widened else ("lm_head",)
    elif isinstance(skip, Iterable) and not isinstance(skip, str):
        skip = tuple(skip)  # transformers copies the options, which a generator does not allow.
    for_layers = {"accumulation": accumulation, "fp8_backward": fp8_backward}
    options = Options(
        format=format,
        widened=widened,
        skip=skip,
        scope=scope,
        block=block,
        for_layers=for_layers,
        key_mapping=kwargs.get("key_mapping"),
    )
    # FP8 weights are buffers, which accelerate would otherwise keep on the GPU whatever the device_map says.
    kwargs.setdefault("offload_buffers", True)
    return model_class.from_pretrained(name_or_folder, config=config, quantization_config=options, **hub, **kwargs)


def _read_config(
    name_or_folder: str | os.PathLike[str], model_class: Any, hub: dict[str, Any], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Returns a configuration of our own, and the arguments that were not overrides of its fields."""
    config = kwargs.pop("config", None)
    if isinstance(config, PreTrainedConfig):
        return copy.deepcopy(config), kwargs
    dtypes = {name: kwargs.pop(name) for name in ("dtype", "torch_dtype") if name in kwargs}
    code = {name: kwargs[name] for name in ("trust_remote_code", "code_revision") if name in kwargs}
    config_class = getattr(model_class, "config_class", None) or AutoConfig
    config, unused = config_class.from_pretrained(config or name_or_folder, return_unused_kwargs=True, **hub, **kwargs)
    return config, {name: value for name, value in kwargs.items() if name in unused} | dtypes | code


def _take_format(
    folder: str | os.PathLike[str], config: Any, whole: dict[str, Any], hub: dict[str, Any]
) -> Format | None:
    """Removes the checkpoint's quantization_config, by which transformers would choose its own quantizer."""
    found = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config(decoder=True))]
    if settings := found[0] or found[1] or whole.get("quantization_config") or whole.get("compression_config"):
        return read_format(settings if isinstance(settings, dict) else settings.to_dict())
    try:
        settings = json.loads(Path(cached_file(folder, "hf_quant_config.json", **hub)).read_bytes())
    except OSError:  # Only ModelOpt writes this file. FP8 weights that nothing describes are refused later.
        return None
    except json.JSONDecodeError as error:
        raise ValueError(f"The checkpoint's hf_quant_config.json is not valid JSON: {error}") from error
    return read_format(settings)
