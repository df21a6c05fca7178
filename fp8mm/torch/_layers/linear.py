"""The FP8 layer, and how it is cast, saved and loaded."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

import fp8mm
from fp8mm._ops.options import check_linear_options
from fp8mm._ops.quantized import pack
from fp8mm.torch._formats.checkpoints import (
    AMAX_LIMIT_KEY,
    BLOCK_SCALE_KEY,
    ZERO_POINT_KEY,
    CheckpointError,
    read_scales,
)
from fp8mm.torch._layers.frozen import FrozenModule, parse_block, zero_weight
from fp8mm.torch._layers.shared_input import SharedInput
from fp8mm.torch._ops.dispatch import needs_operator
from fp8mm.torch._ops.functions import linear, quantize
from fp8mm.torch._ops.operators import grid_shape

# torch.fx.symbolic_trace then records each call of this function, and does not look inside.
torch.fx.wrap("_forward")


class Linear(FrozenModule):
    """Stands in for an `nn.Linear`, with a frozen e4m3 weight, which quantizes its input on the way.

    Without `block`, each row of the weight has a scale, as does each row of the input unless `input_scale` is set. With
    it, each such block of the weight has a scale, as does each 1x128 block of the input.

    With `fp8_backward`, the product that gives the input's gradient runs in FP8 too.

    A new layer holds zeros, ready for `load_state_dict`; `dtype` is its bias's. `from_linear` quantizes a layer.
    """

    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None
    bias: nn.Parameter | None
    compute_dtype = torch.float32  # peft makes adapters of this type, and otherwise of the weight's.
    block: tuple[int, int] | None = None  # A layer that release 0.1 pickled has no value of its own.
    fp8_backward = False
    _shared: SharedInput | None = None
    _shared_index = 0

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        block: Sequence[int] | None = None,
        amax_limit: float | None = None,
        accumulation: str = "accurate",
        fp8_backward: bool = False,
    ) -> None:
        check_linear_options(amax_limit, accumulation)
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.block = parse_block(block)
        self.amax_limit = amax_limit
        self.accumulation = accumulation
        self.fp8_backward = fp8_backward
        self.register_buffer("weight", zero_weight((out_features, in_features), device))
        scale_shape = grid_shape((out_features, in_features), self.block)
        self.register_buffer("weight_scale", torch.ones(scale_shape, dtype=torch.float32, device=device))
        self.register_buffer("input_scale", None)
        zeros = nn.Parameter(torch.zeros(out_features, dtype=dtype, device=device), requires_grad=False)
        self.register_parameter("bias", zeros if bias else None)

    @classmethod
    def from_linear(
        cls,
        layer: nn.Linear,
        *,
        block: Sequence[int] | None = None,
        amax_limit: float | None = None,
        accumulation: str = "accurate",
        fp8_backward: bool = False,
    ) -> Self:
        """Quantizes `layer`'s weight where it is, by output channel or by block. The bias is shared, not copied."""
        if isinstance(layer, Linear):
            raise TypeError("layer is in FP8 already. To change its options, convert the original layer.")
        if not isinstance(layer, nn.Linear):
            raise TypeError(
                f"layer is a {type(layer).__name__}; it must be an nn.Linear. For another kind, quantize its [N, K] "
                "weight with fp8mm.quantize and load that into a new Linear."
            )
        return cls._from_weight(
            layer, layer.weight, block, fp8_backward, amax_limit=amax_limit, accumulation=accumulation
        )

    @classmethod
    def _from_weight(
        cls, layer: Any, weight: Tensor, block: Sequence[int] | None, fp8_backward: bool = False, **options: Any
    ) -> Self:
        """`weight` is the layer's, as [N, K]."""
        # A subclass that was written before there were blocks has no such argument.
        options |= {} if block is None else {"block": block}
        rows, columns = weight.shape
        result = cls(columns, rows, False, "meta", **options)
        result.fp8_backward = fp8_backward
        if not weight.is_meta:
            result.weight, result.weight_scale = quantize(weight.detach(), block=result.block)
        if layer.bias is not None:
            result.bias = nn.Parameter(layer.bias.detach(), requires_grad=False)
        return result.train(layer.training)

    def forward(self, input: Tensor) -> Tensor:
        shared = self._shared
        if shared is not None and shared.is_open and (result := shared.result_for(self, input)) is not None:
            return result
        # Attribute access would go through nn.Module.__getattr__, at about a microsecond each.
        buffers: dict[str, Any] = self._buffers
        weight, scale, input_scale = buffers["weight"], buffers["weight_scale"], buffers["input_scale"]
        bias = self._parameters["bias"]
        return _forward(
            input, weight, scale, self.block, bias, input_scale, self.amax_limit, self.accumulation, self.fp8_backward
        )

    @property
    def input_scale_ub(self) -> Tensor | None:
        """This is `amax_limit` as it is saved. torch.distributed.checkpoint looks up each key as an attribute."""
        return None if self.amax_limit is None else torch.tensor([self.amax_limit], dtype=torch.float32, device="cpu")

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"weight=e4m3, {f'block={self.block}, ' if self.block else ''}"
            f"input_scale={'dynamic' if self.input_scale is None else 'static'}"
            f"{', fp8_backward=True' if self.fp8_backward else ''}"
        )

    def _align_weights(self) -> None:
        super()._align_weights()
        if self._shared is not None:
            self._shared.join()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.amax_limit is not None:
            destination[prefix + AMAX_LIMIT_KEY] = self.input_scale_ub

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """`state_dict` is load_state_dict's own copy, and the last of `others` collects the errors that it raises."""
        entries = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        try:
            scales = read_scales(self, entries)
        except CheckpointError as error:
            others[-1].append(f"{prefix}{error}")
            return
        for key in BLOCK_SCALE_KEY, ZERO_POINT_KEY:
            state_dict.pop(prefix + key, None)
        for name, scale in scales.items():
            state_dict[prefix + name] = scale
            if self._buffers[name] is None or getattr(self, name).shape != scale.shape:
                setattr(self, name, torch.empty_like(scale, device=self.weight.device))
        if (limit := state_dict.pop(prefix + AMAX_LIMIT_KEY, None)) is not None and not limit.is_meta:
            self.amax_limit = float(limit)
        super()._load_from_state_dict(state_dict, prefix, *others)
        self._align_weights()


def _forward(
    x: Tensor,
    weight: Any,
    scale: Tensor | None,
    block: tuple[int, int] | None,
    bias: Tensor | None,
    input_scale: Tensor | None,
    amax_limit: float | None,
    accumulation: str,
    fp8_backward: bool = False,
) -> Tensor:
    # On a GPU, decoding is bound by the host's time, so the usual call skips the general function's Python.
    is_usual = (
        not needs_operator((x, weight, scale, bias, input_scale))
        and type(x) is Tensor
        and x.is_cuda
        and x.dtype is not torch.float64
        and not torch.is_autocast_enabled("cuda")
    )
    run: Callable[..., Tensor] = fp8mm.linear if is_usual else linear
    if block is not None:  # A bare grid of scales could be taken for a row of them.
        weight, scale = pack(weight, scale, "e4m3", block), None
    if fp8_backward and not is_usual:
        run = partial(linear, fp8_backward=True)
    if input_scale is None and amax_limit is None and accumulation == "accurate":
        return run(x, weight, scale, bias)  # Keywords take time to pass and to parse.
    return run(x, weight, scale, bias, input_scale=input_scale, amax_limit=amax_limit, accumulation=accumulation)
