"""A linear layer that keeps its float parameters, and runs its product and both gradients in FP8."""

import torch
from torch import Tensor, nn

from fp8mm.torch._ops.functions import linear

# torch.fx.symbolic_trace then records each call of this function, and does not look inside.
torch.fx.wrap("_forward")


class TrainingLinear(nn.Linear):
    """An `nn.Linear` whose three products run in e4m3. Each operand is scaled along the axis that its product sums."""

    def forward(self, input: Tensor) -> Tensor:
        return _forward(input, self.weight, self.bias)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear(x, weight, None, bias, fp8_backward=True)
