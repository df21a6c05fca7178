"""The served models as configurations. Their weights are seeded, so nothing is downloaded."""

import zlib
from typing import Any

_SHARED = {
    "hidden_act": "silu",
    "num_attention_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
_LLAMA_3_8B = _SHARED | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
_QWEN3_30B_A3B = _SHARED | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 8,  # Two engines with all 48 would not fit beside the others.
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_key_value_heads": 4,
    "vocab_size": 151936,
}

_E4M3 = {"num_bits": 8, "type": "float"}
_ROWS = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": _E4M3 | {"strategy": "channel"},
            "input_activations": _E4M3 | {"strategy": "token", "dynamic": True},
        }
    },
}
_BLOCKS = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": [f"model.layers.{layer}.mlp.gate" for layer in range(48)],
}

MODELS: dict[str, dict[str, Any]] = {
    "llama-rows": _LLAMA_3_8B | {"quantization_config": _ROWS},
    "llama-blocks": _LLAMA_3_8B | {"quantization_config": _BLOCKS},
    "qwen-experts": _QWEN3_30B_A3B | {"quantization_config": _BLOCKS},
}

_CODE_DEVIATION = 56
_BRANCH_GAIN = 0.3  # Each block adds less than the residual holds, as in a trained model.


def seed_weights(model: Any) -> None:
    """vLLM's own dummy weights are nearly all zero in FP8, and a GPU that multiplies zeros runs faster."""
    import torch

    parameters = {name: parameter.data for name, parameter in model.named_parameters()}
    for name, values in parameters.items():
        generator = torch.Generator(values.device).manual_seed(zlib.crc32(name.encode()))
        if values.dtype == torch.float8_e4m3fn:
            values.copy_(
                torch.empty_like(values, dtype=torch.bfloat16).normal_(0, _CODE_DEVIATION, generator=generator)
            )
        elif "weight_scale" in name:
            inputs = parameters[name.partition("_scale")[0]].shape[-1]
            gain = _BRANCH_GAIN if any(part in name for part in ("o_proj", "down_proj", "w2_")) else 1
            values.uniform_(0.5, 1.5, generator=generator).mul_(gain * inputs**-0.5 / _CODE_DEVIATION)
        elif values.ndim == 2:
            values.normal_(0, 1 if "embed" in name else values.shape[1] ** -0.5, generator=generator)
        else:
            values.fill_(1)
