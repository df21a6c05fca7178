"""fp8mm.reference.matmul against what Hopper GPUs computed, and against its own description."""

import math
from fractions import Fraction
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import record_special_values as recorder
from support.products import BFLOAT16, E4M3, E5M2, FLOAT8
from support.stand_in import with_stand_in

import fp8mm
from fp8mm import reference

NAN_BITS = 0x7FFFFFFF

# cuBLASLt's float32 `a @ w.T` on an H200. A case's name ends in a's format; w is e4m3.
GOLDEN = dict(np.load(Path(__file__).parents[1] / "hopper_golden.npz"))
GOLDEN_CASES = sorted(name.removesuffix("_a") for name in GOLDEN if name.endswith("_a"))
SPECIAL_VALUES = Path(__file__).parents[1] / "hopper_special_values.npz"


def golden_operands(case):
    return GOLDEN[f"{case}_a"].view(FLOAT8[case[-4:]]), GOLDEN[f"{case}_w"].view(E4M3).T


def bits(array):
    return array.view(f"u{array.itemsize}")


def described_sum(row, column, promote):
    """One element, by the module's docstring, in exact fractions."""

    def exponent(value, least=-math.inf):
        return max(math.frexp(value)[1] - 1, least)

    def truncate(value, top):
        unit = Fraction(2) ** (top - 13)
        return int(Fraction(value) / unit) * unit

    least_a, least_b = ml_dtypes.finfo(row.dtype).minexp, ml_dtypes.finfo(column.dtype).minexp
    pairs = [(float(x), float(y)) for x, y in zip(row, column, strict=True)]
    total, running = np.float32(0), 0.0
    for start in range(0, len(pairs), 32):
        terms = [(x * y, exponent(x, least_a) + exponent(y, least_b)) for x, y in pairs[start : start + 32] if x * y]
        terms += [(running, exponent(running))] if running else []
        top = max((term_exponent for _, term_exponent in terms), default=0)
        exact = sum(truncate(term, top) for term, _ in terms)
        running = float(truncate(exact, exponent(exact)))
        if promote and start % 128 == 96:
            total, running = total + np.float32(running), 0.0
    return total + np.float32(running)


def mismatches(recording):
    results = [name.split("/", 1) for name in recording if name.count("/") == 3]
    assert results
    found = {}
    for case, variant in results:
        operands, options = recorder.arguments(recording, case, variant)
        if count := np.count_nonzero(bits(reference.matmul(*operands, **options)) != recording[f"{case}/{variant}"]):
            found[f"{case}/{variant}"] = count
    return found


@pytest.mark.parametrize("accumulation", ["accurate", "fast"])
@pytest.mark.parametrize("case", GOLDEN_CASES)
def test_sums_equal_the_recorded_bits(case, accumulation):
    result = reference.matmul(*golden_operands(case), 1.0, 1.0, accumulation=accumulation)
    assert np.array_equal(bits(result), bits(GOLDEN[f"{case}_{accumulation}"]))


def test_invariant_on_the_cpu_gives_the_recorded_bits():
    result = fp8mm.matmul(*golden_operands("k1024_rand_e4m3"), 1.0, 1.0, accumulation="invariant", device="cpu")
    assert np.array_equal(bits(result), bits(GOLDEN["k1024_rand_e4m3_accurate"]))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
def test_epilogue_on_recorded_sums(dtype):
    a, b = golden_operands("k1024_randn_e4m3")
    rng = np.random.default_rng(0)
    scale_a = rng.standard_normal((len(a), 1), np.float32) / 1000
    scale_b, bias = rng.standard_normal((2, b.shape[1]), np.float32)
    before = GOLDEN["k1024_randn_e4m3_accurate"] * scale_b * scale_a + bias
    result = reference.matmul(a, b, scale_a, scale_b, bias=bias, activation="relu", out_dtype=dtype)
    assert np.array_equal(bits(result), bits(np.where(before < 0, np.float32(0), before).astype(dtype)))


@pytest.mark.parametrize("accumulation", ["accurate", "fast"])
@pytest.mark.parametrize("formats", [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E5M2)])
@pytest.mark.parametrize("k", [1, 31, 129, 300])
def test_ragged_sizes_follow_the_description(k, formats, accumulation):
    rng = np.random.default_rng(k)
    a, w = (recorder.operand(rng, "codes", k, dtype).view(dtype) for dtype in formats)
    a, b = a[1::-1], np.concatenate([w, w[:11, ::-1]]).T.copy()
    expected = [[described_sum(row, column, accumulation == "accurate") for column in b.T] for row in a]
    result = reference.matmul(a, b, 1.0, 1.0, accumulation=accumulation)
    assert np.array_equal(bits(result), bits(np.array(expected, np.float32)))


def test_batches_and_leading_dimensions_are_matmuls():
    a, b = golden_operands("k1024_rand_e4m3")
    expected = GOLDEN["k1024_rand_e4m3_fast"]
    for right in (b, np.stack([b, b])):
        result = reference.matmul(a.reshape(2, -1, 1024), right, 1.0, 1.0, accumulation="fast")
        assert np.array_equal(result, expected.reshape(2, -1, b.shape[1]))


def test_bad_arguments_are_refused_as_by_matmul():
    a, b = golden_operands("k32_rand_e4m3")
    with pytest.raises(ValueError, match="scale_b has shape"):
        reference.matmul(a, b, 1.0, np.ones((b.shape[1], 1), np.float32))


@with_stand_in()
def test_gpu_arrays_are_refused():
    a, b = map(fp8mm.to_device, golden_operands("k32_rand_e4m3"))
    with pytest.raises(ValueError, match="a is on cuda:0, but the reference runs on the CPU"):
        reference.matmul(a, b, 1.0, 1.0)


@pytest.mark.parametrize("accumulation", ["accurate", "fast"])
@pytest.mark.parametrize("place", [1, 40, 200])
@pytest.mark.parametrize(
    ("first", "later", "factor", "expected"),
    [
        (np.inf, 1, 1, 0x7F800000),
        (1, np.inf, -1, 0xFF800000),
        (np.inf, -np.inf, 1, NAN_BITS),
        (1, np.inf, 0, NAN_BITS),
        (-np.nan, 1, 1, NAN_BITS),
    ],
)
def test_nan_and_infinities_follow_ieee(first, later, factor, expected, place, accumulation):
    a, b = np.ones((2, 300), E5M2), np.ones((300, 1), E4M3)
    a[0, 0], a[0, place], b[place] = first, later, factor
    result = reference.matmul(a, b, 1.0, 1.0, accumulation=accumulation)
    assert bits(result)[0, 0] == expected
    assert result[1, 0] == 299 + factor


def test_special_values_equal_the_recorded_bits():
    assert mismatches(dict(np.load(SPECIAL_VALUES))) == {}


def test_a_changed_bit_in_a_recording_is_noticed():
    recording = recorder.record("cpu", large_side=recorder.ROWS)
    name = "special_k32_e5m2_e5m2/invariant/bfloat16/relu"
    recording[name][3, 5] ^= 1
    assert mismatches(recording) == {name: 1}
