"""matmul_topk gives, bit for bit, the start of a stable sort of matmul's float32 result."""

import itertools
import tracemalloc

import numpy as np
import pytest
from support.blocks import random_block_problem
from support.layouts import LAYOUTS
from support.products import BFLOAT16, E4M3, E5M2, exact_problem, integers, powers_of_two

import fp8mm
from fp8mm import matmul, matmul_topk


def sorted_start(scores, k):
    """Ranks floats by their bits, since NumPy's own sort puts NaN last."""
    bits = (scores + np.float32(0)).view(np.int32).astype(np.int64)  # Minus zero becomes zero.
    ranks = np.where(np.isnan(scores), 2**31, np.where(bits < 0, -(bits & 0x7FFFFFFF), bits))
    keys = -ranks * 2**30 + np.arange(scores.shape[-1])  # No two are equal, so any sort is stable.
    indices = np.sort(np.partition(keys, k - 1)[..., :k]) % 2**30
    return np.take_along_axis(scores, indices, -1), indices


def assert_same(result, expected):
    (values, indices), (expected_values, expected_indices) = result, expected
    assert (values.dtype, indices.dtype) == (np.float32, np.int64)
    np.testing.assert_array_equal(indices, expected_indices, strict=True)
    np.testing.assert_array_equal(values.view(np.uint32), expected_values.view(np.uint32), strict=True)


def assert_selects(run, counts, **problem):
    """Where sums are inexact, pass accumulation="invariant", since matmul may split K."""
    scores = run(matmul, **problem, out_dtype="float32")
    for k in counts:
        assert_same(run(matmul_topk, **problem, k=k), sorted_start(scores, k))


def scoring(scores, rows=3):
    """Returns a product each of whose rows is these scores."""
    a, b = np.ones((rows, 16), E4M3), np.zeros((len(scores), 16), E4M3).T
    return {"a": a, "b": b, "scale_a": -1, "scale_b": 1, "bias": np.asarray(scores, np.float32)}


def random_problem(rng, m, n, depth):
    a, weight = (fp8mm.quantize(rng.standard_normal((rows, depth), np.float32), device="cpu") for rows in (m, n))
    return {"a": a, "b": weight.T, "bias": rng.standard_normal(n, np.float32), "accumulation": "invariant"}


def test_the_order_on_an_example(run):
    scores = [1, -0.0, np.inf, 0, np.nan, 1, -np.inf, -np.nan, -2, -0.0]
    values, indices = run(matmul_topk, **scoring(scores, rows=1), k=10)
    assert indices.tolist() == [[4, 7, 2, 0, 5, 1, 3, 9, 8, 6]]
    np.testing.assert_array_equal(values, [[np.nan, np.nan, np.inf, 1, 1, 0, 0, 0, -2, -np.inf]])
    assert np.signbit(values[0, 5:8]).tolist() == [True, False, True]


@pytest.mark.parametrize("shape", [(1, 300, 16), (5, 257, 50), (70, 1000, 272), (300, 4500, 32)], ids=str)
@pytest.mark.parametrize("accumulation", ["accurate", "fast", "invariant"])
def test_small_integers_are_full_of_ties(run, shape, accumulation):
    assert_selects(run, (1, 2, 10, 33, 128, 256), **exact_problem(*shape), accumulation=accumulation)


def test_random_scores(run, rng):
    assert_selects(run, (1, 7, 100), **random_problem(rng, 20, 2500, 200))


def test_fast_sums_as_accurate_does(run, rng):
    problem = random_problem(rng, 4, 40, 1024) | {"k": 5}
    accurate, fast = (problem | {"accumulation": mode} for mode in ("accurate", "fast"))
    assert_same(run(matmul_topk, **fast), run(matmul_topk, **accurate))
    assert_same(fp8mm.reference.matmul_topk(**fast), run(matmul_topk, **problem))


ORDERS = {
    "ascending": lambda n, rng: np.arange(n),
    "descending": lambda n, rng: -np.arange(n),
    "constant": lambda n, rng: np.full(n, 3),
    "sawtooth": lambda n, rng: np.arange(n) % 300,
    "zeros of both signs": lambda n, rng: rng.choice([0.0, -0.0], n),
    "all NaN": lambda n, rng: np.full(n, np.nan),
    "all minus infinity": lambda n, rng: np.full(n, -np.inf),
    "few above minus infinity": lambda n, rng: rng.choice([-np.inf, -3e38], n, p=[1 - 20 / n, 20 / n]),
    "few special": lambda n, rng: rng.choice([np.nan, np.inf, -np.inf, 1], n, p=[*[8 / n] * 3, 1 - 24 / n]),
}


@pytest.mark.parametrize("order", ORDERS)
def test_no_order_of_the_scores_changes_the_answer(run, rng, order):
    assert_selects(run, (1, 10, 256), **scoring(ORDERS[order](5000, rng)))


def test_nan_and_infinity_in_the_operands(run):
    problem = exact_problem(6, 400, 32, formats=(E5M2, E5M2))
    problem["a"][1, 3], problem["a"][2, 0], problem["b"][5, 77], problem["b"][0, 300] = np.nan, np.inf, np.nan, -np.inf
    problem["scale_a"][4], problem["scale_b"][0, 9] = 0, np.inf
    assert_selects(run, (1, 4, 200), **problem)


@pytest.mark.parametrize("formats", list(itertools.product([E4M3, E5M2], repeat=2)))
def test_formats(run, formats):
    problem = exact_problem(9, 200, 48, formats=formats)
    assert_selects(run, (5,), **problem)
    codes = {name: problem[name].view(np.uint8) for name in "ab"}
    assert_selects(run, (5,), **problem | codes, format=tuple("e4m3" if each is E4M3 else "e5m2" for each in formats))


@pytest.mark.parametrize("width", [1, 128])
def test_block_scales(run, rng, width):
    problem = random_block_problem(rng, (37,), 700, 300, width=width)
    assert_selects(run, (1, 20), **problem, bias=integers(rng, 700, BFLOAT16), accumulation="invariant")


def test_scales_and_biases_of_any_form(run):
    problem = exact_problem(9, 200, 48)
    assert_selects(run, (3,), **problem | {"scale_a": -0.5, "scale_b": 2, "bias": None})
    for dtype in BFLOAT16, np.float16:
        factors = {name: problem[name].ravel().astype(dtype) for name in ("scale_a", "scale_b", "bias")}
        assert_selects(run, (3,), **problem | factors)


@pytest.mark.parametrize("rows", [(), (1,), (33,), (2, 3, 5)], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_floats(run, rng, rows, dtype):
    a, weight = rng.standard_normal((*rows, 256)).astype(dtype), rng.standard_normal((300, 256)).astype(dtype)
    for b in weight, fp8mm.quantize(weight, device="cpu"), fp8mm.quantize(weight, block=(128, 128), device="cpu"):
        assert_selects(run, (6,), a=a, b=b.T, accumulation="invariant")


def test_a_matrix_against_itself(run, rng):
    x = rng.standard_normal((150, 64), np.float32)
    assert_selects(run, (4,), a=x, b=x.T, accumulation="invariant")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(run, rng, layout):
    problem = exact_problem(6, 90, 40) | {"a": integers(rng, (2, 3, 40)), "scale_a": powers_of_two(rng, (2, 3))}
    assert_selects(run, (7,), **{name: layout(array) for name, array in problem.items()})


@pytest.mark.parametrize(
    ("rows", "batch"), [((3, 5), (3,)), ((5,), (2,)), ((), (2,)), ((2, 1, 5), (3,)), ((4, 5), (1,))], ids=str
)
def test_batches_of_b(run, rng, rows, batch):
    operands = {"a": integers(rng, (*rows, 32)), "b": integers(rng, (*batch, 32, 50))}
    scales = {"scale_a": powers_of_two(rng, (*rows, 1)), "scale_b": powers_of_two(rng, (*batch, 1, 50))}
    assert_selects(run, (1, 3), **operands, **scales, bias=integers(rng, (*batch, 50), np.float32))


@pytest.mark.parametrize("n", [1, 2, 7, 129, 256])
def test_k_may_be_all_of_n(run, n):
    assert_selects(run, (n,), **exact_problem(5, n, 32))


def test_an_empty_sum_leaves_the_bias(run):
    assert_selects(run, (1, 9), **exact_problem(4, 30, 0))
    assert_selects(run, (2,), a=np.ones((4, 0), np.float32), b=np.ones((0, 30), np.float32))


def test_no_rows(run):
    values, indices = run(matmul_topk, **exact_problem(0, 30, 16), k=4)
    assert (values.shape, values.dtype, indices.shape, indices.dtype) == ((0, 4), np.float32, (0, 4), np.int64)


@pytest.mark.parametrize(
    ("error", "change", "message"),
    [
        (ValueError, {"k": 0}, "k is 0; it must be from 1 to 256"),
        (ValueError, {"k": -1}, "k is -1"),
        (ValueError, {"k": 257}, "k is 257.*sort the result of fp8mm.matmul"),
        (ValueError, {"k": 2**70}, "it must be from 1 to 256"),
        (ValueError, {"k": 7}, r"k is 7, but b has shape \(8, 6\)"),
        (TypeError, {"k": 2.0}, "k is a float; it must be an integer"),
        (TypeError, {"k": True}, "k is a bool"),
        (TypeError, {"k": None}, "k is a NoneType"),
        (ValueError, {"b": np.zeros(8, E4M3), "k": 1}, r"b has shape \(8,\); it must be \[..., K, N\]"),
        (ValueError, {"b": np.zeros((9, 6), E4M3)}, "K must agree"),
        (ValueError, {"bias": np.zeros(2, np.float32)}, r"bias has shape \(2,\)"),
        (ValueError, {"accumulation": "exact"}, "accumulation is 'exact'"),
        (TypeError, {"scale_b": None}, "scale_b is None"),
        (TypeError, {"activation": "relu"}, "activation"),
    ],
)
def test_refusal(run, error, change, message):
    with pytest.raises(error, match=message):
        run(matmul_topk, **exact_problem(4, 6, 8) | {"k": 2} | change)


def test_k_is_any_integer_but_not_a_scale():
    a, b, scale_a, scale_b, _ = exact_problem(4, 6, 8).values()
    assert matmul_topk(a, b, np.int8(2), scale_a, scale_b)[0].shape == (4, 2)
    with pytest.raises(TypeError, match="It comes after b, and before the scales"):
        matmul_topk(a, b, scale_a, scale_b, 2)


def test_the_cpu_never_holds_all_the_scores():
    problem = exact_problem(500, 40_000, 16)
    tracemalloc.start()
    matmul_topk(**problem, k=10, device="cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500 * 40_000 * 4 / 8


def on_gpu(operation, **arguments):
    return operation(**arguments, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(1, 300_000, 128), (17, 100_003, 256), (64, 300_000, 64), (700, 20_000, 144), (20_000, 600, 128)], ids=str
)
def test_large_searches(rng, shape):
    assert_selects(on_gpu, (1, 10, 100, 256), **random_problem(rng, *shape))
    assert_selects(on_gpu, (1, 40), **exact_problem(*shape))


@pytest.mark.gpu
def test_many_queries_against_many_vectors(rng):
    problem, sample = exact_problem(20_000, 20_000, 64), rng.choice(20_000, 300)
    scores = on_gpu(matmul, **problem | {name: problem[name][sample] for name in ("a", "scale_a")})
    for k in 1, 10, 128:
        assert_same([each[sample] for each in on_gpu(matmul_topk, **problem, k=k)], sorted_start(scores, k))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1, 128])
def test_a_large_search_with_block_scales(rng, width):
    problem = random_block_problem(rng, (130,), 30_000, 384, width=width)
    assert_selects(on_gpu, (1, 50), **problem, accumulation="invariant")


@pytest.mark.gpu
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("m", "n"), [(1, 300_000), (150, 30_000)])
def test_no_order_changes_the_answer_of_a_large_search(rng, m, n, order):
    assert_selects(on_gpu, (1, 10, 256), **scoring(ORDERS[order](n, rng), m))
