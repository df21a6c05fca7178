"""The gradients of the products and of moe, for any framework that provides `Arrays`.

Quantizing an operand counts as the identity, since rounding has no useful slope.
"""

from fp8mm._gradients.experts import MOE, run_experts, run_moe_apart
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
    "activate",
    "run_experts",
    "run_moe_apart",
]
