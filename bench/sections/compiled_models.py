"""Times transformers' own decoder layers, compiled: in bfloat16, after convert, and with torchao."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeDecoderLayer

from fp8mm.torch import convert
from harness.results import Row
from harness.rig import Entrant, Rig, compiled, near, prepared_copy

# One layer's weights are several times the L2 cache, so that repeating it keeps them as cold as a whole model would.
CALLS, UNCAPTURED_CALLS = 4, 200
# Both sides of four products are quantized, and a router may then choose other experts for some tokens.
TOLERANCE = 0.3
CONTEXT = 1024  # A decoded token attends to this many.


class Model(NamedTuple):
    name: str
    layer_class: Any
    config_class: Any
    sizes: dict[str, int]


LLAMA = Model(
    "Llama 3 8B",
    LlamaDecoderLayer,
    transformers.LlamaConfig,
    {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8},
)
QWEN = Model(
    "Qwen3-30B-A3B",
    Qwen3MoeDecoderLayer,
    transformers.Qwen3MoeConfig,
    {"hidden_size": 2048, "moe_intermediate_size": 768, "num_attention_heads": 32, "num_key_value_heads": 4},
)
# Each has a model and a count of new tokens. No tokens stands for the layer's MLP on one row, without a CUDA graph.
CASES = [(LLAMA, 1), (LLAMA, 2048), (QWEN, 512), (LLAMA, 0)]


class FullCache:
    """Holds CONTEXT keys and values, of which the last are the new token's. It never grows, so a graph can repeat."""

    def __init__(self, config: Any, device: torch.device) -> None:
        shape = 1, config.num_key_value_heads, CONTEXT, config.head_dim
        self.keys, self.values = (torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(2))

    def update(self, keys: Tensor, values: Tensor, *_others: Any) -> tuple[Tensor, Tensor]:
        self.keys[:, :, -1:], self.values[:, :, -1:] = keys, values
        return self.keys, self.values


def decoder_layers(rig: Rig) -> Iterator[Row]:
    for model, tokens in CASES:
        kind = "MLP on one row, no graph" if not tokens else "decode" if tokens == 1 else f"prefill of {tokens}"
        with torch.no_grad():
            row = _race(rig, model, tokens)
        yield {"case": f"{model.name}, {kind}"} | row


def _race(rig: Rig, model: Model, tokens: int) -> Row:
    torch.manual_seed(0)
    implementations = {"attn_implementation": "sdpa", "experts_implementation": "grouped_mm"}
    config = model.config_class(head_dim=128, **model.sizes, **implementations)
    with rig.device:
        original = model.layer_class(config, 0).bfloat16().eval().requires_grad_(False)
        x = torch.randn(1, max(tokens, 1), config.hidden_size, dtype=torch.bfloat16)
        angles = torch.arange(x.shape[1])[None, :, None] * 500_000.0 ** -(torch.arange(128) % 64 / 64)
    for weight in original.parameters():
        if weight.dim() > 1:
            weight.normal_(0, weight.shape[-1] ** -0.5)
    rotation = angles.cos().bfloat16(), angles.sin().bfloat16()
    cache = FullCache(config, rig.device) if tokens == 1 else None

    def run(layer: Any, x: Tensor) -> Any:
        return layer(x, position_embeddings=rotation, past_key_values=cache) if tokens else x + layer.mlp(x)

    # What the layer adds to x is checked, since x itself would hide a wrong product.
    added = run(original, x).float() - x

    def entrant(prepare: Callable[[nn.Module], object]) -> Entrant:
        prepared = prepared_copy(original, prepare)
        step = compiled(run)
        return near(lambda _: step(prepared(), x), added, TOLERANCE, lambda y: y.float() - x)

    entrants = {"fp8mm": entrant(lambda layer: convert(layer, scope="all")), "bfloat16": entrant(lambda _: None)}
    if model is LLAMA and tokens and importlib.util.find_spec("torchao"):
        entrants["torchao rowwise"] = entrant(_quantize_with_torchao)
    return rig.race(entrants, CALLS) if tokens else rig.race_uncaptured(entrants, UNCAPTURED_CALLS)


def _quantize_with_torchao(layer: nn.Module) -> None:
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    quantize_(layer, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False))
