"""An adapter that peft's target_parameters made means the same on FP8 layers, however the float ones kept weights."""

import copy

import pytest

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

from peft.tuners.lora.layer import ParamWrapper  # noqa: E402
from peft.tuners.tuners_utils import BaseTuner  # noqa: E402
from support.architectures import error_of  # noqa: E402
from torch import nn  # noqa: E402

from fp8mm.torch import Experts, Linear, TrainingExperts, convert, convert_for_training  # noqa: E402

NAMES = ["down_proj", "down_proj_bias", "up_proj", "up_proj_bias"]


class CustomExperts(nn.Module):
    """Its second weight comes first, and `is_transposed` may be missing or wrong."""

    def __init__(self, inner, keeps_k_first, says):
        super().__init__()
        self.keeps_k_first = keeps_k_first
        if says is not None:
            self.is_transposed = says
        for name, rows, columns in ("down_proj", 32, inner), ("up_proj", inner, 32):
            shape = (columns, rows) if keeps_k_first else (rows, columns)
            self.register_parameter(name, nn.Parameter(torch.randn(3, *shape) / 8))
            self.register_parameter(f"{name}_bias", nn.Parameter(torch.randn(3, rows) / 8))

    def forward(self, x, ids, shares):
        formula = "tsk,tskn->tsn" if self.keeps_k_first else "tsk,tsnk->tsn"
        hidden = torch.einsum(formula, x[:, None], self.up_proj[ids]) + self.up_proj_bias[ids]
        y = torch.einsum(formula, nn.functional.silu(hidden), self.down_proj[ids]) + self.down_proj_bias[ids]
        return (y * shares[..., None]).sum(1)


def config(names):
    return peft.LoraConfig(r=4, lora_alpha=16, target_modules=[], target_parameters=names, init_lora_weights=False)


@pytest.mark.parametrize("order", ["converted first", "adapted first", "thawed"])
@pytest.mark.parametrize(("keeps_k_first", "says"), [(True, None), (True, True), (False, None), (False, True)])
@pytest.mark.parametrize("inner", [32, 48])
def test_an_adapter_of_custom_experts_loads_merges_and_takes_a_second(tmp_path, inner, keeps_k_first, says, order):
    torch.manual_seed(0)
    block = nn.ModuleDict({"experts": CustomExperts(inner, keeps_k_first, says)})
    tokens = torch.randn(60, 32), torch.rand(60, 3).argsort()[:, :2], torch.rand(60, 2)
    original = peft.get_peft_model(copy.deepcopy(block), config(NAMES))
    original.save_pretrained(tmp_path)
    expected = original.experts(*tokens)
    assert error_of(block.experts(*tokens), expected) > 0.5
    if order != "adapted first":
        convert(block, scope="all")
    if order == "thawed":
        convert_for_training(block)
    model = peft.PeftModel.from_pretrained(block, tmp_path, is_trainable=True)
    if order == "adapted first":
        convert(model, scope="all")
    assert isinstance(model.experts.get_base_layer(), TrainingExperts if order == "thawed" else Experts)
    assert error_of(result := model.experts(*tokens), expected) < 0.12
    assert all(each.any() for each in torch.autograd.grad(result.sum(), [*filter(is_trained, model.parameters())]))
    model.load_adapter(tmp_path, "second")
    model.set_adapter("second")
    assert torch.equal(model.experts(*tokens), result)
    assert error_of(model.merge_and_unload().experts(*tokens), expected) < 0.12


def is_trained(parameter):
    return parameter.requires_grad


def test_a_conv1d_s_weight_is_never_read_the_wrong_way_round():
    torch.manual_seed(0)
    floats, x = nn.Sequential(transformers.pytorch_utils.Conv1D(32, 32)), torch.randn(9, 32)
    convert(converted := copy.deepcopy(floats), scope="all")
    with pytest.raises(ValueError, match="target_parameters names the weight of a Conv1D"):
        peft.get_peft_model(converted, config(["0.weight"]))
    assert type(converted[0]) is Linear and "weight" not in dict(converted[0].named_parameters())
    expected = (model := peft.get_peft_model(floats, config(["0.weight"])))(x)
    assert "target_parameters" in convert(model, scope="all").skipped["base_model.model.0.base_layer"]
    assert torch.equal(model(x), expected)


def test_an_update_for_no_weight_is_refused():
    x, ids = torch.randn(2, 16), torch.zeros(2, 1, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"updates has the keys \['up_proj'\]"):
        Experts(2, 16, 16)(x, ids, ids.float(), {"up_proj": []})


def test_peft_still_has_what_fp8mm_relies_on():
    """None of this is peft's public interface. Of its classes, only these two methods are wrapped."""
    Linear(8, 8)
    wrapped = {
        (cls, name)
        for cls in (BaseTuner, ParamWrapper)
        for name, member in vars(cls).items()
        if hasattr(member, "__code__") and "fp8mm" in member.__code__.co_filename.split("/")[-4:]
    }
    assert wrapped == {(BaseTuner, "inject_adapter"), (ParamWrapper, "forward")}
    for says in False, True:
        wrapper = peft.get_peft_model(
            nn.Sequential(CustomExperts(48, says, says)), config(["up_proj"])
        ).base_model.model[0]
        assert (wrapper._did_swap_in_out_features, wrapper.parameter_name) == (not says, "up_proj")
        assert (wrapper.num_experts, wrapper.scaling) == (3, {"default": 4})
        assert (wrapper.lora_A.default.weight.shape, wrapper.lora_B.default.weight.shape) == ((12, 32), (48, 12))
