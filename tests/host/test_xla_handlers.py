"""The CUDA handlers, called by XLA's CPU runtime against the stand-in driver, and our declarations of XLA's ABI."""

import ctypes
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support.compiler import compile_shared_library
from support.experts import random_layer
from support.products import BFLOAT16, exact_problem, integers
from support.stand_in import SUPPORT, StandIn, with_stand_in

import fp8mm

jax = pytest.importorskip("jax")

HEADER = SUPPORT.parents[1] / "fp8mm" / "jax" / "xla_ffi.h"
# Our struct, XLA's, and their fields: "ours=theirs" where the names differ.
STRUCTS = [
    ("XlaVersion", "Api_Version", "struct_size extension_start major_version minor_version"),
    ("XlaMetadata", "Metadata", "api_version traits"),
    ("XlaExtension", "Metadata_Extension", "type=extension_base.type metadata"),
    ("XlaBuffer", "Buffer", "dtype data rank dims"),
    ("XlaBuffers", "Args", "size buffers=args"),
    ("XlaBuffers", "Rets", "size buffers=rets"),
    ("XlaText", "ByteSpan", "ptr len"),
    ("XlaScalar", "Scalar", "dtype value"),
    ("XlaAttributes", "Attrs", "size types names attrs"),
    ("XlaErrorRequest", "Error_Create_Args", "struct_size extension_start message errc"),
    ("XlaStreamRequest", "Stream_Get_Args", "struct_size extension_start ctx stream"),
    ("XlaOrdinalRequest", "DeviceOrdinal_Get_Args", "struct_size extension_start ctx device_ordinal"),
    ("XlaApi", "Api", "struct_size api_version create_error=XLA_FFI_Error_Create get_stream=XLA_FFI_Stream_Get"),
    ("XlaApi", "Api", "get_ordinal=XLA_FFI_DeviceOrdinal_Get"),
    ("XlaCallFrame", "CallFrame", "extension_start api ctx args rets attrs"),
]
CONSTANTS = {
    "MAJOR_VERSION": "API_MAJOR",
    "METADATA_QUERY": "Extension_Metadata",
    "COMMAND_BUFFER_COMPATIBLE": "HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE",
    "SCALAR_ATTRIBUTE": "AttrType_SCALAR",
    **{name: f"Error_Code_{name}" for name in ("INVALID_ARGUMENT", "INTERNAL")},
    **{name: f"DataType_{name}" for name in ("S32", "S64", "U8", "F16", "F32", "F64", "BF16", "F8E5M2", "F8E4M3FN")},
}


def test_our_declarations_match_jaxlibs_header(tmp_path):
    claims = [f"(int)XLA_{ours} == (int)XLA_FFI_{theirs}" for ours, theirs in CONSTANTS.items()]
    for ours, theirs, fields in STRUCTS:
        for names in (field.split("=") for field in fields.split()):
            claims.append(f"offsetof({ours}, {names[0]}) == offsetof(XLA_FFI_{theirs}, {names[-1]})")
            claims.append(f"sizeof((({ours}*)0)->{names[0]}) == sizeof(((XLA_FFI_{theirs}*)0)->{names[-1]})")
    source = f'#include "{HEADER}"\n#include "xla/ffi/api/c_api.h"\nconst char holds[] = {{{", ".join(claims)}}};'
    library = ctypes.CDLL(compile_shared_library(source, tmp_path / "claims.so", f"-I{jax.ffi.include_dir()}"))
    holds = (ctypes.c_bool * len(claims)).in_dll(library, "holds")
    assert [claim for claim, is_true in zip(claims, holds, strict=True) if not is_true] == []


def relay_cuda_handlers(folder):
    """Imports fp8mm.jax with its CUDA handlers in the place of its CPU ones, in a JAX that claims to have a GPU."""
    jax.config.update("jax_platforms", "cpu")
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # or an installed CUDA plugin would question the stand-in
    include = f"-I{jax.ffi.include_dir()}"
    relay = ctypes.CDLL(compile_shared_library(SUPPORT / "xla_relay.c", Path(folder, "relay.so"), include))
    address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    with mock.patch("jax.ffi.register_ffi_target"):
        from fp8mm.jax._handlers import GEMM_TARGET, HANDLERS, MOE_TARGET, QUANTIZE_TARGET
    for name, target in ("gemm", GEMM_TARGET), ("moe", MOE_TARGET), ("quantize", QUANTIZE_TARGET):
        ctypes.c_void_p.in_dll(relay, f"{name}_handler").value = address_in(HANDLERS[target, "CUDA"], None)
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(relay, f"relay_{name}")))
    jax.default_backend = lambda: "gpu"
    return relay


@pytest.mark.parametrize("traced_for", ["gpu", "cpu"])
@with_stand_in(gpus=(90, 90))
def test_the_cuda_handlers_launch_where_xla_says_without_the_gil_or_memory_of_their_own(tmp_path, traced_for):
    """XLA cannot put a call that allocates in a command buffer, and a program may be traced where there is no GPU."""
    relay, driver, rng = relay_cuda_handlers(tmp_path), StandIn(), np.random.default_rng(0)
    jax.default_backend = lambda: traced_for
    ctypes.c_int.in_dll(relay, "ordinal").value = 1
    x, offsets = np.ones((5, 64), BFLOAT16), np.array([2, 5], np.int32)
    a, experts = integers(rng, (5, 64)), integers(rng, (2, 64, 32))
    calls = [
        (lambda: fp8mm.jax.matmul(**exact_problem(16, 128, 256)), ["gemm"]),
        (lambda: fp8mm.jax.matmul(**exact_problem(3, 5, 7)), ["repack", "repack", "gemm"]),
        (lambda: fp8mm.jax.grouped_matmul(a, experts, 1.0, 1.0, offsets), ["gemm"]),
        (lambda: fp8mm.jax.linear(x[:1], a, 1.0), ["gemm"]),
        (lambda: fp8mm.jax.linear(x, a, 1.0), ["quantize", "gemm"]),
        (lambda: fp8mm.jax.matmul(x, x.T), ["quantize", "gemm"]),
        (lambda: fp8mm.jax.matmul(x, x[:4].T), ["quantize", "quantize", "gemm"]),
        (lambda: fp8mm.jax.matmul(a[:3, None, None], experts, 1.0, 1.0), ["gemm", "gemm"]),
        (lambda: fp8mm.jax.quantize(x), ["quantize"]),
        (lambda: fp8mm.jax.quantize(x, axis=0), ["quantize"] * 2),
        (lambda: fp8mm.jax.quantize(x, axis=None), ["quantize"] * 3),
        (lambda: fp8mm.jax.moe(**random_layer(rng)), ["moe", "gemm", "quantize", "gemm", "moe"]),
    ]
    driver.make_current(1)
    with driver.capture() as stream:
        ctypes.c_void_p.in_dll(relay, "stream").value = stream
        for call, expected in calls:
            jax.block_until_ready(jax.jit(call)())
            launches = driver.take_launches()
            kinds = [launch.kernel.decode().partition("_")[0] for launch in launches]
            assert [kind if kind in ("repack", "quantize", "moe") else "gemm" for kind in kinds] == expected, kinds
            assert {(launch.gpu, launch.stream, launch.captured) for launch in launches} == {(1, stream, True)}
    assert [name for name in driver.calls() if name.startswith("cuMemAlloc")] == []


@with_stand_in()
def test_a_program_sets_room_aside_for_the_slices_of_a_long_k(tmp_path):
    relay_cuda_handlers(tmp_path)
    driver, codes, one = StandIn(), integers(np.random.default_rng(0), (64, 2**17)), np.float32(1)
    jax.block_until_ready(fp8mm.jax.matmul(codes, codes.T, one, one))
    assert driver.take_launches()[-1].kernel == b"sum_slices"
    assert [name for name in driver.calls() if name.startswith("cuMemAlloc")] == []


@with_stand_in(gpus=(90, 80))
def test_a_failure_in_a_cuda_handler_is_raised_in_words_and_the_next_call_works(tmp_path):
    relay, driver = relay_cuda_handlers(tmp_path), StandIn()
    ctypes.c_bool.in_dll(relay, "holds_gil").value = False
    ordinal = ctypes.c_int.in_dll(relay, "ordinal")

    def multiply():
        return fp8mm.jax.matmul(**exact_problem(16, 128, 256)).block_until_ready()

    ordinal.value = 1
    with pytest.raises(jax.errors.JaxRuntimeError, match="The GPU is not Hopper"):
        multiply()
    ordinal.value = 0
    driver.fail("cuLaunchKernelEx")
    with pytest.raises(jax.errors.JaxRuntimeError, match="cuLaunchKernelEx failed"):
        multiply()
    multiply()
    assert len(driver.take_launches()) == 1
