import itertools
import math

import numpy as np
import pytest
from support.dlpack import allocation_of
from support.layouts import GUARD_BYTE, LAYOUTS, aligned_slice, guarded
from support.products import (
    BFLOAT16,
    E4M3,
    E5M2,
    assert_equal,
    assert_within_bound,
    exact_problem,
    integers,
    powers_of_two,
    product,
    quantized,
    wide,
)

from fp8mm import explain, matmul

ACCUMULATIONS = ["accurate", "fast", "invariant"]
OUTPUT_TYPES = [BFLOAT16, np.float16, np.float32]
SIZES = [0, 1, 2, 3, 5, 9]


def normal_problem(rng, m, n, k):
    a, scale_a = quantized(rng.standard_normal((m, k)))
    w, scale_w = quantized(rng.standard_normal((n, k)))
    return {"a": a, "b": w.T, "scale_a": scale_a, "scale_b": scale_w.T}


@pytest.mark.parametrize("k", SIZES)
def test_tiny_sizes(run, k):
    for m, n in itertools.product(SIZES, SIZES):
        problem = exact_problem(m, n, k)
        assert_equal(run(matmul, **problem), product(**problem))


@pytest.mark.parametrize(
    "shape",
    [(1, 3420, 1280), (32, 1280, 6840), (33, 255, 513), (16, 100, 200), (3, 4, 5), (257, 264, 384), (8352, 24, 48)],
    ids=str,
)
def test_awkward_shapes_are_exact(run, shape):
    problem = exact_problem(*shape)
    assert_equal(run(matmul, **problem), product(**problem))


@pytest.mark.parametrize("m", [17, 300])
@pytest.mark.parametrize("accumulation", ACCUMULATIONS)
def test_every_pairing_and_output_type(run, m, accumulation):
    for formats, dtype in itertools.product(itertools.product([E4M3, E5M2], repeat=2), OUTPUT_TYPES):
        problem = exact_problem(m, 72, 272, formats=formats)
        assert_equal(run(matmul, **problem, out_dtype=dtype, accumulation=accumulation), product(**problem), dtype)


@pytest.mark.parametrize("shape", [(5, 200, 1000), (200, 136, 520)], ids=str)
@pytest.mark.parametrize("accumulation", ACCUMULATIONS)
def test_random_data_is_within_the_bound(run, rng, shape, accumulation):
    problem = normal_problem(rng, *shape) | {"bias": rng.standard_normal(shape[1], np.float32)}
    promoted = run(explain, **problem, accumulation=accumulation).promotes
    assert promoted or accumulation == "fast"
    for dtype in OUTPUT_TYPES:
        result = run(matmul, **problem, out_dtype=dtype, accumulation=accumulation)
        assert_within_bound(result, **problem, promoted=promoted)


def test_the_bound_notices_one_lost_block_of_k(rng):
    problem = normal_problem(rng, 4, 4, 1000)
    short = product(**problem | {"a": problem["a"][:, 32:], "b": problem["b"][32:]})
    with pytest.raises(AssertionError, match="outside the bound"):
        assert_within_bound(short.astype(np.float32), **problem)


@pytest.mark.parametrize("m", [8, 260])
def test_long_positive_sums_stay_accurate(run, rng, m):
    a, b = rng.random((m, 4096), np.float32).astype(E4M3), rng.random((64, 4096), np.float32).astype(E4M3).T
    expected = product(a, b, 1, 1)
    assert np.linalg.norm(run(matmul, a, b, 1, 1) - expected) < 1e-3 * np.linalg.norm(expected)


def test_invariant_rows_do_not_depend_on_their_batch(run, rng):
    problem = normal_problem(rng, 512, 48, 1024)
    batch = run(matmul, **problem, accumulation="invariant")
    alone = run(matmul, **problem | {name: problem[name][:1] for name in ("a", "scale_a")}, accumulation="invariant")
    assert alone.tobytes() == batch[:1].tobytes()
    assert batch.tobytes() == matmul(**problem, accumulation="invariant", device="cpu").tobytes()


def test_repeated_calls_give_the_same_bits(run, rng):
    problem = normal_problem(rng, 16, 128, 4096)
    assert len({run(matmul, **problem).tobytes() for _ in range(3)}) == 1


def test_each_step_after_the_sum_rounds_to_float32(run, rng):
    problem = exact_problem(40, 56, 64)
    sums = product(problem["a"], problem["b"], 1, 1).astype(np.float32)
    factors = {name: rng.standard_normal(problem[name].shape, np.float32) for name in ("scale_a", "scale_b", "bias")}
    assert_equal(run(matmul, **problem | factors), sums * factors["scale_b"] * factors["scale_a"] + factors["bias"])


def test_scales_are_not_applied_to_an_empty_sum(run):
    problem = exact_problem(3, 5, 0) | {"scale_a": math.nan, "scale_b": math.inf}
    assert_equal(run(matmul, **problem), np.tile(problem["bias"], (3, 1)))
    assert_equal(run(matmul, **problem | {"bias": None}), np.zeros((3, 5)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(7, 40, 48), (150, 37, 131)], ids=str)
def test_every_layout_of_every_input(run, layout, shape):
    problem = exact_problem(*shape)
    expected = product(**problem)
    for names in ["a"], ["b"], ["scale_a", "scale_b", "bias"], list(problem):
        assert_equal(run(matmul, **problem | {name: layout(problem[name]) for name in names}), expected)


def test_broadcast_and_read_only_inputs(run):
    problem = exact_problem(20, 24, 48)
    for name, value in problem.items():
        for axis in range(value.ndim):
            changed = problem | {name: np.broadcast_to(value.take([0], axis), value.shape)}
            assert_equal(run(matmul, **changed), product(**changed))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(5, 44, 32), (140, 100, 32), (140, 64, 32)], ids=str)
def test_out_is_filled_and_nothing_around_it(run, layout, shape):
    problem = exact_problem(*shape)
    for dtype in BFLOAT16, np.float32:
        out = layout(guarded(shape[:2], dtype))
        assert run(matmul, **problem, out=out) is out
        assert_equal(out, product(**problem), dtype)
        out[...] = guarded(out.shape, dtype)
        assert (allocation_of(out) == GUARD_BYTE).all()


def test_out_may_lie_between_the_rows_of_an_input(run):
    problem = exact_problem(6, 8, 16)
    both = np.zeros((6, 9), np.float32)
    both[:, 8:] = problem["scale_a"]
    run(matmul, **problem | {"scale_a": both[:, 8:]}, out=both[:, :8])
    assert_equal(both, np.hstack([product(**problem), problem["scale_a"]]))


@pytest.mark.parametrize("rows", [(), (1, 5), (2, 3), (2, 1, 3, 2), (2, 0), (3, 50)], ids=str)
def test_leading_dimensions_are_kept(run, rng, rows):
    problem = exact_problem(1, 24, 32) | {"a": integers(rng, (*rows, 32)), "scale_a": powers_of_two(rng, (*rows, 1))}
    expected = product(**problem | {"scale_b": problem["scale_b"][0]})
    assert_equal(run(matmul, **problem), expected)
    assert_equal(run(matmul, **problem | {"scale_a": problem["scale_a"][..., 0]}), expected)
    for layout in LAYOUTS:
        moved = {name: layout(problem[name]) for name in ("a", "scale_a")}
        assert_equal(run(matmul, **problem | moved, out=layout(guarded(expected.shape, np.float32))), expected)


@pytest.mark.parametrize("dtype", OUTPUT_TYPES)
def test_every_form_of_scale_and_bias(run, rng, dtype):
    problem = exact_problem(9, 20, 32)
    scalars = [-0.5, 2, np.float32(4), *(np.full(shape, 0.25, dtype) for shape in [(), (1,), (1, 1)])]
    rows, columns = powers_of_two(rng, (9, 1), dtype), powers_of_two(rng, (1, 20), dtype)
    bias = problem["bias"].astype(dtype)
    for scale_a, scale_b in itertools.product([*scalars, rows, rows[:, 0]], [*scalars, columns, columns[0]]):
        expected = product(problem["a"], problem["b"], np.reshape(scale_a, (-1, 1)), scale_b, bias)
        assert_equal(run(matmul, problem["a"], problem["b"], scale_a, scale_b, bias=bias[None]), expected)


def test_uint8_operands_hold_what_format_says(run):
    problem = exact_problem(4, 16, 32, formats=(E5M2, E4M3))
    codes = {name: problem[name].view(np.uint8) for name in "ab"}
    expected = product(**problem)
    assert_equal(run(matmul, **problem | codes, format=("e5m2", "e4m3")), expected)
    assert_equal(run(matmul, **problem | {"a": codes["a"]}, format="e5m2"), expected)
    assert_equal(run(matmul, **problem | {"b": codes["b"]}, format="e4m3"), expected)


ACTIVATIONS = {
    "relu": lambda y: np.maximum(y, 0),
    "gelu": lambda y: y / 2 * (1 + np.vectorize(math.erf)(y / math.sqrt(2))),
    "gelu_tanh": lambda y: y / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))),
    "silu": lambda y: y / (1 + np.exp(-y)),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("m", [4, 200])
def test_activations_follow_the_bias_and_pass_nan_on(run, activation, m):
    problem = exact_problem(m, 40, 32)
    problem["scale_b"] /= 16
    problem["a"][1, 3] = np.nan
    with np.errstate(invalid="ignore"):
        expected = ACTIVATIONS[activation](product(**problem))
    result = run(matmul, **problem, activation=activation)
    assert np.isnan(result[1]).all()
    np.testing.assert_allclose(wide(result), expected, rtol=1e-5, atol=1e-5)


def test_explain_prints_and_writes_nothing(run):
    out = aligned_slice(guarded((4, 8), np.float32))
    run(explain, **exact_problem(4, 8, 16), out=out)
    assert (allocation_of(out) == GUARD_BYTE).all()
    plan = run(explain, **exact_problem(4, 8, 16))
    assert plan.device.startswith(plan.backend)
    assert str(plan).startswith(f"{plan.kernel} on {plan.device}")
