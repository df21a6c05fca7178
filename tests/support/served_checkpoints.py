"""Small seeded checkpoints in each FP8 format that vLLM loads, and the float model that each stands for."""

import json

import torch
from safetensors.torch import save_file

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_GROUPS = {"strategy": "group", "group_size": 128, "dynamic": True}


def compressed(weights, inputs):
    group = {"targets": ["Linear"], "weights": _FP8 | weights, "input_activations": inputs and _FP8 | inputs}
    ignored = ["lm_head", r"re:.*mlp\.gate$"]
    groups = {"group_0": group}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "ignore": ignored,
        "config_groups": groups,
    }


def plain(activations, **others):
    routers = [f"model.layers.{layer}.mlp.gate" for layer in range(8)]
    return {"quant_method": "fp8", "activation_scheme": activations, "modules_to_not_convert": routers, **others}


# Each has its configuration, what shares a weight's scale, the scale's name, and whether inputs have stored scales.
FORMATS = {
    "fp8-tensor": (plain("dynamic"), "tensor", "weight_scale", False),
    "fp8-static": (plain("static"), "tensor", "weight_scale", True),
    "fp8-block": (plain("dynamic", weight_block_size=[128, 128]), "block", "weight_scale_inv", False),
    "compressed-row": (
        compressed({"strategy": "channel"}, {"strategy": "token", "dynamic": True}), "row", "weight_scale", False
    ),
    "compressed-static": (
        compressed({"strategy": "tensor"}, {"strategy": "tensor", "dynamic": False}), "tensor", "weight_scale", True
    ),
    "compressed-block": (
        compressed({"strategy": "block", "block_structure": [128, 128]}, _GROUPS), "block", "weight_scale", False
    ),
}  # fmt: skip

_COMMON = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 256,
    "max_position_embeddings": 1024,
    "hidden_act": "silu",
    "rms_norm_eps": 0.01,  # This is large enough to be missed.
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
LLAMA = _COMMON | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
QWEN3_MOE = _COMMON | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "moe_intermediate_size": 256,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
}


def write(folder, model, format):
    """Writes `folder/fp8`, and `folder/floats` with the same weights in bfloat16. Returns those floats by name."""
    quantization, granularity, scale_name, is_static = FORMATS[format]
    generator = torch.Generator().manual_seed(0)
    floats, stored = {}, {}
    for name, shape in _shapes(model):
        values = torch.randn(shape, generator=generator)
        if "_proj.weight" in name:
            stem = name.removesuffix("weight")
            scale, spread = _scales(shape, granularity, generator)
            stored[name], stored[stem + scale_name] = (values * 64).to(torch.float8_e4m3fn), scale
            floats[name] = (stored[name].float() * spread).bfloat16()
            if is_static:
                stored[stem + "input_scale"] = torch.tensor([0.08])
        else:
            deviation = 1 if "embed" in name else 0.25 if len(shape) == 1 else shape[-1] ** -0.5
            floats[name] = stored[name] = (values * deviation + ("norm" in name)).bfloat16()
    for child, tensors, extra in ("fp8", stored, {"quantization_config": quantization}), ("floats", floats, {}):
        (folder / child).mkdir(parents=True)
        (folder / child / "config.json").write_text(json.dumps(model | extra))
        save_file(tensors, folder / child / "model.safetensors", {"format": "pt"})
    return floats


def _scales(shape, granularity, generator):
    """Returns scales that differ as much as fourfold, and the same in a shape that multiplies the weight."""
    rows, columns = shape
    grid = {"tensor": (1,), "row": (rows, 1), "block": (rows // 128, columns // 128)}[granularity]
    # Powers of two lose nothing when vLLM merges the projections of a layer under one scale.
    scale = 2.0 ** -torch.randint(3, grid, generator=generator) * columns**-0.5 / 48
    return scale, scale.repeat_interleave(128, 0).repeat_interleave(128, 1) if granularity == "block" else scale


def _shapes(model):
    hidden, head = model["hidden_size"], model["head_dim"]
    queries, keys = model["num_attention_heads"] * head, model["num_key_value_heads"] * head
    yield from ((name, (model["vocab_size"], hidden)) for name in ("model.embed_tokens.weight", "lm_head.weight"))
    yield "model.norm.weight", (hidden,)
    for index in range(model["num_hidden_layers"]):
        shapes = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        shapes |= {"self_attn.q_proj": (queries, hidden), "self_attn.o_proj": (hidden, queries)}
        shapes |= {"self_attn.k_proj": (keys, hidden), "self_attn.v_proj": (keys, hidden)}
        blocks, inner = ["mlp"], model["intermediate_size"]
        if experts := model.get("num_experts"):
            shapes |= {"mlp.gate": (experts, hidden), "self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
            blocks, inner = [f"mlp.experts.{expert}" for expert in range(experts)], model["moe_intermediate_size"]
        for block in blocks:
            shapes |= {f"{block}.{name}_proj": (inner, hidden) for name in ("gate", "up")}
            shapes[f"{block}.down_proj"] = (hidden, inner)
        for name, shape in shapes.items():
            yield f"model.layers.{index}.{name}.weight", shape
            if model.get("mlp_bias") and name.startswith("mlp."):
                yield f"model.layers.{index}.{name}.bias", shape[:1]
