"""fp8mm.jax, through XLA's own runtime."""

import functools

import numpy as np
import pytest
from support.blocks import block_product, exact_block_problem, quantized_in_blocks
from support.experts import EXACT, by_linear, random_layer
from support.products import (
    BFLOAT16,
    E4M3,
    E5M2,
    assert_equal,
    assert_within_bound,
    encoded,
    exact_problem,
    integers,
    lossless,
    powers_of_two,
    product,
    quantized,
)

from fp8mm import Quantized

jax = pytest.importorskip("jax")

import fp8mm.jax  # noqa: E402


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    try:
        return jax.devices(request.param)[-1 if request.param == "cpu" else 0]  # never the default CPU device
    except RuntimeError:
        pytest.skip("needs a CUDA build of JAX")


@pytest.fixture
def jitted(device):
    """Calls an operation under jax.jit, with its arrays traced and the rest static. Returns NumPy arrays."""

    def call(operation, **arguments):
        arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray | Quantized)}
        static = {name: value for name, value in arguments.items() if name not in arrays}
        results = jax.jit(functools.partial(operation, **static))(**jax.device_put(arrays, device))
        assert all(result.devices() == {device} for result in jax.tree.leaves(results))
        return jax.tree.map(np.asarray, results)

    return call


@pytest.mark.parametrize("shape", [(16, 128, 256), (200, 136, 128), (3, 5, 7), (0, 4, 16), (3, 4, 0)])
def test_matmul(jitted, shape):
    problem = exact_problem(*shape)
    assert_equal(jitted(fp8mm.jax.matmul, **problem), product(**problem), BFLOAT16)


def test_matmul_with_every_option(jitted, rng):
    a, b = integers(rng, (2, 3, 32), E5M2), integers(rng, (32, 24))
    result = jitted(
        fp8mm.jax.matmul,
        a=a.view(np.uint8),
        b=b.view(np.uint8),
        scale_a=0.5,
        scale_b=np.array([2], BFLOAT16),
        format=("e5m2", "e4m3"),
        activation="relu",
        accumulation="invariant",
        out_dtype=jax.numpy.float16,
    )
    assert_equal(result, np.maximum(product(a, b, 0.5, 2), 0), np.float16)


def test_invariant_accumulation_has_the_references_bits(jitted, rng):
    a, b = rng.random((4, 512)).astype(E4M3), rng.random((512, 16)).astype(E4M3)
    result = jitted(fp8mm.jax.matmul, a=a, b=b, scale_a=1, scale_b=1, accumulation="invariant", out_dtype="float32")
    np.testing.assert_array_equal(result, fp8mm.reference.matmul(a, b, 1, 1, out_dtype="float32"))


def test_subnormals_are_kept_although_xla_flushes_its_own(rng):
    with jax.default_device(jax.devices("cpu")[0]):
        x = (rng.normal(size=(4, 64)) * 1e-37).astype(np.float32)
        data, _ = fp8mm.jax.quantize(jax.numpy.asarray(x), format="e5m2")
        one = jax.numpy.asarray(np.ones((1, 1), E4M3))
        tiny = fp8mm.jax.matmul(one, one, 2.0**-70, 2.0**-70, accumulation="invariant", out_dtype="float32")
    assert np.asarray(data).tobytes() == fp8mm.quantize(x, format="e5m2", device="cpu").data.tobytes()
    assert np.asarray(tiny).item() == 2.0**-140


def test_batched_matmul(jitted, rng):
    problem = {
        "a": integers(rng, (3, 5, 32)),
        "b": integers(rng, (3, 32, 24)),
        "scale_a": powers_of_two(rng, (3, 5, 1)),
        "scale_b": powers_of_two(rng, (3, 1, 24)),
        "bias": integers(rng, (3, 1, 24), np.float32),
    }
    assert_equal(jitted(fp8mm.jax.matmul, **problem, out_dtype="float32"), product(**problem))


def test_grouped_matmul_follows_new_offsets_without_recompiling(device, rng):
    a, b = integers(rng, (9, 32)), integers(rng, (3, 32, 24))
    scale_a, scale_b, bias = powers_of_two(rng, (9, 1)), powers_of_two(rng, (3, 24)), integers(rng, (3, 24), np.float32)
    operands = jax.device_put((a, b, scale_a, scale_b, np.zeros(3, np.int32), bias), device)
    function = jax.jit(lambda *arrays: fp8mm.jax.grouped_matmul(*arrays[:5], bias=arrays[5], out_dtype="float32"))
    compiled = function.lower(*operands).compile()
    for ends in [2, 2, 9], [0, 6, 7]:
        expected = np.zeros((9, 24))
        for group, rows in enumerate(map(slice, [0, *ends], ends)):
            expected[rows] = product(a[rows], b[group], scale_a[rows], scale_b[group], bias[group])
        offsets = jax.device_put(np.array(ends, np.int32), device)
        assert_equal(np.asarray(compiled(*operands[:4], offsets, operands[5])), expected)


@pytest.mark.parametrize("quantized_ones", ["", "a", "b", "ab"])
@pytest.mark.parametrize("a_shape", [(5, 150), (3, 5, 150)], ids=["along_k", "along_n"])
def test_groups_along_k_and_n(jitted, rng, a_shape, quantized_ones):
    operands = {"a": rng.normal(size=a_shape).astype(np.float32), "b": rng.normal(size=(150, 160)).astype(BFLOAT16)}
    for name in quantized_ones:
        operands[name] = Quantized(*quantized(operands[name], -1 if name == "a" else 0))
    options = {"offsets": np.array([7, 7, 140], np.int32), "accumulation": "invariant", "out_dtype": "float32"}
    result = jitted(fp8mm.jax.grouped_matmul, **operands, **options)
    assert_equal(result, fp8mm.reference.grouped_matmul(**operands, **options))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((5, 256), -1), ((5, 37), 0), ((2, 3, 9), 1), ((5, 37), None), ((), None), ((3, 0), -1), ((0, 5), -1)],
)
def test_quantize(jitted, rng, shape, axis):
    x = np.asarray(rng.standard_normal(shape)).astype(BFLOAT16)
    data, scale = jitted(fp8mm.jax.quantize, x=x, axis=axis, format="e5m2", amax_limit=1.5)
    expected_data, expected_scale = quantized(x, axis, E5M2, 1.5)
    assert data.dtype == E5M2
    np.testing.assert_array_equal(data.view(np.uint8), expected_data.view(np.uint8), strict=True)
    np.testing.assert_array_equal(scale, expected_scale, strict=True)


@pytest.mark.parametrize("options", [{}, {"amax_limit": 1.0}, {"input_scale": 0.25}])
def test_linear(jitted, rng, options):
    x = rng.standard_normal((2, 3, 40)).astype(np.float16)
    weight, scale, bias = integers(rng, (24, 40)), powers_of_two(rng, (24, 1)), integers(rng, 24, np.float16)
    result = jitted(fp8mm.jax.linear, x=x, weight=weight, weight_scale=scale, bias=bias, **options)
    a, scale_a = (encoded(x.astype(np.float32), 4), 0.25) if "input_scale" in options else quantized(x, **options)
    assert result.dtype == np.float16
    assert_within_bound(result, a, weight.T, scale_a, scale.T, bias)


@pytest.mark.parametrize("traced_without_gpu", [False, True])
def test_a_chain_of_layers_repeats_with_new_inputs(device, rng, monkeypatch, traced_without_gpu):
    """On a GPU it is long enough for XLA to make a CUDA graph of it, and to reuse one scratch buffer."""
    if traced_without_gpu:
        monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    weight = jax.device_put(integers(rng, (72, 72)), device)

    def chain(x, weight, scale):
        for _ in range(8):
            x = fp8mm.jax.linear(x, weight, scale)
        return x

    compiled = jax.jit(chain)
    for _ in range(3):
        x = jax.device_put(rng.standard_normal((5, 72)).astype(BFLOAT16), device)
        result = np.asarray(compiled(x, weight, 0.0625))
        assert np.isfinite(result).all()
        assert_equal(result, np.asarray(chain(x, weight, 0.0625)), BFLOAT16)


@pytest.mark.parametrize(
    ("left", "right"),
    [((5,), (8,)), ((), ()), ((5,), ()), ((), (3, 8)), ((2, 1, 5), (3, 8)), ((2, 3, 5), (1, 8)), ((5,), (0, 8))],
    ids=str,
)
def test_floats_and_quantized_operands_in_numpy_s_shapes(jitted, rng, left, right):
    a, b = lossless(rng, (*left, 32)), lossless(rng, (*right, 32))
    b = b.swapaxes(-2, -1) if right else b
    codes_a, codes_b = Quantized(*quantized(a)), Quantized(*quantized(b, -2 if right else 0))
    for first, second in (a, b), (codes_a, b), (a, codes_b), (codes_a, codes_b):
        assert_equal(jitted(fp8mm.jax.matmul, a=first, b=second, out_dtype="float32"), np.asarray(a @ b))


def test_a_quantized_passes_through_jit_and_its_operators_work_there(device, rng):
    x, weight = jax.device_put((lossless(rng, (5, 32), BFLOAT16), lossless(rng, (8, 32))), device)
    w = jax.jit(fp8mm.jax.quantize)(weight)
    assert isinstance(w, Quantized) and (w.format, w.shape) == ("e4m3", (8, 32))
    expected = product(x, weight.T, 1, 1)
    for function in (
        lambda x, w: x @ w.T,
        lambda x, w: fp8mm.jax.quantize(x) @ w.T,
        lambda x, w: fp8mm.jax.linear(x, w),
        lambda x, w: fp8mm.jax.linear(x, weight),
        lambda x, w: fp8mm.jax.grouped_matmul(x, weight.T[None], offsets=np.array([5], np.int32)),
    ):
        assert_equal(np.asarray(jax.jit(function)(x, w)), expected, BFLOAT16)
    assert_equal(np.asarray(jax.jit(lambda w: w.dequantize(out_dtype="float16"))(w)), np.asarray(weight), np.float16)


def test_scan_and_vmap_slice_a_stack_of_quantized_weights(device, rng):
    x, weights = jax.device_put((lossless(rng, (5, 32)), lossless(rng, (3, 8, 32))), device)
    stack, expected = fp8mm.jax.quantize(weights), product(x, weights.mT, 1, 1)
    assert_equal(np.asarray(jax.lax.map(lambda w: x @ w.T, stack)), expected)
    assert_equal(np.asarray(jax.vmap(lambda w: x @ w.T)(stack)), expected)


def test_an_exported_program_takes_a_quantized(rng):
    pytest.importorskip("flatbuffers")
    x, weight = lossless(rng, (5, 32)), lossless(rng, (8, 32))
    w, unchecked = Quantized(*quantized(weight)), [jax.export.DisabledSafetyCheck.custom_call("fp8mm_gemm_v1")]
    stored = jax.export.export(jax.jit(fp8mm.jax.linear), disabled_checks=unchecked)(x, w).serialize()
    assert_equal(np.asarray(jax.export.deserialize(stored).call(x, w)), x @ weight.T)


@pytest.mark.parametrize("width", [128, 1])
@pytest.mark.parametrize(("rows", "batch"), [((5,), ()), ((), ()), ((2, 5), (2,)), ((3, 1, 5), (2,))], ids=str)
def test_block_scaled_matmul(jitted, rng, rows, batch, width):
    problem = exact_block_problem(rng, rows, 200, 300, batch=batch, width=width)
    assert_equal(jitted(fp8mm.jax.matmul, **problem, out_dtype="float32"), block_product(**problem))


@pytest.mark.parametrize("block", [(1, 128), (128, 128)], ids=str)
def test_block_scaled_layers(jitted, rng, block):
    x, weight = rng.standard_normal((5, 400), np.float32), rng.standard_normal((2, 140, 400), np.float32)
    experts, options = jitted(fp8mm.jax.quantize, x=weight, block=block), {"accumulation": "invariant"}
    data, scale = quantized_in_blocks(weight, block)
    assert experts.block == block and experts.data.tobytes() == data.tobytes()
    assert_equal(experts.scale, scale)
    assert_equal(jitted(fp8mm.jax.dequantize, data=experts.mT), experts.mT.dequantize(device="cpu"))
    w, offsets = Quantized(data[0], scale[0], block=block), np.array([2, 5], np.int32)
    assert_equal(jitted(fp8mm.jax.linear, x=x, weight=w, **options), fp8mm.reference.linear(x, w))
    result = jitted(fp8mm.jax.grouped_matmul, a=x, b=experts.mT, offsets=offsets, **options)
    assert_equal(result, fp8mm.reference.grouped_matmul(x, experts.mT, offsets=offsets))
    a, options = Quantized(*quantized_in_blocks(x, (1, 128)), block=(1, 128)), options | {"out_dtype": "float32"}
    for b in weight[0].T, weight[0, 0]:
        assert_equal(jitted(fp8mm.jax.matmul, a=a, b=b, **options), fp8mm.reference.matmul(a, b))


@pytest.mark.parametrize(("left", "right"), [((5,), ()), ((), ()), ((2, 1, 5), (3,)), ((0,), ())], ids=str)
def test_matmul_topk(jitted, rng, left, right):
    a, b, bias = lossless(rng, (*left, 32)), lossless(rng, (*right, 300, 32)).mT, integers(rng, (*right, 1, 300), "f4")
    scores = a @ b + bias.reshape(bias.shape if left else -1)
    order = np.argsort(-scores, stable=True)[..., :7]
    for operand in b, Quantized(*quantized(b, -2)):
        values, indices = jitted(fp8mm.jax.matmul_topk, a=a, b=operand, k=7, bias=bias)
        assert_equal(indices, order, np.int32)
        assert_equal(values, np.take_along_axis(scores, order, -1))


@pytest.mark.parametrize(
    ("a", "scale_a", "b", "scale_b", "bias"),
    [
        ((6, 40), None, (40, 8), None, (8,)),
        ((6, 40), (3, 6), (40, 8), (3, 8), (3, 8)),
        ((6, 40), (6, 1), (40, 8), (3, 1), (1, 8)),
        ((1, 40), (3, 1), (40, 8), None, (3, 1, 8)),
        ((6, 40), (), (40, 8), (8,), (8,)),
        ((3, 6, 16), None, (16, 40), None, (40,)),
        ((3, 6, 16), (3, 6), (16, 40), (40,), (40,)),
    ],
    ids=str,
)
def test_each_shape_of_scale_along_k_and_n(jitted, rng, a, scale_a, b, scale_b, bias):
    problem = {"offsets": np.array([7, 7, 33], np.int32), "bias": integers(rng, bias, np.float32)}
    for name, shape, scale in ("a", a, scale_a), ("b", b, scale_b):
        problem[name] = integers(rng, shape, np.float32 if scale is None else E4M3)
        problem[f"scale_{name}"] = None if scale is None else np.asarray(powers_of_two(rng, scale))
    options = {"out_dtype": "float32", "accumulation": "invariant"}
    assert_equal(jitted(fp8mm.jax.grouped_matmul, **problem, **options), fp8mm.reference.grouped_matmul(**problem))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": np.ones((4, 32), np.float32)}, TypeError, "a has dtype float32"),
        ({"scale_b": np.ones((8, 1), np.float32)}, ValueError, r"scale_b has shape \(8, 1\); b is \(32, 8\)"),
        ({"a": np.zeros((4, 32), "V1")}, TypeError, r"a holds raw bytes.*ml_dtypes\.float8_e4m3fn"),
        ({"scale_a": None}, TypeError, "scale_a is None"),
        ({"scale_a": 10**400}, ValueError, "scale_a is an integer too large"),
        ({"b": fp8mm.quantize(np.ones((32, 8)), device="cpu"), "scale_b": None}, ValueError, "the wrong axis"),
        ({"activation": "tanh"}, ValueError, "activation is 'tanh'"),
    ],
)
def test_bad_arguments_are_refused_while_tracing(changes, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: fp8mm.jax.matmul(**exact_problem(4, 8, 32) | changes))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"input_scale": 0.0}, "must be finite"), ({"input_scale": 1.0, "amax_limit": 2.0}, "Pass only one")],
)
def test_linear_refuses_bad_input_scaling(rng, options, message):
    with pytest.raises(ValueError, match=message):
        fp8mm.jax.linear(np.ones((2, 16), np.float32), integers(rng, (4, 16)), 1.0, **options)


def test_bad_offsets_are_refused_on_the_cpu(rng):
    operands = jax.device_put((integers(rng, (4, 16)), integers(rng, (2, 16, 8))), jax.devices("cpu")[0])
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=r"offsets\[1\] is 1"):
        fp8mm.jax.grouped_matmul(*operands, 1.0, 1.0, np.array([3, 1], np.int32)).block_until_ready()


@pytest.mark.parametrize("name", ["matmul", "matmul_topk", "quantize", "moe"])
def test_jit_of_a_plain_function_points_here(name):
    x = np.ones((2, 2), np.float32)
    others = {"matmul": [x], "matmul_topk": [x, 1], "quantize": [], "moe": [(x, x), (x, x), x, x]}[name]
    with pytest.raises(TypeError, match=r"use fp8mm\.jax"):
        jax.jit(getattr(fp8mm, name), static_argnums=[2] if name == "matmul_topk" else [])(x, *others)


@pytest.mark.parametrize("kinds", [("row", "square"), ("run", "expert")], ids=str)
@pytest.mark.parametrize("tokens", [(), (0,), (3, 50)], ids=str)
def test_moe(jitted, rng, tokens, kinds):
    layer = random_layer(rng, tokens, width=144, inner=136, kinds=kinds)
    layer["expert_ids"] -= 1
    for options in {}, {"residual": -layer["x"], "out_dtype": np.float32}:
        expected = by_linear(**layer, **options)
        assert_equal(jitted(fp8mm.jax.moe, **layer, **options, **EXACT), expected, expected.dtype)
