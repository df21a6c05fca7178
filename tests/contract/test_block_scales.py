"""Scales for blocks of 1x128 and 128x128, as DeepSeek and Qwen publish them."""

import contextlib
import itertools

import numpy as np
import pytest
from support.blocks import (
    block_product,
    blocks_in,
    exact_block_problem,
    quantized_in_blocks,
    random_block_problem,
    spread,
)
from support.dlpack import allocation_of
from support.layouts import GUARD_BYTE, LAYOUTS, filled, guarded, interior
from support.products import BFLOAT16, E4M3, E5M2, assert_equal, encoded, integers, powers_of_two, product, wide

from fp8mm import Quantized, dequantize, explain, grouped_matmul, linear, matmul, quantize, reference

BLOCKS = [(1, 128), (128, 128)]
WIDTHS = [128, 1]
FLOATS = [BFLOAT16, np.float16, np.float32]
# These are M, N and K. They have whole and partial blocks, for both the skinny and the wide kernels.
SHAPES = [(1, 2, 129), (1, 576, 512), (5, 130, 100), (16, 256, 1024), (33, 127, 300), (140, 300, 272), (260, 520, 640)]


def uneven(rng, shape, dtype=np.float32):
    """The blocks' maxima differ widely, so that a neighbour's scale gives other codes."""
    factors = 2.0 ** rng.integers(-6, 6, (*shape[:-2], shape[-2] // 64 + 1, shape[-1] // 64 + 1))
    return (rng.standard_normal(shape) * spread(factors, shape, (64, 64))).astype(dtype)


def assert_quantizes(run, x, block, amax_limit=None):
    result = run(quantize, x, block=block, amax_limit=amax_limit)
    with np.errstate(invalid="ignore"):
        data, scale = quantized_in_blocks(x, block, amax_limit or np.inf)
    assert (result.block, result.format, result.data.dtype) == (block, "e4m3", E4M3)
    np.testing.assert_array_equal(result.data.view(np.uint8), data.view(np.uint8), strict=True)
    assert_equal(result.scale, scale)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize(
    "shape", [(1, 1), (3, 128), (129, 129), (256, 384), (2, 130, 260), (2, 40001), (0, 5), (5, 0), (0, 3, 4)], ids=str
)
def test_quantize_gives_each_block_its_scale(run, rng, shape, block):
    for dtype in FLOATS:
        assert_quantizes(run, uneven(rng, shape, dtype), block)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_quantize_in_every_layout(run, rng, layout, block):
    assert_quantizes(run, layout(uneven(rng, (2, 131, 140), BFLOAT16)), block)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_quantize_limits_the_maximum_and_skips_what_is_not_finite(run, rng, block):
    x = uneven(rng, (130, 300))
    x[0, :3], x[128:, 128:256], x[129, 256:] = (np.nan, np.inf, -np.inf), 0, np.nan
    for amax_limit in None, 0.5:
        assert_quantizes(run, x, block, amax_limit)


def test_quantize_normalizes_whole_rows_before_it_cuts_them(run, rng):
    x, weight = uneven(rng, (2, 9, 700), BFLOAT16), rng.standard_normal(700).astype(BFLOAT16)
    data, scale = run(quantize, x, block=(1, 128), rms_weight=weight)
    normalized = wide(x) / np.sqrt(np.mean(wide(x) ** 2, -1, keepdims=True) + 1e-6) * wide(weight)
    expected_data, expected_scale = quantized_in_blocks(normalized, (1, 128))
    np.testing.assert_allclose(scale, expected_scale, rtol=1e-6)
    steps = np.abs(data.view(np.uint8).astype(int) - expected_data.view(np.uint8))
    assert steps.max() <= 1 and steps.mean() < 0.03


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_dequantize_takes_either_grid_and_its_transpose(run, rng, layout, block):
    for shape, dtype in zip([(130, 300), (2, 256, 256), (700, 400)], FLOATS, strict=True):
        data = integers(rng, shape)
        scale = powers_of_two(rng, (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // 128)), dtype)
        pair, expected = Quantized(layout(data), layout(scale), block=block), wide(data) * spread(scale, shape, block)
        assert pair.mT.block == block[::-1]
        for operand, values in (pair, expected), (pair.mT, expected.swapaxes(-2, -1)):
            assert_equal(run(dequantize, operand, out_dtype=dtype), values, dtype)
            assert_equal(run(dequantize, *operand), values)


@pytest.mark.parametrize("width", WIDTHS)
def test_the_reference_adds_each_block_with_one_fma_in_k_order(rng, width):
    a, b, scale_a, scale_b = random_block_problem(rng, (9,), 140, 600, width=width).values()
    total = np.zeros((9, 140), np.float32)
    for j, start in enumerate(range(0, 600, 128)):
        partial = reference.matmul(a[:, start : start + 128], b[start : start + 128], 1, 1)
        scales = scale_a[:, j, None] * scale_b[j].repeat(width)[:140]
        total = (wide(partial) * scales + total).astype(np.float32)  # In float64 the product is exact.
    for accumulation in "accurate", "fast", "invariant":
        assert_equal(reference.matmul(a, b, scale_a, scale_b, accumulation=accumulation), total)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_product_has_the_reference_s_bits_unless_it_splits_k(run, rng, shape, width):
    m, n, k = shape
    problem = random_block_problem(rng, (m,), n, k, width=width) | {"bias": rng.standard_normal(n, np.float32)}
    expected = reference.matmul(**problem)
    for dtype in FLOATS:
        assert_equal(run(matmul, **problem, accumulation="invariant", out_dtype=dtype), expected, dtype)
    for accumulation in "accurate", "fast":
        plan = run(explain, **problem, accumulation=accumulation, out_dtype="float32")
        result = run(matmul, **problem, accumulation=accumulation)
        assert plan.promotes
        if plan.backend == "cuda" and plan.split_k == 1:
            assert_equal(result, expected)
        else:
            np.testing.assert_allclose(result, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("shape", [*SHAPES, (3, 200, 16384), (0, 300, 300), (3, 0, 300), (3, 300, 0)], ids=str)
def test_small_integers_are_exact_however_k_is_split(run, rng, shape, width):
    m, n, k = shape
    problem = exact_block_problem(rng, (m,), n, k, width=width)
    assert_equal(run(matmul, **problem), block_product(**problem))


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("m", [5, 150])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_scales_of_any_type_and_layout_are_read_within_their_bounds(run, rng, layout, m, width):
    problem = exact_block_problem(rng, (m,), 200, 400, width=width)
    for types in itertools.pairwise([*FLOATS, BFLOAT16]):
        scales = {
            name: layout(problem[name].astype(dtype)) for name, dtype in zip(["scale_a", "scale_b"], types, strict=True)
        }
        assert_equal(run(matmul, **problem | scales), block_product(**problem))


@pytest.mark.parametrize("m", [7, 130])
def test_other_libraries_layouts_are_read_in_place(run, rng, m):
    problem = exact_block_problem(rng, (m,), 576, 640)
    scale_a, scale_b = problem["scale_a"], problem["scale_b"]
    for scales in [
        {"scale_a": np.asfortranarray(scale_a)},  # This is PyTorch's and vLLM's.
        {"scale_a": filled(guarded((5, -(-m // 4) * 4), np.float32).T[:m], scale_a)},  # This is DeepGEMM's.
        {"scale_b": filled(guarded((5, 8), np.float32).T[:5], scale_b)},  # PyTorch's public function pads J to 8.
        {"scale_a": np.broadcast_to(scale_a[:1], scale_a.shape), "scale_b": np.broadcast_to(scale_b[:1], (5, 5))},
    ]:
        assert_equal(run(matmul, **problem | scales), block_product(**problem | scales))
        assert run(explain, **problem | scales).repacking == ()


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("m", [1, 20, 200])
@pytest.mark.parametrize("half", [44, 128, 200])
def test_every_epilogue(run, rng, m, half, width):
    problem = random_block_problem(rng, (m,), 2 * half, 272, width=width)
    problem["b"] = Quantized(problem["b"], problem.pop("scale_b"), block=(128, width))
    bias, residual = rng.standard_normal(2 * half).astype(BFLOAT16), rng.standard_normal((m, half)).astype(np.float16)
    y = reference.matmul(**problem) + bias.astype(np.float32)
    expected = np.maximum(y[:, :half], 0) * y[:, half:] + residual.astype(np.float32)
    options = {"bias": bias, "activation": "relu", "gated": True, "residual": residual, "accumulation": "invariant"}
    for dtype in BFLOAT16, np.float32:
        out = interior(guarded((m, half), dtype))
        assert_equal(run(matmul, **problem, **options, out=out), expected, dtype)
        out[...] = guarded(out.shape, dtype)
        assert (allocation_of(out) == GUARD_BYTE).all()
    assert_equal(run(matmul, **problem, **options, out_dtype="e4m3", out_scale=0.5), encoded(expected, 2), E4M3)
    result = run(matmul, **problem, activation="silu", accumulation="invariant")
    np.testing.assert_allclose(result, reference.matmul(**problem, activation="silu"), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    ("rows", "batch"),
    [((), ()), ((2, 3, 5), ()), ((3, 5), (3,)), ((2, 140), (2,)), ((), (3,)), ((2, 1, 5), (3,)), ((2, 5), (1, 1))],
    ids=str,
)
def test_leading_axes_and_batches(run, rng, rows, batch, width):
    problem = exact_block_problem(rng, rows, 136, 260, batch=batch, width=width)
    assert_equal(run(matmul, **problem), block_product(**problem))
    problem = random_block_problem(rng, rows, 136, 260, batch=batch, width=width)
    assert_equal(run(matmul, **problem, accumulation="invariant"), reference.matmul(**problem))


def test_a_vector_as_b(run, rng):
    problem = exact_block_problem(rng, (2, 5), 1, 300)
    vector = {"b": problem["b"][:, 0], "scale_b": problem["scale_b"][:, 0]}
    assert_equal(run(matmul, **problem | vector), block_product(**problem)[..., 0])


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(("m", "ends"), [(1, [0, 1]), (12, [3, 3, 10]), (400, [129, 130, 400])], ids=str)
def test_groups(run, rng, m, ends, width):
    problem, offsets = random_block_problem(rng, (m,), 144, 272, batch=(len(ends),), width=width), np.array(ends)
    a, b, scale_a, scale_b = problem.values()
    experts = Quantized(b, scale_b, block=(128, width))
    options, expected = {"activation": "relu", "gated": True}, np.zeros((m, 72), np.float32)
    for group, rows in enumerate(map(slice, [0, *ends], ends)):
        expected[rows] = reference.matmul(a[rows], experts[group], scale_a[rows], **options)
    result = run(grouped_matmul, a, experts, scale_a, offsets=offsets, accumulation="invariant", **options)
    assert_equal(result, expected)
    x = uneven(rng, (m, 272))
    expected = reference.grouped_matmul(
        Quantized(*quantized_in_blocks(x, (1, 128)), block=(1, 128)), experts, offsets=offsets
    )
    assert_equal(run(grouped_matmul, x, experts, offsets=offsets, accumulation="invariant"), expected)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize("rows", [(), (1,), (2, 9), (150,)], ids=str)
@pytest.mark.parametrize("amax_limit", [None, 1.5])
def test_floats_beside_a_block_scaled_weight_are_quantized_by_blocks(run, rng, rows, block, amax_limit):
    x = uneven(rng, (np.prod(rows, dtype=int), 400), BFLOAT16)
    weight = Quantized(*quantized_in_blocks(uneven(rng, (200, 400)), block), block=block)
    a, scale_a = quantized_in_blocks(x, (1, 128), amax_limit or np.inf)
    expected = reference.matmul(a, weight.data.T, scale_a, weight.scale.T).reshape(*rows, 200)
    x, options = x.reshape(*rows, 400), {"accumulation": "invariant"}
    assert_equal(run(linear, x, weight, amax_limit=amax_limit, **options), expected, BFLOAT16)
    assert_equal(run(linear, x, *weight, amax_limit=amax_limit, **options), expected, BFLOAT16)
    if amax_limit is None:
        assert_equal(run(matmul, x, weight.T, **options), expected, BFLOAT16)
    result = run(linear, x, weight, amax_limit=amax_limit, out_dtype="float32")
    np.testing.assert_allclose(result, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize("m", [1, 40])
def test_linear_normalizes_before_it_quantizes_by_blocks(run, rng, m):
    # Each row's root mean square is its magnitude, so the normalized values are exact in FP8.
    signs = rng.choice([-1, 1], (m, 384))
    x, rms_weight = signs * 2.0 ** rng.integers(-3, 6, (m, 1)), np.repeat([0.875, 3.5, 14], 128).astype(BFLOAT16)
    weight, scale = integers(rng, (136, 384)), powers_of_two(rng, (2, 3))
    result = run(linear, x.astype(np.float32), weight, scale, rms_weight=rms_weight, rms_eps=0)
    expected = signs * wide(rms_weight) @ (wide(weight) * spread(scale, weight.shape, (128, 128))).T
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-3)


def test_floats_beside_a_block_scaled_a_are_quantized_by_128_of_k(run, rng):
    a, weight = (
        Quantized(*quantized_in_blocks(uneven(rng, (5, 300)), (1, 128)), block=(1, 128)),
        uneven(rng, (2, 9, 300)),
    )
    b = Quantized(*quantized_in_blocks(weight, (1, 128)), block=(1, 128)).mT
    assert_equal(run(matmul, a, weight.swapaxes(1, 2), accumulation="invariant"), reference.matmul(a, b))


def test_invariant_rows_do_not_depend_on_their_batch(run, rng):
    x, weight = uneven(rng, (300, 2048), BFLOAT16), quantize(uneven(rng, (40, 2048)), block=(128, 128), device="cpu")
    options = {"accumulation": "invariant", "out_dtype": "float32"}
    batch = run(linear, x, weight, **options)
    for m in 1, 17:
        assert run(linear, x[:m], weight, **options).tobytes() == batch[:m].tobytes()


def test_a_bare_shape_with_two_meanings_is_refused_and_a_quantized_never_guesses(run, rng):
    """The grid of a 32x4096 weight is [1, 32], which is also a row of N scales."""
    x, weight, scale = integers(rng, (3, 4096), np.float32), integers(rng, (32, 4096)), powers_of_two(rng, (1, 32))
    x[:, ::128] = 3.5  # Each row and each block is then quantized without loss.
    with pytest.raises(ValueError, match=r"weight_scale has shape \(1, 32\), which has two meanings"):
        run(linear, x, weight, scale)
    assert_equal(run(linear, x, weight, scale.T), product(x, weight.T, 1, scale))
    assert_equal(run(linear, x[:, :3968], weight[:, :3968], scale), product(x[:, :3968], weight[:, :3968].T, 1, scale))
    by_blocks = product(x * spread(scale, (1, 4096), (1, 128)), weight.T, 1, 1)
    assert_equal(run(linear, x, Quantized(weight, scale, block=(128, 128))), by_blocks)


@pytest.mark.parametrize(("half", "is_refused"), [(64, False), (65, True), (128, False), (192, False), (255, True)])
def test_a_bare_gated_grid_is_refused_if_its_halves_could_have_been_quantized_apart(run, rng, half, is_refused):
    problem = exact_block_problem(rng, (3,), 2 * half, 256)
    assert is_refused == (half % 128 != 0 and blocks_in(2 * half) == 2 * blocks_in(half))
    with pytest.raises(ValueError, match="two meanings") if is_refused else contextlib.nullcontext():
        run(matmul, **problem, gated=True)


def fp8(*shape, dtype=E4M3):
    return np.zeros(shape, dtype)


def ones(*shape):
    return np.ones(shape, np.float32)


X, W = ones(4, 256), Quantized(fp8(256, 256), ones(2, 2), block=(128, 128))
BY_ROWS, BY_BLOCKS = Quantized(fp8(4, 256), ones(4, 1)), Quantized(fp8(4, 256), ones(4, 2), block=(1, 128))
REFUSALS = [
    (matmul, (fp8(4, 256), W.data, 1, W.scale), {}, r"scale_b .* block scale, but a has none.*have to be \(4, 2\)"),
    (matmul, (fp8(4, 256), W.data, ones(4, 2), ones(256)), {}, r"b has none.*\(2, 256\) or \(2, 2\)"),
    (matmul, (BY_ROWS, W), {}, r"a has none.*Quantize a with block=\(1, 128\)"),
    (matmul, (BY_BLOCKS, Quantized(W.data, 1)), {}, r"b has none.*block=\(128, 128\)"),
    (linear, (X, W), {"input_scale": 1}, "x has none.*Leave input_scale out"),
    (linear, (X, W.data, ones(4, 4)), {}, r"blocks of 64x64.*must be \(2, 2\).*\(256, 2\)"),
    (linear, (X, fp8(576, 256), ones(4, 2)), {}, r"must be \(5, 2\)"),
    (matmul, (X, fp8(256, 576), None, ones(5, 2)), {}, r"must be \(2, 5\).*\(2, 576\)"),
    (matmul, (fp8(4, 256), W, ones(4, 8)), {}, r"blocks of 1x32.*must be \(4, 2\)"),
    (matmul, (X, Quantized(W.data, ones(256, 2), block=(1, 128))), {}, "b was quantized along the wrong axis"),
    (linear, (X, Quantized(W.data, ones(2, 256), block=(128, 1))), {}, "weight was quantized along the wrong axis"),
    (matmul, (W, W), {}, r"a has block \(128, 128\)"),
    (matmul, (fp8(4, 256, dtype=E5M2), W, ones(4, 2)), {}, "a is e5m2; with block scales"),
    (linear, (X, fp8(256, 256, dtype=E5M2), W.scale), {}, "weight is e5m2; with block scales"),
    (quantize, (X,), {"block": (64, 64)}, r"block is \(64, 64\); it must be \(1, 128\) or \(128, 128\)"),
    (quantize, (X,), {"block": 128}, "block is 128; it must be a pair"),
    (quantize, (X,), {"block": (128, 1)}, r"quantize\(x.mT"),
    (quantize, (X[0],), {"block": (1, 128)}, "it needs two axes"),
    (quantize, (X,), {"block": (1, 128), "axis": 0}, "axis is given"),
    (quantize, (X,), {"block": (1, 128), "axis": None}, "axis is given"),
    (quantize, (X,), {"block": (1, 128), "format": "e5m2"}, "only for e4m3"),
    (quantize, (X,), {"block": (128, 128), "rms_weight": X[0]}, "rms_weight is given"),
    (dequantize, (W.data, ones(4, 4)), {}, "blocks of 64x64. Only blocks of"),
]


@pytest.mark.parametrize(("operation", "arguments", "options", "message"), REFUSALS, ids=[case[3] for case in REFUSALS])
def test_refusal(run, operation, arguments, options, message):
    with pytest.raises(TypeError if "e5m2;" in message or "a pair" in message else ValueError, match=message):
        run(operation, *arguments, **options)


def test_a_quantized_must_state_its_block_and_fit_it():
    assert Quantized(*W, block=[128, 128]).block == (128, 128)  # A checkpoint's configuration holds a list.
    for scale, block, message in [
        (ones(2, 2), None, "give Quantized its block"),
        (ones(2, 2), (1, 128), r"it must be \(256, 2\) with block=\(1, 128\)"),
        (1.0, (128, 128), r"scale is a number.*it must be \(2, 2\)"),
        (ones(4, 4), (64, 64), r"block is \(64, 64\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            Quantized(W.data, scale, block=block)
    with pytest.raises(ValueError, match="Use mT"):
        _ = Quantized(W.data[None], W.scale[None], block=(128, 128)).T
