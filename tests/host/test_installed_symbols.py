"""The installed extensions owe nothing to CUDA at load time.

This asks nm and readelf directly, so that a bug in fp8mm.hygiene cannot hide a leak in fp8mm.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest
from support.planted import calling, defining, plant, weakly_calling

import fp8mm

CUDA_SYMBOL = re.compile(r"_*(cu|nv)")
# Anything else might be a CUDA library, or need one.
C_LIBRARY = re.compile(r"(lib(c|m|dl|rt|pthread|gcc_s)|ld-linux[\w-]*)\.so\.\d+")
MODULE_INIT = defining("PyInit_planted")


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True, env={**os.environ, "LC_ALL": "C"}).stdout


def dynamic_symbols(library, selection):
    listing = output_of("nm", "--dynamic", "--extern-only", "--portability", selection, library)
    return [line.split()[0] for line in listing.splitlines()]


def assert_clean(folder):
    libraries = sorted([*folder.rglob("*.so"), *folder.rglob("*.so.*")])
    assert libraries, f"no library found in {folder}"
    for library in libraries:
        imported = [name for name in dynamic_symbols(library, "--undefined-only") if CUDA_SYMBOL.match(name)]
        assert not imported, f"{library} imports {imported}"

        # Demanding the one export also proves that nm could see the symbol table.
        exported = dynamic_symbols(library, "--defined-only")
        assert exported == [f"PyInit_{library.name.partition('.')[0]}"], f"{library} exports {exported}"

        needed = re.findall(r"\(NEEDED\).*\[(.*)\]", output_of("readelf", "--wide", "--dynamic", library))
        foreign = [name for name in needed if not C_LIBRARY.fullmatch(name)]
        assert not foreign, f"{library} needs {foreign}"


def test_installed_libraries_are_clean():
    assert_clean(Path(fp8mm.__file__).parent)


@pytest.mark.parametrize(
    ("leak", "complaint"),
    [
        (calling("cuTensorMapEncodeTiled"), "imports .*cuTensorMapEncodeTiled"),
        (weakly_calling("cuTensorMapEncodeTiled"), "imports .*cuTensorMapEncodeTiled"),
        (calling("__cudaRegisterFatBinary"), "imports .*__cudaRegisterFatBinary"),
        (defining("cuTensorMapEncodeTiled"), "exports .*cuTensorMapEncodeTiled"),
        (defining("helper"), "exports .*helper"),
    ],
    ids=["undefined", "weak", "runtime", "shadowing", "stray export"],
)
def test_planted_symbol_is_caught(tmp_path, leak, complaint):
    plant(tmp_path / "planted.abi3.so", MODULE_INIT)
    assert_clean(tmp_path)
    plant(tmp_path / "nested" / "planted.abi3.so", MODULE_INIT + leak, "-s")
    with pytest.raises(AssertionError, match=complaint):
        assert_clean(tmp_path)


@pytest.mark.parametrize("name", ["libcuda.so.1", "libcudart.so.13"])
def test_planted_dependency_is_caught(tmp_path, name):
    plant(tmp_path / "package" / "planted.abi3.so", MODULE_INIT, needs=[plant(tmp_path / name)])
    with pytest.raises(AssertionError, match=f"needs .*{name}"):
        assert_clean(tmp_path / "package")


def test_finding_no_library_is_a_failure(tmp_path):
    with pytest.raises(AssertionError, match="no library found"):
        assert_clean(tmp_path)
