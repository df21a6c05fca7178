"""Sections that start from bfloat16 activations: quantize, linear, and Gram matrices."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch._dynamo

import fp8mm
from fp8mm._measure.timer import cold_copies, graph_calls
from fp8mm._ops.operations import quantize_both_ways
from harness import shapes
from harness.operands import LINEAR_TOLERANCE, Operands, cold, quantize_rows
from harness.results import Row, case
from harness.rig import Entrant, Rig, compiled

# It returns the codes and their scales.
Quantizer = Callable[[torch.Tensor], Iterable[torch.Tensor]]

E4M3_TOLERANCE = 2.0**-4
# The M that the shared compilations are tuned for: one for decode, and one for the rest.
FEW_ROWS, MANY_ROWS = 16, 4096


def quantize(rig: Rig) -> Iterator[Row]:
    """Against a compilation for the exact shape. The shared one, which `linear` uses, runs too, to show its cost."""
    for m, k in shapes.QUANTIZED:
        x = torch.randn(m, k, dtype=torch.bfloat16, device=rig.device)
        quantizers: dict[str, Quantizer] = {
            "fp8mm": fp8mm.quantize,
            "compiled": _compiled(m, k, rig.device, any_m=False),
            "compiled for any M": _shared(m, k, rig.device),
        }
        for source, copies in (("rotated inputs", cold_copies(x.nbytes)), ("one input", 1)):
            entrants = {name: _quantizing(function, cold(x, copies)) for name, function in quantizers.items()}
            row = {"case": f"{m}x{k}, {source}", "m": m, "k": k}
            yield row | rig.race(entrants, graph_calls(0, 3 * m * k, copies))


def quantize_modes(rig: Rig) -> Iterator[Row]:
    """Times each way to quantize beside a plain copy, from which the time of one read and one write follows."""
    for m, k in shapes.QUANTIZED_LARGE:
        x = torch.randn(m, k, dtype=torch.bfloat16, device=rig.device)
        copies = cold_copies(x.nbytes)
        inputs, expected, ones = cold(x, copies), x.float(), torch.ones_like(x[0])
        modes: dict[str, dict[str, Any]] = {
            "by row": {},
            "by column": {"axis": 0},
            "per tensor": {"axis": None},
            "by 1x128": {"block": (1, 128)},
            "by 128x128": {"block": (128, 128)},
            "with RMSNorm": {"rms_weight": ones},
        }
        entrants = {"copy": Entrant(lambda i: inputs(i).clone(), expected)}  # noqa: B023
        for name, options in modes.items():
            entrants[f"fp8mm {name}"] = Entrant(
                functools.partial(_quantize_input, inputs, options),
                torch.nn.functional.rms_norm(expected, (k,)) if "rms_weight" in options else expected,
                E4M3_TOLERANCE,
                fp8mm.Quantized.dequantize,
            )
        entrants["fp8mm both ways"] = Entrant(
            lambda i: quantize_both_ways(inputs(i)),  # noqa: B023
            torch.stack([expected, expected]),
            E4M3_TOLERANCE,
            lambda parts: torch.stack([fp8mm.dequantize(*parts[:2]), fp8mm.dequantize(*parts[2:])]),
        )
        yield {"case": f"{m}x{k}", "m": m, "k": k} | rig.race(entrants, graph_calls(0, 3 * m * k, copies))


def _quantize_input(inputs: Callable[[int], torch.Tensor], options: dict[str, Any], index: int) -> object:
    return fp8mm.quantize(inputs(index), **options)


def linear(rig: Rig) -> Iterator[Row]:
    for shape in shapes.SUITES["suite"]:
        operands = Operands(shape, rig.device)
        yield case(shape) | rig.race(_linear_entrants(operands), operands.calls)


def gram(rig: Rig) -> Iterator[Row]:
    for rows, columns, axis in shapes.GRAM:
        name = f"{'X @ X.T' if axis else 'X.T @ X'} of {rows}x{columns}"
        yield {"case": name} | _race_gram(
            rig, torch.randn(rows, columns, dtype=torch.bfloat16, device=rig.device), axis
        )


def _race_gram(rig: Rig, x: torch.Tensor, axis: int) -> Row:
    def pair(matrix: Any) -> tuple[Any, Any]:
        return (matrix, matrix.T) if axis else (matrix.T, matrix)

    calls: dict[str, Callable[[int], object]] = {
        "fp8mm": lambda _: fp8mm.matmul(*pair(x)),
        "fp8mm quantized by hand": lambda _: fp8mm.matmul(*pair(fp8mm.quantize(x, axis=axis))),
        "bfloat16": lambda _: torch.matmul(*pair(x)),
    }
    expected = torch.matmul(*pair(x.float()))
    entrants = {name: Entrant(call, expected, LINEAR_TOLERANCE) for name, call in calls.items()}
    return rig.race(entrants, graph_calls(2 * x.numel() * len(expected), x.nbytes, 1))


def _quantizing(quantizer: Quantizer, inputs: Callable[[int], torch.Tensor]) -> Entrant:
    return Entrant(lambda i: quantizer(inputs(i)), inputs(0).float(), E4M3_TOLERANCE, _dequantized)


def _dequantized(pair: Iterable[torch.Tensor]) -> torch.Tensor:
    data, scale = pair
    return data.float() * scale


def _linear_entrants(operands: Operands) -> dict[str, Entrant]:
    x, b, scale_w, scale_b = operands.x, operands.b, operands.scale_w, operands.scale_b
    expected = x.float() @ b(0).float() * scale_b
    quantizer = _shared(operands.shape.m, operands.shape.k, operands.device)

    def two_steps(index: int) -> torch.Tensor:
        a, scale_a = quantizer(x)
        return torch._scaled_mm(a, b(index), scale_a, scale_b, out_dtype=torch.bfloat16)

    return {
        "fp8mm": Entrant(lambda i: fp8mm.linear(x, b(i).T, scale_w), expected, LINEAR_TOLERANCE),
        "compiled + rowwise": Entrant(two_steps, expected, LINEAR_TOLERANCE),
        "bfloat16": operands.bfloat16(),
    }


def _shared(m: int, k: int, device: torch.device) -> Quantizer:
    """K is fixed and M is not, as in a server: three compilations for each K serve the whole suite."""
    if m == 1:
        return _compiled(1, k, device, any_m=False)
    return _compiled(FEW_ROWS if m in shapes.REGIMES["decode"] else MANY_ROWS, k, device, any_m=True)


@functools.cache
def _compiled(m: int, k: int, device: torch.device, *, any_m: bool) -> Quantizer:
    # Inductor's cache would hand back a kernel that was tuned for another M.
    quantizer = compiled(quantize_rows, fx_graph_cache=not any_m)
    example = torch.randn(m, k, dtype=torch.bfloat16, device=device)
    if any_m:
        torch._dynamo.maybe_mark_dynamic(example, 0)
    quantizer(example)
    return quantizer
