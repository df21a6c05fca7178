import ml_dtypes
import numpy as np
import pytest
from support.products import BFLOAT16, E4M3

from fp8mm import Quantized, dequantize, explain, grouped_matmul, linear, matmul, quantize


def fp8(*shape):
    return np.zeros(shape, E4M3)


def floats(*shape):
    return np.ones(shape, np.float32)


def quantized(*shape):
    return Quantized(fp8(*shape), floats(*shape[:-1], 1))


def claimed(*shape):
    return np.broadcast_to(fp8(1), shape)


SHARED = floats(4, 6)
PRODUCT = {"a": fp8(4, 8), "b": fp8(8, 6), "scale_a": 1, "scale_b": 1}
SQUARE = {"a": fp8(4, 256), "b": fp8(256, 256)}
FLOATS = {"a": floats(4, 8), "b": floats(8, 6), "scale_a": None, "scale_b": None}
BATCH = {"a": fp8(2, 4, 8), "b": fp8(2, 8, 6)}
GOOD_CALLS = {
    matmul: PRODUCT,
    explain: PRODUCT,
    grouped_matmul: PRODUCT | {"b": fp8(2, 8, 6), "offsets": np.array([1, 4], np.int32)},
    linear: {"x": floats(4, 8), "weight": fp8(6, 8), "weight_scale": 1},
    quantize: {"x": floats(4, 8)},
    dequantize: {"data": fp8(4, 8), "scale": 1},
}

TYPE_ERRORS = [
    (matmul, {"a": [[1.0]]}, "a is a list; it must be an array"),
    (matmul, {"b": None}, "b is None"),
    (matmul, {"a": floats(4, 8)}, "a has dtype float32.*fp8mm.quantize"),
    (matmul, {"b": np.zeros((8, 6), np.int8)}, "b has dtype int8"),
    (matmul, {"b": np.zeros((8, 6), ml_dtypes.float8_e4m3fnuz)}, "b has dtype float8_e4m3fnuz.*convert it"),
    (matmul, {"a": np.zeros((4, 8), np.uint8)}, "a has dtype uint8.*format='e4m3'"),
    (matmul, {"format": "e5m2"}, "format is 'e5m2', but a has dtype float8_e4m3fn"),
    (matmul, {"scale_a": None}, "scale_a is None; it must be a number, or an array"),
    (matmul, {"scale_b": None}, "scale_b is None.*b holds FP8 codes"),
    (linear, {"weight_scale": None}, "weight_scale is None.*weight holds FP8 codes"),
    (dequantize, {"scale": None}, "scale is None.*data holds FP8 codes"),
    (matmul, {"a": quantized(4, 8)}, "scale_a is given, but a is a Quantized"),
    (linear, {"weight": quantized(6, 8), "weight_scale": floats(6)}, "weight_scale is given.*later arguments by name"),
    (linear, {"x": quantized(4, 8), "input_scale": 1}, "input_scale is given, but x is a Quantized"),
    (matmul, {"b": (fp8(8, 6), 1.0), "scale_b": None}, r"b is a tuple.*fp8mm.Quantized\(\*b\)"),
    (matmul, FLOATS | {"format": "e5m2"}, "format is 'e5m2', but a holds floats"),
    (matmul, FLOATS | {"b": quantized(6, 8).T, "format": "e5m2"}, "format is 'e5m2', but b has dtype float8_e4m3fn"),
    (matmul, FLOATS | {"b": np.ones((8, 6), np.int32)}, "b has dtype int32.*Cast it to float32"),
    (matmul, {"scale_a": True}, "scale_a is a bool"),
    (matmul, {"scale_b": 1j}, "scale_b is a complex"),
    (matmul, {"scale_b": np.ones(6, np.int32)}, "scale_b has dtype int32.*float32"),
    (matmul, {"bias": 1.0}, "bias is a float"),
    (matmul, {"bias": fp8(6)}, "bias has dtype float8_e4m3fn"),
    (matmul, {"out_dtype": "float64"}, "out_dtype is 'float64'"),
    (matmul, {"out_dtype": []}, r"out_dtype is \[\]"),
    (matmul, {"out": np.zeros((4, 6))}, "out has dtype float64"),
    (matmul, {"out": floats(4, 6), "out_dtype": BFLOAT16}, "but out has dtype float32"),
    (matmul, {"activation": np.tanh}, "activation is <ufunc"),
    (matmul, {"accumulation": None}, "accumulation is None"),
    (matmul, {"gated": "silu"}, "gated is 'silu'; it must be True or False"),
    (matmul, {"residual": fp8(4, 6)}, "residual has dtype float8_e4m3fn"),
    (matmul, {"residual": 1.0}, "residual is a float"),
    (matmul, {"out": np.zeros((4, 6), np.uint8)}, "out has dtype uint8.*out_dtype='e4m3'"),
    (dequantize, {"out_dtype": "e4m3"}, "out_dtype is 'e4m3'"),
    (linear, {"rms_weight": np.ones(8, np.int32)}, "rms_weight has dtype int32"),
    (quantize, {"rms_weight": floats(8), "rms_eps": None}, "rms_eps is a NoneType"),
    (matmul, {"stream": "default"}, "stream is a str"),
    (grouped_matmul, {"offsets": floats(2)}, "offsets has dtype float32; it must be int32 or int64"),
    (grouped_matmul, {"offsets": None}, "offsets is None"),
    (linear, {"x": fp8(4, 8)}, "x has dtype float8_e4m3fn.*fp8mm.matmul"),
    (linear, {"weight": floats(6, 8)}, "weight has dtype float32.*fp8mm.quantize"),
    (quantize, {"x": np.ones(3, np.int32)}, "x has dtype int32"),
    (quantize, {"axis": (0, 1)}, r"axis is \(0, 1\)"),
    (quantize, {"amax_limit": "1"}, "amax_limit is a str"),
    (dequantize, {"data": np.zeros(3, np.uint8)}, "data has dtype uint8"),
]

VALUE_ERRORS = [
    (matmul, {"a": fp8()}, r"a has shape \(\)"),
    (matmul, {"a": fp8(*[1] * 8, 8)}, "a has 9 dimensions; at most 8"),
    (matmul, {"b": fp8()}, r"b has shape \(\)"),
    (matmul, {"b": fp8(7)}, "K must agree, and is 8 and 7"),
    (matmul, {"b": fp8(8), "gated": True}, "N must be even"),
    (matmul, {"b": fp8(8), "out": floats(4, 1)}, r"out has shape \(4, 1\).*\(4,\)"),
    (matmul, {"b": fp8(6, 8)}, "K must agree, and is 8 and 6. Transpose b"),
    (explain, {"b": fp8(7, 6)}, "K must agree"),
    (matmul, {"a": claimed(2**30 + 1, 8)}, "M .* at most 1073741824"),
    (matmul, {"a": claimed(2**20, 2**20, 8)}, "M .* at most 1073741824"),
    (matmul, {"b": claimed(8, 2**31)}, "N must be at most"),
    (matmul, {"a": claimed(4, 2**31), "b": claimed(2**31, 6)}, "K must be at most"),
    (matmul, {"a": claimed(2**17, 1, 8), "b": claimed(2**17, 8, 6)}, "at most 65536"),
    (matmul, {"scale_a": floats(1, 4)}, r"scale_a has shape \(1, 4\).*a scalar, \(4,\) or \(4, 1\)"),
    (matmul, {"a": fp8(2, 2, 8), "scale_a": floats(4, 1)}, r"\(2, 2\) or \(2, 2, 1\)"),
    (matmul, SQUARE | {"scale_b": floats(256, 1)}, r"scale_b has shape \(256, 1\).*pass scale.T too"),
    (matmul, SQUARE | {"scale_b": floats(2, 2)}, "scale_b .* block scale, but a has none"),
    (matmul, SQUARE | {"scale_a": floats(4, 2)}, "scale_a .* block scale"),
    (matmul, {"bias": floats(4)}, r"bias has shape \(4,\).*\(6,\) or \(1, 6\)"),
    (matmul, {"bias": floats(1)}, r"bias has shape \(1,\)"),
    (matmul, BATCH | {"a": fp8(3, 4, 8)}, "must broadcast.*3 is not 2"),
    (matmul, {"a": claimed(2**9, 1, 1, 8), "b": claimed(2**8, 8, 6)}, "matrices in the batch must be at most 65536"),
    (matmul, {"a": claimed(2**20, 8), "b": claimed(2**11, 8, 6)}, "M times the size of the broadcast batch"),
    (matmul, BATCH | {"scale_a": floats(2, 1)}, r"scale_a has shape \(2, 1\)"),
    (matmul, {"scale_a": 10**400}, "scale_a is an integer too large for a float"),
    (matmul, {"out_dtype": "e4m3", "out_scale": -(10**400)}, "out_scale is an integer too large for a float"),
    (linear, {"input_scale": 10**5000}, "input_scale is an integer too large for a float"),
    (dequantize, {"scale": 10**400}, "scale is an integer too large for a float"),
    (quantize, {"amax_limit": 10**400}, "amax_limit is too large for a float. Pass None"),
    (matmul, {"b": quantized(8, 6), "scale_b": None}, "b was quantized along the wrong axis.*axis=-2"),
    (matmul, {"b": quantized(8, 8), "scale_b": None}, "b was quantized along the wrong axis.*transpose it"),
    (matmul, {"a": quantized(8, 8).T, "scale_a": None}, "a was quantized along the wrong axis.*axis=-1"),
    (matmul, BATCH | {"b": quantized(2, 8, 8), "scale_b": None}, "b was quantized along the wrong axis.*is axis 1"),
    (matmul, {"b": Quantized(fp8(8), floats(8)), "scale_b": None}, "b was quantized along the wrong axis.*is axis 0"),
    (linear, {"weight": quantized(8, 6).T, "weight_scale": None}, "weight was quantized along the wrong axis"),
    (linear, {"weight": quantized(8, 8).T, "weight_scale": None}, r"weight was quantized along .* \(1, 8\)"),
    (linear, {"x": quantized(4, 8), "amax_limit": 1}, "amax_limit is given, but x is quantized already"),
    (linear, {"x": quantized(4, 8), "rms_weight": floats(8)}, "rms_weight is given, but x is quantized already"),
    (matmul, BATCH | {"scale_b": floats(6)}, r"scale_b has shape \(6,\).*\(2, 1, 1\), \(2, 6\) or \(2, 1, 6\)"),
    (matmul, BATCH | {"scale_b": floats(2)}, r"scale_b has shape \(2,\)"),
    (matmul, BATCH | {"bias": floats(6)}, r"bias has shape \(6,\)"),
    (matmul, {"out": floats(6, 4)}, r"out has shape \(6, 4\).*\(4, 6\)"),
    (matmul, {"out": SHARED, "bias": SHARED[3]}, "out overlaps bias"),
    (matmul, {"out": SHARED, "scale_a": SHARED[::-1, 5]}, "out overlaps scale_a"),
    (matmul, {"out": SHARED, "a": SHARED.view(E4M3)[:, :8]}, "out overlaps a"),
    (matmul, {"out": np.lib.stride_tricks.as_strided(SHARED, (4, 6), (8, 4))}, "overlaps itself"),
    (matmul, {"activation": "tanh"}, "activation is 'tanh'.*'gelu_tanh'"),
    (matmul, {"accumulation": "exact"}, "accumulation is 'exact'.*'invariant'"),
    (matmul, {"format": "fp8"}, "format is 'fp8'.*'e4m3'"),
    (matmul, {"format": ("e4m3",)}, "a pair"),
    (matmul, {"b": fp8(8, 5), "gated": True}, "N must be even"),
    (matmul, {"residual": floats(6)}, r"residual has shape \(6,\).*\(4, 6\)"),
    (matmul, {"residual": floats(4, 6), "gated": True}, r"residual has shape \(4, 6\).*\(4, 3\)"),
    (matmul, {"out": SHARED, "residual": SHARED[::-1]}, "out overlaps residual"),
    (matmul, {"out_scale": 2.0}, "out_scale is given, but the result is float32"),
    (matmul, {"out_dtype": "e4m3", "out_scale": 0}, "out_scale is 0.0"),
    (matmul, {"out_dtype": "e4m3", "out_scale": floats(4, 1)}, "out_scale has shape .* scalar"),
    (linear, {"rms_weight": floats(6)}, r"rms_weight has shape \(6,\).*\(8,\)"),
    (linear, {"rms_eps": 1e-5}, "without rms_weight"),
    (quantize, {"rms_weight": floats(8), "rms_eps": -1}, "rms_eps is -1"),
    (quantize, {"rms_weight": floats(4), "axis": 0}, "rms_weight normalizes along the last axis"),
    (matmul, {"stream": -1}, "stream is -1"),
    (grouped_matmul, {"a": fp8(2, 2, 8)}, r"with offsets they must be \[M, K\] and \[G, K, N\]"),
    (grouped_matmul, {"b": fp8(0, 8, 6)}, "at least one group"),
    (grouped_matmul, {"offsets": np.array([0, 1, 4], np.int32)}, "no leading zero"),
    (linear, {"weight": fp8(8, 6)}, "Transpose weight"),
    (linear, {"weight": fp8(1, 6, 8)}, r"it must be \[N, K\]"),
    (linear, {"weight": fp8(8, 8), "weight_scale": floats(1, 8)}, r"weight_scale has shape \(1, 8\).*\(8, 1\)"),
    (linear, {"x": floats(1, 384), "weight": fp8(256, 384), "weight_scale": floats(3, 2)}, r"\(2, 3\)"),
    (linear, {"input_scale": floats(4)}, "input_scale has shape .* scalar"),
    (linear, {"input_scale": 0}, "input_scale is 0.0"),
    (linear, {"input_scale": 1, "amax_limit": 1}, "Pass only one"),
    (quantize, {"axis": 2}, r"axis is 2, but x has shape \(4, 8\)"),
    (quantize, {"format": "e3m4"}, "format is 'e3m4'"),
    (quantize, {"amax_limit": 0}, "amax_limit is 0; it must be positive"),
    (quantize, {"amax_limit": float("nan")}, "amax_limit is nan"),
    (quantize, {"x": np.broadcast_to(floats(1), 2**31)}, "at most 1073741824"),
    (dequantize, {"data": claimed(2**31, 2**31)}, "the number of elements must be at most"),
    (dequantize, {"scale": floats(8)}, r"scale has shape \(8,\).*same rank"),
    (dequantize, {"scale": floats(2, 1)}, r"scale has shape \(2, 1\)"),
]
CASES = [(TypeError, *case) for case in TYPE_ERRORS] + [(ValueError, *case) for case in VALUE_ERRORS]


@pytest.mark.parametrize(("error", "operation", "change", "message"), CASES, ids=[case[3] for case in CASES])
def test_refusal(run, error, operation, change, message):
    with pytest.raises(error, match=message):
        run(operation, **GOOD_CALLS[operation] | change)


@pytest.mark.parametrize("operation", GOOD_CALLS, ids=lambda operation: operation.__name__)
def test_the_unchanged_calls_are_accepted(run, operation):
    assert run(operation, **GOOD_CALLS[operation]) is not None


@pytest.mark.parametrize(
    ("operation", "name"), [(matmul, "a"), (matmul, "b"), (matmul, "scale_a"), (linear, "x"), (quantize, "x")]
)
def test_complex_input_is_not_told_to_lose_its_imaginary_part(operation, name):
    arguments = GOOD_CALLS[operation]
    with pytest.raises(TypeError, match=rf"{name} has dtype complex64.*\.real and \.imag") as refusal:
        operation(**arguments | {name: np.ones(np.shape(arguments[name]), np.complex64)})
    assert "Cast it" not in str(refusal.value)


@pytest.mark.parametrize("dtype", [np.int64, np.int16, np.bool_])
def test_integers_with_no_scale_are_told_to_be_floats(dtype):
    with pytest.raises(TypeError, match=r"a has dtype .*; it must be float32, .* Cast it to float32\.$"):
        matmul(np.ones((2, 8), dtype), np.ones((8, 2), np.float32))
