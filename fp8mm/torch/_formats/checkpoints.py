"""Reads one layer's scales from the layouts of FP8 checkpoints, and refuses what would load wrongly."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fp8mm.torch._ops.operators import grid_shape

AMAX_LIMIT_KEY = "input_scale_ub"  # This is its name in fbgemm_fp8 checkpoints.
BLOCK_SCALE_KEY = "weight_scale_inv"  # DeepSeek and Qwen use this name, although the scale is a multiplier.
ZERO_POINT_KEY = "weight_zero_point"
_REQUANTIZE = "Load the unquantized weights into the original model, then call fp8mm.torch.convert."


class Layer(Protocol):
    in_features: int
    out_features: int
    block: tuple[int, int] | None
    amax_limit: float | None


class CheckpointError(Exception):
    """The message starts with a key, less its layer's prefix."""


def read_scales(layer: Layer, entries: dict[str, Any]) -> dict[str, Tensor]:
    """Returns the scales among a layer's entries, with the names, shapes and type that the layer keeps them in."""
    _check_codes("weight", entries)
    scales = {
        "weight_scale": _read_row_scale(layer, entries) if layer.block is None else _read_grid(layer, entries),
        "input_scale": _read_input_scale(layer, entries),
    }
    return {name: scale.detach().to(torch.float32) for name, scale in scales.items() if scale is not None}


def read_expert_scale(
    name: str, shape: Sequence[int], block: tuple[int, int] | None, entries: dict[str, Any]
) -> Tensor | None:
    """Returns the scale of the [E, N, K] weight of this name, with the shape and type that `Experts` keeps it in."""
    _check_codes(name, entries)
    keys = [key for key in (f"{name}_scale", f"{name}_scale_inv") if key in entries]
    if len(keys) > 1:
        raise CheckpointError(f"{' and '.join(keys)} are two names for one scale. Leave out one of them.")
    if not keys:
        return None
    scale, grid = _decode_exponents(keys[0], entries[keys[0]]).detach().float(), grid_shape(shape, block)
    if block is None and scale.shape in (grid[:1], grid[:2], (grid[0], 1, 1)):
        scale = scale.reshape(grid[0], -1, 1).expand(grid).contiguous()
    if scale.shape != grid:
        raise CheckpointError(
            f"{keys[0]} has shape {tuple(scale.shape)}; it must be {grid}, since these experts have block={block}."
        )
    return scale


def dequantize_on_load(layer: nn.Module, state_dict: dict[str, Any], prefix: str, *_others: Any) -> None:
    """This hook lets a float layer load what a `Linear` with row scales saved."""
    weight, scale = state_dict.get(f"{prefix}weight"), state_dict.get(f"{prefix}weight_scale")
    if weight is not None and scale is not None and weight.itemsize == 1 and scale.shape in ((len(weight), 1), (1,)):
        state_dict[f"{prefix}weight"] = (weight.float() * scale).to(layer.get_parameter("weight").dtype)
        for name in "weight_scale", "input_scale", AMAX_LIMIT_KEY:
            state_dict.pop(prefix + name, None)


def _check_codes(name: str, entries: dict[str, Any]) -> None:
    if (weight := entries.get(name)) is not None and weight.dtype != torch.float8_e4m3fn:
        raise CheckpointError(f"{name} has dtype {weight.dtype}; it must be torch.float8_e4m3fn. {_REQUANTIZE}")
    for key, value in entries.items():
        if key.endswith("zero_point") and not value.is_meta and value.float().any():
            raise CheckpointError(f"{key} is not zero, but FP8 here is symmetric. {_REQUANTIZE}")
    has_scale = f"{name}_scale" in entries or f"{name}_scale_inv" in entries
    # The weight may come alone, since the shards of a checkpoint can part it from its scale.
    if weight is not None and not has_scale and (unknown := [key for key in entries if _is_foreign_scale(key)]):
        raise CheckpointError(f"{name} comes with {unknown[0]}, but with no {name}_scale. Rename its scale to that.")


def _is_foreign_scale(key: str) -> bool:
    return "scale" in key and not key.startswith(("input_scale", "gate_up_proj_", "up_proj_", "down_proj_"))


def _decode_exponents(key: str, scale: Tensor) -> Tensor:
    """Scales that are powers of two may be stored as their biased exponents."""
    if scale.dtype == torch.uint8:
        return scale.view(torch.float8_e8m0fnu)
    if not scale.is_floating_point():
        raise CheckpointError(f"{key} has dtype {scale.dtype}; it must be floating, or uint8 for exponents.")
    return scale


def _read_row_scale(layer: Layer, entries: dict[str, Any]) -> Tensor | None:
    rows, use_blocks = layer.out_features, "pass block=(128, 128) to fp8mm.torch.convert or to Linear"
    if BLOCK_SCALE_KEY in entries:
        raise CheckpointError(
            f"{BLOCK_SCALE_KEY} is a block scale, but this layer scales rows. To load it, {use_blocks}."
        )
    scale: Tensor | None = entries.get("weight_scale")
    if scale is None:
        return None
    if scale.numel() == 1 and scale.shape != (rows, 1):
        return scale.reshape(1)
    if scale.shape not in ((rows,), (rows, 1)):
        raise CheckpointError(
            f"weight_scale has shape {tuple(scale.shape)}; it must be ({rows}, 1) or (1,): one scale for each output "
            f"channel, or one in all. If it is a block scale, {use_blocks}."
        )
    return scale.reshape(rows, 1)


def _read_grid(layer: Layer, entries: dict[str, Any]) -> Tensor | None:
    if BLOCK_SCALE_KEY in entries and "weight_scale" in entries:
        raise CheckpointError(f"{BLOCK_SCALE_KEY} and weight_scale are two names for one scale. Leave out one of them.")
    key = BLOCK_SCALE_KEY if BLOCK_SCALE_KEY in entries else "weight_scale"
    scale: Tensor | None = entries.get(key)
    if scale is None:
        return None
    rows, columns = grid_shape((layer.out_features, layer.in_features), layer.block)
    if scale.shape not in ((rows, columns), (rows, 1, columns, 1)):  # ModelOpt keeps an axis for the inside of a block.
        raise CheckpointError(
            f"{key} has shape {tuple(scale.shape)}; it must be ({rows}, {columns}), since this layer has "
            f"block={layer.block}. Make the layer with the checkpoint's block: (128, 128), (1, 128), or None for "
            "scales by row or by tensor. No other size of block is supported."
        )
    return _decode_exponents(key, scale).reshape(rows, columns)


def _read_input_scale(layer: Layer, entries: dict[str, Any]) -> Tensor | None:
    """Also checks the limit, which a fixed scale excludes."""
    scale: Tensor | None = entries.get("input_scale")
    limit = entries.get(AMAX_LIMIT_KEY)
    for name, tensor in ("input_scale", scale), (AMAX_LIMIT_KEY, limit):
        if tensor is not None and tensor.numel() != 1:
            raise CheckpointError(f"{name} has shape {tuple(tensor.shape)}; it must be (1,), or be left out.")
    if limit is not None and not limit.is_meta and not limit.item() > 0:
        raise CheckpointError(f"{AMAX_LIMIT_KEY} is {limit.item()}; it must be positive, or be left out.")
    if scale is None:
        return None
    if not scale.is_meta and not _is_invertible(scale):
        raise CheckpointError(f"input_scale is {scale.item()}; it and its reciprocal must be finite. Or leave it out.")
    if layer.amax_limit is not None or limit is not None:
        raise CheckpointError(
            f"input_scale is a fixed scale, so amax_limit ({AMAX_LIMIT_KEY}) has nothing to cap. Leave out one of them."
        )
    if layer.block is not None:
        raise CheckpointError("input_scale is a fixed scale, but this layer scales its input by blocks. Leave it out.")
    return scale.reshape(1)


def _is_invertible(scale: Tensor) -> bool:
    value = scale.detach().to("cpu", torch.float32)
    return bool(value.isfinite() and value.reciprocal().isfinite())
