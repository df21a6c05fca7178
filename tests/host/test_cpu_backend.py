"""The CPU backend: its tiling, rounding and memory."""

import math
import signal
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from support.experts import EXACT, by_linear, random_layer
from support.products import BFLOAT16, E4M3, E5M2, assert_equal

import fp8mm
from fp8mm import _cpu
from fp8mm._cpu import experts
from fp8mm._cpu.quantization import quantize_static


def multiply(a, b, scale_a=1.0, scale_b=1.0, bias=None, *, dtype=np.float32, activation=None, accumulation="accurate"):
    out = np.full((a.shape[0], b.shape[1]), 77, dtype)
    options = {"bias": bias, "activation": activation, "accumulation": accumulation}
    return fp8mm.matmul(a, b, scale_a, scale_b, out=out, device="cpu", **options)


def integers(rng, *shape, dtype=E4M3):
    return rng.integers(-3, 4, shape).astype(np.float32).astype(dtype)


def saturating_codes(x, multiplier, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    with np.errstate(all="ignore"):
        x = x.astype(np.float32)
        codes = np.clip(x * multiplier, -largest, largest).astype(dtype).view(np.uint8)
    return np.where(np.isfinite(x), codes, 0x7F)


@pytest.mark.parametrize("accumulation", ["accurate", "invariant"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (2049, 3, 5), (3, 2051, 9), (2, 131, 4099), (17, 5, 8200), (0, 3, 2)])
def test_epilogue_steps_are_rounded_separately_across_tiles(shape, accumulation):
    m, n, k = shape
    rng = np.random.default_rng(0)
    a, b = integers(rng, m, k), integers(rng, k, n, dtype=E5M2)
    scale_a, scale_b, bias = rng.normal(size=m), rng.normal(size=n).astype(BFLOAT16), rng.normal(size=n)
    sums = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.float32)
    expected = sums * scale_b.astype(np.float32) * scale_a.astype(np.float32)[:, None] + bias.astype(np.float32)
    for dtype in (np.float32, np.float16, BFLOAT16):
        result = multiply(a, b, scale_a, scale_b, bias, dtype=dtype, accumulation=accumulation)
        assert result.tobytes() == expected.astype(dtype).tobytes()


@pytest.mark.parametrize("m", [1, 40])
def test_strides_do_not_change_the_bits(m):
    rng = np.random.default_rng(1)
    a, b = (np.exp(2 * rng.normal(size=shape)).astype(E5M2) for shape in ((m, 1003), (1003, 70)))
    expected = multiply(a, b)
    for relayout in (np.asfortranarray, lambda x: x[::-1, ::-1].copy()[::-1, ::-1], lambda x: x.repeat(2, 1)[:, ::2]):
        assert multiply(relayout(a), relayout(b)).tobytes() == expected.tobytes()


def test_empty_sum_is_not_scaled():
    a, b = np.empty((2, 0), E4M3), np.empty((0, 3), E4M3)
    assert multiply(a, b, -np.inf, np.nan).tobytes() == bytes(24)
    assert multiply(a, b, np.nan, np.nan, np.array([-1.0, 0, 2]), activation="relu").tolist() == [[0, 0, 2]] * 2


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("relu", lambda x: max(x, 0)),
        ("gelu", lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2),
        ("gelu_tanh", lambda x: x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2),
        ("silu", lambda x: x * (1 + math.tanh(x / 2)) / 2),
    ],
)
def test_activations(activation, function):
    x = np.array([*np.linspace(-12, 12, 97), -3e38, 3e38, np.inf, np.nan], np.float32)
    result = multiply(np.ones((1, 1), E4M3), np.ones((1, len(x)), E4M3), scale_b=x, activation=activation)[0]
    np.testing.assert_allclose(result[:-1], [function(float(value)) for value in x[:-1]], rtol=1e-5, atol=1e-12)
    assert result.view(np.uint32)[-1] == 0x7FFFFFFF


def test_groups_may_be_empty_and_leave_zero_rows():
    rng = np.random.default_rng(2)
    a, b, scale_b, bias = integers(rng, 9, 6), integers(rng, 3, 6, 4), rng.normal(size=(3, 4)), rng.normal(size=(3, 4))
    scale_a, out = rng.normal(size=9), np.full((9, 4), np.nan, np.float32)
    offsets = np.array([2, 2, 7], np.int32)
    fp8mm.grouped_matmul(a, b, scale_a, scale_b, offsets, bias=bias, out=out, device="cpu")
    for group, rows in ((0, slice(0, 2)), (2, slice(2, 7))):
        assert np.array_equal(out[rows], multiply(a[rows], b[group], scale_a[rows], scale_b[group], bias[group]))
    assert not out[7:].any()


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("source", [BFLOAT16, np.float16])
@pytest.mark.parametrize("input_scale", [1.0, 0.37, -3e-3])
def test_every_16_bit_value_is_encoded_as_ml_dtypes_does(dtype, source, input_scale):
    x = np.arange(1 << 16, dtype=np.uint16).view(source)
    data = np.empty(x.shape, dtype)
    quantize_static(x, data, input_scale)
    assert np.array_equal(data.view(np.uint8), saturating_codes(x, np.float32(1) / np.float32(input_scale), dtype))


@pytest.mark.parametrize("amax_limit", [np.inf, 1.5])
@pytest.mark.parametrize("per_tensor", [False, True])
@pytest.mark.parametrize("shape", [(7,), (2, 300_001), (3, 700, 400), (4, 0), (0, 4)])
def test_quantize_and_dequantize_across_tiles(shape, per_tensor, amax_limit):
    x = np.random.default_rng(3).normal(size=shape[::-1]).T
    x[..., 1:2], x[..., 3:4] = np.nan, -np.inf
    if x.ndim > 1:
        x[:1] *= 1e-37
    magnitudes = np.where(np.isfinite(x), abs(x), 0).astype(np.float32)
    amax = magnitudes.max(axis=None if per_tensor else -1, initial=0)
    amax = np.maximum(np.minimum(amax, np.float32(amax_limit)), np.float32(448 * 2**-126))
    data, scale = np.empty(shape, E4M3), np.full(amax.shape, np.nan, np.float32)
    _cpu.quantize(x, data, scale, amax_limit=amax_limit)
    assert np.array_equal(scale, amax / np.float32(448))
    assert np.array_equal(data.view(np.uint8), saturating_codes(x, (np.float32(448) / amax)[..., None], E4M3))

    out = np.empty(shape, np.float16)
    _cpu.dequantize(data, np.broadcast_to(scale[..., None], shape), out)
    np.testing.assert_array_equal(out, (data.astype(np.float32) * scale[..., None]).astype(np.float16))


def peak_bytes_of(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape", [(1, 1, 1 << 26), (1, 1 << 13, 1 << 13)])
def test_operands_are_never_decoded_whole(shape):
    m, n, k = shape
    a, b = np.broadcast_to(E4M3(1), (m, k)), np.broadcast_to(E4M3(1), (k, n))
    out = np.empty((m, n), np.float32)
    assert peak_bytes_of(lambda: fp8mm.matmul(a, b, 1, 1, out=out, device="cpu")) < b.size
    assert (out == k).all()


@pytest.mark.parametrize(("rows", "n", "k"), [(8192, 1, 1024), (8192, 512, 1), (64, 1, 1 << 20)])
@pytest.mark.parametrize("quantizes", [False, True], ids=["matmul", "linear"])
def test_uneven_rows_are_never_copied_or_quantized_whole(quantizes, rows, n, k):
    values = np.arange(1, 5).astype(np.float32 if quantizes else E4M3)
    a, weight = np.broadcast_to(values[:, None, None], (4, rows, k)), np.broadcast_to(E4M3(1), (n, k))
    out = np.empty((rows, 4, n), np.float32).swapaxes(0, 1)
    if quantizes:
        peak = peak_bytes_of(lambda: fp8mm.linear(a, weight, 1, input_scale=1, out=out, device="cpu"))
    else:
        peak = peak_bytes_of(lambda: fp8mm.matmul(a, weight.T, 1, 1, out=out, device="cpu"))
    assert peak < max(a.size, out.nbytes) * 0.6
    assert (out == k * np.arange(1, 5)[:, None, None]).all()


def test_a_signal_interrupts_the_emulated_sums_part_way():
    from fp8mm._cpu import formats, tensor_core

    def interrupt(*_):
        raise KeyboardInterrupt

    codes = np.broadcast_to(np.uint8(0x38), (2048, 8192))
    e4m3, sums = formats.format_of(np.dtype(E4M3)), np.zeros((2048, 2048), np.float32)
    previous = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            tensor_core.accumulate(codes, e4m3, codes, e4m3, sums, True)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert sums[:, 0].all() and not sums[:, 1024:].any()


@pytest.mark.parametrize("shape", [(0, 2**23, 2**18), (2**23, 0, 2**18), (2**23, 2**18, 0)], ids=str)
def test_an_empty_array_with_long_axes_takes_no_memory(shape):
    codes, x = np.empty(shape, E4M3), np.empty(shape, np.float32)
    fp8mm.dequantize(codes[:1, :1, :1], 1, device="cpu")  # This imports the backend.
    tracemalloc.start()
    try:
        assert fp8mm.dequantize(codes, 1, device="cpu").shape == shape
        assert fp8mm.quantize(x, axis=shape.index(0) - 1, device="cpu").shape == shape
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_float64_beyond_float32_counts_as_infinite_and_spoils_only_its_own_row():
    x = np.array([[1e39, 3.5], [3e38, 0], [1e-50, 3.5]])
    np.testing.assert_allclose(fp8mm.quantize(x, device="cpu").dequantize(), [[np.nan, 3.5], [3e38, 0], [0, 3.5]], 1e-6)
    np.testing.assert_allclose(fp8mm.matmul(x, np.array([0.5, 0.5]), device="cpu"), [np.nan, 1.5e38, 1.75], 1e-6)


@pytest.mark.parametrize("input_scale", [None, 0.01])
def test_rows_are_never_normalized_whole(input_scale):
    x, weight = np.broadcast_to(np.float32(2), (512, 30_000)), np.broadcast_to(E4M3(1), (8, 30_000))
    options = {"rms_weight": x[0], "input_scale": input_scale, "device": "cpu"}
    assert peak_bytes_of(lambda: fp8mm.linear(x, weight, 1, **options)) < 2 * x.size


def test_a_mixture_of_experts_takes_its_tokens_in_batches(monkeypatch):
    monkeypatch.setattr(experts, "BATCH_VALUES", 1 << 14)
    layer = random_layer(np.random.default_rng(0), (3, 1500), top=4, width=128, inner=16, dtype=np.float32)
    expected, x = by_linear(**layer, residual=layer["x"]), layer["x"]
    assert peak_bytes_of(lambda: fp8mm.moe(**layer, residual=x, out=x, **EXACT, device="cpu")) < x.nbytes
    assert_equal(x, expected)
