"""vLLM's own layers, loaded from checkpoints by its own loader, against the same weights as floats."""

import pytest
import torch
from support.served_checkpoints import FORMATS
from support.vllm_on_cpu import become_rank, engine, load, run
from torch.nn import functional
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights

# Rounding the inputs of two products to e4m3 costs about 4.5%, and a misplaced scale costs 30% or more.
TOLERANCE = 0.06
MLP = "model.layers.1.mlp"
TOKENS = torch.randn(9, 256, generator=torch.Generator().manual_seed(1)).bfloat16()


def error(result, expected):
    return ((result.float() - expected).norm() / expected.norm()).item()


def gated_mlp(floats, prefix, x, activation=functional.silu):
    def project(name, x):
        return x @ floats[f"{prefix}.{name}_proj.weight"].float().T + floats.get(f"{prefix}.{name}_proj.bias", 0)

    return project("down", activation(project("gate", x.float())) * project("up", x.float()))


def mixture(floats, x, ids, weights, **options):
    each = torch.stack([gated_mlp(floats, f"{MLP}.experts.{expert}", x, **options) for expert in range(4)], 1)
    return (each[torch.arange(len(x))[:, None], ids] * (weights * (ids >= 0))[..., None]).sum(1)


def float_block(name, floats):
    if name == "LLAMA":
        return gated_mlp(floats, MLP, TOKENS)
    best = (TOKENS @ floats[f"{MLP}.gate.weight"].T).float().topk(2)
    return mixture(floats, TOKENS, best.indices, best.values.softmax(-1))


def served_block(folder, **arguments):
    with engine(folder, **arguments) as config:
        return run(config, load(config).get_submodule(MLP), TOKENS)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", ["LLAMA", "QWEN3_MOE"])
def test_each_format_gives_the_float_result(checkpoint, name, format):
    folder, floats = checkpoint(name, format, mlp_bias=name == "LLAMA")
    assert error(served_block(folder / "fp8"), float_block(name, floats)) < TOLERANCE


@pytest.mark.parametrize("quantization", ["fp8", "fp8_per_block"])
@pytest.mark.parametrize("name", ["LLAMA", "QWEN3_MOE"])
def test_floats_are_quantized_as_they_load(checkpoint, log, name, quantization):
    folder, floats = checkpoint(name, "compressed-row", mlp_bias=name == "LLAMA")
    with torch.compiler.set_stance("force_eager"):  # vLLM would compile its quantizer.
        result = served_block(folder / "floats", quantization=quantization)
    # The weights are rounded too, and the router with them.
    assert error(result, float_block(name, floats)) < 1.5 * TOLERANCE
    (line,) = log()
    assert line.startswith(
        "fp8mm took 8 linear layers" if name == "LLAMA" else "fp8mm took 6 linear layers and 2 expert"
    )


def test_a_stored_input_scale_saturates_as_in_vllm(checkpoint):
    folder, floats = checkpoint("LLAMA", "fp8-static", mlp_bias=True)
    with engine(folder / "fp8") as config:
        result, _ = load(config).model.layers[0].self_attn.o_proj(TOKENS * 64)
    weight = floats["model.layers.0.self_attn.o_proj.weight"].float()
    assert error(result, (TOKENS.float() * 64).clamp(-448 * 0.08, 448 * 0.08) @ weight.T) < TOLERANCE


@pytest.mark.parametrize("has_deep_gemm", [False, True])
@pytest.mark.parametrize("format", ["fp8-tensor", "fp8-block", "compressed-row", "compressed-block"])
def test_vllm_can_still_read_a_weight_as_latent_attention_does(checkpoint, format, has_deep_gemm):
    folder, floats = checkpoint("LLAMA", format, mlp_bias=True)
    with engine(folder / "fp8") as config:
        layer = load(config).model.layers[0].self_attn.o_proj
        layer.quant_method.use_deep_gemm = has_deep_gemm
        weight = get_and_maybe_dequant_weights(layer, torch.bfloat16)
    assert error(weight, floats["model.layers.0.self_attn.o_proj.weight"].float()) < 0.005


def test_float16_models_run(checkpoint):
    folder, floats = checkpoint("QWEN3_MOE", "fp8-block", mlp_bias=False)
    with engine(folder / "fp8", dtype="float16") as config:
        layer = load(config).model.layers[1]
        result = run(config, layer.mlp, TOKENS.half())
        assert result.dtype == layer.self_attn.o_proj(TOKENS.half())[0].dtype == torch.float16
    assert error(result, float_block("QWEN3_MOE", floats)) < TOLERANCE


@pytest.mark.parametrize("format", ["fp8-static", "fp8-block", "compressed-row"])
@pytest.mark.parametrize("name, by_experts", [("LLAMA", False), ("QWEN3_MOE", False), ("QWEN3_MOE", True)])
def test_the_shards_of_two_ranks_add_up(checkpoint, monkeypatch, name, by_experts, format):
    folder, floats = checkpoint(name, format, mlp_bias=name == "LLAMA")
    expected, parts = float_block(name, floats), []
    for rank in range(2):
        with engine(folder / "fp8", enable_expert_parallel=by_experts) as config, monkeypatch.context() as patch:
            become_rank(patch, rank, 2)
            block = load(config).get_submodule(MLP)
            parts.append(run(config, block, TOKENS).float())
        if name == "QWEN3_MOE":
            assert block.experts.routed_experts.w2_weight.shape == ((2, 256, 256) if by_experts else (4, 256, 128))
    assert error(sum(parts), expected) < TOLERANCE
    assert all(error(part, expected) > 0.3 for part in parts)


def run_experts(layer, ids, weights):
    return layer.quant_method.apply(layer, TOKENS, weights, ids.int(), None, None)


def test_padding_reaches_no_expert_through_the_map(checkpoint, monkeypatch):
    folder, floats = checkpoint("QWEN3_MOE", "compressed-row", mlp_bias=False)
    ids, weights = torch.tensor([[2, -1], [-1, 0], [3, 2]] * 3), torch.full((9, 2), 0.5)
    with engine(folder / "fp8", enable_expert_parallel=True) as config:
        become_rank(monkeypatch, 1, 2)
        result = run_experts(load(config).get_submodule(MLP).experts.routed_experts, ids, weights)
    assert error(result, mixture(floats, TOKENS, ids, weights * (ids >= 2))) < TOLERANCE


def test_router_weights_may_multiply_the_input(checkpoint):
    folder, floats = checkpoint("QWEN3_MOE", "compressed-row", mlp_bias=False)
    ids, weights = torch.arange(9)[:, None] % 4, torch.linspace(0.2, 0.6, 9)[:, None]
    with engine(folder / "fp8") as config:
        layer = load(config).get_submodule(MLP).experts.routed_experts
        layer.apply_router_weight_on_input = True
        result = run_experts(layer, ids, weights)
    assert error(result, mixture(floats, TOKENS * weights, ids, torch.ones(9, 1))) < TOLERANCE
