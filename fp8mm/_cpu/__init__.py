"""The operations on the CPU, over NumPy arrays of any strides. Arguments have already passed the checks."""

from fp8mm._cpu.gemm import grouped_matmul, matmul
from fp8mm._cpu.quantization import dequantize, quantize, quantize_static

__all__ = ["dequantize", "grouped_matmul", "matmul", "quantize", "quantize_static"]
