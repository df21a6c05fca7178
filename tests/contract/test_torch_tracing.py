"""Whatever watches PyTorch's operators also sees fp8mm.torch: tracers, transforms and subclasses of Tensor."""

import pytest
from support.torch_operands import grouped, integers, rowwise, scales, torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

import fp8mm.torch
from fp8mm.torch import Linear, functional, linear, scaled_grouped_mm, scaled_mm

QUANTIZED = fp8mm.torch.quantize(torch.ones(1))
ROWWISE = torch.nn.functional.ScalingType.RowWise


def floats(*shape):
    return integers("cpu", *shape, dtype=torch.float32)


def whole_linear(x, weight, weight_scale, bias, input_scale, rms_weight, residual, out_scale):
    options = {"input_scale": input_scale, "rms_weight": rms_weight, "residual": residual, "out_scale": out_scale}
    return linear(x, weight, weight_scale, bias, activation="silu", gated=True, out_dtype="e5m2", **options)


def whole_linear_operands():
    weight, weight_scale = integers("cpu", 16, 32), scales("cpu", 16, 1)
    return floats(4, 32), weight, weight_scale, floats(16), scales("cpu", 1), floats(32), floats(4, 8), scales("cpu", 1)


def layer_of(x, weight, weight_scale, bias, input_scale):
    layer = Linear(32, 16)
    layer.weight, layer.weight_scale, layer.input_scale = weight, weight_scale, input_scale
    layer._parameters["bias"] = bias  # This is how torch.func.functional_call puts a plain tensor there.
    return layer(x)


# Each entry is a function of tensors, and a function that draws new ones for it.
CALLS = {
    "scaled_mm": (scaled_mm, lambda: (*rowwise("cpu", 4, 16, 32), floats(16))),
    "scaled_grouped_mm": (scaled_grouped_mm, lambda: grouped("cpu", [int(torch.randint(9, ())), 9])),
    "functional": (
        lambda a, b, scale_a, scale_b: functional.scaled_mm(a, b, scale_a, ROWWISE, scale_b, ROWWISE),
        lambda: rowwise("cpu", 4, 16, 32),
    ),
    "linear": (whole_linear, whole_linear_operands),
    "Linear": (layer_of, lambda: whole_linear_operands()[:5]),
    "floats": (fp8mm.torch.matmul, lambda: (floats(2, 4, 32), floats(32, 16))),
    "Quantized": (
        lambda x, data, scale: linear(x, fp8mm.Quantized(data, scale, QUANTIZED.format, QUANTIZED.block)),
        lambda: whole_linear_operands()[:3],
    ),
    "round trip": (lambda x: fp8mm.torch.dequantize(*fp8mm.torch.quantize(x, axis=0)), lambda: (floats(5, 20),)),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(params=CALLS.values(), ids=CALLS)
def call(request):
    return request.param


def assert_same(result, expected):
    assert result.dtype == expected.dtype and expected.float().any()
    assert torch.equal(result.float(), expected.float())


class Wrapper(torch.Tensor):
    """Like a DTensor, it has no memory of its own and unwraps itself for each operator."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), 64, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        return function(*tree_map_only(cls, lambda wrapper: wrapper.inner, arguments), **keywords or {})


def each_replaced(tensors, replace):
    return ([replace(t) if t is chosen else t for t in tensors] for chosen in tensors)


def test_a_wrapper_in_any_position_goes_through_the_operator(call):
    function, draw = call
    tensors = draw()
    for arguments in each_replaced(tensors, Wrapper):
        assert_same(function(*arguments), function(*tensors))


def test_a_fake_tensor_in_any_position_gives_a_fake_result(call):
    function, draw = call
    tensors, mode = draw(), FakeTensorMode(allow_non_fake_inputs=True)
    expected = function(*tensors)
    for arguments in each_replaced(tensors, mode.from_tensor):
        result = function(*arguments)
        assert (result.fake_mode, result.shape, result.dtype) == (mode, expected.shape, expected.dtype)


def test_a_functional_tensor_in_any_position_gives_the_result(call):
    function, draw = call
    tensors = draw()
    for index, chosen in enumerate(tensors):
        transformed = torch.func.functionalize(lambda t, i=index: function(*tensors[:i], t, *tensors[i + 1 :]))
        assert_same(transformed(chosen), function(*tensors))


def test_dtensors_follow_the_sharding_rule_that_a_program_registers():
    from torch import distributed
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torch.distributed.tensor.experimental import register_sharding
    from torch.testing._internal.distributed.fake_pg import FakeStore

    @register_sharding(torch.ops.fp8mm.linear.default)
    def by_output_channel(*arguments):
        return [([Shard(1)], [Replicate(), Shard(0), Shard(0), *[None] * (len(arguments) - 3)])]

    x, weight, weight_scale = whole_linear_operands()[:3]
    distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        mesh = distributed.init_device_mesh("cpu", (2,))
        shards = [DTensor.from_local(tensor, mesh, [Shard(0)]) for tensor in (weight, weight_scale)]
        result = linear(DTensor.from_local(x, mesh), *shards)
        assert result.shape == (4, 32)
        assert_same(result.to_local(), linear(x, weight, weight_scale))
        with pytest.raises(RuntimeError, match=r"fp8mm\.linear.*mixed torch\.Tensor and DTensor"):
            linear(x, *shards)
    finally:
        distributed.destroy_process_group()


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


TRACERS = {
    "make_fx": lambda module, example: make_fx(module)(*example),
    "make_fx symbolic": lambda module, example: make_fx(module, tracing_mode="symbolic")(*example),
    "make_fx pre_dispatch": lambda module, example: make_fx(module, pre_dispatch=True)(*example),
    "jit.trace": torch.jit.trace,
    "export": lambda module, example: torch.export.export(module, example).module(),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
def test_a_tracer_records_the_call_and_not_its_result(call, trace):
    function, draw = call
    traced, tensors = trace(Calling(function), draw()), draw()
    assert_same(traced(*tensors), function(*tensors))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tracer", ["make_fx", "make_fx pre_dispatch", "jit.trace", "export", "symbolic_trace"])
@pytest.mark.parametrize("block", [None, (128, 128)], ids=str)
def test_a_tracer_records_a_model_that_holds_its_weights(tracer, block):
    model = torch.nn.Sequential(torch.nn.Linear(200, 64), torch.nn.ReLU(), torch.nn.Linear(64, 24, bias=False))
    fp8mm.torch.convert(model, block=block)
    example, x = torch.randn(2, 3, 200)
    traced = torch.fx.symbolic_trace(model) if tracer == "symbolic_trace" else TRACERS[tracer](model, (example,))
    assert_same(traced(x), model(x))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_calls_the_operator_for_each_sample():
    layer, x = Linear.from_linear(torch.nn.Linear(32, 16)), floats(3, 2, 32)
    assert_same(torch.vmap(layer)(x), torch.stack([layer(sample) for sample in x]))


def with_dual_tensor(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent


FORWARD_MODES = {
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x,))[1],
    "jacfwd": lambda function, x: torch.func.jacfwd(function)(x),
    "dual tensor": with_dual_tensor,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")
@pytest.mark.parametrize("differentiate", FORWARD_MODES.values(), ids=FORWARD_MODES)
@pytest.mark.parametrize("way", ["eager", "compiled inside", "compiled outside", "traced"])
@pytest.mark.parametrize("is_bias_trained", [False, True])
def test_forward_mode_is_refused_and_never_gives_zero(differentiate, way, is_bias_trained):
    layer, x = Linear.from_linear(torch.nn.Linear(32, 16)), floats(32)
    layer.bias.requires_grad_(is_bias_trained)
    if way == "compiled inside":
        layer = torch.compile(layer, backend="aot_eager")
    elif way == "compiled outside":
        differentiate = torch.compile(differentiate, backend="aot_eager")
    elif way == "traced":
        layer = make_fx(layer)(x)
    # A compiled backward pass fails first, where PyTorch cannot take a dual tensor apart.
    with pytest.raises((ValueError, RuntimeError), match=r"forward.mode|VariableMethodStubs"):
        differentiate(layer, x)


def test_forward_mode_names_the_argument_and_spares_calls_without_a_tangent():
    x, weight, weight_scale, bias = whole_linear_operands()[:4]
    with pytest.raises(ValueError, match="bias has a forward-mode tangent"):
        FORWARD_MODES["jvp"](lambda b: linear(x, weight, weight_scale, b), bias)
    tangent = FORWARD_MODES["jvp"](lambda b: linear(x, weight, weight_scale) * b, bias)
    assert_same(tangent, linear(x, weight, weight_scale) * bias)
