"""The operators that stand for linear layers in vLLM's graphs, and the code that Inductor writes for them.

A step that is too long for a CUDA graph often waits for the host, and PyTorch's dispatcher would add half to the time
of each call. So compiled code calls the plain functions. The operators of fp8mm.torch are left as they are, since other
graphs of this process may be cached for one that has no plug-in.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen

from fp8mm._gradients import DEFAULT_RMS_EPS
from fp8mm._ops.operations import add_and_linear, linear
from fp8mm.torch._ops.dispatch import Operator
from fp8mm.torch._ops.operators import empty_linear

_LAYER = (
    "Tensor weight, Tensor weight_scale, int[]? weight_block, Tensor? bias, Tensor? input_scale, ScalarType out_dtype, "
    f"str? activation=None, bool gated=False, Tensor? rms_weight=None, float rms_eps={DEFAULT_RMS_EPS}"
)


def _empty_with_total(x: Tensor, **others: Any) -> tuple[Tensor, Tensor]:
    return empty_linear(x, **others), x.new_empty(x.shape)


LINEAR = Operator(f"_served_linear(Tensor x, {_LAYER}) -> Tensor", linear, empty_linear)
ADD_AND_LINEAR = Operator(
    f"_served_add_and_linear(Tensor x, Tensor addend, {_LAYER}) -> (Tensor, Tensor)", add_and_linear, _empty_with_total
)


def _write_call(operator: Operator, node: Any, write_line: Callable[[str], None]) -> None:
    package = "__import__('fp8mm')"  # The generated module has no import for it.
    arguments = {name: code for name, code in operator.named(node.codegen_args()).items() if code != "None"}
    if block := arguments.pop("weight_block", None):
        parts = f"{arguments['weight']}, {arguments.pop('weight_scale')}, 'e4m3', (*{block},)"
        arguments["weight"] = f"{package}._ops.quantized.pack({parts})"
    if node.get_device().type == "cpu":
        arguments["device"] = "'cpu'"
    keywords = ", ".join(f"{name}={code}" for name, code in arguments.items())
    write_line(f"{node.get_name()} = {package}._ops.operations.{operator.function.__name__}({keywords})")


for _operator in LINEAR, ADD_AND_LINEAR:
    _writer = CustomCodegen(python=functools.partial(_write_call, _operator))
    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{_operator.overload}"] = _writer
