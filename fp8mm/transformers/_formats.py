"""Reads a checkpoint's quantization_config, and refuses by name each format that is not scaled e4m3.

Skip lists and targets are not read: the tensors on disk show exactly which layers their producer quantized.
"""

from dataclasses import dataclass
from typing import Any

from fp8mm.torch._ops.operators import WEIGHT_BLOCKS

_UNQUANTIZED = "Load the unquantized checkpoint instead, which is quantized on the way."


@dataclass(frozen=True)
class Format:
    """What the tensors of an FP8 checkpoint do not say about themselves."""

    method: str
    has_blocks: bool = False
    amax_limit: float | None = None


def read_format(config: dict[str, Any]) -> Format:
    config = config.get("quantization", config)  # ModelOpt's hf_quant_config.json nests its settings.
    method = config.get("quant_method") or ("modelopt" if "quant_algo" in config else None)
    _require("quant_method", method, "fp8", "compressed-tensors", "fbgemm_fp8", "modelopt")
    if method == "fp8":
        _require("fmt", config.get("fmt") or "e4m3", "e4m3")
        _require("expert_dtype", config.get("expert_dtype") or "fp8", "fp8")
        has_blocks = _has_blocks("weight_block_size", config.get("weight_block_size"))
    elif method == "modelopt":
        _require("quant_algo", config.get("quant_algo"), "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
        has_blocks = config["quant_algo"] == "FP8_PB_WO"
    else:
        has_blocks = method == "compressed-tensors" and _check_compressed_tensors(config)
    limit = config.get("activation_scale_ub")
    return Format(str(method), has_blocks, None if limit is None else float(limit))


def _check_compressed_tensors(config: dict[str, Any]) -> bool:
    """Returns whether any group of layers is scaled by blocks."""
    _require("sparsity_config.format", (config.get("sparsity_config") or {}).get("format", "dense"), "dense")
    if config.get("transform_config"):
        raise ValueError(f"The checkpoint has a transform_config, and fp8mm applies no transforms. {_UNQUANTIZED}")
    has_blocks = False
    for name, group in (config.get("config_groups") or {}).items():
        for role in "weights", "input_activations":
            if scheme := group.get(role):
                kind = f"{scheme.get('type', 'int')}{scheme.get('num_bits', 8)}"
                _require(f"{name}.{role} type", kind, "float8")
                _require(f"{name}.{role}.symmetric", scheme.get("symmetric", True), True)
        weights = group.get("weights") or {}
        if weights.get("strategy") == "block":
            has_blocks |= _has_blocks(f"{name}.weights.block_structure", weights.get("block_structure"))
        elif weights.get("strategy") == "group":
            _require(f"{name}.weights.group_size", weights.get("group_size"), 128)
            _require(f"{name}.weights.actorder", weights.get("actorder") or None, None, "weight", "static")
            has_blocks = True
    return has_blocks


def _has_blocks(name: str, block: list[int] | None) -> bool:
    if block is not None:
        _require(name, list(block), *map(list, WEIGHT_BLOCKS))
    return block is not None


def _require(name: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        choices = " or ".join(map(repr, allowed))
        raise ValueError(f"The checkpoint's {name} is {value!r}; fp8mm loads only {choices}. {_UNQUANTIZED}")
