"""Finds the NVRTC that the kernels need, and compiles with it through cuda-python."""

import ctypes
import importlib.metadata
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# A 12.x cubin loads on 12.x and 13.x drivers; a 13.x cubin would shut out every 12.x driver.
REQUIRED_VERSION = (12, 9)
DISTRIBUTION = "nvidia-cuda-nvrtc-cu12"
LIBRARY = "libnvrtc.so.12"

log = logging.getLogger(__name__)


class BuildError(RuntimeError):
    pass


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: str
    log: str


def dotted(version: Sequence[int]) -> str:
    return ".".join(map(str, version))


def candidate_libraries() -> Iterator[str]:
    """The build requirement's own library first: cuda-python's finder would take whichever it meets."""
    for distribution in importlib.metadata.distributions(name=DISTRIBUTION):
        yield from (str(file.locate()) for file in distribution.files or () if file.name == LIBRARY)
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if variable in os.environ:
            yield str(Path(os.environ[variable], "lib64", LIBRARY))
    yield LIBRARY


def open_library(path: str) -> None:
    library = ctypes.CDLL(path)
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    if (major.value, minor.value) != REQUIRED_VERSION:
        # Left open, it would be the one that cuda-python binds.
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))
        raise BuildError(f"it is version {major.value}.{minor.value}")


def select_library(candidates: Iterable[str]) -> str:
    """Opens the first candidate that has the required version, and returns it."""
    last_error = None
    for path in candidates:
        try:
            open_library(path)
        except (OSError, AttributeError, BuildError) as error:
            log.warning("NVRTC candidate %s: rejected: %s", path, error)
            last_error = error
        else:
            log.info("NVRTC candidate %s: accepted", path)
            return path
    needed = dotted(REQUIRED_VERSION)
    raise BuildError(f"NVRTC {needed} was not found: pip install '{DISTRIBUTION}=={needed}.*'") from last_error


def checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise BuildError(f"NVRTC failed with {status!r}")
    return values[0] if len(values) == 1 else tuple(values)


class Compiler:
    def __init__(self) -> None:
        select_library(candidate_libraries())
        from cuda.bindings import nvrtc  # binds the library that is already open

        self._nvrtc = nvrtc
        version = checked(nvrtc.nvrtcVersion())
        if version != REQUIRED_VERSION:
            needed = dotted(REQUIRED_VERSION)
            raise BuildError(f"cuda-python bound NVRTC {dotted(version)}: pip install 'cuda-python=={needed}.*'")
        self.version = f"NVRTC {dotted(version)}"

    def compile(self, name: str, source: str, headers: Mapping[str, str], options: Sequence[str]) -> Compiled:
        nvrtc = self._nvrtc
        texts, names = [text.encode() for text in headers.values()], [header.encode() for header in headers]
        program = checked(nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), len(names), texts, names))
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
            messages = self._fetch(program, "ProgramLog").rstrip(b"\0").decode()
            if status:
                raise BuildError(f"{name} did not compile:\n{messages}")
            return Compiled(self._fetch(program, "CUBIN"), self._fetch(program, "PTX").decode(), messages)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    def _fetch(self, program: Any, product: str) -> bytes:
        buffer = bytearray(checked(getattr(self._nvrtc, f"nvrtcGet{product}Size")(program)))
        checked(getattr(self._nvrtc, f"nvrtcGet{product}")(program, buffer))
        return bytes(buffer)
