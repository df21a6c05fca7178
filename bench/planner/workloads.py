"""The products that the tuner times. Kinds take turns, so a run that ends at any time has covered them all."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from harness import shapes
from harness.shapes import Shape

# These are keywords of tuning.candidates. With groups, a shape's M counts the rows of all.
Options = dict[str, Any]
Workload = tuple[Shape, Options]

# These keep a call to about 0.4 ms.
MOST_FLOPS, MOST_WEIGHT_BYTES = 5e11, 1e9
BLOCKS: Options = {"scales": "blockwise"}
SWIGLU: Options = {"activation": "silu", "gated": True}
# These take turns, so that the model learns what each costs.
EPILOGUES: list[Options] = [{}, {}, {}, SWIGLU, {}, {}, {"out_dtype": "float32"}, {}, {}, {"activation": "gelu"}]


def _draw(rng: random.Random, least: float, most: float, step: int = 1) -> int:
    """Draws a multiple of `step`, uniformly in its logarithm."""
    size: float = least * (most / least) ** rng.random()
    return step * max(1, round(size / step))


def _dense(options: Options, regimes: Sequence[str], rng: random.Random) -> Iterator[Workload]:
    for regime, epilogue in zip(itertools.cycle(regimes), itertools.cycle(EPILOGUES)):
        rows = shapes.REGIMES[regime]
        # Gated halves that end inside a block of scales would take the columnwise variants.
        step = 256 if "gated" in epilogue else 64
        while True:
            shape = Shape(_draw(rng, rows[0], rows[-1]), _draw(rng, 768, 60000, step), _draw(rng, 512, 30000, 128))
            if 1.3e6 < shape.n * shape.k < MOST_WEIGHT_BYTES / 2 and shape.flops < MOST_FLOPS:
                break
        yield shape, options | epilogue


def _long(rng: random.Random) -> Iterator[Workload]:
    while True:
        shape = Shape(_draw(rng, 32, 2048, 16), _draw(rng, 64, 2048, 16), _draw(rng, 1 << 14, 1 << 19, 128))
        if shape.traffic < 4e8 and shape.flops < 3e11:
            yield shape, {}


def _groups(options: Options, rng: random.Random) -> Iterator[Workload]:
    """A group has from 1/32 of a row, as when one token picks a few experts, to 1024 rows."""
    while True:
        groups, epilogue = _draw(rng, 8, 256), rng.choice([{}, SWIGLU])
        m = _draw(rng, max(2, groups / 32), groups * 1024)
        shape = Shape(m, _draw(rng, 512, 14336, 256), _draw(rng, 256, 14336, 128))
        if 3e7 < groups * shape.n * shape.k < MOST_WEIGHT_BYTES and shape.flops < MOST_FLOPS:
            yield shape, options | epilogue | {"groups": groups, "grouping": "along_m"}


def _experts(rng: random.Random) -> Iterator[Workload]:
    found = []
    for model, tokens, options in itertools.product(shapes.MOE, shapes.MOE_TOKENS, ({}, BLOCKS)):
        m, grouped = tokens * model.top, options | {"groups": model.experts, "grouping": "along_m"}
        found.append((Shape(m, 2 * model.inner, model.width), grouped | SWIGLU))
        found.append((Shape(m, model.width, model.inner), grouped))
    return _shuffled([each for each in found if each[0].flops < MOST_FLOPS], rng)


def _listed(suite: Iterable[Shape], options: Options, rng: random.Random) -> Iterator[Workload]:
    return _shuffled([(shape, options) for shape in suite], rng)


def _shuffled(workloads: Sequence[Workload], rng: random.Random) -> Iterator[Workload]:
    return iter(rng.sample(workloads, len(workloads)))


KINDS: dict[str, Callable[[random.Random], Iterator[Workload]]] = {
    "rows": partial(_dense, {}, list(shapes.REGIMES)),
    "blocks": partial(_dense, BLOCKS, list(shapes.REGIMES)),
    "mid": partial(_dense, {}, ["mid"]),
    "fast": partial(_dense, {"accumulation": "fast"}, ["prefill"]),
    "long": _long,
    "groups": partial(_groups, {}),
    "block-groups": partial(_groups, BLOCKS),
    "experts": _experts,
    "block-suite": partial(_listed, shapes.BLOCK_SCALED, BLOCKS),
    **{name: partial(_listed, suite, {}) for name, suite in shapes.SUITES.items()},
}
MIX = [
    *("rows", "blocks", "groups", "suite", "rows", "block-suite", "mid", "experts"),
    *("rows", "blocks", "block-groups", "long", "rows", "blocks", "mid", "fast"),
]


def in_turns(kinds: Sequence[str], seed: int) -> Iterator[Workload]:
    """A kind that is named twice has two turns. It ends only if every kind does."""
    sources = {kind: KINDS[kind](random.Random(f"{kind} {seed}")) for kind in kinds}
    while turn := [workload for kind in kinds if (workload := next(sources[kind], None))]:
        yield from turn
