"""Training experts: whole, under LoRA, and from a model that is in FP8."""

import copy
import pickle
from functools import partial

import pytest

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

from support.architectures import error_of, logits_of, shrunk_model  # noqa: E402
from support.gradients import assert_near, leaves, powers, with_exact_weights  # noqa: E402
from torch import nn  # noqa: E402

import fp8mm.transformers  # noqa: E402
from fp8mm.torch import Experts, Linear, TrainingExperts, TrainingLinear, convert, convert_for_training  # noqa: E402

KINDS = ["mixtral", "gpt_oss", "nemotron_h"]
ORDERS = ["converted first", "adapted first"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def block_of(model_type):
    experts = next(each for name, each in shrunk_model(model_type).named_modules() if name.endswith(".experts"))
    experts.config._experts_implementation = "eager"
    return nn.ModuleDict({"experts": with_exact_weights(experts)})


def passes(block, tokens, dtype=torch.float32, run=None):
    """Returns the result, and the gradients of the tokens and of the trained parameters."""
    x, ids, shares, slope = tokens
    (x,), parameters = leaves([x.to(dtype)]), [each for each in block.parameters() if each.requires_grad]
    y = (block.experts if run is None else run)(x, ids, shares.to(dtype))
    return y, *torch.autograd.grad(y, [x, *parameters], slope.to(dtype))


def routed_tokens(count=300):
    return (
        powers("cpu", count, 64),
        torch.rand(count, 4).argsort()[:, :2],
        torch.rand(count, 2),
        powers("cpu", count, 64),
    )


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("model_type", KINDS)
def test_one_rule_on_the_size_of_the_weight_skips_layers_and_experts(model_type, is_frozen):
    block = block_of(model_type)
    size = min(block.experts.down_proj.shape[1:])
    block["small"], block["large"] = nn.Linear(size - 1, 256), nn.Linear(256, 256)
    if is_frozen:
        convert(block, scope="all")
    for least, expected in (size, ["experts", "large"]), (size + 1, ["large"]):
        report = convert_for_training(copy.deepcopy(block), lambda _, layer, n=least: min(layer.weight.shape) < n)
        assert report.converted == expected


@pytest.mark.parametrize("model_type", KINDS)
def test_trained_experts_have_the_gradients_of_float64(model_type):
    block, tokens = block_of(model_type), routed_tokens()
    original, parameters, kind = copy.deepcopy(block).double(), list(block.parameters()), type(block.experts)
    assert convert_for_training(block).converted == ["experts"]
    assert isinstance(block.experts, kind) and isinstance(block.experts, TrainingExperts)
    assert all(ours is theirs for ours, theirs in zip(block.parameters(), parameters, strict=True))
    results = passes(block, tokens)
    for result, expected in zip(results, passes(original, tokens, torch.float64), strict=True):
        assert error_of(result, expected) < 0.08
        assert_near(
            *((result, expected) if len(result) != 4 or result.dim() == 3 else (result.ravel(), expected.ravel())), 0.25
        )
    assert all(ours.stride() == theirs.stride() for ours, theirs in zip(results[2:], parameters, strict=True))


@pytest.mark.parametrize("model_type", KINDS[:2])
def test_trained_experts_pickle_compile_and_convert_for_inference(model_type):
    block, tokens = block_of(model_type), routed_tokens(20)
    convert(frozen := copy.deepcopy(block), scope="all")
    convert_for_training(block)
    expected = passes(block, tokens)
    torch.testing.assert_close(passes(pickle.loads(pickle.dumps(block)), tokens), expected, rtol=0, atol=0)
    compiled = torch.compile(block.experts, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(passes(block, tokens, run=compiled), expected)
    assert convert_for_training(block).converted == convert(block, scope="all").converted == ["experts"]
    assert torch.equal(block.experts(*tokens[:3]), frozen.experts(*tokens[:3]))


def adapted_block(model_type, order):
    torch.manual_seed(0)
    block = block_of(model_type)
    names = [f"experts.{name}" for name, _ in block.experts.named_parameters() if not name.endswith("bias")]
    if order == "converted first":
        convert(block, scope="all")
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=[], target_parameters=names)
    model = peft.get_peft_model(block, config)
    torch.manual_seed(1)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            nn.init.normal_(parameter, std=0.2)
    if order == "adapted first":
        convert(model, scope="all")
    assert isinstance(block.experts.get_base_layer(), Experts) == (order != "unconverted")
    return model


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("model_type", KINDS)
def test_lora_on_experts_computes_trains_and_merges_as_on_floats(model_type, order):
    model, original, tokens = (
        adapted_block(model_type, order),
        adapted_block(model_type, "unconverted"),
        routed_tokens(),
    )
    assert [name for name, each in model.named_parameters() if each.requires_grad] == [
        name for name, each in original.named_parameters() if each.requires_grad
    ]
    results, expected = passes(model, tokens), passes(original.double(), tokens, torch.float64)
    assert len(results) == 6 and max(map(error_of, results, expected)) < 0.2
    with model.disable_adapter():
        plain = model.experts(*tokens[:3])
    assert error_of(plain, expected[0]) > 0.5
    model.merge_adapter()
    assert error_of(model.experts(*tokens[:3]), expected[0]) < 0.12
    model.unmerge_adapter()
    assert torch.equal(model.experts(*tokens[:3]), results[0])
    merged = model.merge_and_unload().experts
    assert type(merged) is Experts and error_of(merged(*tokens[:3]), expected[0]) < 0.12


def test_lora_on_experts_compiles_and_takes_a_second_adapter():
    model, tokens = adapted_block("gpt_oss", "adapted first"), routed_tokens(20)
    expected = passes(model, tokens)
    compiled = torch.compile(model.experts, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(passes(model, tokens, run=compiled), expected)
    model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
    model.base_model.set_adapter(["default", "second"])
    assert torch.equal(model.experts(*tokens[:3]), expected[0])  # The new adapter starts at zero.


def test_an_update_below_an_fp8_step_is_applied():
    model, tokens = adapted_block("mixtral", "converted first"), routed_tokens()
    original = adapted_block("mixtral", "unconverted")
    changes = []
    for each in model, original:
        for name, parameter in each.named_parameters():
            if "lora_B" in name:  # Only the second product is adapted, so that nothing is rounded after the update.
                parameter.data *= 1e-3 * (len(parameter) == 64 and ".base_layer" not in name)
        with each.disable_adapter():
            plain = each.experts(*tokens[:3])
        changes.append(each.experts(*tokens[:3]) - plain)
    assert changes[1].any() and error_of(*changes) < 0.1


@pytest.mark.parametrize("targets", [["q_proj", "gate_proj", "up_proj", "down_proj"], r".*\.down_proj", "all-linear"])
def test_an_adapter_of_float_experts_loads_onto_fp8_ones(tmp_path, targets):
    def config():
        return peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)

    def converted():
        convert(model := shrunk_model("qwen3_moe"), scope="all")
        return model

    trained = peft.get_peft_model(shrunk_model("qwen3_moe"), config()).eval()
    trained.save_pretrained(tmp_path)
    expected, names = logits_of(trained), [name for name, each in trained.named_parameters() if each.requires_grad]
    assert any(".experts." in name for name in names)
    (loaded := converted()).load_adapter(str(tmp_path))
    for model in loaded, peft.PeftModel.from_pretrained(converted(), tmp_path):
        assert error_of(logits_of(model), expected) < 0.3 * error_of(logits_of(converted()), expected)
    assert [
        name for name, each in peft.get_peft_model(converted(), config()).named_parameters() if each.requires_grad
    ] == names


@pytest.mark.parametrize("order", ORDERS)
def test_target_parameters_may_name_a_linear_layer_s_weight(order):
    def adapted(before, after):
        torch.manual_seed(0)
        before(model := nn.Sequential(nn.Linear(64, 32)))
        config = peft.LoraConfig(target_modules=[], target_parameters=["0.weight"], init_lora_weights=False)
        after(model := peft.get_peft_model(model, config))
        return model

    model, x = adapted(*(convert, id)[:: 1 if order == ORDERS[0] else -1]), torch.randn(9, 64)
    expected = adapted(id, id)(x)
    assert error_of(model(x), expected) < 0.06
    assert type((merged := model.merge_and_unload())[0]) is Linear and error_of(merged(x), expected) < 0.08


def test_experts_among_modules_to_save_train():
    convert(model := shrunk_model("mixtral"), scope="all")
    expected = logits_of(model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["experts"]))
    assert error_of(logits_of(model), expected) < 0.05
    model(input_ids=torch.arange(8)[None]).logits.square().sum().backward()
    copies = [each for name, each in model.named_parameters() if "modules_to_save" in name]
    assert copies and all(each.grad.any() for each in copies)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "llama", "gpt2"])
def test_a_whole_fp8_checkpoint_trains_and_saves(tmp_path, model_type):
    original = shrunk_model(model_type).bfloat16()
    layouts = [(name, each.shape, each.dtype) for name, each in original.named_parameters()]
    convert(original, skip=(), scope="all")
    original.save_pretrained(tmp_path / "fp8")
    model = fp8mm.transformers.from_pretrained(tmp_path / "fp8")
    assert any(isinstance(each, Linear | Experts) for each in model.modules()) or model_type == "gpt2"
    for each in model, original:
        expected = logits_of(each)
        convert_for_training(each)
        each.init_weights()  # A model that is built around this one calls this, and it must change nothing.
        # An optimizer's saved state goes by the order of the parameters.
        assert [(name, p.shape, p.dtype) for name, p in each.named_parameters() if p.requires_grad] == layouts
        assert error_of(logits_of(each), expected) < 0.1
        assert not isinstance(each.lm_head, TrainingLinear)
        ids = torch.randint(3, 200, (2, 16))
        each(input_ids=ids, labels=ids).loss.backward()
        assert all(p.grad.any() for p in each.parameters() if p.dim() > 1)
        each.save_pretrained(tmp_path / "floats")
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "floats")
        torch.testing.assert_close(saved.state_dict(), each.state_dict(), rtol=0, atol=0)
        assert convert(each, scope="all").converted and error_of(logits_of(each), expected) < 0.1


@pytest.mark.parametrize("way", ["whole", "LoRA on FP8", "LoRA on floats"])
def test_experts_train_under_autocast_and_checkpointing(way):
    model = shrunk_model("qwen3_moe")
    convert(model, scope="all") if way == "LoRA on FP8" else convert_for_training(model)
    if way != "whole":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False))
    ids, trained, gradients = torch.randint(3, 200, (2, 16)), [p for p in model.parameters() if p.requires_grad], []
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model.train()(input_ids=ids, labels=ids, use_cache=False).loss
        gradients.append(torch.autograd.grad(loss, trained))
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert all(each.any() and each.dtype == torch.float32 for each in gradients[0])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_fp8_layers_that_stay_frozen_are_reported():
    convert(model := shrunk_model("mixtral"), scope="all")
    wrapped = model.get_submodule("model.layers.0.self_attn.k_proj")
    wrapped.forward = partial(wrapped.forward)
    skipped = convert_for_training(model, skip="experts").skipped
    frozen = {name for name, each in model.named_modules() if isinstance(each, Linear | Experts)}
    assert {name.rpartition(".")[2] for name in frozen} == {"experts", "k_proj"}
    assert frozen == {name for name, reason in skipped.items() if "stays frozen in FP8" in reason}


@pytest.mark.parametrize("kind", ["lora_", "prompt_"])
def test_nothing_thaws_beside_an_adapter_since_peft_would_not_save_it(kind):
    convert(model := shrunk_model("mixtral"), scope="all")
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]) if kind == "lora_" else prompt)
    skipped = convert_for_training(model).skipped
    assert all(each.requires_grad == (kind in name) for name, each in model.named_parameters())
    assert "has an adapter" in next(reason for name, reason in skipped.items() if name.endswith("k_proj"))


def test_tied_fp8_weights_train_as_one():
    convert(model := nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))))
    model[2].weight = model[0].weight
    convert_for_training(model)
    assert model[2].weight is model[0].weight is not model[1].weight and model[2].weight.requires_grad


@pytest.mark.parametrize("state", ["hooked", "unhooked", "hooked floats"])
@pytest.mark.parametrize("model_type", ["mixtral", "gpt2"])
def test_layers_train_under_accelerate_s_hooks(model_type, state):
    hooks = pytest.importorskip("accelerate.hooks")
    model, calls = shrunk_model(model_type), []
    if state != "hooked floats":
        convert(model, scope="all")
    report = convert_for_training(plain := copy.deepcopy(model))
    for module in (layers := [each for each in model.modules() if each._parameters or each._buffers]):
        hooks.add_hook_to_module(module, hook := hooks.AlignDevicesHook("cpu"))
        hook.post_forward = lambda module, output: calls.append(module) or output
    if state == "unhooked":  # This leaves the bound forward of the old class behind.
        hooks.remove_hook_from_module(model, recurse=True)
    assert convert_for_training(model) == report
    ids = torch.randint(3, 200, (2, 16))
    gradients = [torch.autograd.grad(each(ids, labels=ids).loss, [*each.parameters()]) for each in (model, plain)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    assert set(calls) == (set() if state == "unhooked" else {*layers} & {*model.modules()}) and layers


def test_an_offloaded_fp8_model_is_refused_before_anything_changes():
    accelerate = pytest.importorskip("accelerate")
    convert(model := nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)))
    accelerate.cpu_offload(model[1], "cpu")
    with pytest.raises(ValueError, match="accelerate offloads 1, and offloaded weights cannot train"):
        convert_for_training(model)
    assert [type(each) for each in model] == [Linear, Linear]
