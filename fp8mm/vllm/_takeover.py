"""Decides which layers fp8mm runs, and says so in one line of the log."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod
from vllm.platforms import current_platform

import fp8mm
from fp8mm.vllm import _experts, _fusion, _linear
from fp8mm.vllm._option import LOG, relying_on_vllm

# These bring weights that another engine has already laid out for its own kernels.
_PREPARED_FORMATS = (
    "ipc_cache",
    "model_share",
    "modelexpress",
    "runai_streamer_sharded",
    "sharded_state",
    "tensorizer",
)

# The layers that have been built since the last line, by their kind and the reason for which each was left.
_unreported: Counter[tuple[str, str | None]] = Counter()


def offer(layer: Any, method: Any, config: Any) -> None:
    """Makes the method that vLLM chose for a layer call fp8mm, if it can. The method still loads the weights."""
    if isinstance(method, FusedMoEMethodBase):
        reason = _common_obstacle(method, config) or _experts.obstacle(layer, method)
        if reason is None:
            _experts.take(method)
        _unreported["expert", reason] += 1
    elif isinstance(method, LinearMethodBase):
        # A linear method picks its kernel as it creates the weights.
        _extend(method, "create_weights", lambda: _offer_linear(layer, method, config))
    else:
        return
    # Weights are processed only once the whole model has been built.
    _extend(method, "process_weights_after_loading", _report)


def _offer_linear(layer: Any, method: Any, config: Any) -> None:
    reason = _common_obstacle(method, config) or _linear.obstacle(layer, method, config)
    if reason is None:
        _linear.take(layer, method)
        _fusion.enable(config)
    _unreported["linear", reason] += 1


def _extend(method: Any, name: str, afterwards: Callable[[], None]) -> None:
    """vLLM tells methods apart by their exact classes, so this extends the one object."""
    stock = getattr(method, name)

    def extended(*arguments: Any, **keywords: Any) -> None:
        stock(*arguments, **keywords)
        with relying_on_vllm():
            afterwards()

    setattr(method, name, extended)


def _common_obstacle(method: Any, config: Any) -> str | None:
    if isinstance(method, UnquantizedLinearMethod | UnquantizedFusedMoEMethod):
        return "not quantized"
    if not current_platform.is_cpu():
        if not (current_platform.is_cuda() and current_platform.is_device_capability(90)):
            return "the device is not a Hopper GPU"
        if not fp8mm.is_available():
            return "fp8mm cannot use the driver; run `fp8mm doctor`"
    if config.lora_config is not None:
        return "LoRA is enabled"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set"
    if config.offload_config.uva.cpu_offload_gb:
        return "weights are offloaded to the host"
    if config.load_config.load_format in _PREPARED_FORMATS:
        return f"the load format {config.load_config.load_format} brings weights in another kernel's layout"
    if getattr(config.quant_config, "online_quantization_config", None) is not None:
        return "the checkpoint is quantized again as it loads"
    return None


def _report() -> None:
    if not _unreported:
        return
    taken, left = [], []
    for (kind, reason), count in _unreported.items():
        layers = f"{count} {kind} layer{'s' * (count > 1)}"
        if reason is None:
            taken.append(layers)
        else:
            left.append(f"{layers} ({reason})")
    _unreported.clear()
    log = LOG.info if taken else LOG.warning
    log("fp8mm took %s, and left %s to vLLM.", " and ".join(taken) or "no layers", ", ".join(left) or "none")
