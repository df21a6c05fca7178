"""Converting the experts of transformers' models, and running, saving and loading them."""

import copy
import io

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from support.architectures import error_of, shrunk_model  # noqa: E402
from support.gradients import EXACT, assert_near, leaves, powers, with_exact_weights  # noqa: E402
from torch import nn  # noqa: E402

from fp8mm.torch import Experts, convert  # noqa: E402

# In turn: the usual form, biases with transposed weights and interleaved gates, and no gate.
KINDS = ["mixtral", "gpt_oss", "nemotron_h"]


def experts_of(model_type):
    original = next(each for name, each in shrunk_model(model_type).named_modules() if name.endswith(".experts"))
    original.config._experts_implementation = "eager"
    for name, parameter in original.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter)
    return original


def converted(original, **options):
    holder = nn.Sequential(copy.deepcopy(original))
    assert convert(holder, scope="all", **options).converted == ["0"]
    return holder[0]


def routed_tokens():
    return torch.randn(9, 64) * 4, torch.rand(9, 4).argsort()[:, :2], torch.rand(9, 2)


@pytest.mark.parametrize("block", [None, (128, 128)])
@pytest.mark.parametrize("model_type", KINDS)
def test_results_are_near_the_original_s(model_type, block):
    original = experts_of(model_type)
    experts = converted(original, block=block)
    x, ids, shares = routed_tokens()
    assert error_of(experts(x, ids, shares), original(x, ids, shares)) < 0.1


@pytest.mark.parametrize("fp8_backward", [False, True])
@pytest.mark.parametrize("block", [None, (128, 128)])
@pytest.mark.parametrize("model_type", KINDS)
def test_gradients_are_those_of_float64(model_type, block, fp8_backward):
    """FP8 holds the weights and the tokens exactly, and no gradient of the tokens depends on what else is rounded."""
    original = with_exact_weights(experts_of(model_type))
    experts = converted(original, block=block, fp8_backward=fp8_backward).requires_grad_()
    (_, ids, shares), x, slope = routed_tokens(), powers("cpu", 9, 64), powers("cpu", 9, 64)
    results = []
    for module, inputs in (experts, leaves([x, shares])), (original.double(), leaves([x.double(), shares.double()])):
        biases = [each for name, each in sorted(module.named_parameters()) if name.endswith("bias")]
        results.append(torch.autograd.grad(module(inputs[0], ids, inputs[1]), inputs + biases, slope))
    for index, (result, expected) in enumerate(zip(*results, strict=True)):
        is_rounded = fp8_backward or (index == 1 and model_type != "mixtral")
        pair = (result, expected) if index == 0 else (result.flatten(), expected.flatten())
        assert_near(*pair, 0.12 if is_rounded else EXACT)


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("model_type", KINDS[:2])
def test_an_expert_that_is_not_held_adds_nothing(model_type, needs_gradient):
    experts = converted(experts_of(model_type))
    x, ids, shares = routed_tokens()
    x.requires_grad_(needs_gradient)
    ids[:, 1] = torch.tensor([-1, 4, 9]).repeat(3)
    torch.testing.assert_close(experts(x, ids, shares), experts(x, ids[:, :1], shares[:, :1]))


@pytest.mark.parametrize("model_type", KINDS)
def test_experts_are_saved_loaded_cast_and_compiled(model_type):
    original, inputs = experts_of(model_type), routed_tokens()
    saved = converted(original)
    loaded = converted(original.to("meta"))
    torch.save(saved, file := io.BytesIO())
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False).state_dict(), assign=True)
    assert torch.equal(loaded(*inputs), saved(*inputs))
    torch.testing.assert_close(torch.compile(loaded, fullgraph=True, backend="aot_eager")(*inputs), saved(*inputs))
    assert [each.dtype for each in loaded.half().quantized("down_proj")] == [torch.float8_e4m3fn, torch.float32]


def test_the_usual_form_is_one_call_of_moe():
    graph = torch.export.export(converted(experts_of("mixtral")), routed_tokens()).graph
    assert [node.target for node in graph.nodes if node.op == "call_function"] == [torch.ops.fp8mm.moe.default]


def test_experts_that_compute_something_else_are_left():
    original = experts_of("mixtral")

    class Clamping(type(original)):
        def forward(self, x, ids, shares):
            return super().forward(x.clamp(-50, 50), ids, shares)

    original.__class__ = Clamping
    assert "computes something else" in convert(nn.Sequential(original), scope="all").skipped["0"]


def test_scales_load_from_other_layouts_or_are_refused():
    experts = Experts(2, 16, 8)
    state = experts.state_dict()
    experts.load_state_dict(state | {"down_proj_scale": torch.tensor([2.0, 3.0])})
    assert experts.down_proj_scale[..., 0].tolist() == [[2] * 16, [3] * 16]
    with pytest.raises(RuntimeError, match=r"down_proj_scale has shape \(2, 1, 2\)"):
        experts.load_state_dict(state | {"down_proj_scale": torch.ones(2, 1, 2)}, strict=False)
    with pytest.raises(RuntimeError, match=r"down_proj has dtype torch\.float32"):
        experts.load_state_dict(state | {"down_proj": torch.ones(2, 16, 8)}, strict=False)
