"""Finds NVIDIA's own driver headers, which the tests use as the authority on the ABI."""

import os
import sys
from pathlib import Path


def cuda_include_folder():
    wheels = [folder for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/*/include"))]
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "include"
    for folder in [*wheels, toolkit]:
        if (folder / "cuda.h").is_file() and (folder / "cudaTypedefs.h").is_file():
            return folder
    raise FileNotFoundError("The tests need cuda.h: pip install nvidia-cuda-runtime-cu12, or set CUDA_HOME.")
