"""fp8mm.torch's drop-ins and its layer: results, gradients and tracing."""

import inspect

import pytest

import fp8mm

torch = pytest.importorskip("torch")

from fp8mm.torch import Linear, convert, linear, scaled_grouped_mm, scaled_mm  # noqa: E402

E4M3 = torch.float8_e4m3fn


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    torch.manual_seed(0)
    torch.compiler.reset()
    return request.param


def integers(device, *shape, dtype=E4M3):
    """So small that every sum is exact."""
    return torch.randint(-3, 4, shape).to(dtype).to(device)


def scales(device, *shape):
    return (2.0 ** torch.randint(-2, 2, shape)).to(device)


def rowwise(device, m, n, k):
    return integers(device, m, k), integers(device, n, k).T, scales(device, m, 1), scales(device, 1, n)


def product(a, b, scale_a, scale_b):
    return a.double() @ b.double() * scale_a * scale_b


def grouped(device, ends, n=32, k=48):
    m, groups = ends[-1], len(ends)
    operands = integers(device, m, k), integers(device, groups, n, k).mT, scales(device, m), scales(device, groups, n)
    return *operands, torch.tensor(ends, dtype=torch.int32, device=device)


def grouped_product(a, b, scale_a, scale_b, offsets):
    ends = offsets.tolist()
    rows = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    return torch.cat([product(a[r], b[g], scale_a[r, None], scale_b[g]) for g, r in enumerate(rows)])


def assert_equal(result, expected, dtype):
    assert result.dtype == dtype
    torch.testing.assert_close(result.float(), expected.float().to(dtype).float(), rtol=0, atol=0)


def small_model(device, dtype=torch.bfloat16):
    model = torch.nn.Sequential(torch.nn.Linear(40, 64), torch.nn.ReLU(), torch.nn.Linear(64, 24, bias=False))
    convert(model.to(device, dtype))
    return model


@pytest.mark.parametrize(("ours", "theirs"), [(scaled_mm, "_scaled_mm"), (scaled_grouped_mm, "_scaled_grouped_mm")])
def test_the_drop_ins_have_pytorchs_signatures(ours, theirs):
    arguments = getattr(torch.ops.aten, theirs).default._schema.arguments
    expected = [
        ("input" if argument.name == "self" else argument.name, argument.default_value) for argument in arguments
    ]
    parameters = [p for p in inspect.signature(ours).parameters.values() if p.name != "out"]
    assert [(p.name, None if p.default is p.empty else p.default) for p in parameters] == expected


@pytest.mark.parametrize("is_tensorwise", [False, True])
@pytest.mark.parametrize("fast", [False, True])
def test_scaled_mm_equals_pytorchs(device, is_tensorwise, fast):
    a, b, scale_a, scale_b = rowwise(device, 32, 48, 64)
    if is_tensorwise:
        scale_a, scale_b = scales(device), scales(device)
    bias = integers(device, 48, dtype=torch.bfloat16)
    arguments = a, b, scale_a, scale_b, bias, None, torch.bfloat16, fast
    result = scaled_mm(*arguments)
    assert_equal(result, product(a, b, scale_a, scale_b) + bias, torch.bfloat16)
    if is_tensorwise or device == "cuda":  # PyTorch 2.11 takes no rowwise scales on the CPU
        assert_equal(result, torch._scaled_mm(*arguments), torch.bfloat16)


def test_scaled_mm_takes_sizes_and_layouts_that_pytorch_refuses(device):
    a, b, scale_a, scale_b = rowwise(device, 3, 5, 7)
    result = scaled_mm(a, b.contiguous(), scale_a.bfloat16(), scale_b.bfloat16())
    assert_equal(result, product(a, b, scale_a, scale_b), torch.bfloat16)


def test_a_tensorwise_result_is_fp8_by_default_and_saturates(device):
    a, b, _, _ = rowwise(device, 16, 16, 32)
    scale = torch.tensor(4.0, device=device)
    expected = product(a, b, scale, scale)
    assert expected.abs().max() > 464
    assert_equal(scaled_mm(a, b, scale, scale), expected.clamp(-448, 448), E4M3)


@pytest.mark.parametrize("shape", [(4, 16), (0,)])
def test_scaled_mm_fills_out(device, shape):
    operands = rowwise(device, 4, 16, 32)
    out = torch.empty(shape, dtype=torch.float16, device=device)
    assert scaled_mm(*operands, out=out) is out
    assert_equal(out, product(*operands), torch.float16)


def test_scaled_grouped_mm_with_offsets(device):
    operands = grouped(device, [5, 5, 6, 23])
    assert_equal(scaled_grouped_mm(*operands), grouped_product(*operands), torch.bfloat16)


def test_scaled_grouped_mm_on_batches(device):
    a, b = integers(device, 3, 5, 32), integers(device, 3, 16, 32).mT
    scale_a, scale_b = scales(device, 3, 5), scales(device, 3, 16)
    result = scaled_grouped_mm(a, b, scale_a, scale_b, out_dtype=torch.float32)
    assert_equal(result, product(a, b, scale_a[..., None], scale_b[:, None]), torch.float32)


def test_the_drop_ins_refuse_what_they_cannot_honour():
    a, b, scale_a, scale_b = rowwise("cpu", 4, 16, 32)
    with pytest.raises(ValueError, match="scale_result is given"):
        scaled_mm(a, b, scale_a, scale_b, scale_result=torch.ones(1))
    with pytest.raises(TypeError, match="scale_a is a float"):
        scaled_mm(a, b, 1.0, scale_b)
    with pytest.raises(ValueError, match=r"out has shape \(2, 4, 16\)"):
        scaled_mm(a, b, scale_a, scale_b, out=torch.empty(2, 4, 16))
    with pytest.raises(TypeError, match=r"out is torch\.float32"):
        scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.bfloat16, out=torch.empty(4, 16))
    with pytest.raises(ValueError, match="Groups along K or N"):
        scaled_grouped_mm(a, b, scale_a, scale_b, torch.tensor([32], dtype=torch.int32))


def test_a_gradient_is_never_dropped_silently():
    a, b, scale_a, scale_b = rowwise("cpu", 4, 16, 32)
    result = scaled_mm(a, b, scale_a.requires_grad_(), scale_b)
    with pytest.raises(RuntimeError, match="have no gradient"):
        result.sum().backward()
    with pytest.raises(ValueError, match="weight_scale requires grad"):
        linear(torch.ones(4, 32), b.T, scale_b.T.requires_grad_())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(72,), (0, 72), (2, 5, 72)])
def test_the_layer_is_close_to_the_one_it_replaces(device, dtype, shape):
    original = torch.nn.Linear(72, 50, device=device, dtype=dtype)
    x = torch.randn(shape, device=device, dtype=dtype)
    result, expected = Linear.from_linear(original)(x), original(x).detach()
    assert (result.shape, result.dtype, result.requires_grad) == (expected.shape, dtype, False)
    assert (result - expected).float().norm() <= 0.06 * expected.float().norm()


@pytest.mark.parametrize("options", [{"amax_limit": 0.5}, {"input_scale": 0.01}])
def test_the_layer_passes_its_options_on(device, options):
    layer = Linear.from_linear(torch.nn.Linear(32, 16, device=device), amax_limit=options.get("amax_limit"))
    if "input_scale" in options:
        layer.input_scale = torch.tensor([options["input_scale"]], device=device)
    x = 3 * torch.randn(4, 32, device=device)
    operands = x, layer.weight, layer.weight_scale, layer.bias
    assert torch.equal(layer(x), fp8mm.linear(*operands, device=device, **options))
    assert not torch.equal(layer(x), fp8mm.linear(*operands, device=device))


def test_autocast_sets_the_result_type_and_the_gradient_keeps_the_inputs(device):
    x = torch.randn(3, 40, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        result = small_model(device, torch.float32)(x)
    result.sum().backward()
    assert (result.dtype, x.grad.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("shape", [(40,), (2, 3, 40)])
@pytest.mark.parametrize("scale_shape", [(24, 1), (1,)])
def test_backward_goes_through_the_dequantized_weight(device, shape, scale_shape):
    weight, scale = integers(device, 24, 40), scales(device, *scale_shape)
    x = torch.randn(shape, device=device, requires_grad=True)
    bias = torch.zeros(24, device=device, requires_grad=True)
    gradient = integers(device, *shape[:-1], 24, dtype=torch.float32)
    linear(x, weight, scale, bias).backward(gradient)
    assert_equal(x.grad, gradient.double() @ (weight.double() * scale), torch.float32)
    assert_equal(bias.grad, gradient.reshape(-1, 24).sum(0), torch.float32)


def test_eager_calls_bypass_the_dispatcher_unless_autograd_needs_it():
    model, x = small_model("cpu", torch.float32), torch.randn(3, 40)

    def operators_called():
        with torch.autograd.profiler.profile() as profile:
            model(x)
            scaled_mm(*rowwise("cpu", 4, 16, 32))
        return {event.name for event in profile.function_events if event.name.startswith("fp8mm::")}

    assert operators_called() == set()
    x.requires_grad_()
    assert operators_called() == {"fp8mm::linear"}


def test_the_operators_describe_their_results_truly(device):
    layer = small_model(device)[0]
    x = torch.randn(2, 3, 40, device=device)
    operators = torch.ops.fp8mm
    for operator, arguments in (
        (operators.matmul, (*rowwise(device, 5, 24, 40), None, None, torch.float16, "accurate")),
        (operators.matmul, (*grouped(device, [2, 7]), None, torch.bfloat16, "fast")),
        (operators.linear, (x, layer.weight, layer.weight_scale, None, None, 2.0, torch.float32, "accurate")),
        (operators.dequantize, (layer.weight.T, layer.weight_scale.T, torch.bfloat16)),
    ):
        assert torch.library.opcheck(operator, arguments, test_utils="test_faketensor") == {
            "test_faketensor": "SUCCESS"
        }


def test_the_drop_ins_compile_as_one_graph(device):
    def both(dense, groups):
        return scaled_mm(*dense, out_dtype=torch.float32), scaled_grouped_mm(*groups)

    dense, groups = rowwise(device, 5, 24, 40), grouped(device, [2, 2, 9])
    results = torch.compile(both, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")(
        dense, groups
    )
    assert_equal(results[0], product(*dense), torch.float32)
    assert_equal(results[1], grouped_product(*groups), torch.bfloat16)


def test_a_model_compiles_once_for_any_batch_size_with_its_backward(device):
    model = small_model(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in 3, 17:
        x = torch.randn(rows, 40, device=device, dtype=torch.bfloat16, requires_grad=True)
        with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
            result, expected = compiled(x), model(x)
        assert torch.equal(result, expected)
        assert torch.equal(torch.autograd.grad(result.sum(), x)[0], torch.autograd.grad(expected.sum(), x)[0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tracer", ["export", "make_fx", "jit.trace"])
def test_other_tracers_record_the_call_and_not_its_result(tracer):
    from torch.fx.experimental.proxy_tensor import make_fx

    model = small_model("cpu", torch.float32)
    example, x = torch.randn(2, 3, 40)
    traced = {
        "export": lambda: torch.export.export(model, (example,)).module(),
        "make_fx": lambda: make_fx(model)(example),
        "jit.trace": lambda: torch.jit.trace(model, example),
    }[tracer]()
    assert torch.equal(traced(x), model(x))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_cuda_graph_replays_with_new_inputs_and_new_routing(device):
    model, x = small_model(device), torch.zeros(7, 40, device=device, dtype=torch.bfloat16)
    operands = grouped(device, [2, 2, 9])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result, routed = model(x), scaled_grouped_mm(*operands)
    x.normal_()
    operands[-1].copy_(torch.tensor([0, 8, 9]))
    graph.replay()
    assert torch.equal(result, model(x))
    assert_equal(routed, grouped_product(*operands), torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_model_runs_under_inductors_cuda_graphs(device):
    model = small_model(device)
    del model[1]  # leaves Inductor no kernel of its own to build
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):  # warms up, records, replays
            x = torch.randn(5, 40, device=device, dtype=torch.bfloat16)
            assert torch.equal(compiled(x), model(x))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_one_call_moves_and_casts_a_model_without_touching_its_weights(device):
    model = small_model("cpu")
    weight, scale = model[0].weight.float(), model[0].weight_scale
    model.to(device, torch.float16)
    assert (model[0].weight.dtype, model[0].weight.stride(), model[0].weight.is_cuda) == (E4M3, (48, 1), True)
    assert torch.equal(model[0].weight.float().cpu(), weight)
    assert torch.equal(model[0].weight_scale.cpu(), scale)
    assert model(torch.ones(2, 40, device=device, dtype=torch.float16)).dtype == torch.float16
