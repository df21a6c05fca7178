"""fp8mm.transformers.from_pretrained, with each of its arguments, and the model that it returns."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.17")

from support.checkpoints import (  # noqa: E402
    BLOCKS,
    FP8,
    QUERY,
    TOKENS,
    UP,
    assert_holds_exactly,
    distance,
    edit,
    float_weights,
    fp8_modules,
    inverse,
    logits,
    small_model,
    write_fp8,
)
from torch.utils._pytree import tree_leaves  # noqa: E402

from fp8mm.torch import Experts, convert  # noqa: E402
from fp8mm.transformers import _quantizer, from_pretrained  # noqa: E402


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
