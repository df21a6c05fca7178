"""Rowwise-scaled FP8 matmul for NVIDIA Hopper."""

from fp8mm._device import is_available
from fp8mm._errors import DriverError

__all__ = ["DriverError", "is_available"]
