"""The operations on the CPU, over NumPy arrays of any strides. Arguments have already passed the checks."""

from fp8mm._cpu.gemm import emulating_tensor_cores, grouped_matmul, matmul
from fp8mm._cpu.quantization import dequantize, quantize, quantize_static

__all__ = ["dequantize", "emulating_tensor_cores", "grouped_matmul", "matmul", "quantize", "quantize_static"]
