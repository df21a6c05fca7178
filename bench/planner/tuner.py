"""Times the planner's candidates on as many shapes as fit in the given time, and saves the timings for fit.py.

A model never runs one product twice in a row. So each candidate is timed behind another product of ours, and again
behind a PyTorch kernel, and that neighbour's own time is taken off.
"""

import argparse
import itertools
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch

import fp8mm
from fp8mm._launch import hardware
from fp8mm._measure import tuning
from fp8mm._measure.timer import Graph
from fp8mm._measure.tuning import Candidate
from harness import results, shapes
from harness.peers import E4M3_MAX, empty_block_scales
from harness.results import Row
from harness.rig import Rig
from harness.shapes import BLOCK, Shape
from planner import judging, timings, workloads
from planner.workloads import Options

# This many of the best-predicted launches are timed, with at most so many of one variant.
FAVOURITES, FAVOURITES_PER_VARIANT = 20, 5
# Each variant's best launch is timed too, with and without a multicast pair, within these multiples of the best time.
HOPELESS, HOPELESS_WITHOUT_PAIR = 1.6, 1.3
# Variants that are asked for by name may be new to the model, so they get more chances, against fewer rivals.
NAMED_HOPELESS, NAMED_PER_VARIANT, RIVALS = 2.0, 4, 8
GRAPH_US, MOST_CALLS, ROUNDS = 200, 16, 2
LEAST_IDLE_US, MOST_IDLE_US = 60, 2000  # The least hides a graph's launch.
MEMORY_BOUND_ROWS = 64
SPACER, NEIGHBOUR_CALLS = Shape(16, 8192, 2048), 32
POOL_BYTES = 4 << 30
SAVE_SECONDS = 20
# Calls with groups take turns at these. The group of rank r is chosen in proportion to r to the power of minus this.
GROUP_SKEWS = (0.0, 0.7)


def entrants(candidates: Sequence[Candidate], patterns: Sequence[str]) -> list[Candidate]:
    """Returns the launches worth timing, with the planner's first. There are none if no named variant has a chance."""

    def best(among: Sequence[Candidate], per_variant: int, within: float) -> list[Candidate]:
        seen, chosen = Counter[int](), []
        for each in among:
            seen[each.choice["variant"]] += 1
            if seen[each.choice["variant"]] <= per_variant and each.predicted_us < within * candidates[0].predicted_us:
                chosen.append(each)
        return chosen

    favourites = best(candidates, FAVOURITES_PER_VARIANT, HOPELESS)
    unpaired = best([each for each in candidates if each.cluster[:2] == (1, 1)], 1, HOPELESS_WITHOUT_PAIR)
    if not patterns:
        chosen = favourites[:FAVOURITES] + best(candidates, 1, HOPELESS) + unpaired
    else:
        named = [each for each in candidates if any(fnmatch(each.variant["name"], f"*{part}*") for part in patterns)]
        chosen = best(named, NAMED_PER_VARIANT, NAMED_HOPELESS)
        chosen = chosen and favourites[:RIVALS] + unpaired[: RIVALS // 2] + chosen
    return list({str(each): each for each in chosen}.values())


class Pool:
    """Holds quantized normal data, of which every operand is a view, so that a new shape costs no time."""

    def __init__(self, device: torch.device) -> None:
        torch.manual_seed(0)
        self.codes = torch.empty(POOL_BYTES, dtype=torch.float8_e4m3fn, device=device)
        for part in self.codes.chunk(16):
            part.copy_(torch.randn_like(part, dtype=torch.bfloat16).mul_(E4M3_MAX / 4).clamp_(-E4M3_MAX, E4M3_MAX))
        self.position = 0

    def take(self, size: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
        """Returns the bytes that were handed out longest ago, which no call finds in L2."""
        length = max(extent * stride for extent, stride in zip(size, strides, strict=True))
        start = self.position if self.position + length <= len(self.codes) else 0
        self.position = start + -(-length // 512) * 512
        return self.codes.as_strided(size, strides, start)


def _random_offsets(rows: int, groups: int, skew: float) -> torch.Tensor:
    popularity = (torch.randperm(groups) + 1.0) ** -skew
    return popularity.multinomial(rows, replacement=True).bincount(minlength=groups).cumsum(0).int()


class Product:
    """Each call of it has the same activations, and a cold weight."""

    def __init__(self, pool: Pool, shape: Shape, options: Options) -> None:
        (m, n, k), device = shape, pool.codes.device
        self.pool, self.a, self.keywords = pool, pool.take((m, k), (k, 1)), dict(options)
        self.function: Callable[..., Any] = fp8mm.matmul
        stack = (self.keywords.pop("groups"),) if self.keywords.pop("grouping", None) == "along_m" else ()
        self.layout = (*stack, k, n), (n * k,) * len(stack) + (1, k)
        if self.keywords.pop("scales", "rowwise") == "rowwise":
            scales = torch.empty(m, 1, device=device), torch.empty(*stack, 1, n, device=device)
        else:
            grid = -(-n // BLOCK), -(-k // BLOCK)
            scales = empty_block_scales(m, k, device), torch.empty(*stack, *grid, device=device).mT
        self.others = [[scale.uniform_(0.5 / E4M3_MAX, 1.5 / E4M3_MAX) for scale in scales]]
        if stack:
            self.function = fp8mm.grouped_matmul
            self.others = [[*scales, _random_offsets(m, stack[0], skew).to(device)] for skew in GROUP_SKEWS]
        self.keywords["out"] = self()

    def __call__(self, index: int = 0) -> Any:
        others = self.others[index % len(self.others)]
        return self.function(self.a, self.pool.take(*self.layout), *others, **self.keywords)

    def kernel(self) -> str:
        return str(fp8mm.explain(self.a, self.pool.take(*self.layout), *self.others[0], **self.keywords).kernel)


class Tuner:
    def __init__(self) -> None:
        rig = Rig()
        self.timer, self.pool = rig.timer, Pool(rig.device)
        self.hardware = hardware.describe(0)
        calls = Product(self.pool, SPACER, {}), rig.foreign_kernel
        self.neighbours: dict[str, Callable[[int], object]] = dict(zip(timings.NEIGHBOURS, calls, strict=True))
        self.alone = {name: self.timer.capture(call, NEIGHBOUR_CALLS) for name, call in self.neighbours.items()}

    def tune(self, shape: Shape, options: Options, patterns: Sequence[str]) -> Row | None:
        candidates = entrants(tuning.candidates(*shape, **options, hardware=self.hardware), patterns)
        if not candidates:
            return None
        product = Product(self.pool, shape, options)
        # If the call asked the planner for another shape than ours, every timing would be of one kernel.
        with tuning.running(candidates[-1]):
            if (kernel := product.kernel()) != candidates[-1].variant["name"]:
                raise ValueError(f"the call runs {kernel} when it is told to run {candidates[-1]}")
        call_us = candidates[0].predicted_us
        turns = len(GROUP_SKEWS)
        calls = turns * max(1, min(MOST_CALLS // turns, round(GRAPH_US / turns / call_us)))
        graphs = dict(self.alone)
        for candidate in candidates:
            with tuning.running(candidate):
                graphs |= {f"{candidate} {name}": self._behind(name, product, calls) for name in self.neighbours}
        # Where power is the limit, the GPU rests as long as it works, as it does in the benchmarks.
        rest_us = round(calls * call_us) if shape.m > MEMORY_BOUND_ROWS * options.get("groups", 1) else 0
        times = self.timer.race(graphs, rounds=ROUNDS, idle_us=min(MOST_IDLE_US, max(LEAST_IDLE_US, rest_us)))
        launches = {
            str(each): [float(f"{max(0.1, times[f'{each} {name}'] - times[name]):.4g}") for name in self.neighbours]
            for each in candidates
        }
        return shape._asdict() | {"options": options, "launches": launches}

    def _behind(self, neighbour: str, product: Product, calls: int) -> Graph:
        return self.timer.capture(lambda index: (self.neighbours[neighbour](index), product(index)), calls)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    tuner = Tuner()
    environment = results.describe_machine(arguments.commit) | results.describe_gpu(tuner.timer.gpu_name)
    rows: list[Row] = []
    run = {"environment": environment | {"hardware": tuner.hardware}, "rows": rows}
    own = [(shape, options) for shape in arguments.shapes for options in ({}, workloads.BLOCKS)]
    failures, start = 0, time.monotonic()
    saved = start
    try:
        for shape, options in itertools.chain(own, workloads.in_turns(arguments.kinds, arguments.seed)):
            try:
                if row := tuner.tune(shape, options, arguments.variants):
                    rows.append(row)
            except ValueError as error:
                failures += 1
                print(f"{shape} {options} was not timed: {error}", file=sys.stderr)
            if (now := time.monotonic()) - start > arguments.seconds:
                break
            if now - saved > SAVE_SECONDS:
                timings.save(arguments.out, run)
                saved = now
    finally:
        timings.save(arguments.out, run)
    print(f"{len(rows)} shapes in {time.monotonic() - start:.0f} s are in {arguments.out}; {failures} failed.")
    if rows:
        print(judging.planner(timings.Timings([run])))
    return 0 if rows and not failures else 1


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    known = ", ".join(workloads.KINDS)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"any of {known}, in turns (default: a mix)")
    parser.add_argument("--seconds", type=float, default=120, help="when to stop (default: %(default)s)")
    parser.add_argument(
        "--shapes", nargs="+", type=shapes.parse, default=[], metavar="MxNxK", help="with row and with block scales"
    )
    parser.add_argument(
        "--variants",
        nargs="+",
        default=[],
        metavar="PART",
        help="time only variants with this in their names, such as skinny_200, beside the planner's favourites",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the shapes and their order")
    parser.add_argument("--out", type=Path, default=Path(f"build/tune{timings.SUFFIX}"), help="(default: %(default)s)")
    parser.add_argument("--commit", help="the commit to record, where git cannot tell")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.kinds) - set(workloads.KINDS):
        parser.error(f"there is no kind {unknown.pop()!r}; choose from {known}")
    for part in arguments.variants:
        if not any(fnmatch(variant["name"], f"*{part}*") for variant in tuning.VARIANTS):
            parser.error(f"no variant has {part!r} in its name; kernels/variants.py lists them")
    if arguments.out.is_dir():
        parser.error(f"--out is the folder {arguments.out}; name a file, such as h100{timings.SUFFIX}")
    if not fp8mm.is_available():
        parser.error("the tuner needs a Hopper GPU; `fp8mm doctor` says what is missing")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.kinds = arguments.kinds or ([] if arguments.shapes else workloads.MIX)
    return arguments
