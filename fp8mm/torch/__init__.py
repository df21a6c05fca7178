"""FP8 layers and operators for PyTorch, which work under torch.compile and in CUDA graphs."""

from fp8mm.torch._convert import Conversion, convert
from fp8mm.torch._functional import linear, scaled_grouped_mm, scaled_mm
from fp8mm.torch._linear import Linear

__all__ = ["Conversion", "Linear", "convert", "linear", "scaled_grouped_mm", "scaled_mm"]
