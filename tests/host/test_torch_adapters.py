"""LoRA with peft, before and after conversion."""

import pytest

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")

from support.architectures import error_of, logits_of, shrunk_model  # noqa: E402
from torch import nn  # noqa: E402

from fp8mm.torch import Linear, convert  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")
TARGETS = {"llama": "all-linear", "mixtral": ["q_proj", "v_proj"], "gpt2": ["c_attn"]}


def adapted(model, order, block=None, **options):
    if order == "converted first":
        convert(model, scope="all", block=block)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **options))
    if order == "adapted first":
        convert(model, scope="all", block=block)
    return model


@pytest.mark.parametrize("order", ["converted first", "adapted first"])
@pytest.mark.parametrize("model_type", TARGETS)
def test_adapters_train_and_merge(model_type, order):
    model = adapted(shrunk_model(model_type), order, target_modules=TARGETS[model_type]).eval()
    assert {type(each.base_layer) for each in model.modules() if "base_layer" in each._modules} == {Linear}
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    assert list(trained) == [name for name in model.state_dict() if "lora_" in name]
    assert {each.dtype for each in trained.values()} == {torch.float32}
    before, optimizer, losses = logits_of(model), torch.optim.Adam(trained.values(), 0.03), []
    ids = torch.randint(3, 200, (2, 8))
    for _ in range(4):
        losses.append(model(input_ids=ids, labels=ids).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert all(each.grad.any() for each in trained.values())
    after = logits_of(model)
    merged = model.merge_and_unload()
    assert error_of(logits_of(merged), after) < 0.3 * error_of(before, after)
    assert not convert(merged, scope="all").converted


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("block", [None, (128, 128)])
def test_a_small_update_survives_merging_and_unmerging_is_exact(block, safe_merge):
    torch.manual_seed(0)
    model = adapted(nn.Sequential(nn.Linear(200, 300)), "converted first", block, target_modules=["0"])
    wrapper = model.base_model.model[0]
    nn.init.normal_(wrapper.lora_B.default.weight, std=1e-3)

    def weight():
        return wrapper.base_layer.weight.clone()

    before, update = weight(), wrapper.get_delta_weight("default").detach()
    model.merge_adapter(safe_merge=safe_merge)
    assert ((weight() - before) * update).sum() / update.square().sum() == pytest.approx(1, abs=0.05)
    model.unmerge_adapter()
    assert torch.equal(weight(), before)


@pytest.mark.filterwarnings("ignore:.*merged")
@pytest.mark.parametrize("factor", [2, -1])
@pytest.mark.parametrize("merges_again", [False, True])
def test_unmerging_keeps_a_weight_that_was_loaded_since_the_merge(merges_again, factor):
    """One factor changes only the scales, and the other only the codes."""
    model = adapted(nn.Sequential(nn.Linear(64, 32)), "converted first", target_modules=["0"])
    model.add_adapter("second", peft.LoraConfig(target_modules=["0"]))
    model.merge_adapter(["default"])
    layer = model.base_model.model[0].base_layer
    layer.load_state_dict({"weight": (loaded := layer.weight * factor)}, strict=False)
    model.merge_adapter(["second"] if merges_again else [])
    model.unmerge_adapter()
    torch.testing.assert_close(layer.weight.clone(), loaded)


def test_a_saved_copy_of_a_conv1d_means_the_same_on_the_float_model(tmp_path):
    original, options = shrunk_model("gpt2"), {"target_modules": ["c_attn"], "modules_to_save": ["attn.c_proj"]}
    model = adapted(shrunk_model("gpt2"), "converted first", **options)
    model.save_pretrained(tmp_path)
    expected = logits_of(original)
    for each in model.eval(), peft.PeftModel.from_pretrained(original, tmp_path):
        assert error_of(logits_of(each), expected) < 0.08


@pytest.mark.parametrize("scale", [torch.tensor(0.003), torch.tensor(1.0), torch.full((6, 1), 2.0**-7)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_merging_an_untrained_adapter_changes_nothing(scale, dtype):
    model = nn.Sequential(Linear(20, 6, dtype=dtype))
    codes = (torch.randn(6, 20) * 30).to(torch.float8_e4m3fn)
    model[0].load_state_dict({"weight": codes, "weight_scale": scale}, strict=False)
    before = {key: each.float().clone() for key, each in model.state_dict().items()}
    merged = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"])).merge_and_unload()
    torch.testing.assert_close({key: each.float() for key, each in merged.state_dict().items()}, before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("order", ["converted first", "adapted first"])
def test_modules_to_save_are_trainable_floats(order, dtype):
    original = shrunk_model("llama", num_hidden_layers=1).to(dtype)
    expected = logits_of(original)
    model = adapted(original, order, target_modules=["q_proj"], modules_to_save=["o_proj", "mlp"])
    assert error_of(logits_of(model), expected) < 0.08
    model(input_ids=torch.arange(8)[None]).logits.square().sum().backward()
    copies = [each for name, each in model.named_parameters() if "modules_to_save" in name]
    assert [(each.dtype, bool(each.grad.any())) for each in copies] == [(dtype, True)] * 4


@pytest.mark.parametrize("order", ["converted first", "adapted first"])
def test_a_second_adapter_and_a_saved_one_reach_fp8_layers(tmp_path, order):
    model = adapted(shrunk_model("llama"), order, target_modules=["q_proj"])
    model.add_adapter("second", peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    model.set_adapter("second")
    model.save_pretrained(tmp_path)
    convert(base := shrunk_model("llama"), scope="all")
    plain = logits_of(base)
    base.load_adapter(str(tmp_path / "second"))
    assert error_of(logits_of(base), logits_of(model)) < 0.1 * error_of(plain, logits_of(model))


OTHERS = {
    "DoRA": lambda **options: peft.LoraConfig(use_dora=True, **options),
    "IA3": lambda **options: peft.IA3Config(feedforward_modules=["2"], **options),
    "HRA": peft.HRAConfig,
    "PiSSA": lambda **options: peft.LoraConfig(init_lora_weights="pissa", **options),
}


@pytest.mark.parametrize("converts_first", [False, True])
@pytest.mark.parametrize("kind", OTHERS)
def test_adapters_that_read_the_weight_act_as_on_floats(kind, converts_first):
    def trained(before, after):
        torch.manual_seed(0)
        before(model := nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 32)))
        after(model := peft.get_peft_model(model, OTHERS[kind](target_modules=["0", "2"])))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data *= 1 + torch.rand(parameter.shape)
        return model

    model = trained(convert, id) if converts_first else trained(id, convert)
    x = torch.randn(16, 64)
    expected = trained(id, id)(x)
    assert error_of(model(x), expected) < 0.12
    assert error_of((merged := model.merge_and_unload())(x), expected) < 0.12
    assert type(merged[0]) is Linear
