"""Times a forward and a backward pass through a layer's experts: frozen as under LoRA, and trained."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from fp8mm._gradients import run_experts
from fp8mm.torch import convert, convert_for_training
from fp8mm.torch._ops.gradients import ARRAYS
from harness.results import Row
from harness.rig import Entrant, Rig, near, prepared_copy
from harness.shapes import Experts

TOLERANCE = 0.15  # A gradient has passed through up to three FP8 products.
CALLS = 4
FROZEN = [(Experts(128, 8, 2048, 768), 4096), (Experts(8, 2, 4096, 14336), 4096), (Experts(64, 6, 2048, 1408), 4096)]
# The sweeps show from how many tokens for each expert training pays.
TRAINED = [
    *((Experts(8, 2, 4096, 8192), tokens) for tokens in (12288, 8192, 4096, 2048)),
    *((Experts(32, 4, 2048, 1024), tokens) for tokens in (32768, 8192)),
]


def frozen(rig: Rig) -> Iterator[Row]:
    recipes = {
        "fp8mm": functools.partial(convert, scope="all"),
        "fp8mm FP8 backward": functools.partial(convert, scope="all", fp8_backward=True),
    }
    for model, tokens in FROZEN:
        yield _race(rig, _block(rig, model).requires_grad_(False), model, tokens, recipes)


def trained(rig: Rig) -> Iterator[Row]:
    for model, tokens in TRAINED:
        yield _race(rig, _block(rig, model), model, tokens, {"fp8mm": convert_for_training})


def _block(rig: Rig, model: Experts) -> nn.Module:
    sizes = {"num_local_experts": model.experts, "hidden_size": model.width, "intermediate_size": model.inner}
    config = MixtralConfig(**sizes, experts_implementation="grouped_mm")
    torch.manual_seed(0)
    with rig.device:
        block = nn.ModuleDict({"experts": MixtralExperts(config)})
    for weight in block.bfloat16().parameters():
        nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
    return block


def _in_bfloat16(block: Any, x: Tensor, ids: Tensor, shares: Tensor) -> Any:
    """Routes the tokens as fp8mm does, which takes fewer passes than in transformers."""

    def experts(rows: Tensor, offsets: Tensor) -> Tensor:
        gate, up = functional.grouped_mm(rows, block.gate_up_proj.mT, offs=offsets).chunk(2, -1)
        return functional.grouped_mm(functional.silu(gate) * up, block.down_proj.mT, offs=offsets)

    return run_experts(ARRAYS, x, ids, shares, block.num_experts, experts)


def _race(rig: Rig, block: nn.Module, model: Experts, tokens: int, recipes: dict[str, Any]) -> Row:
    with rig.device:
        x, gradient = torch.randn(2, tokens, model.width, dtype=torch.bfloat16)
        shares, ids = torch.rand(tokens, model.experts).softmax(-1).topk(model.top)
    inputs = x.requires_grad_(), shares.requires_grad_()

    def step(module: Callable[[], Any], forward: Callable[..., Any], _: int) -> tuple[Tensor, ...]:
        weights = [each for each in module().parameters() if each.requires_grad]
        return torch.autograd.grad(forward(module().experts, x, ids, shares), [*inputs, *weights], gradient)

    expected = step(lambda: block, nn.Module.__call__, 0)

    def errors(gradients: tuple[Tensor, ...]) -> Tensor:
        """Joining the gradients would take several times the weights' memory."""
        pairs = zip(gradients, expected, strict=True)
        return 1 + torch.stack([(ours - theirs).norm().float() / theirs.norm() for ours, theirs in pairs])

    def entrant(module: Callable[[], Any], forward: Callable[..., Any] = nn.Module.__call__) -> Entrant:
        ones = torch.ones(len(expected), device=rig.device)
        return near(functools.partial(step, module, forward), ones, TOLERANCE, errors)

    entrants = {name: entrant(prepared_copy(block, prepare)) for name, prepare in recipes.items()}
    entrants |= {"bfloat16": entrant(lambda: block, _in_bfloat16), "transformers": entrant(lambda: block)}
    case = f"{tokens} tokens, {model}, {tokens * model.top // model.experts} for each expert"
    return {"case": case, "m": tokens} | rig.race_uncaptured(entrants, CALLS)
