"""Reads a checkpoint's quantization_config, refusing by name each format that is not scaled e4m3, and writes one."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from fp8mm.torch._formats.scales import ROWS, WHOLE, Block, Grid, read_grid
from fp8mm.torch._ops.operators import WEIGHT_BLOCKS

# This is a layer's block, and whether its input has a fixed scale.
Scheme: TypeAlias = tuple[tuple[int, int] | None, bool]

# Under this key, a model's configuration lists the FP8 layers that were saved as floats, each with its options.
WIDENED_KEY = "fp8mm_layers"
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


class Group(NamedTuple):
    """A way to scale layers. Those that compressed-tensors' `targets` match have no other."""

    block: Block
    is_static: bool = False
    targets: Sequence[str] = ()


@dataclass(frozen=True)
class Format:
    """What the tensors of an FP8 checkpoint do not say about themselves. They do show which layers are quantized."""

    method: str
    settings: dict[str, Any]
    groups: list[Group]
    amax_limit: float | None

    def groups_of(self, weights: Sequence[str]) -> list[Group]:
        """Returns the groups that a layer may be in, given the names of its weights."""
        names = [each.removesuffix(".weight") for each in weights]
        named = [group for group in self.groups if any(_matches(*pair) for pair in product(group.targets, names))]
        # Patterns for experts may use names that neither the checkpoint nor the model has.
        linear = [group for group in self.groups if "Linear" in group.targets and weights[-1].endswith(".weight")]
        return named or linear or self.groups

    def read_grid(self, key: str, scale: Tensor, shape: Sequence[int], blocks: list[Block], flips: bool) -> Grid:
        """Reads the scale of a weight that has one of these blocks. One that `flips` is stored as [K, N]."""
        flipped = [(columns, rows) for rows, columns in blocks]
        if WHOLE in blocks and scale.shape in ((), (1,)):
            scale, blocks = scale.expand(*shape[:-2], 1, 1), [WHOLE]
        elif self.method == "fbgemm_fp8" and len(shape) == 3:  # Its stacks are [E, K, N], however their scales lie.
            scale, blocks = scale.reshape(len(scale), 1, -1), flipped
        elif flips or len(shape) == 3:  # Some modules do not say which way round they keep their stacks.
            blocks = flipped + blocks if flips else blocks + flipped
        if WHOLE in blocks and "gate_up_proj" in key:  # Each half of a fused layer may have a scale.
            blocks = [*blocks, (shape[-2] // 2, None)]
        grid = read_grid(key, scale, shape, blocks, f"by the quantization_config, for a weight of shape {shape}.")
        if (grid.values < 0).any():
            raise ValueError(f"{key} is negative.")
        return grid


def _matches(target: str, name: str) -> bool:
    return bool(re.match(target.removeprefix("re:"), name)) if target.startswith("re:") else target == name


def read_format(settings: dict[str, Any]) -> Format:
    # ModelOpt's hf_quant_config.json nests its settings, and so did early versions of compressed-tensors.
    config = settings | (settings.get("quantization") or settings.get("quantization_config") or {})
    method = config.get("quant_method") or ("modelopt" if "quant_algo" in config else None)
    method = _one_of("quant_method", method, "fp8", "mxfp8", "compressed-tensors", "fbgemm_fp8", "modelopt")
    if method == "compressed-tensors":
        groups = list(_read_groups(config)) or [Group(WHOLE)]
    elif method == "modelopt":
        block = _MODELOPT[_one_of("quant_algo", config.get("quant_algo"), *_MODELOPT)]
        groups = [Group(block, block == WHOLE)]
    elif method == "fbgemm_fp8":
        groups = [Group(ROWS)]
    else:
        is_static = str(config.get("activation_scheme")).lower() != "dynamic"
        groups = [Group(block, is_static) for block in _read_fp8_blocks(config, method)]
    limit = config.get("activation_scale_ub", 1200.0 if method == "fbgemm_fp8" else None)
    if limit is not None and not (type(limit) in (int, float) and limit > 0):
        raise ValueError(f"The checkpoint's activation_scale_ub is {limit!r}; it must be a positive number.")
    return Format(method, settings, groups, limit and float(limit))


def _read_fp8_blocks(config: dict[str, Any], method: str) -> list[Block]:
    for name in "fmt", "expert_dtype":  # Each has many spellings, and the tensors' own types are checked too.
        if re.search("e5m2|fp4|int[48]", str(config.get(name)).lower()):
            _one_of(name, config[name], "e4m3")
    block = config.get("weight_block_size") or ([1, 32] if method == "mxfp8" else None)
    if block is None:
        return [WHOLE, (128, 128), ROWS]
    if not (type(block) in (list, tuple) and len(block) == 2 and all(side in range(1, 2**20) for side in block)):
        raise ValueError(f"The checkpoint's weight_block_size is {block!r}; it must be two positive integers.")
    return [(int(block[0]), int(block[1])), *([ROWS] if block[0] > 1 else [])]


def _read_groups(config: dict[str, Any]) -> Iterator[Group]:
    _one_of("sparsity_config.format", (config.get("sparsity_config") or {}).get("format", "dense"), "dense")
    if any((config.get("transform_config") or {}).values()):
        raise ValueError(f"The checkpoint has a transform_config, and fp8mm applies no transforms. {_UNQUANTIZED}")
    groups = config.get("config_groups") or {}
    # What fp8mm saved opens without another package.
    own = [_describe_scheme(*scheme) for scheme in product([None, *WEIGHT_BLOCKS], [False, True])]
    if type(groups) is not dict or not all(
        type(each) is dict and each | {"targets": []} in own for each in groups.values()
    ):
        from compressed_tensors.quantization import QuantizationConfig

        groups = QuantizationConfig.model_validate({"config_groups": groups}).model_dump(mode="json")["config_groups"]
    for name, group in groups.items():
        if weights := group["weights"]:
            _one_of(f"{name}.weights type", f"{weights['type']}{weights['num_bits']}", "float8")
            blocks = {"tensor": WHOLE, "channel": ROWS, "group": (1, weights.get("group_size"))}
            blocks["block"] = tuple(weights.get("block_structure") or ())
            block = blocks[_one_of(f"{name}.weights.strategy", weights["strategy"], *blocks)]
            # An input's scale is of use only if it was found for FP8.
            is_static = (group["input_activations"] or {}).items() >= (_FLOAT8 | {"dynamic": False}).items()
            yield Group(block, is_static, group["targets"])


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
