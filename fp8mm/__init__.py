"""Scaled FP8 matmul for NVIDIA Hopper."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from fp8mm._errors import DriverError
from fp8mm._plan import Plan

try:
    from fp8mm._arrays.device_array import DeviceArray
    from fp8mm._cuda.devices import is_available
    from fp8mm._ops.operations import (
        dequantize,
        explain,
        grouped_matmul,
        linear,
        matmul,
        matmul_topk,
        moe,
        quantize,
        to_device,
    )
    from fp8mm._ops.quantized import Quantized, concatenate
    from fp8mm._ops.registration import register_with_frameworks
except ModuleNotFoundError as error:
    if not (error.name or "").startswith("fp8mm."):
        raise
    raise ImportError(
        f"fp8mm in {__path__[0]} is not built: {error.name} is missing. Run `pip install .` in the checkout and import "
        "fp8mm from another folder, or run `pip install -e .` to build it in place."
    ) from None

register_with_frameworks()

__version__ = "0.3.0"

__all__ = [
    "DeviceArray",
    "DriverError",
    "Plan",
    "Quantized",
    "concatenate",
    "dequantize",
    "explain",
    "grouped_matmul",
    "is_available",
    "linear",
    "matmul",
    "matmul_topk",
    "moe",
    "quantize",
    "to_device",
]

for _name in __all__:
    if _name != "DeviceArray":  # An extension type cannot be changed.
        globals()[_name].__module__ = __name__  # Pickles store this.

# These are loaded on first use, to keep `import fp8mm` quick.
_SUBMODULES = ("driver", "hygiene", "reference")

if TYPE_CHECKING:
    from fp8mm import driver as driver
    from fp8mm import hygiene as hygiene
    from fp8mm import reference as reference
else:

    def __getattr__(name: str) -> ModuleType:
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        fix = f". Run `import {__name__}.{name}` first." if name in ("jax", "torch") else ""
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{fix}")

    def __dir__() -> list[str]:
        return sorted([*__all__, *_SUBMODULES])
