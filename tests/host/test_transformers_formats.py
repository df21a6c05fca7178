"""fp8mm.transformers.from_pretrained, on each format of checkpoint."""

import json
import re
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.17")

from safetensors.torch import load_file  # noqa: E402
from support.architectures import shrunk_model  # noqa: E402
from support.checkpoints import (  # noqa: E402
    BLOCKS,
    FBGEMM,
    FP8,
    QUERY,
    ROWS,
    STATIC,
    TOKENS,
    UP,
    WHOLE,
    assert_holds_exactly,
    compressed,
    distance,
    edit,
    float_weights,
    fp8_modules,
    inverse,
    logits,
    modelopt,
    per_element,
    plain,
    small_model,
    static,
    vision_language_model,
    write_fp8,
    write_with_compressed_tensors,
)

from fp8mm.torch import Experts, convert, dequantize, quantize  # noqa: E402
from fp8mm.transformers import from_pretrained  # noqa: E402

LAYOUTS = {
    "fp8 blocks": (FP8, BLOCKS, inverse),
    "fp8 bfloat16 blocks": (FP8, BLOCKS, lambda grid: inverse(grid.bfloat16())),
    "fp8 ue8m0": (FP8 | {"scale_fmt": "ue8m0"}, BLOCKS, lambda grid: inverse(grid.to(torch.float8_e8m0fnu))),
    "fp8 ue8m0 bytes": (FP8 | {"scale_fmt": "ue8m0"}, BLOCKS, lambda grid: inverse((grid.log2() + 127).byte())),
    "fp8 of MiniMax": (FP8 | {"fmt": "float8_e4m3fn"}, BLOCKS, inverse),
    "fp8 static": ({"quant_method": "fp8", "activation_scheme": "static"}, WHOLE, static),
    "compressed rows": (compressed(), ROWS, plain),
    "compressed groups": (compressed(strategy="group", group_size=128), (1, 128), plain),
    "compressed preset": (compressed() | {"config_groups": {"FP8_DYNAMIC": ["Linear"]}}, ROWS, plain),
    "compressed inferred groups": (compressed(type="FLOAT", strategy=None, group_size=128), (1, 128), plain),
    "modelopt in lower case": (modelopt("fp8_pb_wo"), BLOCKS, plain),
    "fbgemm": (FBGEMM, ROWS, plain),
    "modelopt static": (modelopt("FP8"), WHOLE, static),
    "modelopt rows": (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), ROWS, lambda grid: plain(grid[:, 0])),
    "modelopt blocks": (modelopt("FP8_PB_WO"), BLOCKS, lambda grid: plain(grid[:, None, :, None])),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_loads_without_changing_a_weight(tmp_path, layout):
    settings, block, store = LAYOUTS[layout]
    if "compressed" in layout:
        pytest.importorskip("compressed_tensors")
    # Both sides of the weights end in a partial block.
    model = small_model("qwen3_moe", hidden_size=192, head_dim=80)
    exact = write_fp8(model, tmp_path, settings, block, store, powers_of_two="ue8m0" in layout)
    model, report = from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_holds_exactly(model, exact)
    modules = fp8_modules(model)
    assert len(modules) == 5
    assert {module.block for module in modules.values()} == {None if None in block else block}
    assert modules[QUERY].input_scale == (STATIC if "static" in layout else None)
    assert modules[QUERY].amax_limit == settings.get("activation_scale_ub")


@pytest.mark.parametrize(
    "groups",
    [
        {"FP8_DYNAMIC": ["Linear"]},
        {"FP8": ["Linear"]},
        {"FP8_BLOCK": ["Linear"]},
        {"FP8_BLOCK": ["re:.*self_attn.*_proj"], "FP8_DYNAMIC": ["re:.*mlp.*_proj"]},
    ],
    ids=str,
)
def test_what_compressed_tensors_writes_loads_as_it_does_there(tmp_path, groups):
    pytest.importorskip("compressed_tensors")
    write_with_compressed_tensors(small_model("llama"), tmp_path, groups, ["lm_head", "re:.*down_proj"])
    model, theirs = from_pretrained(tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert distance(logits(model), logits(theirs)) < 0.03
    for name, weight in float_weights(model).items():  # Their first forward pass has decompressed their weights.
        assert torch.equal(weight, theirs.get_parameter(name))
    assert len(fp8_modules(model)) == 6
    assert type(model.model.layers[0].mlp.down_proj) is torch.nn.Linear
    assert model.get_submodule(QUERY).block == (BLOCKS if "FP8_BLOCK" in groups else None)
    assert model.get_submodule(UP).block == (BLOCKS if list(groups) == ["FP8_BLOCK"] else None)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_what_the_fp8_quantizer_of_transformers_writes_loads(tmp_path, monkeypatch, model_type):
    pytest.importorskip("accelerate")
    original = small_model(model_type)
    original.save_pretrained(tmp_path / "floats")
    settings = transformers.FineGrainedFP8Config()
    with monkeypatch.context() as patch:  # It asks for a GPU, which quantizing does not need.
        quantizer = transformers.quantizers.AutoHfQuantizer.from_config(settings)
        patch.setattr(type(quantizer), "validate_environment", lambda *_, **__: None)
        theirs = type(original).from_pretrained(tmp_path / "floats", quantization_config=settings)
    theirs.save_pretrained(tmp_path)
    model = from_pretrained(tmp_path)
    ours = model.state_dict()
    for name, tensor in theirs.state_dict().items():
        assert torch.equal(ours[name.removesuffix("_inv")].float(), tensor.float())
    assert {module.block for module in fp8_modules(model).values()} == {BLOCKS}
    assert distance(logits(model), logits(original)) < 0.2


@pytest.mark.parametrize(("inner", "block"), [(256, BLOCKS), (192, (1, 128))])
def test_renamed_experts_load_even_where_a_block_would_straddle_gate_and_up(tmp_path, inner, block):
    exact = write_fp8(small_model("mixtral", intermediate_size=inner), tmp_path, FP8, BLOCKS, inverse)
    model = from_pretrained(tmp_path)
    assert model.model.layers[0].mlp.experts.block == block
    assert_holds_exactly(model, exact)


def test_experts_may_have_their_scales_in_one_stack(tmp_path):
    exact = write_fp8(small_model("mixtral"), tmp_path, FP8, BLOCKS, inverse)
    prefix = "model.layers.0.block_sparse_moe.experts"

    def stack(tensors):
        for name, parts in {"gate_up_proj": ["w1", "w3"], "down_proj": ["w2"]}.items():
            grids = [[tensors.pop(f"{prefix}.{index}.{part}.weight_scale_inv") for part in parts] for index in range(2)]
            tensors[f"{prefix}.{name}_scale_inv"] = torch.stack([torch.cat(each) for each in grids])

    edit(tmp_path, stack)
    assert_holds_exactly(from_pretrained(tmp_path), exact)


@pytest.mark.parametrize(
    ("settings", "block", "kept"),
    [
        (FP8 | {"weight_block_size": [256, 128]}, (256, 128), BLOCKS),
        (FP8 | {"weight_block_size": [64, 64]}, (64, 64), None),
        ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, (1, 32), None),
    ],
)
def test_other_blocks_load_exactly_or_are_quantized_again_on_request(tmp_path, recwarn, settings, block, kept):
    exact = write_fp8(small_model("mixtral"), tmp_path, settings, block, inverse)
    model = from_pretrained(tmp_path)
    assert_holds_exactly(model, exact)
    assert [module.block for module in fp8_modules(model).values()] == ([kept] * 5 if kept else [])
    assert any("no kernel takes" in str(each.message) for each in recwarn) == (kept is None)
    if kept is None:
        convert(exact, scope="all", block=BLOCKS)
        assert torch.equal(logits(from_pretrained(tmp_path, block=BLOCKS)), logits(exact))


@pytest.mark.parametrize("model_type", ["granitemoe", "gpt_oss", "llama4_text"])
def test_experts_load_one_by_one_as_llm_compressor_writes_them(tmp_path, model_type):
    pytest.importorskip("compressed_tensors")
    exact = small_model(model_type)
    name, experts = next(pair for pair in exact.named_modules() if pair[0].endswith("experts"))
    stored = {key: each for key, each in exact.state_dict().items() if not key.startswith(name)}
    for stack, tensor in experts.state_dict().items():
        tensor = tensor.mT if tensor.dim() == 3 and model_type != "granitemoe" else tensor
        halves = (tensor[:, ::2], tensor[:, 1::2]) if model_type == "gpt_oss" else tensor.chunk(2, 1)
        for layer, parts in (
            zip(["gate_proj", "up_proj"], halves, strict=True) if "gate" in stack else [("down_proj", tensor)]
        ):
            for index, part in enumerate(parts):
                key = f"{name}.{index}.{layer}.{'bias' if 'bias' in stack else 'weight'}"
                stored[key] = part
                if part.dim() == 2:
                    stored[key], stored[f"{key}_scale"] = quantized = quantize(part)
                    part.copy_(dequantize(quantized))
    exact.save_pretrained(tmp_path)
    edit(tmp_path, lambda tensors: (tensors.clear(), tensors.update(stored)), quantization_config=compressed())
    model = from_pretrained(tmp_path)
    assert fp8_modules(model) and all(each.startswith(name) for each in fp8_modules(model))
    assert distance(logits(model), logits(exact)) < 0.1
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(from_pretrained(tmp_path / "again")), logits(model))
    assert distance(logits(type(exact).from_pretrained(tmp_path / "again")), logits(exact)) < 0.1
    if model_type != "llama4_text":
        assert_holds_exactly(model, exact)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_experts_that_are_stored_transposed_load_and_save(tmp_path, is_quantized):
    exact = vision_language_model()
    exact.save_pretrained(tmp_path)

    def transpose(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            tensors[key] = tensors[key].mT
            if is_quantized:
                codes, scale = quantize(tensors[key], block=BLOCKS)
                tensors[key], tensors[f"{key}_scale_inv"] = (codes.float() / 4).to(codes.dtype), 4 * scale
                exact.get_parameter(key).data = (tensors[key].float() * per_element(4 * scale, codes.shape, BLOCKS)).mT

    edit(tmp_path, transpose, **({"quantization_config": FP8} if is_quantized else {}))
    model = from_pretrained(tmp_path, type(exact))
    assert isinstance(model.model.language_model.layers[0].mlp.experts, Experts)
    if is_quantized:
        assert_holds_exactly(model, exact)
    else:
        convert(exact, scope="all")
        assert torch.equal(logits(model), logits(exact))
    model.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(
        float_weights(from_pretrained(tmp_path / "again", type(exact))), float_weights(model), rtol=0, atol=0
    )
    pytest.importorskip("compressed_tensors")
    assert distance(logits(type(exact).from_pretrained(tmp_path / "again")), logits(model)) < 0.1


@pytest.mark.parametrize(("model_type", "task"), [("nomic_bert", "MaskedLM"), ("sarvam_moe", "CausalLM")])
def test_layers_that_transformers_splits_load_and_save(tmp_path, model_type, task):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    auto, fused = getattr(transformers, f"AutoModelFor{task}"), re.compile(r"(Wqkv|query_key_value)\.weight$")
    exact = write_fp8(shrunk_model(model_type), tmp_path, FP8, BLOCKS, inverse, fused)
    model = from_pretrained(tmp_path, auto)
    assert {name.rpartition(".")[2] for name in fp8_modules(model)} == {"q_proj", "k_proj", "v_proj"}
    model.save_pretrained(tmp_path / "again")
    again = from_pretrained(tmp_path / "again", auto)
    assert fp8_modules(again).keys() == fp8_modules(model).keys()
    for each in model, again, auto.from_pretrained(tmp_path / "again"):
        torch.testing.assert_close(float_weights(each), exact.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("settings", [FBGEMM, modelopt("FP8")], ids=["fbgemm", "modelopt"])
def test_the_stacks_of_llama_4_load_as_floats(tmp_path, settings):
    exact = small_model("llama4_text", intermediate_size=256)  # A square stack does not show which way it lies.
    exact.save_pretrained(tmp_path)

    def store(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            codes, scale = quantize(tensors[key].mT)
            scale = scale if settings is FBGEMM else scale.max()
            exact.get_parameter(key).data, tensors[key] = (codes.float() * scale).mT, codes.mT
            if settings is FBGEMM:
                tensors[f"{key}_scale"] = scale.mT if "gate" in key else scale
            else:
                tensors[f"{key}_weight_scale"] = scale

    edit(tmp_path, store, quantization_config=settings)
    with pytest.warns(UserWarning, match="2 of the checkpoint's 2 FP8 weights are loaded as floats"):
        assert_holds_exactly(from_pretrained(tmp_path), exact)


def test_an_fp8_embedding_loads_as_floats_and_stays_tied(tmp_path):
    model, chosen = small_model("llama", tie_word_embeddings=True), re.compile(r"(embed_tokens|_proj)\.weight$")
    exact = write_fp8(model, tmp_path, FP8, WHOLE, lambda grid: plain(grid.view(1)), chosen)
    with pytest.warns(UserWarning, match="such as model.embed_tokens.weight"):
        model = from_pretrained(tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_holds_exactly(model, exact)


def test_a_fused_layer_may_have_a_scale_for_each_part(tmp_path):
    exact = write_fp8(small_model("phi3"), tmp_path, {"quant_method": "fp8"}, WHOLE, static)
    parts = {"self_attn.qkv_proj": [256, 128, 128], "mlp.gate_up_proj": [384, 384]}

    def scale_parts(tensors):
        for name, rows in parts.items():
            factors = 0.5 ** torch.arange(len(rows))
            tensors[f"model.layers.0.{name}.weight_scale"] = tensors[f"model.layers.0.{name}.weight_scale"] * factors
            tensors[f"model.layers.0.{name}.input_scale"] = STATIC * factors.flip(0)
            weight = exact.model.layers[0].get_submodule(name).weight
            weight.data *= factors.repeat_interleave(torch.tensor(rows))[:, None]

    edit(tmp_path, scale_parts)
    model = from_pretrained(tmp_path)
    assert_holds_exactly(model, exact)
    assert model.model.layers[0].self_attn.qkv_proj.input_scale == STATIC


def test_modelopt_may_describe_itself_in_a_file_of_its_own(tmp_path):
    exact = write_fp8(small_model("llama"), tmp_path, None, WHOLE, static)
    with pytest.raises(ValueError, match="is FP8, but the checkpoint has no quantization_config"):
        from_pretrained(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text("")
    with pytest.raises(ValueError, match=r"hf_quant_config\.json is not valid JSON"):
        from_pretrained(tmp_path)
    settings = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    edit(tmp_path, lambda tensors: tensors.update({"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())}))
    model, report = from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_holds_exactly(model, exact)


def test_what_version_0_2_saved_loads_with_the_same_results_and_without_compressed_tensors(monkeypatch):
    monkeypatch.setitem(sys.modules, "compressed_tensors.quantization", None)
    folder = Path(__file__).resolve().parents[1] / "compatibility" / "released" / "0.2"
    expected = load_file(folder / "expected.safetensors")
    with torch.no_grad():
        torch.testing.assert_close(from_pretrained(folder / "pretrained")(expected["ids"]).logits, expected["logits"])


def test_a_pickled_checkpoint_loads(tmp_path):
    exact = write_fp8(small_model("llama"), tmp_path, FBGEMM, ROWS, plain)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert_holds_exactly(from_pretrained(tmp_path), exact)


def zero_points(grid):
    zeros = torch.zeros_like(grid, dtype=torch.float8_e4m3fn)
    return plain(grid) | {"weight_zero_point": zeros, "input_zero_point": torch.zeros(1, dtype=torch.int8)}


def with_inputs(**inputs):
    settings = compressed()
    settings["config_groups"]["g"]["input_activations"] = {"num_bits": 8, "strategy": "tensor"} | inputs
    return settings


ODDITIES = {
    "zero points that are zero": (compressed(), ROWS, zero_points),
    "zero points that are declared": (compressed(symmetric=False), ROWS, zero_points),
    "no transforms": (compressed() | {"transform_config": {"config_groups": {}}}, ROWS, plain),
    "nested settings": ({"quant_method": "compressed-tensors", "quantization_config": compressed()}, ROWS, plain),
    "scales for integer inputs": (
        with_inputs(type="int"),
        ROWS,
        lambda grid: plain(grid) | {"input_scale": STATIC + 0},
    ),
    "unused scales for inputs": (FP8 | {"weight_block_size": None}, WHOLE, static),
    "blocks that are only a default": (FP8, WHOLE, lambda grid: inverse(grid.view(()))),
    "sides as floats": (FP8 | {"weight_block_size": [128.0, 128.0], "fmt": "fp8"}, BLOCKS, inverse),
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_what_does_not_change_a_weight_does_not_stop_it_from_loading(tmp_path, oddity):
    pytest.importorskip("compressed_tensors")
    exact = write_fp8(small_model("llama"), tmp_path, *ODDITIES[oddity])
    model = from_pretrained(tmp_path)
    assert_holds_exactly(model, exact)
    assert [module.input_scale for module in fp8_modules(model).values()] == [None] * 7


def test_a_model_that_was_cast_to_fp8_without_scales_loads_as_its_values(tmp_path):
    small_model("llama").save_pretrained(tmp_path)
    edit(tmp_path, lambda tensors: tensors.update({key: tensors[key].to(torch.float8_e4m3fn) for key in tensors}))
    convert(expected := transformers.AutoModelForCausalLM.from_pretrained(tmp_path), scope="all")
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(expected))


def test_a_part_of_a_model_loads_by_the_configuration_of_the_whole(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=sizes | {"vocab_size": 64}, vision_config=sizes | {"image_size": 32})
    convert(whole := transformers.CLIPModel(config).eval(), scope="all")
    whole.save_pretrained(tmp_path)
    part = from_pretrained(tmp_path, transformers.CLIPTextModel)
    assert len(fp8_modules(part)) == 6
    assert torch.equal(part(TOKENS)[0], whole.text_model(TOKENS)[0])
