"""The FP8 experts of a mixture-of-experts layer."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from fp8mm._gradients import Stack, run_stacks
from fp8mm._ops.options import check_linear_options
from fp8mm._ops.quantized import Quantized
from fp8mm.torch._formats.checkpoints import read_expert_scale
from fp8mm.torch._layers.frozen import FrozenModule, parse_block
from fp8mm.torch._ops.functions import default_dtype
from fp8mm.torch._ops.gradients import ACTIVATIONS, ARRAYS, activate
from fp8mm.torch._ops.moe import moe

Activation: TypeAlias = str | Callable[[Tensor], Tensor] | None
Updates: TypeAlias = Mapping[str, Sequence[tuple[Tensor, Tensor]]]

MOST_EXPERTS = 1024  # This is the limit of fp8mm.moe.


class Experts(FrozenModule):
    """A stack of MLPs with frozen e4m3 weights, of which each token runs those that a router chose.

    The weights are `gate_up_proj` [E, 2I, H], or `up_proj` [E, I, H] unless `gated`, and `down_proj` [E, H, I]. They
    read as floats of type `dtype`, and with `bias` each has a `<name>_bias`.

    activation: a name, as in `fp8mm.moe`, or a function from the first product's result to the second's input.
    fp8_backward: as in `Linear`.

    A new module holds zeros, ready for `load_state_dict`.
    """

    fp8_backward = False  # A module that an earlier release pickled has no value of its own.
    # peft lays out an adapter by this. It is true if the float module's own was wrong, so that its adapters still fit.
    is_transposed = False

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = "silu",
        gated: bool = True,
        block: Sequence[int] | None = None,
        accumulation: str = "accurate",
        fp8_backward: bool = False,
    ) -> None:
        check_linear_options(None, accumulation)
        if not callable(activation) and activation not in ACTIVATIONS:
            raise ValueError(f"activation is {activation!r}; it must be a function, or one of {list(ACTIVATIONS)}.")
        super().__init__()
        self._float_dtype = dtype or torch.get_default_dtype()
        self.num_experts, self.hidden_size, self.intermediate_size = num_experts, hidden_size, intermediate_size
        self.activation, self.gated, self.accumulation = activation, gated, accumulation
        self.block, self.fp8_backward = parse_block(block), fp8_backward
        self.weight_names = "gate_up_proj" if gated else "up_proj", "down_proj"
        self._fits_moe = gated and not bias and not callable(activation) and num_experts <= MOST_EXPERTS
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

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, updates: Updates | None = None
    ) -> Tensor:
        """Takes [..., H], [..., top] and [..., top]. An index outside [0, E) adds nothing.

        updates: by a weight's name, pairs of [E, N, r] and [E, r, K] whose products are added to it, as under LoRA.
        """
        first, second = (self._quantized(name) for name in self.weight_names)
        options: dict[str, Any] = {"accumulation": self.accumulation}
        if self.fp8_backward:
            options["fp8_backward"] = True
        if self._fits_moe and not updates:
            return moe(hidden_states, first, second, top_k_index, top_k_weights, activation=self.activation, **options)
        if updates and any(name not in self.weight_names for name in updates):
            raise ValueError(f"updates has the keys {list(updates)}; each must be one of {self.weight_names}.")
        stacks = [
            Stack(weight, getattr(self, f"{name}_bias"), updates.get(name, ()) if updates else ())
            for name, weight in zip(self.weight_names, (first, second), strict=True)
        ]
        return run_mlps(hidden_states, top_k_index, top_k_weights, stacks, self.activation, self.gated, **options)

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


def run_mlps(
    x: Tensor, ids: Tensor, shares: Tensor, stacks: Sequence[Stack], activation: Activation, gated: bool, **options: Any
) -> Tensor:
    """Runs any form of experts by grouped products."""
    between = activation if callable(activation) else partial(activate, activation, gated)
    first, second = stacks
    result: Tensor = run_stacks(ARRAYS, x, ids, shares, first, between, second, out_dtype=default_dtype(x), **options)
    return result


def may_be_experts(module: nn.Module) -> bool:
    down = module._parameters.get("down_proj")
    return down is not None and down.dim() == 3
