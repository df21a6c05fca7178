"""The kernel that vLLM's FP8 linear methods call in place of their own."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import CompressedTensorsW8A8Fp8
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod
from vllm.model_executor.layers.quantization.online import fp8 as online
from vllm.model_executor.utils import replace_parameter

from fp8mm._base.blocks import SCALE_BLOCK
from fp8mm.torch._ops.operators import PITCH_BYTES
from fp8mm.vllm._operators import LINEAR
from fp8mm.vllm._option import changed_vllm

BLOCK = [SCALE_BLOCK, SCALE_BLOCK]
_LINEAR = LINEAR.overload

_KNOWN_OWNERS = (
    Fp8LinearMethod,
    CompressedTensorsW8A8Fp8,
    online.Fp8PerTensorOnlineLinearMethod,
    online.Fp8PerBlockOnlineLinearMethod,
    online.Fp8PtpcOnlineLinearMethod,
)


class Fp8mmLinearKernel:
    """It keeps no tensor, since vLLM replaces a layer's parameters when it loads new weights."""

    def __init__(self, config: Any, block: list[int] | None, scale_name: str) -> None:
        self.config, self.block, self.scale_name = config, block, scale_name

    def input_quant_key(self) -> None:
        """The input must be floats."""

    def process_weights_after_loading(self, layer: Any) -> None:
        weight = self._weight(layer)
        if weight.shape != tuple(self.config.weight_shape) or weight.stride(1) != 1:
            raise changed_vllm(f"a weight of {tuple(self.config.weight_shape)} arrives in another layout")
        # vLLM's own subclasses of Parameter cannot be compiled, and its kernels replace them at this point.
        for name in "weight", self.scale_name:
            if type(getattr(layer, name)) is not torch.nn.Parameter:
                replace_parameter(layer, name, getattr(layer, name).data)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        scale, input_scale = getattr(layer, self.scale_name), getattr(layer, "input_scale", None)
        result: Tensor = _LINEAR(x, self._weight(layer), scale, self.block, bias, input_scale, self.config.out_dtype)
        return result

    def _weight(self, layer: Any) -> Tensor:
        """vLLM transposes every weight that has no blocks."""
        weight: Tensor = layer.weight
        return weight if self.block else weight.t()


def _kernel_owner(layer: Any, method: Any) -> Any:
    """Under compressed-tensors, the method passes its work on to the layer's scheme."""
    return getattr(layer, "scheme", method)


def obstacle(layer: Any, method: Any, config: Any) -> str | None:
    """Says why fp8mm cannot run a linear layer whose weights have been created."""
    owner = _kernel_owner(layer, method)
    if type(owner) not in _KNOWN_OWNERS:
        return f"unknown format {type(owner).__name__}"
    if config.kernel_config.linear_backend != "auto":
        return f"--linear-backend is {config.kernel_config.linear_backend}"
    if owner.activation_quant_key is None or getattr(owner, "use_marlin", False):
        return "only the weights are quantized"
    if layer.weight_block_size is not None and list(layer.weight_block_size) != BLOCK:
        return "blocks of {}x{}".format(*layer.weight_block_size)
    if getattr(owner, "is_scale_e8m0", False):
        return "scales stored as exponents"
    if layer.weight.shape[1] % PITCH_BYTES:  # The weight would be repacked on every call.
        return f"an input size that is no multiple of {PITCH_BYTES}"
    return None


def take(layer: Any, method: Any) -> None:
    owner = _kernel_owner(layer, method)
    block = layer.weight_block_size and BLOCK
    scale_name = "weight_scale_inv" if block and owner is method else "weight_scale"
    owner.fp8_linear = Fp8mmLinearKernel(owner.fp8_linear.config, block, scale_name)
    # The replaced kernel may have invited the model to quantize its input. Releases differ in how that is taken back.
    vars(layer).pop("input_quant_key", None)
    layer.requires_unquantized_input = True
