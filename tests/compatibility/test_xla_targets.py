"""The custom calls that an exported JAX program holds, written out as version 0.1.0 traced them.

JAX promises to read a serialized program for only six months, so none is stored.
"""

import subprocess
import sys

import numpy as np
import pytest
from support.products import BFLOAT16, E4M3, E5M2, assert_equal, exact_problem, product, quantized, wide

jax = pytest.importorskip("jax")

import fp8mm.jax  # noqa: E402

A, B, SCALE_A, SCALE_B, BIAS = exact_problem(4, 16, 32, formats=(E4M3, E5M2)).values()
Y = product(A, B, SCALE_A, SCALE_B)
# The calls take b as [..., N, K].
W, EXPERTS = B.T, np.stack([B.T, B.T[::-1]])
# Quantizing this gives 128 * A and a scale of 1 / 128, if its rows' maxima are limited to 3.5.
X = np.where(np.arange(32) == 0, 7, wide(A)).astype(np.float32)
LIMITED = np.minimum(X, 3.5)
HALF = np.float32(0.5)
PLAIN = {"is_linear": 0, "has_scale_a": 1, "has_bias": 0, "has_offsets": 0, "activation": 0, "accumulation": 0}
DYNAMIC = {"is_linear": 1, "has_scale_a": 0}

# Each form's arguments, the attributes that differ from PLAIN's, and its result.
PRODUCTS = {
    "rowwise": ((A, W, SCALE_A, SCALE_B), {}, Y),
    "fast": ((A, W, SCALE_A, SCALE_B), {"accumulation": 1}, Y),
    "invariant": ((A, W, SCALE_A, SCALE_B), {"accumulation": 2}, Y),
    "scalar scales": ((A, W, HALF, HALF), {}, product(A, B, 0.5, 0.5)),
    "flat scales and a bias": ((A, W, SCALE_A[:, 0], SCALE_B[0], BIAS), {"has_bias": 1}, Y + BIAS),
    "leading axes": ((A.reshape(2, 2, 32), W, SCALE_A.reshape(2, 2), SCALE_B), {}, Y.reshape(2, 2, 16)),
    "batched": (
        (A.reshape(2, 2, 32), EXPERTS, HALF, np.stack([SCALE_B, -SCALE_B])),
        {},
        product(A.reshape(2, 2, 32), EXPERTS.swapaxes(1, 2), 0.5, np.stack([SCALE_B, -SCALE_B])),
    ),
    "grouped": (
        (A, EXPERTS, SCALE_A, HALF, np.stack([BIAS, -BIAS]), np.array([1, 4], np.int32)),
        {"has_bias": 1, "has_offsets": 1},
        np.vstack([product(A[:1], B, SCALE_A[:1], 0.5, BIAS), product(A[1:], B[:, ::-1], SCALE_A[1:], 0.5, -BIAS)]),
    ),
    "linear": ((X, W, SCALE_B.T), DYNAMIC, product(X, B, 1, SCALE_B)),
    "linear with a limit": ((X, W, SCALE_B.T), DYNAMIC | {"amax_limit": 3.5}, product(LIMITED, B, 1, SCALE_B)),
    "linear with a fixed scale and a bias": (
        (X.astype(BFLOAT16), W, np.float32(1 / 128), SCALE_B.T, BIAS),
        {"is_linear": 1, "has_bias": 1},
        product(LIMITED, B, 1, SCALE_B, BIAS),
    ),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def call(request):
    """Calls a target. Results are given as arrays of their shape and type, and scratch is added after them."""
    if request.param == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA build of JAX")
    scratch = np.empty(0 if request.param == "cpu" else 4096, np.uint8)

    def call(target, arguments, results, amax_limit=np.inf, **codes):
        types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in (*results, scratch)]
        attributes = {"amax_limit": np.float32(amax_limit)} | {name: np.int32(code) for name, code in codes.items()}
        program = jax.jit(lambda *arrays: jax.ffi.ffi_call(target, types)(*arrays, **attributes)[:-1])
        return list(map(np.asarray, program(*jax.device_put(arguments, jax.devices(request.param)[0]))))

    return call


@pytest.mark.parametrize("form", PRODUCTS)
def test_products(call, form):
    arguments, attributes, expected = PRODUCTS[form]
    for dtype in np.float32, BFLOAT16, np.float16:
        (result,) = call("fp8mm_gemm_v1", arguments, [expected.astype(dtype)], **PLAIN | attributes)
        assert_equal(result, expected, dtype)


@pytest.mark.parametrize(("code", "name"), list(enumerate(["relu", "gelu", "gelu_tanh", "silu"], 1)))
def test_activations(call, code, name):
    y = (Y / 8).astype(np.float32)
    (result,) = call("fp8mm_gemm_v1", (A, W, SCALE_A / 8, SCALE_B), [y], **PLAIN | {"activation": code})
    expected = jax.nn.gelu(y, approximate=name == "gelu_tanh") if "gelu" in name else getattr(jax.nn, name)(y)
    # The two kinds of GELU differ by up to 5e-4.
    np.testing.assert_allclose(result, expected, rtol=2e-5, atol=1e-4)


@pytest.mark.parametrize(("axis", "dtype", "limit"), [(-1, E4M3, np.inf), (-1, E5M2, 2.0), (None, E4M3, np.inf)])
def test_quantization(call, axis, dtype, limit):
    """The results' types give the format, and a scale with no axes asks for one scale in all."""
    x = (X * SCALE_A).reshape(2, 2, 32)
    expected = quantized(x, axis, dtype, limit)
    data, scale = call("fp8mm_quantize_v1", (x,), expected, limit)
    assert_equal(data, expected[0], dtype)
    assert_equal(scale, expected[1])


def test_a_quantized_in_a_program_that_was_exported_while_it_was_a_named_tuple():
    pytest.importorskip("flatbuffers")
    program = (
        "import collections, sys, jax, numpy\n"
        "Pair = collections.namedtuple('Pair', 'data scale')\n"
        "jax.export.register_namedtuple_serialization(Pair, serialized_name='fp8mm.Quantized(e4m3, (1, 128))')\n"
        "pair = Pair(numpy.ones((4, 32), 'float8_e4m3fn'), numpy.ones((4, 1), 'float32'))\n"
        "doubling = jax.jit(lambda pair: Pair(pair.data, 2 * pair.scale))\n"
        "sys.stdout.buffer.write(jax.export.export(doubling, platforms=['cpu', 'cuda'])(pair).serialize())"
    )
    stored = bytearray(subprocess.check_output([sys.executable, "-c", program]))
    result = jax.export.deserialize(stored).call(fp8mm.Quantized(A, SCALE_A, block=(1, 128)))
    assert result.block == (1, 128)
    assert_equal(np.asarray(result.dequantize()), 2 * wide(A) * SCALE_A)
