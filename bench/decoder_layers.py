"""Times decoder layers of Llama 3 8B's shape, with random weights, in bfloat16 and after fp8mm.torch.convert."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import torch
from results import Row
from rig import Entrant, Rig
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from fp8mm.torch import convert

HEAD = 128
# One layer's weights are several times the L2 cache, so that repeating it keeps them as cold as a whole model would.
CALLS = 4
# Leaves room for the worst of 10^7 elements, after both sides of four products have been quantized.
TOLERANCE = 0.7


class Sizes(NamedTuple):
    heads: int
    kv_heads: int
    intermediate: int


class Step(NamedTuple):
    batch: int
    tokens: int  # new ones, in each sequence
    context: int  # those and the cached ones

    def __str__(self) -> str:
        kind = "decode" if self.tokens == 1 else "prefill"
        return f"{kind}, batch {self.batch}, {self.context} tokens"


LLAMA_3_8B = Sizes(heads=32, kv_heads=8, intermediate=14336)
STEPS = [
    Step(1, 1, 1024),
    Step(16, 1, 1024),
    Step(64, 1, 1024),
    Step(1, 512, 512),
    Step(1, 2048, 2048),
    Step(4, 2048, 2048),
]


class DecoderLayer(nn.Module):
    """Q, K and V share one product, and so do gate and up, as in inference servers. The rest is eager PyTorch."""

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        super().__init__()
        self.sizes = sizes
        hidden = sizes.heads * HEAD

        def projection(inputs: int, outputs: int) -> nn.Linear:
            return nn.Linear(inputs, outputs, bias=False, device=device, dtype=torch.bfloat16)

        self.attention_norm = nn.RMSNorm(hidden, 1e-5, device=device, dtype=torch.bfloat16)
        self.qkv_proj = projection(hidden, hidden + 2 * sizes.kv_heads * HEAD)
        self.o_proj = projection(hidden, hidden)
        self.mlp_norm = nn.RMSNorm(hidden, 1e-5, device=device, dtype=torch.bfloat16)
        self.gate_up_proj = projection(hidden, 2 * sizes.intermediate)
        self.down_proj = projection(sizes.intermediate, hidden)

    def forward(self, x: Tensor, rotation: Tensor, cache: Tensor) -> Tensor:
        x = x + self.o_proj(self.attend(self.qkv_proj(self.attention_norm(x)), rotation, cache))
        gate, up = self.gate_up_proj(self.mlp_norm(x)).chunk(2, -1)
        return torch.add(x, self.down_proj(functional.silu(gate) * up))

    def attend(self, qkv: Tensor, rotation: Tensor, cache: Tensor) -> Tensor:
        """The cache is [2, batch, kv_heads, context, HEAD], and its last positions are the new tokens'."""
        batch, tokens, _ = qkv.shape
        heads, kv_heads, _ = self.sizes
        vectors = qkv.view(batch, tokens, -1, HEAD)
        qk = vectors[:, :, :-kv_heads]
        qk = torch.addcmul(qk * rotation[0], qk.roll(HEAD // 2, -1), rotation[1]).transpose(1, 2)
        cache[0, :, :, -tokens:] = qk[:, heads:]
        cache[1, :, :, -tokens:] = vectors[:, :, -kv_heads:].transpose(1, 2)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # PyTorch's own choice changes from version to version
            mixed = functional.scaled_dot_product_attention(
                qk[:, :heads], cache[0], cache[1], is_causal=tokens > 1, enable_gqa=True
            )
        return mixed.transpose(1, 2).reshape(batch, tokens, -1)


def build_layers(sizes: Sizes, device: torch.device) -> dict[str, nn.Module]:
    torch.manual_seed(0)
    original = DecoderLayer(sizes, device).requires_grad_(False)
    converted = copy.deepcopy(original)
    convert(converted)
    return {"fp8mm": converted, "bfloat16": original}


def entrants(layers: dict[str, nn.Module], sizes: Sizes, step: Step, device: torch.device) -> dict[str, Entrant]:
    x = 0.1 * torch.randn(step.batch, step.tokens, sizes.heads * HEAD, device=device, dtype=torch.bfloat16)
    cache = torch.randn(2, step.batch, sizes.kv_heads, step.context, HEAD, device=device, dtype=torch.bfloat16)
    positions = torch.arange(step.context - step.tokens, step.context, device=device)
    angles = positions[:, None, None] * 500_000.0 ** (-torch.arange(0, HEAD, 2, device=device) / HEAD)
    rotation = torch.stack([angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], -1)]).bfloat16()

    # What the layer adds to x is checked, token by token: x itself would hide a wrong product.
    added = layers["bfloat16"](x, rotation, cache).float() - x
    typical = added.square().mean(-1, keepdim=True).sqrt()

    def entrant(layer: nn.Module) -> Entrant:
        return Entrant(
            lambda _: layer(x, rotation, cache), added / typical, TOLERANCE, lambda y: (y.float() - x) / typical
        )

    return {name: entrant(layer) for name, layer in layers.items()}


def decoder_layers(rig: Rig) -> Iterator[Row]:
    layers = build_layers(LLAMA_3_8B, rig.device)
    for step in STEPS:
        yield {"case": str(step), **step._asdict()} | rig.race(entrants(layers, LLAMA_3_8B, step, rig.device), CALLS)
