"""The experts that vLLM's modular kernel calls. vLLM still routes the tokens, and moves them between ranks."""

import inspect
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w8a8_fp8 import (  # noqa: E501
    CompressedTensorsW8A8Fp8MoEMethod,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.model_executor.layers.quantization.online import fp8 as online

import fp8mm
from fp8mm.torch._layers.experts import MOST_EXPERTS
from fp8mm.torch._ops.operators import PITCH_BYTES
from fp8mm.vllm._linear import BLOCK
from fp8mm.vllm._option import changed_vllm

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")  # vLLM and fp8mm give these the same names.
_KNOWN_METHODS = (
    Fp8MoEMethod,
    CompressedTensorsW8A8Fp8MoEMethod,
    online.Fp8PerTensorOnlineMoEMethod,
    online.Fp8PerBlockOnlineMoEMethod,
    online.Fp8PtpcOnlineMoEMethod,
)


class Fp8mmExperts(FusedMoEExpertsModular):  # type: ignore[misc]
    expects_unquantized_inputs = True

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    @staticmethod
    def _supports_current_device() -> bool:
        return True

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return True

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return False

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation.value in _ACTIVATIONS

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        return True

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, tokens: int, _inner: int, hidden: int, *_others: Any) -> tuple[tuple[int, ...], ...]:
        """fp8mm takes its scratch memory from PyTorch, so only the result needs room."""
        return (0,), (0,), (tokens, hidden)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_others: Any,
    ) -> None:
        if expert_map is not None:
            # Padding has the id -1, which as an index would pick the last expert.
            topk_ids = torch.where(topk_ids < 0, topk_ids, expert_map[topk_ids])
        if apply_router_weight_on_input:  # vLLM has multiplied the tokens already.
            topk_weights = torch.ones_like(topk_weights)
        fp8mm.moe(
            hidden_states,
            self._quantized(w1, self.w1_scale),
            self._quantized(w2, self.w2_scale),
            topk_ids,
            topk_weights,
            activation=activation.value,
            out=output,
            device=None if output.is_cuda else "cpu",
        )

    def _quantized(self, weight: Tensor, scale: Tensor) -> fp8mm.Quantized[Tensor]:
        if self.block_shape:
            return fp8mm.Quantized(weight, scale, block=BLOCK)
        return fp8mm.Quantized(weight, scale.view(len(weight), -1, 1))


def obstacle(layer: Any, method: Any) -> str | None:
    """Says why fp8mm cannot run a layer of experts."""
    if type(method) not in _KNOWN_METHODS:
        return f"unknown format {type(method).__name__}"
    moe, parallel = method.moe, method.moe.moe_parallel_config
    if moe.moe_backend != "auto":
        return f"--moe-backend is {moe.moe_backend}"
    # Newer releases split a checkpoint's blocks where a rank's shard would cut them.
    block = getattr(method, "moe_block_shape", method.weight_block_size)
    if block is not None and list(block) != BLOCK:
        return "blocks of {}x{}".format(*block)
    if moe.has_bias:
        return "the experts have biases"
    if any(value is not None for value in (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)):
        return "the activation is clamped or scaled"
    if moe.num_local_experts > MOST_EXPERTS:
        return f"more than {MOST_EXPERTS} experts"
    if moe.hidden_dim % PITCH_BYTES or moe.intermediate_size_per_partition % PITCH_BYTES:
        return f"a size that is no multiple of {PITCH_BYTES}"
    if parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels:
        return f"--all2all-backend is {parallel.all2all_backend}"
    # vLLM's own test knows of the features that it has gained since this was written.
    is_supported, reason = Fp8mmExperts.is_supported_config(
        Fp8mmExperts, moe, None, None, FusedMoEActivationFormat.Standard
    )
    return None if is_supported else str(reason)


def take(method: Any) -> None:
    if inspect.isabstract(Fp8mmExperts):
        raise changed_vllm(f"experts must now implement {', '.join(sorted(Fp8mmExperts.__abstractmethods__))}")
    if not {"fp8_backend", "experts_cls"} <= vars(method).keys():
        raise changed_vllm(f"{type(method).__name__} no longer keeps its choice of experts")
    # Under this backend, vLLM leaves the weights as the checkpoint has them.
    method.fp8_backend, method.experts_cls = Fp8MoeBackend.TRITON, Fp8mmExperts
