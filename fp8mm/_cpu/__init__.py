"""The operations on the CPU, over NumPy arrays of any strides. Arguments have already passed the checks."""

from fp8mm._cpu.experts import moe
from fp8mm._cpu.gemm import emulating_tensor_cores, multiply
from fp8mm._cpu.quantization import add, dequantize, quantize

__all__ = ["add", "dequantize", "emulating_tensor_cores", "moe", "multiply", "quantize"]
