"""Reads one layer's scales from its entries in a state dict, and refuses what would load wrongly."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from fp8mm.torch._formats import scales
from fp8mm.torch._formats.scales import AMAX_LIMIT_KEY, ROWS, WHOLE, Block, CheckpointError, Grid
from fp8mm.torch._ops.operators import WEIGHT_BLOCKS

BLOCK_SCALE_KEY = "weight_scale_inv"
ZERO_POINT_KEY = "weight_zero_point"
_ADVICE = (
    "since this layer has block={}. For a block scale, pass block=(128, 128) or (1, 128) to fp8mm.torch.convert or to "
    "the layer, and for scales by row or by tensor, None. No other size of block is supported."
)


class Layer(Protocol):
    in_features: int
    out_features: int
    block: tuple[int, int] | None
    amax_limit: float | None


def read_scales(layer: Layer, entries: dict[str, Any]) -> dict[str, Tensor]:
    """Returns the scales among a layer's entries, with the names, shapes and type that the layer keeps them in."""
    if layer.block is None and BLOCK_SCALE_KEY in entries:
        raise CheckpointError(f"{BLOCK_SCALE_KEY} is a block scale, which cannot load, {_ADVICE.format(None)}")
    found = _read_input_scale(layer, entries)
    if grid := _read_grid("weight", (layer.out_features, layer.in_features), layer.block, entries):
        found["weight_scale"] = grid.values.reshape(1) if grid.block == WHOLE else grid.values
    return found


def read_expert_scale(
    name: str, shape: Sequence[int], block: tuple[int, int] | None, entries: dict[str, Any]
) -> Tensor | None:
    """Returns the scale of the [E, N, K] weight of this name, with the shape and type that `Experts` keeps it in."""
    grid = _read_grid(name, shape, block, entries)
    return None if grid is None else grid.by(block or ROWS).values


def read_floats(name: str, entries: dict[str, Any], dtype: torch.dtype) -> Tensor:
    """Returns the values of the codes of this name, by any kind of scale that a layer can have."""
    if (grid := _read_grid(name, entries[name].shape, None, entries, WEIGHT_BLOCKS)) is None:
        raise CheckpointError(f"{name} holds FP8 codes, but its layer is in float. Load {name}_scale with them.")
    return grid.combine(torch.mul, entries[name], dtype)


def _read_grid(
    name: str, shape: Sequence[int], block: Block | None, entries: dict[str, Any], others: Sequence[Block] = ()
) -> Grid | None:
    if (weight := entries.get(name)) is not None and weight.dtype != torch.float8_e4m3fn:
        raise CheckpointError(f"{name} has dtype {weight.dtype}; its codes must be torch.float8_e4m3fn.")
    for key in entries:
        if key.endswith("zero_point"):
            scales.check_zero_point(key, entries[key])
    if found := scales.one_key([key for key in (f"{name}_scale_inv", f"{name}_scale") if key in entries]):
        blocks = [block] if block else [ROWS, WHOLE, *others]
        return scales.read_grid(found, entries[found], shape, blocks, _ADVICE.format(block))
    # The weight may come alone, since the shards of a checkpoint can part it from its scale.
    known = "input_scale", "gate_up_proj_", "up_proj_", "down_proj_"
    if weight is not None and (unknown := [key for key in entries if "scale" in key and not key.startswith(known)]):
        raise CheckpointError(f"{name} comes with {unknown[0]}, but with no {name}_scale. Rename its scale to that.")
    return None


def _read_input_scale(layer: Layer, entries: dict[str, Any]) -> dict[str, Tensor]:
    """Also checks the limit, which a fixed scale excludes."""
    for key in scales.INPUT_KEYS:
        if (scale := entries.get(key)) is not None:
            if scale.numel() != 1:
                raise CheckpointError(f"{key} has shape {tuple(scale.shape)}; it must be (1,), or be left out.")
            scales.check_input_scale(key, scale)
    if (scale := entries.get("input_scale")) is None:
        return {}
    if layer.amax_limit is not None or AMAX_LIMIT_KEY in entries:
        raise CheckpointError(
            f"input_scale is a fixed scale, so amax_limit ({AMAX_LIMIT_KEY}) has nothing to cap. Leave out one of them."
        )
    if layer.block is not None:
        raise CheckpointError("input_scale is a fixed scale, but this layer scales its input by blocks. Leave it out.")
    return {"input_scale": scale.detach().float().reshape(1)}
