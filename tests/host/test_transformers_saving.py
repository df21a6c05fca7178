"""save_pretrained of a model with FP8 layers: fp8mm and plain transformers both load what it writes."""

import copy
import json
import pathlib

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.17")
pytest.importorskip("compressed_tensors")

from safetensors.torch import load_file  # noqa: E402
from support.architectures import error_of, logits_of, shrunk_model  # noqa: E402
from support.checkpoints import (  # noqa: E402
    ROWS,
    TOKENS,
    compressed,
    distance,
    edit,
    float_weights,
    fp8_modules,
    logits,
    plain,
    small_model,
    write_fp8,
    write_with_compressed_tensors,
)

from fp8mm.torch import Linear, convert  # noqa: E402
from fp8mm.transformers import from_pretrained  # noqa: E402


def assert_plain_transformers_loads(folder, model):
    theirs, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert distance(logits(theirs), logits(model)) < 0.08
    for name, weight in float_weights(model).items():  # They round experts to bfloat16.
        torch.testing.assert_close(theirs.get_parameter(name).float(), weight, rtol=2**-8, atol=0)


def input_scaling(model):
    return {
        name: (module.block is None, getattr(module, "input_scale", None), getattr(module, "amax_limit", None))
        for name, module in fp8_modules(model).items()
    }


def assert_fp8mm_loads(folder, model):
    again, report = from_pretrained(folder, type(model), output_loading_info=True)
    assert not any(report.values())
    assert input_scaling(again) == input_scaling(model)
    torch.testing.assert_close(float_weights(again), float_weights(model), rtol=0, atol=0)
    assert distance(logits(again), logits(model)) < 0.01  # A loaded model is fused, which rounds less often.


@pytest.mark.parametrize(
    ("model_type", "block"),
    [("qwen2", None), ("qwen2", (128, 128)), ("qwen2", (1, 128)), ("qwen3_moe", None), ("mixtral", None)],
)
@pytest.mark.parametrize("is_loaded", [False, True])
def test_both_loaders_read_a_saved_model(tmp_path, model_type, block, is_loaded):
    model = small_model(model_type, tie_word_embeddings=model_type == "qwen2")
    if is_loaded:
        model.save_pretrained(tmp_path / "floats")
        model = from_pretrained(tmp_path / "floats", skip=("lm_head", "o_proj"), block=block)
    else:
        convert(model, ("lm_head", "o_proj"), scope="all", block=block)
    model.save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert settings["quant_method"] == "compressed-tensors"
    assert {"model.layers.0.self_attn.o_proj", "layers.0.self_attn.o_proj", "lm_head"} <= {*settings["ignore"]}
    assert_plain_transformers_loads(tmp_path, model)
    assert_fp8mm_loads(tmp_path, model)


@pytest.mark.parametrize("inner", [256, 192])
def test_experts_with_block_scales_are_saved_one_by_one(tmp_path, inner):
    model = small_model("mixtral", intermediate_size=inner)
    convert(model, scope="all", block=(128, 128))
    model.save_pretrained(tmp_path / "first")
    assert_fp8mm_loads(tmp_path / "first", model)
    from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    first, second = (load_file(tmp_path / name / "model.safetensors") for name in ("first", "second"))
    assert first["model.layers.0.block_sparse_moe.experts.1.w3.weight_scale"].shape == (2 if inner == 256 else 192, 2)
    torch.testing.assert_close(second, first, rtol=0, atol=0)


def test_experts_that_were_left_in_floats_load_too(tmp_path):
    model = small_model("qwen3_moe")
    convert(model)
    model.save_pretrained(tmp_path)
    assert_plain_transformers_loads(tmp_path, model)
    assert_fp8mm_loads(tmp_path, model)


def test_layers_of_different_kinds_are_saved_as_they_are_now(tmp_path):
    model = small_model("llama")
    convert(model, ("lm_head", "mlp"), block=(128, 128))
    convert(model)
    up = model.model.layers[0].mlp.up_proj
    up.input_scale, up.weight_scale = torch.tensor([2.0**-5]), up.weight_scale.mean().view(1)
    model.save_pretrained(tmp_path)
    assert len(model.config.quantization_config["config_groups"]) == 3
    assert_plain_transformers_loads(tmp_path, model)
    assert_fp8mm_loads(tmp_path, model)


def test_a_limit_on_the_inputs_is_kept(tmp_path):
    model = small_model("llama")
    convert(model, ("lm_head", "mlp"), amax_limit=3.0)
    model.save_pretrained(tmp_path / "one")
    convert(other := small_model("llama"), ("lm_head", "mlp"))
    other.load_state_dict(load_file(tmp_path / "one" / "model.safetensors"))
    assert input_scaling(other) == input_scaling(model)
    assert_fp8mm_loads(tmp_path / "one", model)
    convert(model)
    model.save_pretrained(tmp_path / "two")
    assert_fp8mm_loads(tmp_path / "two", model)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {"amax_limit": 3.0}), (torch.bfloat16, {"block": (128, 128)}), (torch.float16, {})],
    ids=str,
)
@pytest.mark.parametrize("model_type", ["gpt2", "gpt_oss", "granitemoe", "llama4_text"])
def test_layers_that_the_format_cannot_hold_come_back_from_floats(tmp_path, model_type, dtype, options):
    (model := small_model(model_type)).save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path, dtype=dtype)
    convert(model, lambda name, _layer: name.endswith(("lm_head", "o_proj", "c_fc")), scope="all", **options)
    model.save_pretrained(tmp_path)
    theirs, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert "amax_limit" in options or not any(report.values())
    assert "amax_limit" in options or distance(logits(theirs), logits(model)) < 0.1
    assert_fp8mm_loads(tmp_path, model)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral", "gpt_oss", "granitemoe"])
@pytest.mark.parametrize("second_block", [None, (128, 128)])
def test_the_configuration_describes_every_stored_matrix(tmp_path, model_type, second_block):
    from compressed_tensors.utils.match import is_match

    model = small_model(model_type)
    convert(model, ("lm_head", "q_proj"), scope="all")
    convert(model, block=second_block)
    model.save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    for key, tensor in load_file(tmp_path / "model.safetensors").items():
        if key.endswith(".weight") and tensor.dim() > 1 and "embed" not in key:
            name, groups = key.removesuffix(".weight"), settings["config_groups"].values()
            groups = [
                each for each in groups if is_match(name, torch.nn.Linear(1, 1), each["targets"], settings["ignore"])
            ]
            expected = ["block" if second_block and "q_proj" in key else "channel"] * (tensor.itemsize == 1)
            assert [each["weights"]["strategy"] for each in groups] == expected, key


def test_the_scales_of_an_attention_cache_are_saved_again(tmp_path):
    scheme = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
    scales = {f"model.layers.0.self_attn.{name}_scale": torch.rand(1) for name in "kv"}
    write_fp8(small_model("llama"), tmp_path, compressed() | {"kv_cache_scheme": scheme}, ROWS, plain)
    edit(tmp_path, lambda tensors: tensors.update(scales))
    from_pretrained(tmp_path).half().save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close({key: stored[key] for key in scales}, scales, rtol=0, atol=0)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["kv_cache_scheme"] == scheme


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_offloaded_layers_are_saved(tmp_path, model_type):
    accelerate = pytest.importorskip("accelerate")
    convert(model := small_model(model_type), scope="all")
    offloaded = copy.deepcopy(model)
    accelerate.cpu_offload(offloaded, torch.device("cpu"), offload_buffers=True)
    assert offloaded.model.layers[0].mlp.experts.down_proj.is_meta
    offloaded.save_pretrained(tmp_path, max_shard_size="200KB")
    assert_fp8mm_loads(tmp_path, model)


@pytest.mark.parametrize("model_type", ["deepseek_v4", "mobilebert"])
def test_a_head_whose_weight_alone_is_renamed_or_is_empty_comes_back(tmp_path, model_type):
    convert(model := shrunk_model(model_type), (), scope="all")
    model.save_pretrained(tmp_path)
    assert_fp8mm_loads(tmp_path, model)


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


@pytest.mark.parametrize("failure", ["option", "disk", 0, 3, 7])
def test_a_save_that_fails_leaves_the_folder_as_it_was(tmp_path, monkeypatch, failure):
    """A number says which move of a file Ctrl-C follows."""
    (model := small_model("llama")).save_pretrained(tmp_path, max_shard_size="1MB")
    before, moves, move = contents(tmp_path), [], pathlib.Path.replace
    convert(model)

    def fill_disk(_tensors, file, **_options):
        pathlib.Path(file).write_bytes(b"half")
        raise OSError("No space left on device")

    def interrupt(source, target):
        moves.append(move(source, target))
        if len(moves) - 1 == failure:
            raise KeyboardInterrupt

    monkeypatch.setattr(pathlib.Path, "replace", interrupt)
    if failure == "disk":
        monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", fill_disk)
    for folder in [tmp_path, tmp_path / "new"][: 1 + isinstance(failure, str)]:
        with pytest.raises({"option": ValueError, "disk": OSError}.get(failure, KeyboardInterrupt)):
            model.save_pretrained(folder, max_shard_size="large" if failure == "option" else "400KB")
        assert contents(tmp_path) == before


def test_a_float_model_that_fails_to_replace_an_fp8_one_leaves_it(tmp_path):
    convert(model := small_model("llama"))
    model.save_pretrained(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError):
        small_model("llama").save_pretrained(tmp_path, max_shard_size="large")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("sizes", [("1GB", "400KB"), ("400KB", "1GB")])
def test_a_save_replaces_all_of_the_old_model_and_nothing_else(tmp_path, sizes):
    (model := small_model("llama")).save_pretrained(tmp_path / "used", max_shard_size=sizes[0])
    (tmp_path / "used" / "tokenizer.json").write_text("{}")
    convert(model)
    for name in "used", "new":
        model.save_pretrained(tmp_path / name, max_shard_size=sizes[1])
    used, new = ({file.name for file in (tmp_path / name).iterdir()} for name in ("used", "new"))
    assert used == new | {"tokenizer.json"}
    assert_fp8mm_loads(tmp_path / "used", model)


def test_a_variant_may_not_take_the_configuration_of_another(tmp_path):
    (model := small_model("llama")).save_pretrained(tmp_path)
    before = contents(tmp_path)
    convert(model)
    with pytest.raises(ValueError, match=r"holds model\.safetensors"):
        model.save_pretrained(tmp_path, variant="fp8")
    assert contents(tmp_path) == before


def test_a_float_model_does_not_save_the_codes_of_another(tmp_path):
    convert(other := small_model("llama"))
    with pytest.raises(ValueError, match="its layer is not in FP8 here"):
        small_model("llama").save_pretrained(tmp_path, state_dict=other.state_dict())


@pytest.mark.parametrize("part", ["model", "model.layers.0", "model.layers.0.mlp", "model.layers.0.self_attn.o_proj"])
def test_a_model_of_which_a_part_was_converted_is_saved_rightly(tmp_path, part):
    model = small_model("qwen3_moe")
    if part.endswith("proj"):
        model.set_submodule(part, Linear.from_linear(model.get_submodule(part)))
    else:
        convert(model.get_submodule(part), scope="all")
    model.save_pretrained(tmp_path)
    assert_plain_transformers_loads(tmp_path, model)
    assert_fp8mm_loads(tmp_path, model)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_given_state_dict_is_what_is_saved(tmp_path, is_loaded):
    """The other model differs in its values, in which layers are FP8, and in how they scale their inputs."""
    model, other = small_model("qwen3_moe"), small_model("qwen3_moe")
    if is_loaded:
        model.save_pretrained(tmp_path / "floats")
        model = from_pretrained(tmp_path / "floats")
    else:
        convert(model, scope="all", amax_limit=3.0)
    for weight in other.parameters():
        weight.data *= -1.5
    convert(other, ("lm_head", "o_proj"), scope="all")
    other.model.layers[0].self_attn.q_proj.input_scale = torch.tensor([2.0**-5])
    given = other.state_dict()
    model.save_pretrained(tmp_path / "by name", state_dict=given)
    model.save_pretrained(tmp_path / "by position", True, given)
    assert list(given) == list(other.state_dict())
    assert_plain_transformers_loads(tmp_path / "by name", other)
    assert_fp8mm_loads(tmp_path / "by position", other)


def test_a_given_state_dict_may_be_partial_but_may_not_part_codes_from_their_scale(tmp_path):
    convert(model := small_model("llama"))
    given = {key: value for key, value in model.state_dict().items() if "mlp" in key}
    model.save_pretrained(tmp_path, state_dict=given)
    assert load_file(tmp_path / "model.safetensors").keys() == given.keys()
    del given["model.layers.0.mlp.up_proj.weight_scale"]
    with pytest.raises(ValueError, match=r"but not model\.layers\.0\.mlp\.up_proj\.weight_scale"):
        model.save_pretrained(tmp_path, state_dict=given)


def test_a_float_model_with_an_fp8_models_configuration_is_saved_as_floats(tmp_path):
    convert(model := small_model("llama"))
    model.save_pretrained(tmp_path / "fp8")
    floats = type(model)(model.config).eval()
    floats.save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert torch.equal(logits(type(model).from_pretrained(tmp_path)), logits(floats))


def test_fp8_layers_beside_those_of_another_quantizer_are_not_saved(tmp_path):
    write_with_compressed_tensors(small_model("llama"), tmp_path, {"FP8_DYNAMIC": ["Linear"]}, ["lm_head"])
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    model.lm_head = Linear.from_linear(model.lm_head)
    with pytest.raises(ValueError, match="has only one format"):
        model.save_pretrained(tmp_path / "again")


def test_copies_of_a_loaded_model_save_themselves(tmp_path):
    small_model("llama").save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, skip=lambda name, _layer: name == "lm_head")
    torch.save(model, tmp_path / "whole.pt")
    for index, twin in enumerate([copy.deepcopy(model), torch.load(tmp_path / "whole.pt", weights_only=False)]):
        twin.save_pretrained(tmp_path / str(index))
        assert_fp8mm_loads(tmp_path / str(index), model)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("second_block", [None, (128, 128)])
def test_a_checkpoint_loads_with_or_without_its_head(tmp_path, model_type, second_block):
    model = small_model(model_type, tie_word_embeddings=True)
    convert(model, ("lm_head", "o_proj", "q_proj"), scope="all")
    convert(model, ("lm_head", "o_proj"), block=second_block)
    model.model.save_pretrained(tmp_path / "body")
    model.save_pretrained(tmp_path / "whole")
    assert distance(logits(type(model).from_pretrained(tmp_path / "body")), logits(model)) < 0.08
    body = transformers.AutoModel.from_pretrained(tmp_path / "whole")
    with torch.no_grad():
        assert distance(body(TOKENS)[0], model.model(TOKENS)[0]) < 0.08


def test_a_head_that_was_untied_stays_so(tmp_path):
    convert(model := small_model("llama", tie_word_embeddings=True), (), untie=True)
    model.save_pretrained(tmp_path)
    assert_plain_transformers_loads(tmp_path, model)
    assert_fp8mm_loads(tmp_path, model)


def test_a_head_that_was_untied_beside_other_ties_is_saved_as_floats(tmp_path):
    convert(model := shrunk_model("t5"), (), untie=True)
    model.save_pretrained(tmp_path)
    loaded, theirs = from_pretrained(tmp_path, type(model)), type(model).from_pretrained(tmp_path)
    assert fp8_modules(loaded).keys() == fp8_modules(model).keys()
    assert theirs.generate(TOKENS, max_new_tokens=1, decoder_start_token_id=0).shape == (2, 2)
    for again in theirs, loaded:
        assert torch.equal(again.decoder.embed_tokens.weight, model.shared.weight)
        assert error_of(logits_of(again), logits_of(model)) < 0.08


@pytest.mark.parametrize("through_transformers", [False, True])
def test_an_adapter_of_an_fp8_head_loads_onto_the_float_model(tmp_path, through_transformers):
    peft = pytest.importorskip("peft")
    convert(model := small_model("llama"), ())
    settings = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    model = model.add_adapter(settings) or model if through_transformers else peft.get_peft_model(model, settings)
    model.save_pretrained(tmp_path)
    assert distance(logits(peft.PeftModel.from_pretrained(small_model("llama"), tmp_path)), logits(model)) < 0.1


def test_the_gate_of_a_shared_expert_is_saved_in_floats_as_vllm_needs_it(tmp_path):
    sizes = {"num_experts": 4, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    convert(model := small_model("qwen2_moe", **sizes), scope="all")
    model.save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors")["model.layers.0.mlp.shared_expert_gate.weight"].itemsize == 4
    assert_fp8mm_loads(tmp_path, model)
