"""The dense kernels of vLLM and DeepGEMM, called as vLLM calls them. Each is loaded when it is first called."""

import functools
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.shapes import BLOCK, Shape

E4M3_MAX = 448.0


@functools.cache
def vllm_folder() -> Path | None:
    spec = importlib.util.find_spec("vllm")
    return Path(spec.origin).parent if spec and spec.origin else None


def has_deep_gemm() -> bool:
    return _find_deep_gemm() is not None


@functools.cache
def _find_deep_gemm() -> Any:
    """A package of its own comes before the copy inside vLLM, as it does for vLLM."""
    inside = [str(folder / "third_party")] if (folder := vllm_folder()) else []
    return importlib.util.find_spec("deep_gemm") or PathFinder.find_spec("deep_gemm", inside)


@functools.cache
def _vllm() -> Any:
    """Loads only the kernels. Importing vLLM would change Inductor, which compiles other peers."""
    torch.ops.load_library(f"{vllm_folder()}/_C_stable_libtorch.abi3.so")  # type: ignore[no-untyped-call]
    return torch.ops._C


@functools.cache
def _deep_gemm() -> Any:
    module = sys.modules["deep_gemm"] = importlib.util.module_from_spec(_find_deep_gemm())
    _find_deep_gemm().loader.exec_module(module)
    if hasattr(module, "set_pdl"):
        module.set_pdl(True)  # Its launches then overlap, as ours do.
    return module


def empty_block_scales(m: int, k: int, device: torch.device, alignment: int = 4) -> Tensor:
    """Returns room for the scales of a's blocks. They are M-major, by default aligned as DeepGEMM takes them."""
    return torch.empty(-(-k // BLOCK), -(-m // alignment) * alignment, device=device).T[:m]


def vllm_matmul(a: Tensor, scale_a: Tensor, b: Tensor, scale_b: Tensor) -> Tensor:
    """The shapes of the scales choose between its rowwise and its block-scaled CUTLASS kernels."""
    out = a.new_empty(len(a), b.shape[1], dtype=torch.bfloat16)
    _vllm().cutlass_scaled_mm(out, a, b, scale_a, scale_b, None)
    return out


def deep_gemm_matmul(a: Tensor, scale_a: Tensor, b: Tensor, scale_b: Tensor) -> Tensor:
    out = a.new_empty(len(a), b.shape[1], dtype=torch.bfloat16)
    _deep_gemm().fp8_gemm_nt((a, scale_a), (b.T, scale_b.T), out, disable_ue8m0_cast=True)
    return out


def vllm_quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    codes, scale = torch.empty_like(x, dtype=torch.float8_e4m3fn), torch.empty(len(x), 1, device=x.device)
    _vllm().dynamic_per_token_scaled_fp8_quant(codes, x, scale, None)
    return codes, scale


def vllm_quantize_blocks(x: Tensor, *, for_deep_gemm: bool = False) -> tuple[Tensor, Tensor]:
    codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scale = empty_block_scales(len(x), x.shape[1], x.device, 4 if for_deep_gemm else 1)
    # The flags ask for scales that are not powers of two, are M-major, and have aligned columns.
    _vllm().per_token_group_fp8_quant(x, codes, scale, BLOCK, 1e-10, -E4M3_MAX, E4M3_MAX, False, True, for_deep_gemm)
    return codes, scale


def compile_deep_gemm(suite: Sequence[Shape]) -> None:
    """Leaves the kernels of these shapes in DeepGEMM's cache on disk."""
    device = torch.device("cuda")
    for m, n, k in suite if has_deep_gemm() else ():
        a, weight = (torch.empty(rows, k, dtype=torch.float8_e4m3fn, device=device) for rows in (m, n))
        scale_w = torch.empty(-(-n // BLOCK), -(-k // BLOCK), device=device)
        deep_gemm_matmul(a, empty_block_scales(m, k, device), weight.T, scale_w.T)
    torch.cuda.synchronize()
