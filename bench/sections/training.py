"""Times a forward and a backward pass: of Llama's MLP block in training, and of frozen layers as under LoRA."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fp8mm.torch import Linear, convert_for_training
from harness import shapes
from harness.results import Row, case
from harness.rig import Entrant, Rig, compiled, near, prepared_copy
from harness.shapes import Shape

TOLERANCE = 0.15  # A gradient has passed through up to three FP8 products.
BLOCK_CALLS, FROZEN_CALLS, GRAPH_CALLS = 4, 20, 2


class MlpBlock(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width, 1e-6)
        self.gate, self.up = nn.Linear(width, inner, bias=False), nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        normalized = self.norm(x)
        result: Tensor = x + self.down(functional.silu(self.gate(normalized)) * self.up(normalized))
        return result


def mlp_block(rig: Rig) -> Iterator[Row]:
    recipes: dict[str, Callable[[nn.Module], object]] = {"fp8mm": convert_for_training, "bfloat16": lambda _: None}
    peers = ("tensorwise", "rowwise") if importlib.util.find_spec("torchao") else ()
    for tokens, width, inner in shapes.TRAINING:
        torch.manual_seed(0)
        with rig.device:
            original = MlpBlock(width, inner).bfloat16()
            x, gradient = torch.randn(2, tokens, width, dtype=torch.bfloat16)
        entrant = functools.partial(_block_entrant, original, x.requires_grad_(), gradient)
        entrants = {name: entrant(prepare, False) for name, prepare in recipes.items()}
        in_graphs = rig.race(entrants, GRAPH_CALLS)["us"]
        if (tokens, width, inner) == shapes.TRAINING[0]:  # The smaller blocks show where FP8 stops paying.
            recipes_too = recipes | {f"torchao {name}": functools.partial(_use_torchao, name) for name in peers}
            entrants |= {f"{name} compiled": entrant(prepare, True) for name, prepare in recipes_too.items()}
        row = {"case": f"{tokens} tokens, {width} by {inner}", "m": tokens, "graph_us": in_graphs}
        yield row | rig.race_uncaptured(entrants, BLOCK_CALLS)


def _block_entrant(
    original: nn.Module, x: Tensor, gradient: Tensor, prepare: Callable[[nn.Module], object], is_compiled: bool
) -> Entrant:
    def apply(block: nn.Module, x: Tensor) -> Any:
        return block(x)

    forward = compiled(apply) if is_compiled else apply

    prepared = prepared_copy(original, prepare)

    def step(_: int) -> tuple[Tensor, ...]:
        return torch.autograd.grad(forward(prepared(), x), [x, *prepared().parameters()], gradient)

    def joined(gradients: tuple[Tensor, ...]) -> Tensor:
        """Each gradient counts alike. The residual's share of x's is taken off, since it would hide a wrong product."""
        parts = gradients[0] - gradient, *gradients[1:]
        return torch.cat([part.float().flatten() / norm for part, norm in zip(parts, norms, strict=True)])

    expected = torch.autograd.grad(original(x), [x, *original.parameters()], gradient)
    norms = [part.float().norm() for part in (expected[0] - gradient, *expected[1:])]
    return near(step, joined(expected), TOLERANCE, joined)


def _use_torchao(recipe: str, block: nn.Module) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    convert_to_float8_training(block, config=Float8LinearConfig.from_recipe_name(recipe))


def frozen_layers(rig: Rig) -> Iterator[Row]:
    for shape in shapes.FROZEN:
        yield case(shape) | _race_frozen(rig, shape)


def _race_frozen(rig: Rig, shape: Shape) -> Row:
    torch.manual_seed(0)
    with rig.device:
        original = nn.Linear(shape.k, shape.n, bias=False).bfloat16().requires_grad_(False)
        x = torch.randn(shape.m, shape.k, dtype=torch.bfloat16, requires_grad=True)
        gradient = torch.randn(shape.m, shape.n, dtype=torch.bfloat16)
    expected = (gradient @ original.weight).float()

    def entrant(layer: nn.Module) -> Entrant:
        return near(lambda _: torch.autograd.grad(layer(x), x, gradient)[0], expected, TOLERANCE)

    layers = {
        "fp8mm": Linear.from_linear(original),
        "fp8mm FP8 backward": Linear.from_linear(original, fp8_backward=True),
        "bfloat16": original,
    }
    entrants = {name: entrant(layer) for name, layer in layers.items()}
    return rig.race_uncaptured(entrants, FROZEN_CALLS) | {"graph_us": rig.race(entrants, GRAPH_CALLS)["us"]}
