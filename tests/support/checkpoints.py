"""Small transformers models, and FP8 checkpoints of them in each producer's layout."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from fp8mm.torch import Experts, Linear

TOKENS = torch.arange(3, 51).view(2, 24)
_SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1, "vocab_size": 64}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_EXTRAS = {
    "mamba": {"intermediate_size": 512},
    "qwen3_moe": {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "head_dim": 64},
    "llama4_text": {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size_mlp": 128},
    "granitemoe": {"num_local_experts": 3, "num_experts_per_tok": 3},
    "mixtral": {"num_local_experts": 2},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size": 256},
}
PROJECTION = re.compile(r"(_proj|\.w[123])\.weight$")
BLOCKS, ROWS, WHOLE = (128, 128), (1, None), (None, None)
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
FBGEMM = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
STATIC = torch.tensor(2.0**-5)
QUERY, UP = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.up_proj"


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


def compressed(**weights):
    scheme = {"type": "float", "num_bits": 8, "strategy": "channel"} | weights
    return {"quant_method": "compressed-tensors", "config_groups": {"g": {"targets": ["Linear"], "weights": scheme}}}


def inverse(grid):
    return {"weight_scale_inv": grid}


def plain(grid):
    return {"weight_scale": grid}


def static(grid):
    return {"weight_scale": grid.view(()), "input_scale": STATIC.clone()}


def small_model(model_type, **changes):
    """Rows and columns differ in size, so that a scale which is applied in the wrong place shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | _EXTRAS.get(model_type, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(std=0.02)
        elif weight.dim() > 1:
            weight.data *= (0.5 + torch.rand(*weight.shape[:-1], 1)) * torch.linspace(0.5, 1.5, weight.shape[-1])
    return model


def vision_language_model():
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
    text = _SIZES | {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 384, "head_dim": 64}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 256}
    vision |= {"deepstack_visual_indexes": [], "num_position_embeddings": 4}
    config = transformers.Qwen3VLMoeConfig(text_config=text | {"rope_parameters": rope}, vision_config=vision)
    return transformers.Qwen3VLMoeForConditionalGeneration(config).eval()


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits.float().cpu()


def distance(result, expected):
    return float((result - expected).norm() / expected.norm())


def per_element(scale, shape, block):
    scale = torch.atleast_2d(scale)
    for axis, size in zip((-2, -1), block, strict=True):
        scale = scale.repeat_interleave(size, axis)
    return scale[..., : shape[-2], : shape[-1]]


def fp8_modules(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, Linear | Experts)}


def float_weights(model):
    """Returns the state dict that a float model with exactly these values has."""
    state = model.state_dict()
    for prefix, module in fp8_modules(model).items():
        state.pop(f"{prefix}.input_scale", None)
        state.pop(f"{prefix}.input_scale_ub", None)
        for name in module.weight_names:
            codes, scale = state[f"{prefix}.{name}"], state.pop(f"{prefix}.{name}_scale")
            floats = codes.float() * per_element(scale, codes.shape, module.block or (1, 1))
            state[f"{prefix}.{name}"] = floats.mT if module._was_transposed else floats
    return state


def assert_holds_exactly(model, exact):
    torch.testing.assert_close(float_weights(model), exact.state_dict(), rtol=0, atol=0)
    assert distance(logits(model), logits(exact)) < 0.1


def edit(folder, change=None, **settings):
    """`change` alters the tensors in place. The settings go into config.json."""
    if change is not None:
        tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
        change(tensors)
        save_file({key: each.contiguous() for key, each in tensors.items()}, folder / "model.safetensors")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))


def write_fp8(model, folder, settings, block, store, chosen=PROJECTION, powers_of_two=False):
    """Writes an FP8 checkpoint, and returns the float model that has the same values.

    A side of `block` that is None spans the weight. `store` turns a grid of scales into a layer's other entries.
    """
    stored = {}

    def round_weights(tensors):
        for key in filter(chosen.search, list(tensors)):
            weight = tensors[key].float()
            sides = [side or size for side, size in zip(block, weight.shape, strict=True)]
            grid = torch.nn.functional.max_pool2d(weight.abs()[None], sides, ceil_mode=True)[0] / 440
            grid = grid.log2().ceil().exp2() if powers_of_two else grid.bfloat16().float()
            scales = per_element(grid, weight.shape, sides)
            stored[key] = (weight / scales).to(torch.float8_e4m3fn)
            stored.update({key.removesuffix("weight") + name: each for name, each in store(grid).items()})
            tensors[key] = stored[key].float() * scales

    model.save_pretrained(folder)
    edit(folder, round_weights)
    exact = type(model).from_pretrained(folder, config=model.config)
    for weight in exact.parameters():
        weight.data = weight.data.clone()  # The file that it maps is about to be overwritten.
    edit(folder, lambda tensors: tensors.update(stored), **({"quantization_config": settings} if settings else {}))
    return exact


def write_with_compressed_tensors(model, folder, groups, ignore):
    """Has compressed-tensors itself quantize and save `model`. `groups` maps its preset schemes to their targets."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=ignore))
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):  # llm-compressor's observers would find these.
            rows, columns = layer.weight_scale.shape if layer.weight_scale.dim() == 2 else (1, 1)
            largest = layer.weight.abs().view(rows, -1, columns, layer.in_features // columns).amax((1, 3))
            layer.weight_scale.data = (largest / 448).view_as(layer.weight_scale)
            if hasattr(layer, "input_scale"):
                layer.input_scale.data.fill_(2**-5)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="float-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
