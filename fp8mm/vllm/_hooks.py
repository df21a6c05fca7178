"""The two ways in which vLLM reaches fp8mm. Without the option, each hands back vLLM's own object.

A checkpoint's layers ask its quantization config for their methods, whichever loader builds them. vLLM makes the config
of `--quantization` without asking its registry, and a float model has none, so the loaders look out for those.
"""

import functools
from collections.abc import Callable
from typing import Any

from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor import model_loader
from vllm.model_executor.layers.quantization import get_quantization_config, register_quantization_config

from fp8mm.vllm._option import LOG, has_option, relying_on_vllm


def _config_with_option() -> Any:
    """Returns the configuration of the engine that is being built if it asks for fp8mm, and otherwise None."""
    config = get_current_vllm_config_or_none()
    return config if config is not None and has_option(config) else None


def _offer(get_quant_method: Callable[[Any, str], Any], layer: Any, prefix: str) -> Any:
    method = get_quant_method(layer, prefix)
    if config := _config_with_option():
        with relying_on_vllm():
            from fp8mm.vllm._takeover import offer

            offer(layer, method, config)
    return method


class _Offering:
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        return _offer(super().get_quant_method, layer, prefix)  # type: ignore[misc]


# These are pickled for the workers, so they need a place in a module. Their bases may come from other plug-ins.
class Fp8Config(_Offering, get_quantization_config("fp8")):  # type: ignore[misc]
    pass


class CompressedTensorsConfig(_Offering, get_quantization_config("compressed-tensors")):  # type: ignore[misc]
    pass


def _before_loading(config: Any) -> None:
    from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig

    quantization = config.quant_config
    if quantization is None:
        LOG.warning("fp8mm took no layers, since the model is not quantized. Add --quantization fp8.")
    elif isinstance(quantization, OnlineQuantizationConfig):
        stock = functools.partial(type(quantization).get_quant_method, quantization)
        quantization.get_quant_method = functools.partial(_offer, stock)
    elif not isinstance(quantization, _Offering):
        LOG.warning("fp8mm took no layers, since it does not know the format %s.", config.model_config.quantization)


def _watched(loader: Any) -> Any:
    def create(_cls: type, load_config: Any) -> Any:
        if config := _config_with_option():
            with relying_on_vllm():
                _before_loading(config)
        return loader(load_config)

    return type(loader.__name__, (loader,), {"__new__": create})


@functools.cache
def install() -> None:
    register_quantization_config("fp8")(Fp8Config)
    register_quantization_config("compressed-tensors")(CompressedTensorsConfig)
    # register_model_loader would log a warning for each format, and vLLM has no public way to list the loaders.
    loaders = model_loader._LOAD_FORMAT_TO_MODEL_LOADER
    for name, loader in loaders.items():
        if loader.load_model is model_loader.BaseModelLoader.load_model:
            loaders[name] = _watched(loader)
