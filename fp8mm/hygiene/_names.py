"""Tells the NVIDIA driver's and the runtime libraries' names from everyone else's."""

import os
import re
from typing import Literal

Category = Literal["driver", "runtime", "build"]

# The capital letter keeps out cuserid, curl_*, cups* and curs_set. After libcuda's names come those of the driver's
# other libraries: the debugger, NVML, the video decoder and encoder, optical flow, screen capture and OptiX.
_DRIVER_SYMBOL = re.compile(
    r"(cu|cudbg|nvml|cuvid)[A-Z]|NvEncodeAPI|NvOFAPI|NvOFGetMaxSupportedApiVersion|NvFBCCreateInstance"
    r"|optixQueryFunctionTable"
)
# NVIDIA's libraries name their functions after themselves, and headers often redirect those to underscored ones.
_TOOLKIT_NAMES = (
    "cublas|cudensitymat|cudla|cudnn|cudss|cufft|cupti|curand|cusolver|cusparse|custatevec|cutensor|cutensornet|nccl"
    "|nvblas|nvcomp|nvFatbin|nvgraph|nvimgcodec|nvJitLink|nvjpeg|nvperf|nvPTXCompiler|nvrtc|nvshmem|nvtiff|nvtx|nvvm"
)
_RUNTIME_SYMBOL = re.compile(
    rf"_*(({_TOOLKIT_NAMES}|cuda|cuOpt|npp[a-z]?|pnccl)[A-Z]|cuFile|NVP[AW]_|nvshmem[ix]?_|__cu_demangle)"
)
# This is how a function of any other of NVIDIA's libraries looks, in C or mangled by C++. NanoVG, NVMe, CUPS, curl and
# some English words have the same first letters.
_OTHERS_NAMES = "nvg[A-Z]|nvme|cups|curl|cub[eio]|cue[A-Z]|cull|cumul|curr|curs|curv|custom|cut[A-Zo]"
_UNKNOWN_NVIDIA_SYMBOL = re.compile(
    rf"(_Z[A-Z]*\d+)?_*(?!{_OTHERS_NAMES})((nv|cu|cvcuda)[a-z\d]*|Nv)[A-Z]|createInfer\w+_INTERNAL"
)
# nvcc generates both the uses and the definitions of these, so no library of CUDA's has them.
_GENERATED_SYMBOL = re.compile(r"__cudaRegisterLinkedBinary|__fatbinwrap_|(_Z\w*?\d)?(__wrapper)?__device_stub_")
# The toolkit keeps its stubs beside its libraries, wherever a distribution, conda or Nix has put those.
_TOOLKIT_STUBS = re.compile(r".*(cuda|nvidia).*[/-]stubs(/.*)?|(.*/)?(lib(32|64)?|\w+-linux-gnu)/stubs", re.IGNORECASE)
# auditwheel appends a hash to the name of each library that it bundles.
_LIBRARY_SUFFIX = r"(-[0-9a-f]+)*\.so(\..*)?"
# Only the driver installs these. It also brings libGL, libEGL and libOpenCL, but so do other vendors' packages, and
# libnvidia-container belongs to the container toolkit.
_DRIVER_LIBRARY = re.compile(
    r"lib(cuda|cudadebugger|nvcuvid|nvoptix|nvidia-(?!container)[\w-]+"
    r"|(EGL|GLX|GLESv1_CM|GLESv2|glxserver|vdpau)_nvidia)" + _LIBRARY_SUFFIX
)
_RUNTIME_LIBRARY = re.compile(
    rf"lib(cudart|nvToolsExt|npp[a-z]+|(?i:{_TOOLKIT_NAMES}|cufile|nvinfer)\w*(-builtins)?(\.alt)?)" + _LIBRARY_SUFFIX
)


def symbol_category(name: str) -> Category | None:
    if _RUNTIME_SYMBOL.match(name):  # This comes first because cuFile* and cuOpt* look like the driver's names.
        return "runtime"
    return "driver" if _DRIVER_SYMBOL.match(name) else None


def library_category(name: str) -> Category | None:
    name = os.path.basename(name)
    if _RUNTIME_LIBRARY.fullmatch(name):
        return "runtime"
    return "driver" if _DRIVER_LIBRARY.fullmatch(name) else None


def looks_like_nvidia(name: str) -> bool:
    return _UNKNOWN_NVIDIA_SYMBOL.match(name) is not None


def is_generated_symbol(name: str) -> bool:
    return _GENERATED_SYMBOL.match(name) is not None


def is_toolkit_stubs(folder: str) -> bool:
    return _TOOLKIT_STUBS.fullmatch(os.path.normpath(folder)) is not None


def is_static_cudart_symbol(name: str) -> bool:
    """Only cudart defines these. Code from nvcc calls the second, and defines other __cuda* names of its own."""
    return name.startswith("libcudart_static_") or name == "__cudaRegisterFatBinary"
