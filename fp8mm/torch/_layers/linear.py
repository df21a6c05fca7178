"""The FP8 layer, and how it is cast, saved and loaded."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, float64, is_grad_enabled, nn
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy, Tracer
from torch.nn import Parameter

from fp8mm import linear as plain_linear
from fp8mm._ops.options import check_linear_options
from fp8mm._ops.quantized import Quantized, pack
from fp8mm.torch._formats.checkpoints import BLOCK_SCALE_KEY, ZERO_POINT_KEY, read_scales
from fp8mm.torch._formats.scales import AMAX_LIMIT_KEY
from fp8mm.torch._layers.entries import copy_for
from fp8mm.torch._layers.frozen import FrozenModule, parse_block
from fp8mm.torch._layers.left_in_float import accept_codes
from fp8mm.torch._layers.shared_input import SharedInput, is_undisturbed
from fp8mm.torch._layers.weight import E4M3, Weight
from fp8mm.torch._ops.capture import is_capturing, was_captured
from fp8mm.torch._ops.dispatch import is_watched, needs_operator
from fp8mm.torch._ops.functions import linear

# torch.fx.symbolic_trace then records each call of this function, and does not look inside.
torch.fx.wrap("_forward")


class Linear(FrozenModule, nn.Linear):
    """An `nn.Linear` with a frozen e4m3 weight, which quantizes its input on the way.

    `weight` reads as floats of type `dtype`, and `quantized` has its codes and scale.

    Without `block`, each row of the weight has a scale, as does each row of the input unless `input_scale` is set. With
    it, each such block of the weight has a scale, as does each 1x128 block of the input.

    With `fp8_backward`, the product that gives the input's gradient runs in FP8 too.

    A new layer holds zeros, ready for `load_state_dict`. `from_linear` quantizes a layer.
    """

    weight_scale: Tensor
    input_scale: Tensor | None
    weight_names = ("weight",)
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
        nn.Module.__init__(self)
        self._float_dtype = dtype or torch.get_default_dtype()
        self.in_features = in_features
        self.out_features = out_features
        self.block = parse_block(block)
        self.amax_limit = amax_limit
        self.accumulation = accumulation
        self.fp8_backward = fp8_backward
        self._add_weight("weight", (out_features, in_features), device)
        self.register_buffer("input_scale", None)
        zeros = Parameter(torch.zeros(out_features, dtype=dtype, device=device), requires_grad=False)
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
        options = {"block": block, "amax_limit": amax_limit, "accumulation": accumulation, "fp8_backward": fp8_backward}
        return cls._from_weight(layer, layer.weight, **options)

    @classmethod
    def _from_weight(cls, layer: Any, weight: Tensor, **options: Any) -> Self:
        """`weight` is the layer's, as [N, K]."""
        rows, columns = weight.shape
        result = cls(columns, rows, False, "meta", weight.dtype, **options)
        if not weight.is_meta:
            result._assign("weight", weight)
        if layer.bias is not None:
            result.bias = Parameter(layer.bias.detach(), requires_grad=False)
        return result.train(layer.training)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self._view("weight")

    @property
    def quantized(self) -> Quantized[Tensor]:
        """The weight's codes and scale, in the layer's own memory."""
        return self._quantized("weight")

    def __setattr__(self, name: str, value: Any) -> None:
        """Whoever assigns a parameter, as `tie_weights` does, means to share or train it, which takes a float layer."""
        is_float = isinstance(value, Parameter) and value.itemsize > 1 and not isinstance(value, Weight)
        if name == "weight" and is_float and type(self) is Linear and not self._was_transposed:
            self._leave_group()
            self._buffers.clear()
            self.__class__ = nn.Linear  # type: ignore[assignment]
            setattr(self, name, value)
            accept_codes(self)
        else:
            super().__setattr__(name, value)

    def _name_as_leaf(self, input: Any) -> str | None:
        """A graph that holds the layer itself can be copied and saved. It would run a hook or a subclass twice."""
        is_traced = isinstance(input, Proxy) and isinstance(input.tracer, Tracer)
        is_leaf = is_traced and type(self) is Linear and is_undisturbed(self)
        return input.tracer.path_of_module(self) if is_leaf else None

    def _leave_group(self) -> None:
        if (shared := vars(self).pop("_shared", None)) is not None:
            shared.dissolve()

    def forward(self, input: Tensor) -> Tensor:
        if type(input) is not Tensor and (name := self._name_as_leaf(input)):
            return input.tracer.create_proxy("call_module", name, (input,), {})  # type: ignore[attr-defined,no-any-return]
        shared = self._shared
        if shared is not None and shared.layers and (result := shared.result_for(self, input)) is not None:
            return result
        # Attribute access would go through nn.Module.__getattr__, at about a microsecond each.
        buffers: dict[str, Any] = self._buffers
        weight, scale, input_scale = buffers["weight"], buffers["weight_scale"], buffers["input_scale"]
        if weight.dtype is not E4M3 or self._awaited:
            weight, scale = self._operands("weight")
        try:
            bias = self._parameters["bias"]
        except KeyError:  # In a replica it is a plain attribute.
            bias = self.bias
        block, limit, accumulation = self.block, self.amax_limit, self.accumulation
        # On a GPU, decoding is bound by the host's time, so the usual call skips the general function's Python.
        if (
            not is_dynamo_compiling()
            and type(input) is type(weight) is type(scale) is Tensor
            and input.is_cuda
            and input.dtype is not float64
            and not (is_watched() or _is_any_autocast_enabled() or is_capturing())
            and not (is_grad_enabled() and (input.requires_grad or scale.requires_grad))
            and (bias is None or (type(bias) is Parameter and not (bias.requires_grad and is_grad_enabled())))
            and (input_scale is None or not needs_operator((input_scale,)))
        ):
            if block is not None:  # A bare grid of scales could be taken for a row of them.
                weight, scale = pack(weight, scale, "e4m3", block), None
            if input_scale is None and limit is None and accumulation == "accurate":
                return plain_linear(input, weight, scale, bias)  # Keywords take time to pass and to parse.
            return plain_linear(
                input, weight, scale, bias, input_scale=input_scale, amax_limit=limit, accumulation=accumulation
            )
        return _forward(input, weight, scale, block, bias, input_scale, limit, accumulation, self.fp8_backward)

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
            limit: Any = self.input_scale_ub
            destination[prefix + AMAX_LIMIT_KEY] = limit if keep_vars else copy_for(limit, self._load_limit)

    def _load_limit(self, limit: Tensor) -> None:
        self.load_state_dict({AMAX_LIMIT_KEY: limit}, strict=False)

    def _read_scales(self, entries: dict[str, Any]) -> dict[str, Tensor]:
        scales = read_scales(self, entries)
        if "weight_scale" in scales and was_captured(self._buffers["weight"]):  # type: ignore[arg-type]
            scale = scales["weight_scale"]
            scales["weight_scale"] = scale.expand_as(self.weight_scale) if scale.numel() == 1 else scale
        for name, scale in scales.items():
            if (old := self._buffers[name]) is None or old.shape != scale.shape:
                self._refuse_if_captured(name)
        for key in BLOCK_SCALE_KEY, ZERO_POINT_KEY:
            entries.pop(key, None)
        limit, present = entries.pop(AMAX_LIMIT_KEY, None), self.input_scale_ub
        if limit is not None and not limit.is_meta and (present is None or float(limit) != float(present)):
            self._refuse_if_captured(AMAX_LIMIT_KEY)
            self.amax_limit = float(limit)
        return scales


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
    if type(weight) is Weight:  # A graph that torch.fx made has read the attribute.
        weight = weight.codes
    if block is not None:
        weight, scale = pack(weight, scale, "e4m3", block), None
    options: dict[str, Any] = {"amax_limit": amax_limit, "accumulation": accumulation, "fp8_backward": fp8_backward}
    return linear(x, weight, scale, bias, input_scale=input_scale, **options)
