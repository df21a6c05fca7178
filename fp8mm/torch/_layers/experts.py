"""The FP8 experts of a mixture-of-experts layer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8mm._ops.options import check_linear_options
from fp8mm._ops.quantized import Quantized, pack
from fp8mm.torch._formats.checkpoints import read_expert_scale
from fp8mm.torch._layers.frozen import FrozenModule, parse_block
from fp8mm.torch._ops.functions import grouped_matmul, linear
from fp8mm.torch._ops.gradients import ACTIVATIONS, activate
from fp8mm.torch._ops.moe import moe

_MOST_EXPERTS = 1024  # This is the limit of fp8mm.moe.


class Experts(FrozenModule):
    """A stack of MLPs with frozen e4m3 weights, of which each token runs those that a router chose.

    The weights are `gate_up_proj` [E, 2I, H], or `up_proj` [E, I, H] unless `gated`, and `down_proj` [E, H, I]. They
    read as floats of type `dtype`, and with `bias` each has a `<name>_bias`.

    activation: a name, as in `fp8mm.moe`, or a function from the first product's result to the second's input.

    A new module holds zeros, ready for `load_state_dict`.
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | Callable[[Tensor], Tensor] | None = "silu",
        gated: bool = True,
        block: Sequence[int] | None = None,
        accumulation: str = "accurate",
    ) -> None:
        check_linear_options(None, accumulation)
        if not callable(activation) and activation not in ACTIVATIONS:
            raise ValueError(f"activation is {activation!r}; it must be a function, or one of {list(ACTIVATIONS)}.")
        super().__init__()
        self._float_dtype = dtype or torch.get_default_dtype()
        self.num_experts, self.hidden_size, self.intermediate_size = num_experts, hidden_size, intermediate_size
        self.activation, self.gated, self.accumulation = activation, gated, accumulation
        self.block = parse_block(block)
        self.weight_names = "gate_up_proj" if gated else "up_proj", "down_proj"
        self._fits_moe = gated and not bias and not callable(activation) and num_experts <= _MOST_EXPERTS
        shapes = (intermediate_size * (2 if gated else 1), hidden_size), (hidden_size, intermediate_size)
        for name, (rows, columns) in zip(self.weight_names, shapes, strict=True):
            self._add_weight(name, (num_experts, rows, columns), device)
            zeros = nn.Parameter(torch.zeros(num_experts, rows, dtype=dtype, device=device), requires_grad=False)
            self.register_parameter(f"{name}_bias", zeros if bias else None)

    gate_up_proj = property(lambda self: self._view("gate_up_proj"))
    up_proj = property(lambda self: self._view("up_proj"))
    down_proj = property(lambda self: self._view("down_proj"))

    def quantized(self, name: str) -> Quantized[Tensor]:
        """Returns the codes and scale of one of `weight_names`, in the module's own memory."""
        if name not in self.weight_names:
            raise ValueError(f"name is {name!r}; it must be one of {self.weight_names}.")
        return self._quantized(name)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Takes [..., H], [..., top] and [..., top]. An index outside [0, E) adds nothing."""
        needs_gradient = torch.is_grad_enabled() and any(
            each is not None and each.requires_grad
            for each in (hidden_states, top_k_weights, *self._parameters.values())
        )
        if self._fits_moe and not needs_gradient:
            gate_up, down = self.quantized("gate_up_proj"), self.quantized("down_proj")
            options = {"activation": self.activation, "accumulation": self.accumulation}
            return moe(hidden_states, gate_up, down, top_k_index, top_k_weights, **options)  # type: ignore[arg-type]
        ids, slots = top_k_index.flatten().long().sort(stable=True)
        is_held = (ids >= 0) & (ids < self.num_experts)
        ids = ids.clamp(0, self.num_experts - 1)
        ends = torch.searchsorted(ids, torch.arange(self.num_experts, device=ids.device), right=True, out_int32=True)
        x = hidden_states.reshape(-1, self.hidden_size)[slots // top_k_index.shape[-1]]
        x = self._multiply(x, self.weight_names[0], ids, ends, needs_gradient)
        x = self.activation(x) if callable(self.activation) else activate(self.activation, self.gated, x)
        x = self._multiply(x, "down_proj", ids, ends, needs_gradient)
        by_slot = x.where(is_held[:, None], 0)[slots.argsort()].view(*top_k_index.shape, self.hidden_size)
        return (by_slot * top_k_weights[..., None].float()).sum(-2).to(x.dtype)

    def _multiply(self, x: Tensor, name: str, ids: Tensor, ends: Tensor, needs_gradient: bool) -> Tensor:
        """The rows of x are sorted by their experts' `ids`."""
        data, scale = self.quantized(name)
        if needs_gradient:  # Only linear has a backward pass. Reading the ends waits for the device.
            groups = zip(x.tensor_split(ends[:-1].tolist()), data, scale, strict=True)
            options: dict[str, Any] = {"accumulation": self.accumulation}
            y = torch.cat([linear(rows, pack(w, s, "e4m3", self.block), **options) for rows, w, s in groups])
        else:
            y = grouped_matmul(x, self.quantized(name).mT, offsets=ends, accumulation=self.accumulation)
        bias = self._parameters[f"{name}_bias"]
        return y if bias is None else y + bias[ids].to(y.dtype)

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, weight=e4m3{f', block={self.block}' if self.block else ''}"
        )

    def _read_scales(self, entries: dict[str, Any]) -> dict[str, Tensor]:
        scales = {}
        for name in self.weight_names:
            if (scale := read_expert_scale(name, self._view(name).shape, self.block, entries)) is not None:
                entries.pop(f"{name}_scale_inv", None)
                scales[f"{name}_scale"] = scale
        return scales


def may_be_experts(module: nn.Module) -> bool:
    down = module._parameters.get("down_proj")
    return down is not None and down.dim() == 3
