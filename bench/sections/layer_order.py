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
CAPTURES = 3


def suite(rig: Rig) -> Iterator[Row]:
    for name, weights in shapes.LAYERS.items():
        yield from (_layer(rig, name, weights, m) for m in shapes.SUITE_ROWS)


def other_models(rig: Rig) -> Iterator[Row]:
    for name, weights in shapes.OTHER_LAYERS.items():
        yield from (_layer(rig, name, weights, m) for m in shapes.OTHER_ROWS)


def _layer(rig: Rig, name: str, weights: Sequence[tuple[int, int]], m: int) -> Row:
    size = sum(n * k for n, k in weights)
    copies = cold_copies(size)
    products = [Operands(Shape(m, n, k), rig.device, copies) for n, k in weights]
    # In a model each input has just been written, so it is in L2. Here the inputs share one buffer, to the same effect.
    inputs = max((each.a for each in products), key=torch.numel).flatten()
    for each in products:
        each.a = inputs[: each.a.numel()].view_as(each.a)
    steps = [{"fp8mm": each.ours(), "tensorwise": each.tensorwise(), "rowwise": each.rowwise()} for each in products]
    row: Row = {"case": f"{name}, {m} rows", "m": m, "kernel": "; ".join(each.kernel() for each in products)}
    verdicts = [check(step) for step in steps]
    for kind in ("wrong", "refused"):
        row[kind] = {entrant: reason for verdict in verdicts for entrant, reason in verdict[kind].items()}

    entrants = {
        entrant: Entrant(functools.partial(_in_turn, [step[entrant] for step in steps]), steps[-1][entrant].expected)
        for entrant in steps[0].keys() - row["wrong"].keys() - row["refused"].keys()
    }
    calls = graph_calls(2 * m * size, size, copies)
    races = [rig.timer.race(rig.capture(entrants, calls), rounds=5) for _ in range(CAPTURES)]
    for measure, pick in (("us", statistics.median), ("slowest_us", max)):
        row[measure] = {entrant: pick([race[entrant] for race in races]) for entrant in sorted(entrants)}
    return row


def _in_turn(steps: Sequence[Entrant], index: int) -> object:
    for step in steps[:-1]:
        step.call(index)
    return steps[-1].call(index)
