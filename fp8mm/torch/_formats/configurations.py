"""Reads a checkpoint's quantization_config, refusing by name each format that is not scaled e4m3, and writes one."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeAlias

from torch import Tensor

from fp8mm.torch._formats.scales import ROWS, WHOLE, Block, Grid, read_grid
from fp8mm.torch._ops.operators import WEIGHT_BLOCKS

# This is a layer's block, and whether its input has a fixed scale.
Scheme: TypeAlias = tuple[tuple[int, int] | None, bool]

# Under this key, a model's configuration lists the FP8 layers that were saved as floats, each with its options.
WIDENED_KEY = "fp8mm_layers"
# The key of such a layer's scale has this and numbers, since transformers would rewrite any part of a layer's name.
EXTRA_PREFIX = "fp8mm_"
_UNQUANTIZED = "Load the unquantized checkpoint instead, which is quantized on the way."
_MODELOPT: dict[str, Block] = {
    "FP8": WHOLE,
    "FP8_PER_CHANNEL_PER_TOKEN": ROWS,
    "FP8_PB_WO": (128, 128),
    "MXFP8": (1, 32),
}
_FLOAT8 = {"type": "float", "num_bits": 8, "symmetric": True}


class Description(dict[str, Any]):
    """A quantization_config that fp8mm put into a model's configuration, and so may take back."""


@dataclass(frozen=True)
class Format:
    """What the tensors of an FP8 checkpoint do not say about themselves. They do show which layers are quantized."""

    method: str
    settings: dict[str, Any]
    # Each kind of block comes with compressed-tensors' patterns for the layers that have it.
    groups: list[tuple[Block, list[str]]]
    amax_limit: float | None

    def read_grid(self, key: str, scale: Tensor, shape: Sequence[int], names: list[str], is_transposed: bool) -> Grid:
        """Reads the scale of a weight whose layer has these names. One that `is_transposed` is stored as [K, N]."""
        named = [block for block, targets in self.groups if any(_matches(*pair) for pair in product(targets, names))]
        blocks = named or [block for block, _ in self.groups] or [WHOLE]
        flipped = [(columns, rows) for rows, columns in blocks]
        if scale.shape == () or (scale.shape == (1,) and blocks[0] != ROWS):
            scale, blocks = scale.expand(*shape[:-2], 1, 1), [WHOLE]
        elif self.method == "fbgemm_fp8" and len(shape) == 3:  # Its stacks are [E, K, N], however their scales lie.
            scale, blocks = scale.reshape(len(scale), 1, -1), flipped
        elif is_transposed or len(shape) == 3:  # Some modules do not say which way round they keep their stacks.
            blocks = flipped + blocks if is_transposed else blocks + flipped
        elif scale.ndim == 1 and len(scale) != shape[0] and all(blocks[0]) and "experts" in key:
            # transformers saves the grids of experts without their axes of length 1.
            scale = scale[None] if shape[0] <= (blocks[0][0] or 0) else scale[:, None]
        if WHOLE in blocks and "gate_up_proj" in key:  # Each half of a fused layer may have a scale.
            blocks = [*blocks, (shape[-2] // 2, None)]
        grid = read_grid(key, scale, shape, blocks, f"by the quantization_config, for a weight of shape {shape}.")
        if (grid.values < 0).any():
            raise ValueError(f"{key} is negative.")
        return grid


def _matches(target: str, name: str) -> bool:
    return bool(re.match(target.removeprefix("re:"), name)) if target.startswith("re:") else target == name


def read_format(settings: dict[str, Any]) -> Format:
    config = settings.get("quantization", settings)  # ModelOpt's hf_quant_config.json nests its settings.
    method = config.get("quant_method") or ("modelopt" if "quant_algo" in config else None)
    method = _one_of("quant_method", method, "fp8", "mxfp8", "compressed-tensors", "fbgemm_fp8", "modelopt")
    groups: list[tuple[Block, list[str]]]
    if method == "compressed-tensors":
        groups = list(_read_groups(config))
    elif method == "modelopt":
        groups = [(_MODELOPT[_one_of("quant_algo", config.get("quant_algo"), *_MODELOPT)], [])]
    elif method == "fbgemm_fp8":
        groups = [(ROWS, [])]
    else:
        groups = [(block, []) for block in _read_fp8_blocks(config, method)]
    limit = config.get("activation_scale_ub", 1200.0 if method == "fbgemm_fp8" else None)
    if limit is not None and not (type(limit) in (int, float) and limit > 0):
        raise ValueError(f"The checkpoint's activation_scale_ub is {limit!r}; it must be a positive number.")
    return Format(method, settings, groups, limit and float(limit))


def _read_fp8_blocks(config: dict[str, Any], method: str) -> list[Block]:
    if "e4m3" not in str(config.get("fmt") or "e4m3").lower():
        _one_of("fmt", config["fmt"], "e4m3")
    _one_of("expert_dtype", config.get("expert_dtype") or "fp8", "fp8")
    block = config.get("weight_block_size") or ([1, 32] if method == "mxfp8" else None)
    if block is None:
        return [WHOLE, (128, 128), ROWS]
    if not isinstance(block, list | tuple) or [type(side) is int and side > 0 for side in block] != [True, True]:
        raise ValueError(f"The checkpoint's weight_block_size is {block!r}; it must be two positive integers.")
    return [(block[0], block[1]), *([ROWS] if block[0] > 1 else [])]


def _read_groups(config: dict[str, Any]) -> Iterator[tuple[Block, list[str]]]:
    _one_of("sparsity_config.format", (config.get("sparsity_config") or {}).get("format", "dense"), "dense")
    if config.get("transform_config"):
        raise ValueError(f"The checkpoint has a transform_config, and fp8mm applies no transforms. {_UNQUANTIZED}")
    groups = config.get("config_groups") or {}
    # What fp8mm saved opens without another package.
    own = [_describe_scheme(*scheme) for scheme in product([None, *WEIGHT_BLOCKS], [False, True])]
    if not all(isinstance(each, dict) and {**each, "targets": []} in own for each in groups.values()):
        from compressed_tensors.quantization import QuantizationConfig

        groups = QuantizationConfig.model_validate({"config_groups": groups}).model_dump(mode="json")["config_groups"]
    for name, group in groups.items():
        for role in "weights", "input_activations":
            if scheme := group[role]:
                _one_of(f"{name}.{role} type", f"{scheme['type']}{scheme['num_bits']}", "float8")
                _one_of(f"{name}.{role}.symmetric", scheme["symmetric"], "True")
        if weights := group["weights"]:
            blocks = {"tensor": WHOLE, "channel": ROWS, "group": (1, weights.get("group_size"))}
            blocks["block"] = tuple(weights.get("block_structure") or ())
            yield blocks[_one_of(f"{name}.weights.strategy", weights["strategy"], *blocks)], group["targets"]


def _one_of(name: str, value: object, *allowed: str) -> str:
    for each in allowed:
        if str(value).lower() == each.lower():
            return each
    raise ValueError(f"The checkpoint's {name} is {value!r}; fp8mm loads only {' or '.join(allowed)}. {_UNQUANTIZED}")


def describe(targets: dict[Scheme, list[str]], ignore: list[str]) -> Description:
    """Returns the compressed-tensors configuration for these names or patterns of FP8 layers, and of float ones."""
    groups = [_describe_scheme(*scheme) | {"targets": names} for scheme, names in targets.items()]
    return Description(
        quant_method="compressed-tensors",
        format="float-quantized",
        quantization_status="compressed",
        config_groups={f"group_{index}": group for index, group in enumerate(groups)},
        ignore=ignore,
    )


def _describe_scheme(block: tuple[int, int] | None, is_static: bool) -> dict[str, Any]:
    by_groups = {"strategy": "group", "group_size": 128}
    weights: dict[str, Any] = {"strategy": "channel"}
    inputs: dict[str, Any] = {"strategy": "tensor" if is_static else "token"}
    if block is not None:
        weights = by_groups if block[0] == 1 else {"strategy": "block", "block_structure": list(block)}
        inputs = by_groups
    return {
        "targets": [],
        "weights": _FLOAT8 | weights | {"dynamic": False},
        "input_activations": _FLOAT8 | inputs | {"dynamic": not is_static},
    }
