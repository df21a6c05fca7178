"""Tells the CUDA driver's and the runtime libraries' names from everyone else's."""

import os
import re
from typing import Literal

Category = Literal["driver", "runtime"]

# The capital letter keeps out cuserid, curl_*, cups* and curs_set.
_DRIVER_SYMBOL = re.compile(r"cu[A-Z]")
_RUNTIME_SYMBOL = re.compile(
    r"(cuda|__cuda|nvrtc|nvJitLink|nvFatbin|nvjpeg|nccl|npp[is]?"
    r"|cublas|cudnn|cudss|cufft|cupti|curand|cusolver|cusparse|cutensor)[A-Z]|cuFile"
)
# auditwheel appends a hash to the name of each library that it bundles.
_LIBRARY_SUFFIX = r"(-[0-9a-f]+)*\.so(\..*)?"
_DRIVER_LIBRARY = re.compile("libcuda" + _LIBRARY_SUFFIX)
_RUNTIME_LIBRARY = re.compile(
    r"lib(cudart|nvrtc(-builtins)?(\.alt)?|nvJitLink|nvfatbin|nvjpeg|nccl|npp[a-z]+"
    r"|(cublas|cudnn|cudss|cufft|cufile|cupti|curand|cusolver|cusparse|cutensor)\w*)" + _LIBRARY_SUFFIX
)


def symbol_category(name: str) -> Category | None:
    if _RUNTIME_SYMBOL.match(name):  # First, because cuFile* looks like a driver name.
        return "runtime"
    return "driver" if _DRIVER_SYMBOL.match(name) else None


def library_category(name: str) -> Category | None:
    name = os.path.basename(name)
    if _RUNTIME_LIBRARY.fullmatch(name):
        return "runtime"
    return "driver" if _DRIVER_LIBRARY.fullmatch(name) else None


def is_static_cudart_symbol(name: str) -> bool:
    """Only cudart defines these. Code from nvcc calls the second, and defines other __cuda* names of its own."""
    return name.startswith("libcudart_static_") or name == "__cudaRegisterFatBinary"
