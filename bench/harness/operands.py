"""Seeded operands, and the matmul entrants that multiply them."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import fp8mm
from fp8mm._measure.timer import cold_copies, graph_calls
from harness import peers
from harness.peers import E4M3_MAX
from harness.rig import Entrant
from harness.shapes import BLOCK, Shape

# Rounding x to e4m3 moves a sum by about 3% of the typical one. This leaves room for the worst of 10^8 sums.
LINEAR_TOLERANCE = 0.25


def quantize_rows(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Rowwise quantization as PyTorch's users write it."""
    scale = (x.abs().amax(-1, keepdim=True).float() / E4M3_MAX).clamp_min(1e-12)
    return (x.float() / scale).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn), scale


def cold(x: torch.Tensor, copies: int) -> Callable[[int], torch.Tensor]:
    """Gives each call in turn another copy of x, with x's strides."""
    tensors = [x] + [x.clone() for _ in range(copies - 1)]
    return lambda index: tensors[index % copies]


class Operands:
    """Quantized normal data. The weight comes in enough copies that no call finds it in L2."""

    def __init__(self, shape: Shape, device: torch.device, copies: int | None = None) -> None:
        torch.manual_seed(0)
        self.shape, self.device = shape, device
        self.x = torch.randn(shape.m, shape.k, dtype=torch.bfloat16, device=device)
        self.a, self.scale_a = quantize_rows(self.x)
        self.w, self.scale_w = quantize_rows(torch.randn(shape.n, shape.k, device=device))
        self.scale_b = self.scale_w.T
        self.copies = copies or cold_copies(shape.n * shape.k)
        self.calls = graph_calls(shape.flops, shape.n * shape.k, self.copies)
        self.b = cold(self.w.T, self.copies)

    @functools.cached_property
    def sums(self) -> torch.Tensor:
        return self.a.float() @ self.w.float().T

    @functools.cached_property
    def product(self) -> torch.Tensor:
        return self.sums * self.scale_b * self.scale_a

    @functools.cached_property
    def block_scales(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns random scales for 1x128 blocks of a, which are M-major, and for 128x128 blocks of the weight."""
        m, n, k = self.shape
        scale_w = torch.empty(-(-n // BLOCK), -(-k // BLOCK), device=self.device)
        scale_a = peers.empty_block_scales(m, k, self.device)
        return scale_a.uniform_(0.5, 1.5).div_(E4M3_MAX), scale_w.uniform_(0.5, 1.5).div_(E4M3_MAX)

    @functools.cached_property
    def block_product(self) -> torch.Tensor:
        a = self.a.float() * self.block_scales[0].repeat_interleave(BLOCK, 1)[:, : self.shape.k]
        return a @ self.float_weight(by_blocks=True).T

    def float_weight(self, by_blocks: bool) -> torch.Tensor:
        if not by_blocks:
            return self.w.float() * self.scale_w
        _, n, k = self.shape
        return self.w.float() * self.block_scales[1].repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:n, :k]

    def kernel(self, accumulation: str = "accurate", *, by_blocks: bool = False) -> str:
        plan = fp8mm.explain(self.a, self.b(0), *self.scales(by_blocks), accumulation=accumulation)
        return str(plan.kernel) + (f", K split {plan.split_k} ways" if plan.split_k > 1 else "")

    def scales(self, by_blocks: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        return (self.block_scales[0], self.block_scales[1].T) if by_blocks else (self.scale_a, self.scale_b)

    def ours(self, accumulation: str = "accurate", *, by_blocks: bool = False, **options: Any) -> Entrant:
        scales = self.scales(by_blocks)
        return Entrant(
            lambda i: fp8mm.matmul(self.a, self.b(i), *scales, accumulation=accumulation, **options),
            self.block_product if by_blocks else self.product,
        )

    def rowwise(self, *, fast: bool = False) -> Entrant:
        return Entrant(self._scaled_mm(self.scale_a, self.scale_b, fast), self.product)

    def tensorwise(self, *, fast: bool = False, out_dtype: torch.dtype = torch.bfloat16) -> Entrant:
        one = torch.ones((), device=self.device)
        return Entrant(self._scaled_mm(one, one, fast, out_dtype), self.sums)

    def blockwise(self) -> Entrant:
        """Runs cuBLASLt's block-scaled kernel, with the scales in the layouts that it asks for."""
        scale_a, scale_w = self.block_scales
        return Entrant(self._scaled_mm(scale_a.T.contiguous().T, scale_w.T, False), self.block_product)

    def bfloat16(self) -> Entrant:
        # Values with all of bfloat16's bits in use draw more power than widened FP8 would, as real ones do.
        weight = torch.randn(self.shape.n, self.shape.k, dtype=torch.bfloat16, device=self.device)
        b = cold(weight.T, self.copies)
        return Entrant(lambda i: self.x @ b(i), self.x.float() @ weight.float().T)

    def fp8_entrants(self) -> dict[str, Entrant]:
        return {
            "fp8mm": self.ours(),
            "rowwise": self.rowwise(),
            "tensorwise": self.tensorwise(),
            "fp8mm fast": self.ours("fast"),
            "rowwise fast": self.rowwise(fast=True),
            "tensorwise fast": self.tensorwise(fast=True),
        }

    def installed_peers(self, by_blocks: bool = False) -> dict[str, Entrant]:
        """Each gets its scales in the layout that its kernel reads, so that it copies nothing."""
        scale_a, scale_b = self.scales(by_blocks)
        packed, calls = scale_a.T.contiguous().T, {}
        if peers.vllm_folder():
            calls["vLLM"] = lambda i: peers.vllm_matmul(self.a, packed, self.b(i), scale_b)
        if by_blocks and peers.has_deep_gemm():
            calls["DeepGEMM"] = lambda i: peers.deep_gemm_matmul(self.a, scale_a, self.b(i), scale_b)
        return {name: Entrant(call, self.block_product if by_blocks else self.product) for name, call in calls.items()}

    def linear_entrants(self, by_blocks: bool = False) -> dict[str, Entrant]:
        """These start from bfloat16 activations. The peers run vLLM's quantizer first."""
        scale_b, block = self.scales(by_blocks)[1], (BLOCK, BLOCK) if by_blocks else None
        calls = {"fp8mm": lambda i: fp8mm.linear(self.x, fp8mm.Quantized(self.b(i).T, scale_b.T, block=block))}
        if peers.vllm_folder():
            quantize = peers.vllm_quantize_blocks if by_blocks else peers.vllm_quantize_rows
            calls["vLLM"] = lambda i: peers.vllm_matmul(*quantize(self.x), self.b(i), scale_b)
            if by_blocks and peers.has_deep_gemm():
                aligned = functools.partial(peers.vllm_quantize_blocks, for_deep_gemm=True)
                calls["DeepGEMM"] = lambda i: peers.deep_gemm_matmul(*aligned(self.x), self.b(i), scale_b)
        expected = self.x.float() @ self.float_weight(by_blocks).T
        return {f"{name} linear": Entrant(call, expected, LINEAR_TOLERANCE) for name, call in calls.items()}

    def _scaled_mm(
        self, scale_a: torch.Tensor, scale_b: torch.Tensor, fast: bool, out_dtype: torch.dtype = torch.bfloat16
    ) -> Callable[[int], torch.Tensor]:
        options: dict[str, Any] = {"out_dtype": out_dtype, "use_fast_accum": fast}
        return lambda i: torch._scaled_mm(self.a, self.b(i), scale_a, scale_b, **options)
