"""Sections that time matmul on the GPU."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch

import fp8mm
from harness import shapes
from harness.operands import Operands
from harness.results import Row, case
from harness.rig import Entrant, Rig
from harness.shapes import Shape


def against_peers(rig: Rig, suite: Sequence[Shape]) -> Iterator[Row]:
    """Every peer in both accumulation modes, and the accurate ones again with a foreign kernel between the calls."""
    for shape in suite:
        operands = Operands(shape, rig.device)
        entrants = operands.fp8_entrants() | operands.installed_peers() | {"bfloat16": operands.bfloat16()}
        entrants |= rig.unchained(entrants, "fp8mm", "rowwise", "tensorwise", "vLLM")
        kernels = {"kernel": operands.kernel(), "fast_kernel": operands.kernel("fast")}
        yield case(shape) | kernels | rig.race(entrants, operands.calls)


def block_scales(rig: Rig) -> Iterator[Row]:
    for shape in shapes.BLOCK_SCALED:
        yield case(shape) | _race_blocks(rig, Operands(shape, rig.device))


def _race_blocks(rig: Rig, operands: Operands) -> Row:
    scale_a, scale_b = operands.scales(by_blocks=True)
    row_major = scale_a.contiguous()
    entrants = {
        "fp8mm": operands.ours(by_blocks=True),
        "fp8mm row-major": Entrant(
            lambda i: fp8mm.matmul(operands.a, operands.b(i), row_major, scale_b), operands.block_product
        ),
        "fp8mm rowwise": operands.ours(),
        "blockwise": operands.blockwise(),
        **operands.installed_peers(by_blocks=True),
    }
    return {"kernel": operands.kernel(by_blocks=True)} | rig.race(entrants, operands.calls)


def epilogues(rig: Rig) -> Iterator[Row]:
    """Times each activation inside the kernel and as a kernel of its own, and float32 results."""
    for shape in shapes.EPILOGUES:
        operands = Operands(shape, rig.device)
        plain = operands.ours()
        entrants = {"fp8mm": plain, "fp8mm float32": operands.ours(out_dtype=torch.float32)}
        entrants["tensorwise float32"] = operands.tensorwise(out_dtype=torch.float32)
        for name in ("relu", "silu", "gelu"):
            function = getattr(torch.nn.functional, name)
            expected = function(operands.product)
            entrants[f"fp8mm {name}"] = Entrant(operands.ours(activation=name).call, expected)
            entrants[f"separate {name}"] = Entrant(functools.partial(_then, plain.call, function), expected)
        yield case(shape) | rig.race(entrants, operands.calls)


def roofline(rig: Rig) -> Iterator[Row]:
    """The best rates that any FP8 entrant reaches on these two shapes stand for the GPU's limits."""
    for limit, shape in (("memory", shapes.MEMORY_BOUND), ("compute", shapes.COMPUTE_BOUND)):
        operands = Operands(shape, rig.device)
        yield case(shape) | {"limit": limit} | rig.race(operands.fp8_entrants(), operands.calls)


def sustained(rig: Rig) -> Iterator[Row]:
    for shape in shapes.SUSTAINED:
        operands = Operands(shape, rig.device)
        yield case(shape) | rig.race(operands.fp8_entrants(), operands.calls, sustained=True)


def invariant(rig: Rig) -> Iterator[Row]:
    for shape in shapes.SUITES["suite"]:
        operands = Operands(shape, rig.device)
        entrants = {"fp8mm": operands.ours(), "fp8mm invariant": operands.ours("invariant")}
        yield case(shape) | {"kernel": operands.kernel("invariant")} | rig.race(entrants, operands.calls)


def odd_n(rig: Rig) -> Iterator[Row]:
    """Against the next multiple of 16, which is the nearest N that the peers accept."""
    for shape in shapes.ODD_N:
        odd = Operands(shape, rig.device)
        aligned = Operands(shape._replace(n=-(-shape.n // 16) * 16), rig.device)
        entrants = {"fp8mm": odd.ours(), "fp8mm aligned": aligned.ours(), "rowwise aligned": aligned.rowwise()}
        yield case(shape) | {"kernel": odd.kernel()} | rig.race(entrants, odd.calls)


def repack(rig: Rig) -> Iterator[Row]:
    """What a weight's layout adds to one product, beside a plain copy of the weight."""
    operands = Operands(shapes.REPACKED, rig.device)
    w, k = operands.w, shapes.REPACKED.k

    def spread(x: torch.Tensor, pitch: int, step: int = 1) -> torch.Tensor:
        return x.new_empty(len(x), pitch)[:, : k * step : step].copy_(x)

    pitch = -(-k // 128) * 128
    a, in_place = spread(operands.a, pitch), spread(w, pitch)

    def multiplying(b: torch.Tensor) -> Entrant:
        return Entrant(lambda _: fp8mm.matmul(a, b, operands.scale_a, operands.scale_b), operands.product)

    layouts = {"unaligned rows": w.T, "row-major": w.T.contiguous(), "every other byte": spread(w, 2 * pitch, 2).T}
    for name, b in layouts.items():
        entrants = {"fp8mm": multiplying(b), "fp8mm in place": multiplying(in_place.T)}
        entrants["copy"] = Entrant(lambda _: w.clone(), w.float())
        yield case(shapes.REPACKED) | {"case": name} | rig.race(entrants, operands.calls)


def _then(call: Callable[[int], object], function: Callable[[object], object], index: int) -> object:
    return function(call(index))
