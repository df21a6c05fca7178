"""Benchmarks vLLM with and without the plug-in, and writes serving.json. It needs vLLM and 70 GB of GPU memory.

The engines start side by side, each in its own process, and then take turns on every case of every round.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import statistics
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path

from harness import results
from harness.results import Row
from report import write_report
from serving import engine
from serving.models import MODELS

ENTRANTS = ("fp8mm", "vllm")
# Rounding alone moves the last of 32 layers by a tenth, and a misplaced scale moves it by far more.
TOLERANCE = 0.2
FORWARD_ROUNDS = 5  # The GPU's times are steadier. Only the wall clock needs the other rounds.

Samples = dict[str, list[float]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--rounds", type=int, default=25, help="turns of each engine on each case (default: %(default)s)"
    )
    parser.add_argument("--layers", type=int, help="fewer layers than the models have, for a quick look")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="folder to write (default: %(default)s)")
    parser.add_argument("--commit", help="the commit to record, where git cannot tell")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        engines = {
            (model, entrant): stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            for model in arguments.models
            for entrant in ENTRANTS
        }
        _race(engines, arguments)
    print(write_report(arguments.out))


def _race(engines: dict[tuple[str, str], ProcessPoolExecutor], arguments: argparse.Namespace) -> None:
    starting = {
        (model, entrant): process.submit(engine.start, model, results.is_ours(entrant), arguments.layers)
        for (model, entrant), process in engines.items()
    }
    started = {key: future.result() for key, future in starting.items()}
    environment = results.describe_machine(arguments.commit) | results.describe_gpu(next(iter(started.values())).gpu)
    environment["versions"]["vllm"] = metadata.version("vllm")
    notes = {model: _compare(*(started[model, entrant] for entrant in ENTRANTS)) for model in arguments.models}
    cases = list(itertools.product(arguments.models, engine.CASES))
    forward: dict[tuple[str, engine.Case], Samples] = {each: defaultdict(list) for each in cases}
    wall: dict[tuple[str, engine.Case], Samples] = {each: defaultdict(list) for each in cases}
    for number in range(1, arguments.rounds + 1):
        measures = [(wall, engine.tokens_per_s)]
        if number <= FORWARD_ROUNDS:
            measures.append((forward, engine.forward_us))
        for (samples, measure), (model, case) in itertools.product(measures, cases):
            for entrant in ENTRANTS[:: (-1) ** number]:
                samples[model, case][entrant].append(engines[model, entrant].submit(measure, case).result())
        rows = [_row(model, case, forward[model, case], wall[model, case]) | notes[model] for model, case in cases]
        results.save(arguments.out, "serving", environment, rows, None if number == arguments.rounds else "interrupted")
        print(f"round {number} of {arguments.rounds}", file=sys.stderr, flush=True)


def _compare(ours: engine.Started, stock: engine.Started) -> Row:
    error = float(((ours.hidden - stock.hidden) ** 2).sum() / (stock.hidden**2).sum()) ** 0.5
    if not error < TOLERANCE:
        sys.exit(f"fp8mm's hidden states are off by {error:.2f}, so nothing is timed.")
    if not ours.kernels or not all(name.startswith("Fp8mm") for name in ours.kernels):
        sys.exit(f"The plug-in left layers to {ours.kernels}. Is fp8mm installed with its entry points?")
    return {"layers": ours.layers, "kernel": " ".join(stock.kernels), "error": {"fp8mm": error}}


def _row(model: str, case: engine.Case, forward: Samples, wall: Samples) -> Row:
    medians = {name: statistics.median(forward[name]) for name in ENTRANTS}
    return {"case": f"{model} {case.phase} {case.size}", "us": medians, "tokens_per_s": dict(wall)}


if __name__ == "__main__":
    main()
