"""The relative error (Frobenius) of float32 results against float64, as K grows."""

from collections.abc import Iterator
from typing import Any

import torch

import fp8mm
from harness import peers, shapes
from harness.operands import quantize_rows
from harness.results import Row, case
from harness.rig import Rig


def error_against_k(rig: Rig) -> Iterator[Row]:
    one = torch.ones((), device=rig.device)
    options: dict[str, Any] = {"out_dtype": torch.float32}
    for data, draw in (("normal", torch.randn), ("positive", torch.rand)):
        for shape in shapes.ERROR_AGAINST_K:
            torch.manual_seed(0)
            a, w = (quantize_rows(draw(rows, shape.k, device=rig.device))[0] for rows in (shape.m, shape.n))
            results = {
                "fp8mm": fp8mm.matmul(a, w.T, one, one, **options),
                "fp8mm invariant": fp8mm.matmul(a, w.T, one, one, accumulation="invariant", **options),
                "fp8mm fast": fp8mm.matmul(a, w.T, one, one, accumulation="fast", **options),
                "tensorwise": torch._scaled_mm(a, w.T, one, one, **options),
                "tensorwise fast": torch._scaled_mm(a, w.T, one, one, use_fast_accum=True, **options),
            }
            if peers.vllm_folder():  # It has no float32 result, and rounding to bfloat16 alone costs 1.7e-3.
                rows, columns = torch.ones(shape.m, 1, device=rig.device), torch.ones(1, shape.n, device=rig.device)
                results["fp8mm to bfloat16"] = fp8mm.matmul(a, w.T, rows, columns)
                results["vLLM to bfloat16"] = peers.vllm_matmul(a, rows, w.T, columns)
            exact = a.double() @ w.double().T
            errors = {
                name: float(torch.dist(result.double(), exact) / exact.norm()) for name, result in results.items()
            }
            promotes = fp8mm.explain(a, w.T, one, one, accumulation="fast", **options).promotes
            yield case(shape) | {"case": f"{shape}, {data}", "fast_promotes": promotes, "error": errors}
