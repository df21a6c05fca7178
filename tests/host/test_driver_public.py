"""fp8mm.driver, as an extension author uses it."""

import ctypes
import os
import pickle
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.compiler import compile_shared_library
from support.stand_in import StandIn, decode_tensor_map, with_stand_in

import fp8mm
from fp8mm import driver, hygiene

TILE = {"address": 0x7000, "dtype": "uint8", "shape": (256, 64), "strides": (256,), "box": (128, 8)}
CUBE = {"shape": (16, 8, 8), "strides": (32, 256), "box": (16, 8, 8)}


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"address": 0x7008}, ValueError, "address is 0x7008; it must be a multiple of 16"),
        ({"address": -16}, ValueError, "address is -16; it must not be negative"),
        ({"address": np.zeros(3)}, TypeError, "address is array"),
        ({"dtype": "complex64"}, TypeError, "dtype is 'complex64'; it must be one of uint8"),
        ({"shape": ()}, ValueError, "shape has 0 dimensions"),
        ({"shape": (16,) * 6}, ValueError, "shape has 6 dimensions; TMA takes 1 to 5"),
        ({"shape": 256}, TypeError, "shape is 256; it must be a sequence"),
        ({"shape": (256, 0)}, ValueError, "shape[1] is 0"),
        ({"shape": (256, 2**32 + 1)}, ValueError, "shape[1] is 4294967297"),
        ({"shape": (256, 1.0)}, TypeError, "shape[1] is 1.0"),
        ({"strides": (1, 256)}, ValueError, "strides has 2 values; shape has 2, so it must have 1"),
        ({"strides": (264,)}, ValueError, "strides[0] is 264 bytes; it must be a multiple of 16"),
        ({"strides": (2**40,)}, ValueError, "it must be below 2**40"),
        ({"strides": (-256,)}, ValueError, "strides[0] is -256"),
        ({"box": (128,)}, ValueError, "box has 1 values; it must have 2"),
        ({"box": (128, 0)}, ValueError, "box[1] is 0"),
        ({"box": (128, 257)}, ValueError, "box[1] is 257; it must be from 1 to 256"),
        ({"box": (128, 2**32 + 8)}, ValueError, "box[1] is 4294967304"),
        ({"box": (4, 8), "dtype": "float16"}, ValueError, "box[0] is 4, or 8 bytes"),
        ({"box": (256, 256), "dtype": "float32"}, ValueError, "box holds 262144 bytes"),
        ({"swizzle": 64}, ValueError, "must fit in the swizzle's 64 bytes"),
        ({"swizzle": 3}, ValueError, "swizzle is 3; it must be one of None, 32, 64, 128"),
        ({"element_strides": (1,)}, ValueError, "element_strides has 1 values"),
        ({"element_strides": (1, 9)}, ValueError, "element_strides[1] is 9"),
        ({"l2_promotion": 32}, ValueError, "l2_promotion is 32"),
        ({"oob_fill": "nan"}, ValueError, "needs a floating dtype"),
        ({"interleave": 16}, ValueError, "needs at least 3"),
        (CUBE | {"interleave": 32}, ValueError, "only with a swizzle of 32"),
        (CUBE | {"interleave": 32, "swizzle": 32, "address": 0x7010}, ValueError, "multiple of 32"),
        (CUBE | {"interleave": 32, "swizzle": 32, "strides": (48, 384)}, ValueError, "multiple of 32"),
    ],
)
def test_a_broken_rule_is_explained_without_the_driver(change, error, words):
    with pytest.raises(error) as caught:
        driver.encode_tiled(**TILE | change)
    assert words in str(caught.value)


@with_stand_in()
def test_arguments_reach_the_driver():
    StandIn().make_current(0)

    def encoded(**change):
        return decode_tensor_map(driver.encode_tiled(**TILE | change))

    assert encoded() == (0, 0x7000, (256, 64), (256,), (128, 8), (1, 1), 0, 0, 0, 0)
    assert encoded(shape=[2**32], strides=[], box=[256])[2:5] == ((2**32,), (), (256,))
    assert encoded(strides=[2**40 - 16])[3] == (2**40 - 16,)
    assert encoded(
        **CUBE, dtype="bfloat16", element_strides=(1, 2, 8), interleave=32, swizzle=32, l2_promotion=256, oob_fill="nan"
    ) == (9, 0x7000, *CUBE.values(), (1, 2, 8), 2, 1, 3, 1)
    dtypes = np.float16, np.dtype("float32"), ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, "int16"
    assert [encoded(dtype=dtype)[0] for dtype in dtypes] == [6, 7, 9, 0, 1]


@with_stand_in()
def test_a_tensor_map_is_aligned_and_read_only():
    StandIn().make_current(0)
    for tensor_map in [driver.encode_tiled(**TILE) for _ in range(8)]:
        assert tensor_map.address % 128 == 0
        assert ctypes.string_at(tensor_map.address, 128) == bytes(tensor_map)
        assert memoryview(tensor_map).readonly


@with_stand_in(gpus=(80, 90))
def test_encoding_without_a_context_borrows_the_tensor_s():
    stand_in = StandIn()
    stand_in.make_current(1)
    address = stand_in.allocate(256 * 64)
    stand_in.pop_context()
    assert decode_tensor_map(driver.encode_tiled(**TILE | {"address": address}))[1] == address
    with pytest.raises(fp8mm.DriverError, match="not in GPU memory"):
        driver.encode_tiled(**TILE)
    stand_in.fail("cuTensorMapEncodeTiled", code=1)
    with pytest.raises(fp8mm.DriverError, match=r"cuTensorMapEncodeTiled failed with CUDA_ERROR_INVALID_VALUE \(1\)"):
        driver.encode_tiled(**TILE | {"address": address})
    assert stand_in.thread_state() == (-1, 0, 0)


@with_stand_in(version=12040)
def test_entry_points():
    found = ctypes.c_int()
    assert ctypes.CFUNCTYPE(ctypes.c_int)(driver.entry_point("cuDriverGetVersion", 12000))(ctypes.byref(found)) == 0
    assert found.value == driver.version() == 12040
    old, new, pinned = (driver.entry_point("cuStreamWriteValue32", version) for version in (8000, 11070, 12000))
    assert old != new == pinned
    assert "cuInit" not in StandIn().calls()

    for name, version, error, words in [
        ("cuInit", 12050, fp8mm.DriverError, "supports only up to 12040"),
        ("cuTensorMapEncodeTiled", 11080, fp8mm.DriverError, "did not exist yet at version 11080"),
        ("cuNoSuchThing", 12000, fp8mm.DriverError, "has no function 'cuNoSuchThing'"),
        ("cuStreamWriteValue32_v2", 12000, ValueError, "base name 'cuStreamWriteValue32'"),
        ("cuMemcpyHtoD_v2_ptds", 12000, ValueError, "base name 'cuMemcpyHtoD'"),
        ("cuInit\0more", 12000, ValueError, "must be a function's name"),
        ("cuInit", 12, ValueError, "pass 12000"),
        ("cuInit", 12.0, TypeError, "version is 12.0"),
        (b"cuInit", 12000, TypeError, "must be a string"),
    ]:
        with pytest.raises(error, match=words):
            driver.entry_point(name, version)


def test_driver_error_survives_pickling():
    error = pickle.loads(pickle.dumps(fp8mm.DriverError("no room", "cuMemAlloc", 2)))
    assert (type(error), str(error), error.call, error.code) == (fp8mm.DriverError, "no room", "cuMemAlloc", 2)


OUTSIDE_EXTENSION = """
from libc.stdint cimport uint32_t, uint64_t
from fp8mm.driver cimport c_encode_tiled, c_entry_point

ctypedef int (*GetVersion)(int*) noexcept nogil

def driver_version():
    cdef int version = 0
    with nogil:
        (<GetVersion>c_entry_point("cuDriverGetVersion", 12000))(&version)
    return version

def describe(size_t address, uint64_t length, size_t misalignment=0):
    cdef char storage[256]
    cdef char* tensor_map = storage + -<size_t>storage % 64 + misalignment
    cdef uint32_t box = 64
    with nogil:
        c_encode_tiled(tensor_map, 0, 1, <void*>address, &length, NULL, &box, NULL, 0, 0, 0, 0)
    return tensor_map[:128]
"""


@pytest.fixture(scope="module")
def outside_extension(tmp_path_factory):
    """Built from nothing but the files that the wheel ships for it."""
    folder = tmp_path_factory.mktemp("outside")
    shipped = folder / "include" / "fp8mm"
    shipped.mkdir(parents=True)
    for name in "__init__.py", "driver.pxd":
        (shipped / name).write_bytes(Path(fp8mm.__file__).with_name(name).read_bytes())
    manual = (Path(__file__).parents[2] / "docs" / "driver.md").read_text()
    (folder / "outside.pyx").write_text(OUTSIDE_EXTENSION + re.search(r"```cython\n(.*?)```", manual, re.S)[1])
    subprocess.run([sys.executable, "-m", "cython", "-3", "-I", "include", "outside.pyx"], cwd=folder, check=True)
    return compile_shared_library(folder / "outside.c", folder / "outside.so", f"-I{sysconfig.get_path('include')}")


def test_an_outside_extension_is_clean(outside_extension):
    report = hygiene.check(outside_extension, strict=True)
    assert report and len(report.libraries) == 1, report


@with_stand_in()
def test_an_outside_extension_reaches_the_driver(outside_extension):
    sys.path.insert(0, os.fspath(outside_extension.parent))
    import outside

    assert outside.driver_version() == 13000
    StandIn().make_current(0)
    assert decode_tensor_map(outside.describe(0x7000, 1000))[:6] == (0, 0x7000, (1000,), (), (64,), (1,))
    assert outside.signal(0, StandIn().allocate(4), 1) == 0
    assert StandIn().calls()["cuStreamWriteValue32"] == 1
    with pytest.raises(ValueError, match=r"shape\[0\] is 0"):
        outside.describe(0x7000, 0)
    with pytest.raises(ValueError, match="aligned to 64"):
        outside.describe(0x7000, 1000, misalignment=16)


@with_stand_in(version=None)
def test_an_outside_extension_imports_without_a_driver(outside_extension):
    sys.path.insert(0, os.fspath(outside_extension.parent))
    import outside

    with pytest.raises(fp8mm.DriverError, match="No NVIDIA driver"):
        outside.driver_version()
