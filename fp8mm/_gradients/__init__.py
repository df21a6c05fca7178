"""The gradients of the products and of moe, for any framework that provides `Arrays`.

Quantizing an operand counts as the identity, since rounding has no useful slope.
"""

from fp8mm._gradients.experts import MOE, Stack, run_experts, run_moe_apart, run_stacks
from fp8mm._gradients.operands import weight_of
from fp8mm._gradients.products import DEFAULT_RMS_EPS, LINEAR, MATMUL, activate
from fp8mm._gradients.protocol import Arguments, Arrays, Rule

__all__ = [
    "DEFAULT_RMS_EPS",
    "LINEAR",
    "MATMUL",
    "MOE",
    "Arguments",
    "Arrays",
    "Rule",
    "Stack",
    "activate",
    "run_experts",
    "run_moe_apart",
    "run_stacks",
    "weight_of",
]
