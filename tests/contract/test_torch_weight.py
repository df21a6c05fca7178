"""An FP8 layer's weight reads as floats, takes floats, and refuses what would be lost."""

import copy
import ctypes
import io

import pytest
from support.torch_operands import device_fixture, torch  # noqa: F401
from torch import nn

import fp8mm
from fp8mm.torch import Experts, Linear, convert


def layer_on(device, dtype=torch.float32, **options):
    return Linear.from_linear(nn.Linear(200, 24, device=device, dtype=dtype), **options)


def values_of(quantized):
    return fp8mm.torch.dequantize(quantized)


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READS = {
    "product": lambda w: w.new_ones(3, 200) @ w.T,
    "linear": lambda w: nn.functional.linear(w.new_ones(3, 200), w),
    "slice": lambda w: w[2:5, ::2] + 1,
    "reshape": lambda w: w.reshape(4, -1).chunk(2)[1].contiguous() * 1,
    "norm": lambda w: w.data.norm(dim=1),
    "cat": lambda w: torch.cat([w, w.detach()]),
    "cast": lambda w: nn.Parameter(w.double()).data,
    "host": lambda w: torch.tensor(w.float().cpu().numpy()),
    "list": lambda w: torch.tensor(w[0].tolist()),
    "deepcopy": copy.deepcopy,
    "saved": reloaded,
    "written into": lambda w: torch.empty_like(w).copy_(w),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("block", [None, (128, 128)])
def test_every_read_gives_the_real_values(device, block, dtype, mode):
    layer = layer_on(device, dtype, block=block)
    floats = values_of(layer.quantized).to(dtype)
    with mode():
        for name, read in READS.items():
            result = read(layer.weight)
            assert type(result) is torch.Tensor and torch.equal(result, read(floats)), name


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_code_reads_it_and_gradients_pass(device, backend):
    layer, x = layer_on(device), torch.randn(3, 200, device=device, requires_grad=True)

    def function(x):
        return layer(x.to(layer.weight.dtype)) + x @ layer.weight.T + nn.functional.linear(x, layer.weight.float())

    compiled = torch.compile(function, fullgraph=True, backend=backend)
    for _ in range(2):
        torch.testing.assert_close(compiled(x), function(x))
        (gradient,) = torch.autograd.grad(compiled(x).sum(), x)
        torch.testing.assert_close(gradient[0], 3 * values_of(layer.quantized).sum(0), atol=1e-4, rtol=1e-4)
        layer.weight.normal_()


WRITES = {
    "copy_": lambda layer, new: layer.weight.copy_(new),
    "data.copy_": lambda layer, new: layer.weight.data.copy_(new),
    "data": lambda layer, new: setattr(layer.weight, "data", new),
    "attribute": lambda layer, new: setattr(layer, "weight", new),
    "state dict": lambda layer, new: layer.load_state_dict({"weight": new, "bias": layer.bias}),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("block", [None, (1, 128)])
def test_writing_all_of_it_quantizes_again(device, block, write):
    layer, new = layer_on(device, block=block), torch.randn(24, 200, device=device) * 50
    WRITES[write](layer, new)
    assert torch.equal(layer.weight, values_of(fp8mm.torch.quantize(new, block=block)))


def test_operations_in_place_keep_small_updates_and_exact_values(device):
    layer = layer_on(device, torch.bfloat16)
    before = values_of(layer.quantized)
    layer.weight.data *= 8
    torch._foreach_div_([layer.weight], 8)
    torch.testing.assert_close(values_of(layer.quantized), before)
    for _ in range(20):
        layer.weight.add_(1e-4)
    change = values_of(layer.quantized) - before
    assert change.mean().item() == pytest.approx(2e-3, rel=0.1) and change.abs().max() < 0.04
    assert not nn.init.zeros_(layer.weight).any()


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w[0].zero_(),
        lambda w: w.__setitem__(slice(2), 0),
        lambda w: w.data.T.mul_(2),
        lambda w: torch.ones(200, out=w[0]),
        lambda w: w.t_(),
        lambda w: w.share_memory_(),
        lambda w: w.div_(0),
        lambda w: w.requires_grad_(),
        lambda w: setattr(w, "requires_grad", True),
        lambda w: setattr(w, "data", w[:1].clone()),
        lambda w: w.numpy().fill(0),
    ],
)
def test_a_write_that_would_be_lost_is_refused(write):
    before = (layer := layer_on("cpu")).weight.clone()
    with pytest.raises((RuntimeError, ValueError), match=r"FP8 weight|new data has shape|read-only"):
        write(layer.weight)
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scaling_it_again_is_refused(device, dtype):
    layer = layer_on(device, dtype)
    for scaled in (
        lambda: layer.weight.float() * layer.weight_scale,
        lambda: layer.weight_scale.view(-1, 1) * layer.weight.to(torch.float64),
        lambda: layer.weight * layer.weight_scale,
        lambda: layer.weight.float() * layer.weight_scale.bfloat16(),
        lambda: layer.weight.half().mul_(layer.weight_scale.repeat_interleave(200, 1).half()),
        lambda: layer.weight.T.float() * layer.weight_scale.T,
        lambda: fp8mm.torch.dequantize(layer.weight, layer.weight_scale),
    ):
        with pytest.raises(ValueError, match="would apply twice"):
            scaled()
    assert torch.equal((layer.quantized.data.float() * layer.weight_scale).to(dtype), layer.weight)


def test_what_was_taken_before_an_assignment_to_data_keeps_its_values(device):
    layer, x = layer_on(device), torch.randn(3, 200, device=device)
    before, old, state = layer(x), layer.weight.data, layer.state_dict()
    for restore in lambda: setattr(layer.weight, "data", old), lambda: layer.load_state_dict(state):
        layer.weight.data = torch.zeros(24, 200, device=device)
        assert torch.equal(layer(x)[0], layer.bias)
        restore()
        assert torch.equal(layer(x), before)


def test_a_write_to_memory_that_the_layer_has_left_is_refused(device):
    held = (layer := layer_on(device)).weight
    layer.weight = torch.ones(24, 200, device=device)
    with pytest.raises(RuntimeError, match="Read its weight again"):
        held.data.zero_()


def test_a_view_or_a_gradient_of_a_weight_that_has_changed_is_refused(device):
    layer = layer_on(device)
    view, y = layer.weight.T[:5], layer(torch.randn(3, 200, device=device, requires_grad=True))
    layer.weight.normal_()
    with pytest.raises(RuntimeError, match="changed since this view"):
        view.sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_float_parameter_cannot_take_it_as_its_data(device):
    layer, floats = layer_on(device), nn.Linear(200, 24, device=device)
    for data in layer.weight, layer.weight.data, layer.weight[:]:
        with pytest.raises(TypeError, match=r"Pass layer\.weight\.clone"):
            floats.weight.data = data
    floats.weight.data = layer.weight.clone()
    assert torch.equal(floats.weight, layer.weight)


def test_a_parameter_is_refused_where_it_could_not_train():
    with pytest.raises(TypeError, match="neither train nor share"):
        Experts(2, 16, 16).down_proj = nn.Parameter(torch.ones(2, 16, 16))


def test_a_square_weight_that_was_transposed_is_not_used_the_old_way():
    conv = pytest.importorskip("transformers.pytorch_utils").Conv1D(16, 16)
    convert(model := nn.Sequential(conv), scope="all")
    layer, x = model[0], torch.randn(3, 16)
    for use in lambda w: x @ w, lambda w: torch.addmm(conv.bias, x, w.data), lambda w: w.copy_(conv.weight):
        with pytest.raises(ValueError, match=r"its float module's was \[K, N\]"):
            use(layer.weight)
    layer.load_state_dict({"weight": layer.weight, "bias": layer.bias})
    assert (x @ layer.weight.T - conv(x)).norm() < 0.05 * conv(x).norm()


def test_no_kernel_is_handed_a_null_address(device):
    first, second = layer_on(device), layer_on(device)
    assert first.weight.data_ptr() == first.weight.data_ptr() != second.weight.data_ptr()
    with pytest.raises(TypeError, match=r"pass layer\.quantized"):
        fp8mm.linear(first.bias.new_ones(200), first.weight, first.weight_scale)
    with pytest.raises(TypeError):
        ctypes.c_void_p(first.weight.data_ptr())
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(first.weight)
    assert torch.equal(torch.from_dlpack(first.weight), values_of(first.quantized))


def test_the_stacks_of_experts_behave_alike(device):
    experts, new = Experts(3, 40, 16, device=device), torch.randn(3, 40, 16, device=device)
    expected = values_of(fp8mm.torch.quantize(new))
    experts.down_proj.data.copy_(new)
    assert torch.equal(experts.down_proj[1], expected[1])
    experts.load_state_dict({"down_proj": -new, "gate_up_proj": torch.ones(3, 32, 40)})
    assert torch.equal(values_of(experts.quantized("down_proj")), -expected)
    assert experts.half().gate_up_proj.dtype == torch.float16 and not hasattr(experts, "up_proj")


def test_functional_call_takes_floats_and_leaves_the_layer_as_it_was(device):
    layer, other, x = layer_on(device), nn.Linear(200, 24, device=device), torch.randn(3, 200, device=device)
    before = layer(x)
    assert torch.equal(torch.func.functional_call(layer, other.state_dict(), x), Linear.from_linear(other)(x))
    for weight in torch.eye(24, 200, device=device), layer_on(device).weight:
        other.load_state_dict({"weight": weight, "bias": layer.bias})
        result = torch.func.functional_call(layer, {"weight": weight}, x)
        torch.testing.assert_close(result, Linear.from_linear(other)(x))
    assert torch.equal(layer(x), before)


def test_a_symbolic_trace_can_be_copied_and_keeps_the_state_dict(device):
    model, x = nn.Sequential(layer_on(device)), torch.randn(3, 200, device=device)
    traced = copy.deepcopy(torch.fx.symbolic_trace(model))
    assert torch.equal(traced(x), model(x)) and traced.state_dict()["0.weight"].itemsize == 1
    assert torch.equal(torch.fx.symbolic_trace(model[0])(x), model(x))


def test_a_model_whose_fast_path_reads_weights(device):
    model = nn.TransformerEncoderLayer(64, 2, 96, batch_first=True, device=device).eval().requires_grad_(False)
    expected = model(x := torch.randn(2, 9, 64, device=device))
    convert(model)
    assert 0 < (model(x) - expected).norm() < 0.03 * expected.norm()
