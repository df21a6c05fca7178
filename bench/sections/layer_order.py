"""Times a decoder layer's four products in turn, as a model runs them."""

import functools
import statistics
from collections.abc import Iterator, Sequence

import torch

from fp8mm._measure.timer import cold_copies, graph_calls
from harness import shapes
from harness.operands import Operands
from harness.results import Row
from harness.rig import Entrant, Rig, check
from harness.shapes import Shape

# Where a launch's blocks land can differ from one capture to the next, so one capture would not be a fair sample.
CAPTURES, ROUNDS = 3, 3


def suite(rig: Rig) -> Iterator[Row]:
    for name, weights in shapes.LAYERS.items():
        yield from (_layer(rig, name, weights, m, by_blocks=False) for m in shapes.SUITE_ROWS)


def block_scales(rig: Rig) -> Iterator[Row]:
    for name, weights in shapes.LAYERS.items():
        yield from (_layer(rig, name, weights, m, by_blocks=True) for m in shapes.SUITE_ROWS)


def other_models(rig: Rig) -> Iterator[Row]:
    for name, weights in shapes.OTHER_LAYERS.items():
        yield from (_layer(rig, name, weights, m, by_blocks=False) for m in shapes.OTHER_ROWS)


def _entrants(rig: Rig, operands: Operands, by_blocks: bool) -> dict[str, Entrant]:
    entrants = {"fp8mm": operands.ours(by_blocks=by_blocks)} | operands.installed_peers(by_blocks)
    if not by_blocks:
        entrants |= {"tensorwise": operands.tensorwise(), "rowwise": operands.rowwise()}
    entrants |= rig.unchained(entrants, "fp8mm", "DeepGEMM" if by_blocks else "vLLM", "tensorwise")
    return entrants | operands.linear_entrants(by_blocks)


def _layer(rig: Rig, name: str, weights: Sequence[tuple[int, int]], m: int, *, by_blocks: bool) -> Row:
    size = sum(n * k for n, k in weights)
    copies = cold_copies(size)
    products = [Operands(Shape(m, n, k), rig.device, copies) for n, k in weights]
    # In a model each input has just been written, so it is in L2. Here the inputs share one buffer, to the same effect.
    widest = max(products, key=lambda each: each.shape.k)
    for each in products:
        each.a, each.x = (_start_of(shared, each.a.shape) for shared in (widest.a, widest.x))
    steps = [_entrants(rig, each, by_blocks) for each in products]
    kernels = "; ".join(each.kernel(by_blocks=by_blocks) for each in products)
    row: Row = {"case": f"{name}, {m} rows", "m": m, "kernel": kernels}
    verdicts = [check(step) for step in steps]
    for kind in ("wrong", "refused"):
        row[kind] = {entrant: reason for verdict in verdicts for entrant, reason in verdict[kind].items()}
    right = [entrant for entrant in steps[0] if all(entrant in verdict["error"] for verdict in verdicts)]
    row["error"] = {entrant: max(verdict["error"][entrant] for verdict in verdicts) for entrant in right}

    entrants = {
        entrant: Entrant(functools.partial(_in_turn, [step[entrant] for step in steps]), steps[-1][entrant].expected)
        for entrant in right
    }
    calls = graph_calls(2 * m * size, size, copies)
    races = [rig.timer.race(rig.capture(entrants, calls), rounds=ROUNDS) for _ in range(CAPTURES)]
    for measure, pick in (("us", statistics.median), ("slowest_us", max)):
        row[measure] = {entrant: pick([race[entrant] for race in races]) for entrant in right}
    return row


def _start_of(buffer: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return buffer.flatten()[: shape.numel()].view(shape)


def _in_turn(steps: Sequence[Entrant], index: int) -> object:
    for step in steps[:-1]:
        step.call(index)
    return steps[-1].call(index)
