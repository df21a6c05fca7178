"""vLLM's expert kernels. It is imported by the first call of one, where a failure counts as a refusal."""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fp8mm
from harness import peers
from harness.shapes import BLOCK, MOE_TOKENS, Experts

# It takes the tokens, each one's experts as int32, and their weights.
Layer = Callable[[Tensor, Tensor, Tensor], Any]


@functools.cache
def _engine_config() -> Any:
    from vllm.config import VllmConfig
    from vllm.v1.worker.workspace import init_workspace_manager

    config = VllmConfig()
    init_workspace_manager(torch.device("cuda", torch.cuda.current_device()))
    # Until vLLM has seen a stream being set, it may switch to one of its own, which the timer does not watch.
    torch.cuda.set_stream(torch.cuda.current_stream())
    return config


class VllmExperts:
    def __init__(self, model: Experts, gate_up: fp8mm.Quantized[Tensor], down: fp8mm.Quantized[Tensor]) -> None:
        self.model, self.by_blocks = model, gate_up.block is not None
        self.weights, self.scales = (gate_up.data, down.data), (gate_up.scale, down.scale)
        self.kernels: dict[str, Any] = {}

    def layers(self) -> dict[str, Layer]:
        """Returns every way that vLLM has to run these experts, or none if it is not installed."""
        if not (folder := peers.vllm_folder()):
            return {}
        ways: dict[str, Layer] = {"Triton": functools.partial(self._modular, "TritonExperts"), "function": self._plain}
        if not self.by_blocks:
            ways["CUTLASS"] = functools.partial(self._modular, "CutlassExpertsFp8")
        # vLLM has tuned few combinations of card and scales. For the others, its nearest tuning may beat its defaults.
        sizes, blocks = f"E={self.model.experts},N={self.model.inner}", f"block_shape=[{BLOCK},{BLOCK}]"
        name = f"{sizes},device_name=NVIDIA_H200,dtype=fp8_w8a8,{blocks}.json"
        if (path := folder / "model_executor/layers/fused_moe/configs" / name).exists():
            ways["Triton retuned"] = functools.partial(self._retuned, json.loads(path.read_text()))
        prefix = "vLLM blocks" if self.by_blocks else "vLLM rows"
        return {f"{prefix} {name}": functools.partial(_in_engine, layer) for name, layer in ways.items()}

    @functools.cached_property
    def _quantization(self) -> Any:
        from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config

        by_rows = not self.by_blocks
        return fp8_w8a8_moe_quant_config(
            *self.scales,
            per_act_token_quant=by_rows,
            per_out_ch_quant=by_rows,
            block_shape=None if by_rows else [BLOCK, BLOCK],
        )

    def _modular(self, kind: str, x: Tensor, ids: Tensor, shares: Tensor) -> Any:
        from vllm.model_executor.layers import fused_moe
        from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
        from vllm.model_executor.layers.fused_moe.prepare_finalize import MoEPrepareAndFinalizeNoDPEPModular

        experts, silu = self.model.experts, fused_moe.MoEActivation.SILU
        if kind not in self.kernels:
            routing, one_gpu = (
                fused_moe.RoutingMethodType.Renormalize,
                fused_moe.FusedMoEParallelConfig.make_no_parallel(),
            )
            config = fused_moe.FusedMoEConfig(
                *self.model, experts, experts, silu, x.device, routing, one_gpu, x.dtype, max_num_tokens=max(MOE_TOKENS)
            )
            products = getattr(fused_moe, kind)(config, self._quantization)
            self.kernels[kind] = FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPModular(), products)
        return self.kernels[kind].apply(x, *self.weights, shares, ids, silu, experts, None, False)

    def _plain(self, x: Tensor, ids: Tensor, shares: Tensor) -> Any:
        from vllm.model_executor.layers.fused_moe import fused_experts

        return fused_experts(x, *self.weights, shares, ids, quant_config=self._quantization)

    def _retuned(self, tunings: dict[str, Any], x: Tensor, ids: Tensor, shares: Tensor) -> Any:
        from vllm.model_executor.layers.fused_moe import override_config

        nearest = min(filter(str.isdigit, tunings), key=lambda tokens: abs(int(tokens) - len(x)))
        with override_config(dict(tunings[nearest])):
            return self._modular("TritonExperts", x, ids, shares)


def _in_engine(layer: Layer, *arguments: Tensor) -> Any:
    from vllm.config import set_current_vllm_config

    with set_current_vllm_config(_engine_config()):
        return layer(*arguments)


def compile_experts(model: Experts, by_blocks: bool) -> None:
    """Leaves the kernels of this layer in Triton's cache on disk."""

    def weight(n: int, k: int) -> fp8mm.Quantized[Tensor]:
        codes = torch.empty(model.experts, n, k, dtype=torch.float8_e4m3fn, device="cuda")
        scale = torch.ones(model.experts, *((n // BLOCK, k // BLOCK) if by_blocks else (n, 1)), device="cuda")
        return fp8mm.Quantized(codes, scale, block=(BLOCK, BLOCK) if by_blocks else None)

    experts = VllmExperts(model, weight(2 * model.inner, model.width), weight(model.width, model.inner))
    for tokens in MOE_TOKENS:
        x = torch.zeros(tokens, model.width, dtype=torch.bfloat16, device="cuda")
        shares, ids = torch.rand(tokens, model.experts, device="cuda").topk(model.top)
        for layer in experts.layers().values():
            layer(x, ids.int(), shares)
    torch.cuda.synchronize()
