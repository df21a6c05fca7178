"""FP8 training, and the FP8 backward pass of frozen layers."""

import copy
import pickle

import pytest
from support.torch_operands import (
    device_fixture,  # noqa: F401
    torch,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8mm
from fp8mm.torch import Linear, TrainingLinear, convert, convert_for_training, linear, matmul, quantize

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
BOTH_WAYS = torch.ops.fp8mm._quantize_both_ways.default


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


def error(result, expected):
    return ((result.double() - expected.double()).norm() / expected.double().norm()).item()


def mlp(device, dtype=torch.float32):
    return nn.Sequential(nn.Linear(72, 200), nn.ReLU(inplace=True), nn.Linear(200, 56, bias=False)).to(device, dtype)


def trainable(model):
    convert_for_training(model := copy.deepcopy(model))
    return model


def passes(model, x, run=None):
    """Returns the result, and the gradients of x and of the parameters."""
    y = (run or model)(x)
    slope = torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape).to(y.dtype)
    return y, *torch.autograd.grad(y, [x, *(each for each in model.parameters() if each.requires_grad)], slope)


def saved_bytes(model, *arguments, **options):
    """Counts the memory that the graph holds, besides the parameters'."""
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        _result = model(*arguments, **options)
    return sum(sizes.values()) - sum(sizes.get(each.data_ptr(), 0) for each in model.parameters())


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(1, 40), (2, 16), (0, 32), (37, 5), (129, 131), (1100, 520), (9000, 48)], ids=str)
def test_quantizing_both_ways_equals_quantizing_twice(device, shape, dtype):
    whole = (torch.randn(shape[0], shape[1] + 1) * torch.randn(shape[0], 1).exp()).to(device, dtype)
    whole[1:2, 3], whole[-1:, -1], whole[5:6], whole[:, 2] = torch.nan, torch.inf, 0, 0
    for x in whole[:, 1:].contiguous(), whole[:, 1:], whole.T, whole[:1].expand(whole.shape):
        for result, expected in zip(BOTH_WAYS(x), (*quantize(x), *quantize(x, axis=0)), strict=True):
            assert result.shape == expected.shape
            assert torch.equal(bits(result.flatten()), bits(expected.flatten()))
    torch.library.opcheck(BOTH_WAYS, (whole,), test_utils="test_faketensor")


@pytest.mark.gpu
def test_a_graph_quantizes_both_ways_afresh():
    x, graph = torch.randn(300, 400, device="cuda"), torch.cuda.CUDAGraph()
    BOTH_WAYS(x)
    with torch.cuda.graph(graph):
        results = BOTH_WAYS(x)
    for _ in range(2):
        x.div_(3)
        graph.replay()
        assert all(torch.equal(bits(a), bits(b)) for a, b in zip(results[:2], quantize(x), strict=True))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("sizes", [(1, 1, 1), (5, 3, 7), (64, 64, 64), (150, 77, 300)], ids=str)
def test_each_product_scales_its_operands_along_the_summed_axis(device, sizes, dtype):
    m, n, k = sizes
    layer = TrainingLinear(k, n, device=device, dtype=dtype)
    x = torch.randn(m, k, device=device, dtype=dtype, requires_grad=True)
    gradient, weight = torch.randn(m, n, device=device, dtype=dtype), layer.weight.detach()
    y = layer(x)
    y.backward(gradient)

    def product(a, b, **options):
        return matmul(quantize(a.detach()), quantize(b.detach(), axis=0), out_dtype=dtype, **options)

    assert torch.equal(y, product(x, weight.T, bias=layer.bias.detach()))
    assert torch.equal(x.grad, product(gradient, weight))
    assert torch.equal(layer.weight.grad, product(gradient.T, x))
    torch.testing.assert_close(layer.bias.grad, gradient.sum(0))


@pytest.mark.parametrize("shape", [(72,), (3, 40, 72), (0, 72), (2, 0, 72)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_any_leading_axes_follow_the_float_layer(device, shape, dtype):
    layer = nn.Sequential(nn.Linear(72, 50)).to(device, dtype)
    x = torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
    for result, expected in zip(passes(trainable(layer), x), passes(layer, x), strict=True):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        assert error(result, expected) < 0.06 if x.numel() else torch.equal(result, expected)


def test_conversion_keeps_parameters_ties_and_hooks():
    model = nn.ModuleDict({"embed": nn.Embedding(8, 16), "tied": nn.Linear(16, 8), "lm_head": nn.Linear(16, 8)})
    model["attention"], model["tied"].weight = nn.MultiheadAttention(16, 2), model["embed"].weight
    calls, before = [], dict(model.named_parameters(remove_duplicate=False))
    model["tied"].register_forward_hook(lambda *_: calls.append(1))
    report = convert_for_training(model)
    assert (report.converted, list(report.skipped)) == (["tied"], ["lm_head", "attention.out_proj"])
    assert all(each is before.pop(name) for name, each in model.named_parameters(remove_duplicate=False))
    model["tied"](torch.ones(16))
    assert calls and not before
    assert convert_for_training(model, skip=()).converted == ["tied", "lm_head"]
    with pytest.raises(TypeError, match=r"single layer use fp8mm\.torch\.TrainingLinear"):
        convert_for_training(nn.Linear(2, 2))


def test_a_trained_model_pickles_traces_and_converts_for_inference():
    model, x = trainable(mlp("cpu")), torch.randn(4, 72)
    expected = model(x)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), expected)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), expected)
    with torch.inference_mode():
        assert torch.equal(model(x), expected)
    assert convert(model).converted == ["0", "2"]
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_autocast_keeps_float32_gradients_which_accumulate(device, dtype):
    model, x = trainable(mlp(device)), torch.randn(30, 72, device=device, requires_grad=True)
    for count in 1, 2:
        with torch.autocast(device, dtype):
            y = model(x)
        y.sum().backward()
        gradients = [each.grad.clone() for each in (x, *model.parameters())]
        first = gradients if count == 1 else first  # noqa: F821
        assert y.dtype == dtype and {each.dtype for each in gradients} == {torch.float32}
        assert all(torch.equal(each, count * once) for each, once in zip(gradients, first, strict=True))


def test_only_the_wanted_gradients_are_computed(device):
    layer, x = TrainingLinear(40, 24, device=device), torch.randn(20, 40, device=device, requires_grad=True)
    leaves = x, layer.weight, layer.bias
    expected = torch.autograd.grad(layer(x).square().sum(), leaves)
    for wanted, gradient in zip(leaves, expected, strict=True):
        for leaf in leaves:
            leaf.requires_grad_(leaf is wanted)
        assert torch.equal(torch.autograd.grad(layer(x).square().sum(), wanted)[0], gradient)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_changes_no_gradient(device, is_reentrant):
    plain, x = trainable(mlp(device)), torch.randn(30, 72, device=device, requires_grad=True)
    checkpointed = copy.deepcopy(plain)
    plain(x).square().sum().backward()
    checkpoint(checkpointed, x, use_reentrant=is_reentrant).square().sum().backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(plain.parameters(), checkpointed.parameters(), strict=True))


@pytest.mark.parametrize("checkpoints", [False, True])
def test_one_whole_graph_serves_any_batch(device, checkpoints):
    model = trainable(mlp(device, torch.bfloat16))
    run = (lambda x: checkpoint(model, x, use_reentrant=False)) if checkpoints else model
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager")
    for rows in 30, 133:
        x = torch.randn(rows, 72, device=device, dtype=torch.bfloat16, requires_grad=True)
        with torch.compiler.set_stance("default" if rows == 30 else "fail_on_recompile"):
            results = passes(model, x, compiled)
        for result, expected in zip(results, passes(model, x), strict=True):
            torch.testing.assert_close(result, expected)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_layer_saves_about_half_of_what_bfloat16_does(device, is_compiled):
    layer = nn.Sequential(nn.Linear(256, 512)).to(device, torch.bfloat16)
    x = torch.randn(128, 256, device=device, dtype=torch.bfloat16, requires_grad=True)
    ours = torch.compile(trainable(layer), fullgraph=True, backend="aot_eager") if is_compiled else trainable(layer)
    assert saved_bytes(ours, x) == x.numel() + 4 * 256
    assert saved_bytes(layer, x) == 2 * x.numel()


def test_a_whole_llama_saves_no_more_than_in_bfloat16():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).bfloat16()
    tokens = torch.randint(32, (2, 64))
    assert saved_bytes(trainable(model), tokens) < saved_bytes(model, tokens)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("where", ["x", "gradient", "weight"])
def test_values_that_are_not_finite_reach_what_depends_on_them(device, where, value):
    layer = TrainingLinear(40, 24, device=device)
    x, gradient = torch.randn(20, 40, device=device, requires_grad=True), torch.randn(20, 24, device=device)
    {"x": x, "gradient": gradient, "weight": layer.weight}[where].data[3, 5] = value
    leaves = x, layer.weight, layer.bias
    results = [(y, *torch.autograd.grad(y, leaves, gradient)) for y in (layer(x), nn.Linear.forward(layer, x))]
    for result, expected in zip(*results, strict=True):
        assert torch.equal(result.isfinite(), expected.isfinite())


def test_a_loss_scaler_skips_a_step_that_overflows(device):
    model, x = trainable(mlp(device)), torch.randn(30, 72, device=device)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device, 2.0**17)
    before = model[0].weight.clone()
    with torch.autocast(device, torch.float16):
        loss = model(x).float().sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**16 and torch.equal(model[0].weight, before)


def test_negated_views_and_a_limit_in_a_tensor_are_taken_with_gradients():
    x = torch.randn(3, 8, requires_grad=True)
    negated = torch.complex(x, x).conj().imag
    for layer in TrainingLinear(8, 4), Linear.from_linear(nn.Linear(8, 4)):
        assert torch.equal(layer(negated), layer(-x))
    weight = quantize(torch.randn(4, 8))
    assert torch.equal(*(linear(x, weight, amax_limit=limit) for limit in (torch.tensor(0.5), 0.5)))


def test_second_derivatives_and_a_wrong_width_are_refused():
    layer, x = TrainingLinear(8, 4), torch.randn(3, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(layer(x).sum(), layer.weight, create_graph=True)
    with pytest.raises(ValueError, match=r"x has shape \(3, 7\) and weight has shape \(4, 8\)"):
        layer(x[:, :7])


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64], ids=str)
@pytest.mark.parametrize("block", [None, (128, 128), (1, 128)], ids=str)
@pytest.mark.parametrize("sizes", [(300, 200), (40, 24), (130, 1), (1, 130)], ids=str)
def test_a_frozen_layer_s_fp8_backward_is_near_its_float_one(device, sizes, block, dtype):
    original = nn.Linear(*sizes, device=device, dtype=dtype)
    original.weight.data *= torch.rand(sizes[1], 1, device=device) + 0.1
    x = torch.randn(3, 50, sizes[0], device=device, dtype=dtype, requires_grad=True)
    layers = [Linear.from_linear(original, block=block, fp8_backward=each) for each in (True, False)]
    # A gradient this small would vanish if it were multiplied by the scales in float16.
    gradient = torch.randn(3, 50, sizes[1], device=device, dtype=dtype) / 256
    (y, result), (expected_y, expected) = ((y := layer(x), *torch.autograd.grad(y, x, gradient)) for layer in layers)
    assert torch.equal(y, expected_y) and result.dtype == dtype
    assert (0.005 if sizes[1] > 1 else -1) < error(result, expected) < 0.05


def test_the_fp8_backward_serves_every_form_of_weight(device):
    weight, x = torch.randn(96, 64, device=device), torch.randn(10, 64, device=device, requires_grad=True)
    options = {"activation": "silu", "gated": True, "rms_weight": torch.rand(64, device=device)}
    for form in (weight,), (quantize(weight),), tuple(quantize(weight, axis=None, format="e5m2")):
        results = [linear(x, *form, fp8_backward=each, **options) for each in (True, False)]
        assert 0.005 < error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in results)) < 0.06


def test_convert_gives_fused_layers_the_fp8_backward_and_they_compile(device):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up, self.down = nn.Linear(64, 96), nn.Linear(64, 96), nn.Linear(96, 64)

        def forward(self, x):
            return self.down(nn.functional.silu(self.gate(x)) * self.up(x))

    model, x = nn.Sequential(Gated()).to(device), torch.randn(40, 64, device=device, requires_grad=True)
    convert(model, scope="all", fp8_backward=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(fp8mm._gradients.products, "times_frozen")
        results = [passes(model, x, run) for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager"))]
    assert max(map(error, *results)) < 0.08  # Compiled code runs the layers apart, and so rounds their gradients apart.
