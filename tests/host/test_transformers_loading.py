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
from torch.utils._pytree import tree_leaves  # noqa: E402

from fp8mm.torch import Experts, convert, dequantize, quantize  # noqa: E402
from fp8mm.transformers import _quantizer, from_pretrained  # noqa: E402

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


@pytest.mark.parametrize("holds_model", [False, True])
def test_a_folder_with_an_adapter_loads(tmp_path, holds_model):
    peft = pytest.importorskip("peft")
    exact = write_fp8(small_model("llama"), tmp_path, FP8, BLOCKS, inverse)
    without, folder = logits(exact), tmp_path if holds_model else tmp_path / "adapter"
    adapted = peft.get_peft_model(exact, peft.LoraConfig(target_modules=["v_proj", "up_proj"], init_lora_weights=False))
    adapted.save_pretrained(folder)
    model = from_pretrained(folder)
    assert len(fp8_modules(model)) == 7
    assert distance(logits(model), logits(adapted)) < 0.1 < 0.3 < distance(without, logits(adapted))
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(from_pretrained(tmp_path / "again")), logits(model))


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


@pytest.mark.parametrize(
    ("model_type", "options", "left"),
    [("llama", {"skip": "up_proj"}, UP), ("mixtral", {"scope": "linear"}, "model.layers.0.mlp.experts")],
)
def test_an_fp8_weight_of_a_layer_that_stays_in_floats_is_scaled(tmp_path, model_type, options, left):
    exact = write_fp8(small_model(model_type), tmp_path, FP8, BLOCKS, inverse)
    with pytest.warns(UserWarning, match="FP8 weights are loaded as floats"):
        model = from_pretrained(tmp_path, **options)
    assert fp8_modules(model) and left not in fp8_modules(model)
    torch.testing.assert_close(float_weights(model), exact.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("scope", "block"), [("all", None), ("all", BLOCKS), ("linear", None)])
@pytest.mark.parametrize("model_type", ["qwen2", "mixtral", "gpt_oss", "gpt2", "mamba"])
def test_an_unquantized_checkpoint_loads_as_if_it_were_converted(tmp_path, model_type, scope, block):
    small_model(model_type).save_pretrained(tmp_path, max_shard_size="1MB")
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    converted = convert(expected, scope=scope, block=block).converted
    model = from_pretrained(tmp_path, scope=scope, block=block, dtype=torch.bfloat16)
    assert list(fp8_modules(model)) == converted
    assert converted or (model_type, scope) == ("gpt2", "linear")
    assert torch.equal(logits(model), logits(expected))
    assert not any(weight.requires_grad for module in fp8_modules(model).values() for weight in module.parameters())


@pytest.mark.parametrize("device_map", [None, "cpu"])
@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize(("model_type", "products"), [("qwen2", 4), ("phi3", 4), ("qwen3_moe", 2)])
def test_a_loaded_model_is_fused_as_a_converted_one_is(tmp_path, model_type, products, is_quantized, device_map):
    pytest.importorskip("accelerate")
    converted = small_model(model_type)
    converted.save_pretrained(tmp_path)
    convert(converted, scope="all", block=BLOCKS)
    if is_quantized:
        converted.save_pretrained(tmp_path)
    loaded = from_pretrained(tmp_path, block=None if is_quantized else BLOCKS, device_map=device_map)

    def calls(model):
        seen = []

        class Recording(torch.utils._python_dispatch.TorchDispatchMode):
            def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
                if operator.namespace == "fp8mm":
                    seen.append((operator.name(), [getattr(each, "shape", each) for each in tree_leaves(arguments)]))
                return operator(*arguments, **options or {})

        with Recording():
            logits(model)
        return seen

    assert calls(loaded) == calls(converted)
    assert sum(name.startswith("fp8mm::linear") for name, _ in calls(loaded)) == products


def test_the_new_head_of_a_loaded_model_is_trained_and_saved_by_a_trainer(tmp_path):
    pytest.importorskip("accelerate")
    small_model("llama").save_pretrained(tmp_path)
    classifier = transformers.AutoModelForSequenceClassification
    model = from_pretrained(tmp_path, classifier)
    before = model.score.weight.clone()
    settings = transformers.TrainingArguments(tmp_path / "trained", max_steps=1, use_cpu=True)
    trainer = transformers.Trainer(model, settings, train_dataset=[{"input_ids": row, "labels": 1} for row in TOKENS])
    trainer.train()
    trainer.save_model()
    assert not torch.equal(model.score.weight, before)
    assert torch.equal(logits(from_pretrained(tmp_path / "trained", classifier)), logits(model.eval()))


def test_a_loaded_model_trains_adapters(tmp_path):
    peft = pytest.importorskip("peft")
    write_fp8(small_model("llama"), tmp_path, FP8, BLOCKS, inverse)
    model = peft.get_peft_model(from_pretrained(tmp_path), peft.LoraConfig(target_modules=["q_proj", "up_proj"]))
    model(TOKENS, labels=TOKENS).loss.backward()
    gradients = [weight.grad for name, weight in model.named_parameters() if "lora_B" in name]
    assert [bool(gradient.any()) for gradient in gradients] == [True, True]


def test_only_one_weight_at_a_time_is_held_in_floats(tmp_path, monkeypatch):
    small_model("llama", num_hidden_layers=2).save_pretrained(tmp_path)
    earlier, alive, quantize = [], [], _quantizer.quantize

    def watch(weight, **options):
        alive.append(sum(not storage.expired() for storage in earlier))
        earlier.append(torch.multiprocessing.reductions.StorageWeakRef(weight.untyped_storage()))
        return quantize(weight, **options)

    monkeypatch.setattr(_quantizer, "quantize", watch)
    from_pretrained(tmp_path, dtype=torch.bfloat16)  # The cast gives each weight memory of its own.
    assert alive == [0] * 14


def test_tied_layers_and_new_heads_stay_in_floats(tmp_path):
    small_model("llama", tie_word_embeddings=True).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, skip=())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model = from_pretrained(tmp_path, transformers.AutoModelForSequenceClassification, num_labels=5)
    assert model.score.weight.requires_grad
    assert model.score.weight.shape == (5, 256)
    assert len(fp8_modules(model)) == 7


def test_biases_that_the_checkpoint_lacks_are_zero(tmp_path, monkeypatch):
    small_model("gpt_oss").save_pretrained(tmp_path)
    missing = f"{QUERY}.bias", "model.layers.0.mlp.experts.down_proj_bias"
    edit(tmp_path, lambda tensors: [tensors.pop(key) for key in missing])
    monkeypatch.setattr(torch, "empty_like", torch.ones_like)  # New memory might happen to hold zeros.
    model = from_pretrained(tmp_path)
    assert not any(model.get_parameter(key).any() for key in missing)
    assert model.model.layers[0].self_attn.k_proj.bias.any()


@pytest.mark.parametrize(("change", "name"), [("vocab_size", "lm_head"), ("intermediate_size", "down_proj")])
def test_a_float_weight_of_another_shape_than_the_models_is_refused(tmp_path, change, name):
    small_model("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=rf"{name}.weight has shape .* in the checkpoint, and .*96.* in the model"):
        from_pretrained(tmp_path, **{change: 96})


def test_the_arguments_of_transformers_are_honoured(tmp_path):
    exact = write_fp8(small_model("llama"), tmp_path / "inner", FP8, BLOCKS, inverse)
    options = {"subfolder": "inner", "attn_implementation": "eager", "dtype": torch.float16, "accumulation": "fast"}
    options["fp8_backward"] = True
    model = from_pretrained(tmp_path, transformers.LlamaModel, use_cache=False, **options)
    assert (model.dtype, model.config._attn_implementation, model.config.use_cache) == (torch.float16, "eager", False)
    layer = model.layers[0].mlp.up_proj
    assert (layer.accumulation, layer.fp8_backward, layer.weight_scale.dtype) == ("fast", True, torch.float32)
    assert torch.equal(float_weights(model)["layers.0.mlp.up_proj.weight"], exact.get_submodule(UP).weight)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "inner")
    assert_holds_exactly(from_pretrained(tmp_path / "inner", config=config), exact)
    assert config.quantization_config == FP8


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


def test_a_device_map_is_planned_for_the_fp8_sizes(tmp_path):
    pytest.importorskip("accelerate")
    model = small_model("llama", num_hidden_layers=8)
    model.save_pretrained(tmp_path)
    size = sum(weight.nbytes for weight in model.parameters())
    loaded = from_pretrained(tmp_path, device_map="auto", max_memory={"cpu": size // 2})
    assert distance(logits(loaded), logits(model)) < 0.2
    for options in {"device_map": {"": "disk"}}, {"device_map": "auto", "max_memory": {"cpu": size // 8}}:
        with pytest.raises(ValueError, match='device_map puts layers on "disk"'):
            from_pretrained(tmp_path, offload_folder=tmp_path / "offload", **options)


@pytest.mark.gpu
@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("offloaded", [0, "cpu"])
def test_a_device_map_puts_the_layers_on_the_gpu(tmp_path, is_quantized, offloaded):
    pytest.importorskip("accelerate")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    exact = small_model("qwen3_moe", num_hidden_layers=2)
    if is_quantized:
        exact = write_fp8(exact, tmp_path, FP8, BLOCKS, inverse)
    else:
        exact.save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"], 0)
    model = from_pretrained(tmp_path, device_map=places | {"model.layers.1": offloaded})
    assert isinstance(model.model.layers[0].mlp.experts, Experts)
    assert all(buffer.is_cuda for buffer in model.model.layers[0].buffers())
    assert all(buffer.is_cuda == (offloaded == 0) for buffer in model.model.layers[1].buffers())
    assert distance(logits(model), logits(exact)) < 0.2
    model.save_pretrained(tmp_path / "again")
    assert distance(logits(from_pretrained(tmp_path / "again", device_map=0)), logits(model)) < 0.02
