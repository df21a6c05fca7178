"""fp8mm's own functions in fp8mm.torch: their options, their operators and their gradients."""

import pytest
from support.torch_operands import (
    E4M3,
    assert_equal,
    device_fixture,  # noqa: F401
    grouped,
    grouped_product,
    integers,
    product,
    rowwise,
    scales,
    torch,
)

import fp8mm
from fp8mm.torch import dequantize, grouped_matmul, linear, matmul, quantize

ACTIVATIONS = {
    None: lambda y: y,
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda y: torch.nn.functional.gelu(y, approximate="tanh"),
    "silu": torch.nn.functional.silu,
}


@pytest.fixture(params=["eager", "compiled"])
def way(request, device):
    if request.param == "eager":
        return lambda function: function
    return torch.compile(fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager")


def floats(device, *shape):
    return integers(device, *shape, dtype=torch.float32)


def gate(y, activation="relu"):
    first, second = y.chunk(2, -1)
    return ACTIVATIONS[activation](first) * second


def test_products_take_the_whole_epilogue(device, way):
    dense, groups, residual = rowwise(device, 9, 32, 48), grouped(device, [2, 2, 9]), floats(device, 9, 16)
    options = {"activation": "relu", "gated": True, "residual": residual}
    assert_equal(way(matmul)(*dense, **options), gate(product(*dense)) + residual, torch.bfloat16)
    result = way(grouped_matmul)(*groups, **options, out_dtype="e4m3", out_scale=torch.tensor(4.0, device=device))
    assert_equal(result, ((gate(grouped_product(*groups)) + residual) / 4).clamp(-448, 448), E4M3)


def test_linear_takes_every_option(device, way):
    operands = torch.randn(2, 5, 64, device=device), integers(device, 32, 64), scales(device, 32, 1), floats(device, 32)
    options = {"rms_weight": floats(device, 64), "rms_eps": 0.5, "amax_limit": 2.0, "activation": "silu", "gated": True}
    options |= {"residual": floats(device, 2, 5, 16), "out_dtype": torch.float8_e5m2, "out_scale": scales(device, 1)}
    expected = fp8mm.linear(*operands, **options, device=device)
    assert_equal(way(linear)(*operands, **options), expected, torch.float8_e5m2)


def test_scales_may_be_numbers(device, way):
    x, weight = floats(device, 3, 32), integers(device, 16, 32)
    result = way(lambda x: linear(x, weight, 0.5, input_scale=0.25, out_dtype=E4M3, out_scale=2))(x)
    assert_equal(result, product(x, weight.T, 1, 0.25), E4M3)


@pytest.mark.parametrize("options", [{}, {"axis": 0, "format": "e5m2"}, {"axis": None, "amax_limit": 1.0}], ids=str)
def test_quantize_and_dequantize(device, way, options):
    x = torch.randn(7, 40, device=device)
    data, scale = fp8mm.quantize(x, **options, device=device)
    results = way(quantize)(x, **options)
    assert_equal(results.data, data, data.dtype)
    assert torch.equal(results.scale, scale)
    assert_equal(way(dequantize)(data, scale, out_dtype=torch.float16), data.float() * scale, torch.float16)


def test_an_operand_may_be_floats_or_a_quantized(device, way):
    x, weight = torch.randn(5, 48, device=device, dtype=torch.float16), torch.randn(24, 48, device=device)
    pair = fp8mm.quantize(weight, device=device)
    codes = fp8mm.Quantized(pair.data.view(torch.uint8), pair.scale, "e4m3")
    offsets = torch.tensor([5], dtype=torch.int32, device=device)

    def every_way(x, weight, pair, codes):
        return (
            *(matmul(x, each.T) for each in (weight, pair, codes)),
            *(linear(x, each) for each in (weight, pair, quantize(weight))),
            matmul(quantize(x), pair.mT, out_dtype=torch.float16),
            grouped_matmul(x, quantize(weight[None]).mT, offsets=offsets),
        )

    data, scale = quantize(x)
    expected = product(data, pair.data.T, scale, pair.scale.T).half()
    for result in way(every_way)(x, weight, pair, codes):
        torch.testing.assert_close(result, expected, rtol=2e-3, atol=0.02)
    assert_equal(way(dequantize)(codes), pair.data.float() * pair.scale, torch.float32)


def test_quantize_returns_a_quantized(device, way):
    pair = way(quantize)(torch.randn(3, 16, device=device), format="e5m2")
    assert isinstance(pair, fp8mm.Quantized) and (pair.format, pair.shape) == ("e5m2", (3, 16))


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_quantized_is_checked_on_either_path(way):
    x, square = torch.randn(3, 16), quantize(torch.randn(16, 16))
    with pytest.raises(ValueError, match=r"wrong axis|quantize it with axis=0"):
        way(matmul)(x, square)
    with pytest.raises((TypeError, RuntimeError), match="scale_b is given"):
        way(matmul)(x, square.T, None, square.scale.T)


def test_a_floating_input_sets_the_result_type(device):
    x, weight = torch.randn(3, 16, device=device), quantize(torch.randn(8, 16, device=device))
    assert matmul(x.double(), weight.T).dtype == torch.float64
    assert matmul(quantize(x), weight.T).dtype == torch.bfloat16
    with torch.autocast(device, torch.float16):
        assert matmul(x, weight.T).dtype == torch.float16


@pytest.mark.parametrize("prepare", [quantize, torch.Tensor.half])
def test_backward_reads_a_weight_of_either_kind(device, prepare):
    x, gradient = torch.randn(3, 32, device=device, requires_grad=True), floats(device, 3, 16)
    weight = floats(device, 16, 32).sign()
    linear(x, prepare(weight)).backward(gradient)
    torch.testing.assert_close(x.grad, gradient @ weight)


@pytest.mark.parametrize("a", [(16,), (3, 16), (2, 1, 3, 16)], ids=str)
@pytest.mark.parametrize("b", [(16,), (16, 4), (5, 16, 4), (1, 5, 16, 4)], ids=str)
def test_the_operator_has_the_shapes_of_matmul(a, b):
    a, b = torch.ones(a), torch.ones(b)
    assert matmul(a.to("meta"), b.to("meta")).shape == matmul(a, b).shape == (a @ b).shape


def test_a_misplaced_argument_is_refused_by_name():
    operands = rowwise("cpu", 4, 16, 32)
    for name in "out", "device", "stream", "rms_weight":
        with pytest.raises(TypeError, match=f"{name} is not an option"):
            matmul(*operands, **{name: None})
    with pytest.raises(TypeError, match="x is a list"):
        fp8mm.torch.Linear(2, 2)([1.0, 2.0])
    with pytest.raises(TypeError, match="out_dtype is 'int4'"):
        matmul(*operands, out_dtype="int4")
    with pytest.raises(TypeError, match="offsets is None"):
        grouped_matmul(*operands, None)


def test_the_operators_describe_their_results_truly(device):
    operators, x = torch.ops.fp8mm, torch.randn(2, 3, 40, device=device)
    weight, scale = integers(device, 24, 40), scales(device, 24, 1)
    epilogue = {"activation": "gelu", "gated": True, "residual": floats(device, 2, 3, 12)}
    norm = {"rms_weight": floats(device, 40), "rms_eps": 0.5}
    layer = x, weight, scale, None, None, 2.0
    for operator, arguments, options in (
        (operators.matmul, (*rowwise(device, 5, 24, 40), None, None, torch.float16, "accurate"), {}),
        (operators.matmul, (*grouped(device, [2, 7]), None, E4M3, "fast"), {"gated": True}),
        (operators.linear, (*layer, torch.float32, "accurate"), {}),
        (operators.linear, (*layer, E4M3, "accurate"), epilogue | norm | {"out_scale": scales(device)}),
        (operators.dequantize, (weight.T, scale.T, torch.bfloat16), {}),
        (operators.quantize, (x,), norm),
        *((operators.quantize, (y, axis), {}) for y in (x, x.mT, x[:, :0]) for axis in (0, 1, -1, None)),
        (operators.quantize, (x[0, 0, 0], None, "e5m2"), {}),
    ):
        result = torch.library.opcheck(operator, arguments, options, test_utils="test_faketensor")
        assert result == {"test_faketensor": "SUCCESS"}
        described = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to("meta"), (arguments, options))
        real, meta = (torch.utils._pytree.tree_leaves(operator(*a, **o)) for a, o in ((arguments, options), described))
        assert [t.stride() for t in real if t.numel()] == [t.stride() for t in meta if t.numel()]


def test_the_linear_operator_is_registered_rightly_for_autograd():
    x, rms_weight, residual = (floats("cpu", *shape).requires_grad_() for shape in ((3, 40), (40,), (3, 12)))
    arguments = x, integers("cpu", 24, 40), scales("cpu", 24, 1), None, None, None, torch.float32, "accurate"
    options = {"activation": "silu", "gated": True, "residual": residual, "rms_weight": rms_weight}
    checks = "test_autograd_registration", "test_aot_dispatch_dynamic"
    result = torch.library.opcheck(torch.ops.fp8mm.linear, arguments, options, test_utils=checks)
    assert result == dict.fromkeys(checks, "SUCCESS")


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("gated", "normalizes"), [(False, False), (True, False), (False, True), (True, True)])
def test_gradients_pass_through_the_epilogue_and_the_norm(device, activation, gated, normalizes):
    # Each row's root mean square is its magnitude, so the normalized values are exact in FP8.
    x = (torch.randint(2, (2, 3, 32), device=device) * 2 - 1) * scales(device, 2, 3, 1)
    weight, scale = integers(device, 16, 32), scales(device, 16, 1) / 8
    bias, residual = floats(device, 1, 16) + 1 / 128, floats(device, 2, 3, 8 if gated else 16).bfloat16()
    inputs = [tensor.requires_grad_() for tensor in (x, bias, residual, *[scales(device, 32)] * normalizes)]
    norm = {"rms_weight": inputs[-1], "rms_eps": 0} if normalizes else {}
    result = linear(
        x, weight, scale, bias, input_scale=1, activation=activation, gated=gated, residual=residual, **norm
    )

    normalized = x / x.square().mean(-1, keepdim=True).sqrt() * inputs[-1] if normalizes else x
    sums = product(normalized, weight.T, 1, scale.T) + bias
    expected = (gate(sums, activation) if gated else ACTIVATIONS[activation](sums)) + residual
    gradient = floats(device, *result.shape)
    torch.testing.assert_close(
        torch.autograd.grad(result, inputs, gradient),
        torch.autograd.grad(expected, inputs, gradient.double()),
        rtol=1e-4,
        atol=1e-4,
    )


def test_a_plain_product_does_not_keep_its_input_for_backward():
    x, weight, scale = floats("cpu", 3, 32).requires_grad_(), integers("cpu", 16, 32), scales("cpu", 16, 1)
    result = linear(x, weight, scale, floats("cpu", 16))
    saved = result.grad_fn.saved_tensors
    assert [tensor.data_ptr() for tensor in saved] == [weight.data_ptr(), scale.data_ptr()]


def test_other_gradients_are_refused():
    x, weight = floats("cpu", 4, 32).requires_grad_(), integers("cpu", 16, 32)
    scale = scales("cpu", 16).requires_grad_()
    for result, message in (
        (linear(x, weight, 1, out_dtype=E4M3), "An FP8 result has no gradient"),
        (matmul(x, weight.T, None, scale), "A gradient is wanted for scale_b"),
        (quantize(x).scale, "A gradient is wanted for x"),
    ):
        with pytest.raises(RuntimeError, match=message):
            result.float().sum().backward()
