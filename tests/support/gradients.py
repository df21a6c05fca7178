"""Operands that FP8 holds exactly, and the float64 references that gradients are held to."""

import pytest

torch = pytest.importorskip("torch")

from fp8mm.torch import dequantize, quantize  # noqa: E402

EXACT = 4e-3  # This allows for the tensor cores' short sums, and for one rounding to bfloat16.


def powers(device, *shape):
    """Returns signed powers of two, whose magnitudes differ from one index to the next along every axis."""
    exponents = torch.randint(2, shape)
    for axis, length in list(enumerate(shape))[-2:]:
        exponents = exponents + torch.randint(3, (length, *[1] * (len(shape) - axis - 1)))
    return ((torch.randint(2, shape) * 2 - 1) * 2.0**-exponents).to(device)


def exactly_quantized(weight, block):
    quantized = quantize(weight, block=block)
    torch.testing.assert_close(dequantize(quantized), weight)
    return quantized, weight.double()


def with_exact_weights(module):
    for name, parameter in module.named_parameters():
        if not name.endswith("bias"):
            parameter.data = powers(parameter.device, *parameter.shape)
    return module


def leaves(tensors):
    return [each.detach().requires_grad_() for each in tensors]


def routes(device, tokens, top, count):
    """Some ids name no expert, and some repeat."""
    return torch.randint(-1, count + 1, (*tokens, top)).to(device), powers(device, *tokens, top)


def by_experts(x, gate_up, down, ids, shares):
    total = 0
    for expert in range(len(down)):
        gate, up = (x @ gate_up[expert].T).chunk(2, -1)
        share = (shares * (ids == expert)).sum(-1, keepdim=True)
        total = total + (torch.nn.functional.silu(gate) * up) @ down[expert].T * share
    return total


def assert_near(result, expected, bound):
    """Holds each row and each column to the bound. One that is far smaller than the rest is held to a share of them."""
    result, expected = torch.atleast_2d(result.double(), expected.double())
    for axis in (axis for axis in (-1, -2) if expected.shape[axis] >= 8 or expected.shape[-3 - axis] < 8):
        sizes = expected.norm(dim=axis)
        errors = (result - expected).norm(dim=axis) / (sizes + sizes.mean() / 10 + 1e-30)
        assert errors.max() <= bound
