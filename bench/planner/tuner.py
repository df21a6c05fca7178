"""Times every variant on each shape, and reports what the planner's choice loses to the best.

A model never runs one product twice in a row, so another product runs between the calls, and its time is taken off.
"""

import argparse
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

import fp8mm
from fp8mm._launch import hardware
from fp8mm._measure import tuning
from fp8mm._measure.timer import graph_calls
from fp8mm._measure.tuning import Candidate
from harness import results, shapes
from harness.operands import Operands
from harness.results import Row, case
from harness.rig import Rig
from harness.shapes import Shape

# Besides each variant's best-predicted launch, this many of the best-predicted overall are timed.
FAVOURITES, FAVOURITES_PER_VARIANT = 48, 8
# A launch that is predicted to be this much slower than the best would take most of the tuner's time, and cannot win.
HOPELESS = 2.0
FINALISTS = 4
HEAT_GRAPH_US, FINAL_GRAPH_US = 200, 600
SPACER = Shape(16, 8192, 2048)
# Random shapes take these in turn, so that the model learns what each costs.
EPILOGUES: list[dict[str, Any]] = [
    *[{}] * 7,
    {"out_dtype": "float32"},
    {"activation": "gelu"},
    {"activation": "silu", "gated": True},
]


def entrants(candidates: Sequence[Candidate]) -> list[Candidate]:
    chosen: list[Candidate] = []
    per_variant = Counter[str]()
    for candidate in candidates:
        allowed = FAVOURITES_PER_VARIANT if len(chosen) < FAVOURITES else 1
        name = candidate.variant["name"]
        if per_variant[name] < allowed and candidate.predicted_us < HOPELESS * candidates[0].predicted_us:
            per_variant[name] += 1
            chosen.append(candidate)
    return chosen


class Tuner:
    def __init__(self) -> None:
        self.rig = Rig()
        self.spacer = self._caller(Operands(SPACER, self.rig.device), {})
        self.spacer_graph = self.rig.timer.capture(self.spacer, 40)

    def tune(self, shape: Shape, options: dict[str, Any]) -> Row:
        """Short heats pick the finalists. They race afresh, so that a lucky heat does not pass for the best time."""
        operands = Operands(shape._replace(n=shape.n * options.get("groups", 1)), self.rig.device)
        candidates = {str(each): each for each in entrants(tuning.candidates(*shape, **options))}
        planned = next(iter(candidates))
        call = self._caller(operands, options)
        traffic = shape.traffic + (operands.shape.n - shape.n) * shape.k

        def race(names: Iterable[str], graph_us: int, rounds: int) -> dict[str, float]:
            calls = graph_calls(shape.flops, traffic + SPACER.traffic, min(operands.copies, 16), graph_us)
            graphs = {"spacer": self.spacer_graph}
            for name in names:
                with tuning.running(candidates[name]):
                    graphs[name] = self.rig.timer.capture(lambda index: (call(index), self.spacer(index)), calls)
            idle_us = min(2000, round(calls * candidates[planned].predicted_us) + 50)
            times = self.rig.timer.race(graphs, rounds=rounds, idle_us=idle_us)
            return {name: times[name] - times["spacer"] for name in names}

        heats = race(candidates, HEAT_GRAPH_US, 2)
        final = race(dict.fromkeys([planned, *sorted(heats, key=heats.__getitem__)[:FINALISTS]]), FINAL_GRAPH_US, 3)
        return case(shape) | {"options": options, "planned": planned, "heats": heats, "final": final}

    @staticmethod
    def _caller(operands: Operands, options: dict[str, Any]) -> Callable[[int], object]:
        keywords = dict(options)
        scales = operands.scales(keywords.pop("scales", "rowwise") != "rowwise")
        if keywords.pop("has_offsets", False):
            return _grouped_caller(operands, scales, **keywords)
        out = fp8mm.matmul(operands.a, operands.b(0), *scales, **keywords)
        return lambda index: fp8mm.matmul(operands.a, operands.b(index), *scales, out=out, **keywords)


def _grouped_caller(
    operands: Operands, scales: tuple[torch.Tensor, torch.Tensor], groups: int, **keywords: Any
) -> Callable[[int], object]:
    """The groups' weights lie side by side in the operands, and each row of a goes to a random group."""

    def stacked(matrix: torch.Tensor) -> torch.Tensor:
        return matrix.unflatten(1, (groups, -1)).transpose(0, 1)  # type: ignore[no-any-return,no-untyped-call]

    offsets = torch.randint(groups, (operands.shape.m,), device=operands.device).bincount(minlength=groups).cumsum(0)
    others = scales[0], stacked(scales[1]), offsets
    out = fp8mm.grouped_matmul(operands.a, stacked(operands.b(0)), *others, **keywords)
    return lambda index: fp8mm.grouped_matmul(operands.a, stacked(operands.b(index)), *others, out=out, **keywords)


def loss(row: Row) -> float:
    return float(row["final"][row["planned"]] / min(row["final"].values()))


def report(rows: Sequence[Row]) -> str:
    lines = []
    for accumulation, regime in itertools.product(("accurate", "fast"), [*shapes.REGIMES, "all"]):
        members = [
            row
            for row in rows
            if row["options"]["accumulation"] == accumulation and regime in (shapes.regime_of(row["m"]), "all")
        ]
        if members:
            worst = max(members, key=loss)
            lines.append(
                f"{accumulation}, {regime}: the planner loses {geometric_mean(map(loss, members)) - 1:.1%} "
                f"over {len(members)} shapes, and at most {loss(worst) - 1:.1%} ({worst['case']})"
            )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(shapes.SUITES)}")
    parser.add_argument("--random", type=int, default=0, metavar="COUNT", help="also this many random shapes")
    parser.add_argument("--long", type=int, default=0, metavar="COUNT", help="also this many with a long K")
    parser.add_argument("--grouped", type=int, default=0, metavar="COUNT", help="also this many with uneven groups")
    parser.add_argument("--scales", choices=("rowwise", "blockwise"), default="rowwise")
    parser.add_argument("--seed", type=int, default=0, help="of the random shapes")
    parser.add_argument("--out", type=Path, default=Path("build/tune"), help="folder to write (default: %(default)s)")
    parser.add_argument("--commit", help="the commit to record, where git cannot tell")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(shapes.SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}; choose from {', '.join(shapes.SUITES)}")
    chosen = [(shape, EPILOGUES[0]) for name in arguments.suites for shape in shapes.SUITES[name]]
    chosen += [(shape, EPILOGUES[0]) for shape in shapes.random_long_shapes(arguments.long, arguments.seed)]
    for groups, shape in shapes.random_grouped_shapes(arguments.grouped, arguments.seed):
        chosen.append((shape, {"groups": groups, "has_offsets": True}))
    chosen += zip(shapes.random_shapes(arguments.random, arguments.seed), itertools.cycle(EPILOGUES))
    if not chosen:
        parser.error("name a suite, or ask for --random shapes")
    if not fp8mm.is_available():
        parser.error("the tuner needs a Hopper GPU; `fp8mm doctor` says what is missing")

    tuner = Tuner()
    environment = results.describe_machine(arguments.commit) | results.describe_gpu(tuner.rig.timer.gpu_name)
    environment["hardware"] = hardware.describe(0)
    arguments.out.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    for number, (shape, epilogue) in enumerate(chosen, 1):
        # Fast accumulation has variants of its own only for many rows.
        tries_fast = shapes.regime_of(shape.m) == "prefill" and arguments.scales == "rowwise" and number % 2
        for accumulation in ("accurate", "fast") if tries_fast else ("accurate",):
            options = epilogue | {"accumulation": accumulation, "scales": arguments.scales}
            if "gated" in options and arguments.scales == "blockwise":
                shape = shape._replace(n=shape.n // 128 * 128)  # Other widths take the columnwise variants.
            rows.append(tuner.tune(shape, options))
            print(f"{shape} {accumulation}: {rows[-1]['planned']} loses {loss(rows[-1]) - 1:.1%}", file=sys.stderr)
        if number % 20 == 0 or number == len(chosen):
            results.save(arguments.out, "tune", environment, rows, None if number == len(chosen) else "interrupted")
    print(report(rows))
