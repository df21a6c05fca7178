"""Groups that cut K or N. Each group's result is that of a product of its own."""

import itertools

import numpy as np
import pytest
from support.dlpack import allocation_of
from support.layouts import GUARD_BYTE, LAYOUTS, guarded, interior, stepped
from support.products import BFLOAT16, E5M2, assert_equal, integers, powers_of_two, product, wide

import fp8mm
from fp8mm import grouped_matmul, reference

CUTS = {
    "one group": (9, [9]),
    "single elements": (3, [1, 2, 3]),
    "empty groups": (40, [0, 5, 5, 5, 40, 40]),
    "some left over": (300, [3, 20]),
    "all left over": (5, [0, 0]),
    "nothing to cut": (0, [0, 0]),
    "whole blocks": (512, [128, 384, 512]),
    "ragged blocks": (1500, [129, 130, 400, 655, 1499]),
    "many groups": (600, np.sort(np.random.default_rng(0).integers(0, 600, 300))),
}


def parts(offsets):
    return enumerate(itertools.starmap(slice, itertools.pairwise([0, *offsets])))


def along_k(rng, extent, ends, m=19, n=24):
    groups = len(ends)
    return {
        "a": integers(rng, (m, extent)),
        "b": integers(rng, (n, extent)).T,
        "scale_a": powers_of_two(rng, (groups, m)),
        "scale_b": powers_of_two(rng, (groups, n)),
        "bias": integers(rng, (groups, n), np.float32),
        "offsets": np.array(ends, np.int32),
    }


def product_along_k(a, b, scale_a, scale_b, bias, offsets):
    return np.stack([product(a[:, k], b[k], scale_a[g, :, None], scale_b[g], bias[g]) for g, k in parts(offsets)])


def along_n(rng, extent, ends, m=19, k=144):
    groups = len(ends)
    return {
        "a": integers(rng, (groups, m, k)),
        "b": integers(rng, (extent, k)).T,
        "scale_a": powers_of_two(rng, (groups, m)),
        "scale_b": powers_of_two(rng, extent),
        "bias": integers(rng, extent, np.float32),
        "offsets": np.array(ends, np.int32),
    }


def product_along_n(a, b, scale_a, scale_b, bias, offsets):
    result = np.zeros((a.shape[1], b.shape[1]))
    for group, n in parts(offsets):
        result[:, n] = product(a[group], b[:, n], scale_a[group, :, None], scale_b[n], bias[n])
    return result


both_axes = pytest.mark.parametrize(
    ("problem_of", "product_of"), [(along_k, product_along_k), (along_n, product_along_n)], ids=["K", "N"]
)


@both_axes
@pytest.mark.parametrize("accumulation", ["accurate", "fast", "invariant"])
@pytest.mark.parametrize("cut", CUTS)
def test_groups_of_any_sizes(run, rng, problem_of, product_of, cut, accumulation):
    problem = problem_of(rng, *CUTS[cut])
    expected = product_of(**problem)
    out = guarded(expected.shape, BFLOAT16)
    run(grouped_matmul, **problem, out=out, accumulation=accumulation)
    assert_equal(out, expected, BFLOAT16)


@both_axes
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(run, rng, problem_of, product_of, layout):
    problem = problem_of(rng, 200, [7, 7, 150, 197])
    expected = product_of(**problem)
    moved = {name: layout(value) for name, value in problem.items()}
    assert_equal(run(grouped_matmul, **moved, out=layout(guarded(expected.shape, np.float32))), expected)


@both_axes
def test_an_activation_a_residual_and_int64_offsets(run, rng, problem_of, product_of):
    problem = problem_of(rng, 200, [7, 7, 150, 197])
    expected = np.maximum(product_of(**problem), 0)
    residual = integers(rng, expected.shape, np.float16)
    problem |= {"offsets": stepped(problem["offsets"].astype(np.int64)), "a": problem["a"].astype(E5M2)}
    assert_equal(run(grouped_matmul, **problem, activation="relu", residual=residual), expected + wide(residual))


@both_axes
@pytest.mark.parametrize("ends", [[5, 3, 8], [2, 4, 2**31 - 1], [-7, 4, 8]], ids=str)
def test_bad_offsets_are_refused_on_the_host_and_clamped_on_the_device(run, rng, problem_of, product_of, ends, request):
    problem = {name: interior(value) for name, value in problem_of(rng, 8, ends).items()}
    expected = product_of(**problem | {"offsets": np.maximum.accumulate(np.clip(ends, 0, 8))})
    out = interior(guarded(expected.shape, np.float32))
    if request.node.callspec.id.startswith("gpu"):
        assert_equal(run(grouped_matmul, **problem, out=out), expected)
        out[...] = guarded(out.shape, out.dtype)
    else:
        with pytest.raises(ValueError, match=r"offsets\[\d\] is .* from \d to 8.* cumulative sum"):
            run(grouped_matmul, **problem, out=out)
    assert (allocation_of(out) == GUARD_BYTE).all()


@pytest.mark.parametrize("half", [16, 13])
def test_groups_along_k_can_be_gated(run, rng, half):
    problem = along_k(rng, 200, [7, 7, 150], n=2 * half)
    gate, up = np.split(product_along_k(**problem), 2, axis=-1)
    assert_equal(run(grouped_matmul, **problem, gated=True), gate * up)


def test_every_form_of_scale_and_bias_along_k(run, rng):
    problem = along_k(rng, 40, [7, 20, 40], m=3, n=3)
    for name, axis in ("scale_a", 2), ("scale_b", 1), ("bias", 1):
        each = problem[name]
        assert_equal(run(grouped_matmul, **problem | {name: np.expand_dims(each, axis)}), product_along_k(**problem))
        expected = product_along_k(**problem | {name: each[[1, 1, 1]]})
        for shared in each[1], np.expand_dims(each[1], axis - 1):
            assert_equal(run(grouped_matmul, **problem | {name: shared}), expected)
    for name in "scale_a", "scale_b":
        each = np.array([[1], [2], [4]], np.float32)
        for scale, meant in (0.5, np.full((3, 3), 0.5)), (each[..., None], each.repeat(3, 1)):
            assert_equal(run(grouped_matmul, **problem | {name: scale}), product_along_k(**problem | {name: meant}))


def test_an_empty_group_along_k_is_zero_whatever_its_scales_hold(run, rng):
    problem = along_k(rng, 40, [7, 7, 40])
    expected = product_along_k(**problem)
    problem["scale_a"][1], problem["scale_b"][1] = np.nan, np.inf
    assert_equal(run(grouped_matmul, **problem), expected)


@pytest.mark.parametrize("as_floats", [False, True])
def test_nan_stays_in_its_group_along_k(run, rng, as_floats):
    a, b = (np.ones(shape, BFLOAT16 if as_floats else E5M2) for shape in ((5, 300), (300, 7)))
    a[:, 21], b[21], a[:, 290:], b[290:] = np.nan, np.inf, np.nan, np.nan
    scales = () if as_floats else (1.0, 1.0)
    result = run(grouped_matmul, a, b, *scales, offsets=np.array([21, 22, 290]), out_dtype="bfloat16")
    assert_equal(result, np.broadcast_to(np.array([21, np.nan, 268])[:, None, None], (3, 5, 7)), BFLOAT16)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_floats_along_k_have_the_bits_of_each_group_s_own_product(run, rng, layout, dtype):
    offsets = np.array([1, 1, 140, 396, 450], np.int32)
    # Each group has a magnitude of its own, so a scale that they shared would change the codes.
    sizes = 3.0 ** np.searchsorted(offsets, np.arange(460), "right")[:, None]
    dy, x = (layout((rng.normal(size=(460, width)) * sizes).astype(dtype)) for width in (136, 21))
    options = {"accumulation": "invariant", "out_dtype": "float32"}
    expected = np.stack([reference.matmul(dy[k].T, x[k], **options) for _, k in parts(offsets)])
    assert_equal(run(grouped_matmul, dy.T, x, offsets=offsets, **options), expected)


def test_a_quantized_operand_serves_all_groups_along_k(run, rng):
    a, b = fp8mm.quantize(rng.normal(size=(3, 300)), device="cpu"), rng.normal(size=(300, 9)).astype(np.float32)
    offsets = np.array([100, 101, 300], np.int32)
    expected = np.stack([reference.matmul(a.data[:, k], b[k], a.scale) for _, k in parts(offsets)])
    assert_equal(run(grouped_matmul, a, b, offsets=offsets, accumulation="invariant"), expected)
    assert_equal(reference.grouped_matmul(a, b, offsets=offsets), expected)


@pytest.mark.parametrize("block", ["floats", None, (1, 128), (128, 128)], ids=str)
def test_groups_along_n_have_the_bits_of_each_group_s_whole_product(run, rng, block):
    a, weight = rng.normal(size=(4, 9, 272)).astype(np.float32), rng.normal(size=(300, 272)).astype(np.float32)
    b = weight.T if block == "floats" else fp8mm.quantize(weight, block=block, device="cpu").T
    offsets, expected = np.array([5, 5, 133, 290], np.int32), np.zeros((9, 300))
    for group, n in parts(offsets):
        expected[:, n] = reference.matmul(a[group], b)[:, n]
    assert_equal(run(grouped_matmul, a, b, offsets=offsets, accumulation="invariant"), expected)


def test_refusals(rng):
    k_problem, n_problem = along_k(rng, 300, [7, 20, 40]), along_n(rng, 40, [7, 20, 40])
    blocks = {"a": fp8mm.quantize(np.ones((19, 300)), block=(1, 128), device="cpu"), "scale_a": None}
    for problem, message in (
        (k_problem | {"offsets": np.zeros(0, np.int32)}, r"offsets has shape \(0,\); it must be \[G\]"),
        (k_problem | {"offsets": np.zeros((1, 3), np.int32)}, r"offsets has shape \(1, 3\); it must be \[G\]"),
        (k_problem | {"offsets": np.zeros(2**16 + 1, np.int32)}, "the number of groups must be at most 65536"),
        (k_problem | {"a": np.broadcast_to(k_problem["a"][0], (2**29, 300))}, "with 3 groups, M must be at most"),
        (k_problem | {"scale_a": np.ones(57)}, r"scale_a has shape \(57,\).*\(3, 19\)"),
        (k_problem | {"scale_b": np.ones((2, 24))}, r"scale_b has shape \(2, 24\).*\(3, 24\)"),
        (k_problem | {"bias": np.ones((2, 24))}, r"bias has shape \(2, 24\).*\(3, 24\)"),
        (k_problem | {"scale_a": np.ones((19, 3)), "scale_b": np.ones((3, 1))}, "groups along K take no block scales"),
        (k_problem | blocks, "groups along K take no block scales"),
        (k_problem | {"out": np.ones((19, 24), np.float32)}, r"result's shape, \(3, 19, 24\)"),
        (n_problem | {"offsets": np.array([7, 20], np.int32)}, r"must be \(3,\). Give the column where"),
        (n_problem | {"gated": True}, "gated is True, but groups along N"),
        (n_problem | {"bias": np.ones((3, 40))}, r"bias has shape \(3, 40\)"),
    ):
        with pytest.raises(ValueError, match=message):
            grouped_matmul(**problem)
