"""FP8 layers and functions for PyTorch, which work under torch.compile and in CUDA graphs."""

from fp8mm.torch import _stored, functional
from fp8mm.torch._convert.report import Conversion
from fp8mm.torch._convert.swap import convert
from fp8mm.torch._convert.training import convert_for_training
from fp8mm.torch._layers.experts import Experts
from fp8mm.torch._layers.linear import Linear
from fp8mm.torch._layers.training import TrainingExperts, TrainingLinear
from fp8mm.torch._libraries import hooks as _hooks  # noqa: F401
from fp8mm.torch._ops.drop_ins import scaled_grouped_mm, scaled_mm
from fp8mm.torch._ops.functions import dequantize, grouped_matmul, linear, matmul, quantize
from fp8mm.torch._ops.moe import moe
from fp8mm.torch._ops.topk import matmul_topk

__all__ = [
    "Conversion",
    "Experts",
    "Linear",
    "TrainingExperts",
    "TrainingLinear",
    "convert",
    "convert_for_training",
    "dequantize",
    "functional",
    "grouped_matmul",
    "linear",
    "matmul",
    "matmul_topk",
    "moe",
    "quantize",
    "scaled_grouped_mm",
    "scaled_mm",
]

_stored.offer_old_paths()
# Pickles then name the public path, and files may move.
for _name in {*__all__} - {"functional"}:
    globals()[_name].__module__ = __name__
