"""fp8mm.torch's drop-ins and its layer: results, gradients and compilation."""

import inspect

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
    small_model,
    torch,
)
from torch.utils.flop_counter import FlopCounterMode

import fp8mm
from fp8mm.torch import Linear, functional, linear, scaled_grouped_mm, scaled_mm

RECIPES = torch.nn.functional.ScalingType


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


def grouped_drop_ins(a, b, scale_a, scale_b, offs):
    """Yields the results of both drop-ins, and of a traced one."""
    yield scaled_grouped_mm(a, b, scale_a, scale_b, offs)
    yield functional.scaled_grouped_mm(a, b, scale_a, RECIPES.RowWise, scale_b, RECIPES.RowWise, offs=offs)
    yield torch.compile(scaled_grouped_mm, backend="aot_eager", fullgraph=True)(a, b, scale_a, scale_b, offs)


def test_scaled_grouped_mm_along_k_with_an_empty_group(device):
    a, b, *_ = rowwise(device, 16, 32, 208)
    scale_a, scale_b = scales(device, 3, 16, 1), scales(device, 3, 1, 32)
    parts = slice(0, 48), slice(48, 48), slice(48, 208)
    expected = torch.stack([product(a[:, k], b[k], scale_a[g], scale_b[g]) for g, k in enumerate(parts)])
    offs = torch.tensor([48, 48, 208], dtype=torch.int32, device=device)
    for result in grouped_drop_ins(a, b, scale_a.flatten(), scale_b.flatten(), offs):
        assert_equal(result, expected, torch.bfloat16)


def test_scaled_grouped_mm_along_n(device):
    rows, stack, row_scale, stack_scale, offs = operands = grouped(device, [5, 5, 6, 23])
    for result in grouped_drop_ins(stack.mT, rows.T, stack_scale, row_scale, offs):
        assert_equal(result, grouped_product(*operands).T, torch.bfloat16)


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
    with pytest.raises(ValueError, match="without offs they must be"):
        scaled_grouped_mm(a, b, scale_a, scale_b)


@pytest.mark.parametrize("name", ["scaled_mm", "scaled_grouped_mm"])
def test_the_public_drop_ins_have_pytorchs_signatures(name):
    def described(module):
        return [(p.name, p.kind, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]

    assert described(functional) == described(torch.nn.functional)


@pytest.mark.parametrize("wrap", [lambda value: value, lambda value: [value]], ids=["bare", "lists"])
def test_the_public_drop_ins_follow_their_recipes(device, wrap):
    a, b, scale_a, scale_b = rowwise(device, 32, 48, 64)
    bias, one_scale = integers(device, 48, dtype=torch.bfloat16), scales(device, 1)
    for recipe, first, second in (RECIPES.RowWise, scale_a, scale_b), (RECIPES.TensorWise, one_scale, one_scale):
        arguments = a, b, *map(wrap, (first, recipe, second, recipe))
        result = functional.scaled_mm(*arguments, bias=bias)
        assert_equal(result, product(a, b, first, second) + bias, torch.bfloat16)
        if device == "cuda":
            assert_equal(result, torch.nn.functional.scaled_mm(*arguments, bias=bias), torch.bfloat16)
    a, b, scale_a, scale_b, offsets = operands = grouped(device, [5, 5, 23])
    scaling = map(wrap, (scale_a, RECIPES.RowWise, scale_b, RECIPES.RowWise))
    unswizzled = wrap(torch.nn.functional.SwizzleType.NO_SWIZZLE)
    result = functional.scaled_grouped_mm(a, b, *scaling, unswizzled, offs=offsets, output_dtype=torch.float32)
    assert_equal(result, grouped_product(*operands), torch.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scale_recipe_a": RECIPES.TensorWise}, r"scale_a has shape \(4, 1\).*TensorWise"),
        ({"scale_b": torch.ones(1)}, r"scale_b has shape \(1,\).*RowWise"),
        ({"scale_recipe_b": RECIPES.BlockWise1x32}, "scale_recipe_b is .*BlockWise1x32"),
        ({"scale_a": [torch.ones(4, 1)] * 2}, "scale_a has 2 entries"),
        ({"swizzle_b": torch.nn.functional.SwizzleType.SWIZZLE_32_4_4}, "swizzle_b is"),
        ({"contraction_dim": (0, 0)}, r"contraction_dim is \(0, 0\)"),
    ],
)
def test_the_public_drop_in_refuses_what_it_cannot_honour(changes, message):
    arguments = dict(zip(["mat_a", "mat_b", "scale_a", "scale_b"], rowwise("cpu", 4, 16, 32), strict=True))
    arguments |= {"scale_recipe_a": RECIPES.RowWise, "scale_recipe_b": RECIPES.RowWise, "contraction_dim": (1, 0)}
    assert functional.scaled_mm(**arguments).shape == (4, 16)
    with pytest.raises(ValueError, match=message):
        functional.scaled_mm(**arguments | changes)


@pytest.mark.parametrize("function", [scaled_mm, scaled_grouped_mm])
def test_a_call_with_recipes_is_sent_to_the_public_drop_in(function):
    a, b, scale_a, scale_b = rowwise("cpu", 4, 16, 32)
    recipe = RECIPES.RowWise
    for call in (
        lambda: function(a, b, scale_a, recipe, scale_b, recipe),
        lambda: function(a, b, [scale_a], [recipe], [scale_b], [recipe], bias=None, output_dtype=torch.float16),
        lambda: function(a, b, scale_a=scale_a, scale_recipe_a=recipe, scale_b=scale_b, scale_recipe_b=recipe),
    ):
        with pytest.raises(TypeError, match=f"call fp8mm.torch.functional.{function.__name__}"):
            call()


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
    operands = x, *layer.quantized, layer.bias
    assert torch.equal(layer(x), fp8mm.linear(*operands, device=device, **options))
    assert not torch.equal(layer(x), fp8mm.linear(*operands, device=device))


def test_the_layer_honours_later_assignments_and_hooks(device):
    layer, x = Linear(32, 16, bias=False, device=device), integers(device, 4, 32, dtype=torch.float32)
    assert not layer(x).any()
    layer.weight, layer.weight_scale = integers(device, 16, 32), scales(device, 16, 1)
    layer.input_scale = torch.ones(1, device=device)
    layer.bias = torch.nn.Parameter(integers(device, 16, dtype=torch.float32), requires_grad=False)
    expected = product(x, layer.quantized.data.T, 1, layer.weight_scale.T) + layer.bias
    assert_equal(layer(x), expected, torch.float32)
    assert_equal(layer(x.double()), expected, torch.float64)
    with torch.autocast(device, torch.bfloat16):
        assert_equal(layer(x), expected, torch.bfloat16)
    layer.register_forward_pre_hook(lambda _, inputs: -inputs[0])
    layer.register_forward_hook(lambda _, inputs, result: 2 * result)
    assert_equal(layer(-x), 2 * expected, torch.float32)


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


def test_eager_calls_bypass_the_dispatcher_unless_a_mode_watches_them():
    model, x = small_model("cpu", torch.float32), torch.randn(3, 40)

    def operators_called():
        with torch.autograd.profiler.profile() as profile:
            model(x)
            scaled_mm(*rowwise("cpu", 4, 16, 32))
        return {event.name for event in profile.function_events if event.name.startswith("fp8mm::")}

    assert operators_called() == set()
    x.requires_grad_()
    assert operators_called() == set()
    with FlopCounterMode(display=False):
        assert operators_called() == {"fp8mm::linear", "fp8mm::matmul"}


def test_the_drop_ins_compile_as_one_graph(device):
    def both(dense, groups):
        a, b, scale_a, scale_b = dense
        public = functional.scaled_mm(a, b, scale_a, RECIPES.RowWise, scale_b, RECIPES.RowWise)
        return scaled_mm(*dense, out_dtype=torch.float32), scaled_grouped_mm(*groups), public

    dense, groups = rowwise(device, 5, 24, 40), grouped(device, [2, 2, 9])
    results = torch.compile(both, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")(
        dense, groups
    )
    assert_equal(results[0], product(*dense), torch.float32)
    assert_equal(results[1], grouped_product(*groups), torch.bfloat16)
    assert_equal(results[2], product(*dense), torch.bfloat16)


def test_a_model_compiles_once_for_any_batch_size_with_its_backward(device):
    model = small_model(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in 3, 17:
        x = torch.randn(rows, 40, device=device, dtype=torch.bfloat16, requires_grad=True)
        with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
            result, expected = compiled(x), model(x)
        assert torch.equal(result, expected)
        assert torch.equal(torch.autograd.grad(result.sum(), x)[0], torch.autograd.grad(expected.sum(), x)[0])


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
    weight, scale = model[0].quantized.data.float(), model[0].weight_scale
    model.to(device, torch.float16)
    assert ((codes := model[0].quantized.data).dtype, codes.stride(), codes.is_cuda) == (E4M3, (48, 1), True)
    assert torch.equal(codes.float().cpu(), weight)
    assert torch.equal(model[0].weight_scale.cpu(), scale)
    assert model(torch.ones(2, 40, device=device, dtype=torch.float16)).dtype == torch.float16
