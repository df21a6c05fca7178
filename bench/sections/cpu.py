"""The CPU path's time and temporary memory, against casting to float32 and calling NumPy."""

import statistics
import timeit
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import fp8mm
from harness import shapes
from harness.results import Row, case
from harness.shapes import Shape

ROUNDS = 5
ROUND_FLOPS = 5e10  # past this, one round is steady enough


def cpu_path() -> Iterator[Row]:
    return map(_race, shapes.CPU)


def _race(shape: Shape) -> Row:
    rng = np.random.default_rng(0)
    a, scale_a = fp8mm.quantize(rng.standard_normal((shape.m, shape.k), np.float32), device="cpu")
    w, scale_w = fp8mm.quantize(rng.standard_normal((shape.n, shape.k), np.float32), device="cpu")
    calls: dict[str, Callable[[], Any]] = {
        "fp8mm": lambda: fp8mm.matmul(a, w.T, scale_a, scale_w.T, device="cpu"),
        "astype": lambda: a.astype(np.float32) @ w.T.astype(np.float32),
    }
    results, megabytes = {}, {}
    for name, call in calls.items():
        tracemalloc.start()
        results[name] = call()
        megabytes[name] = (tracemalloc.get_traced_memory()[1] - results[name].nbytes) / 1e6
        tracemalloc.stop()
    if not np.allclose(results["fp8mm"], results["astype"] * scale_w.T * scale_a, rtol=0, atol=1e-6 * shape.k):
        return case(shape) | {"wrong": {"fp8mm": "differs from NumPy's product"}}
    rounds = [
        {name: timeit.timeit(call, number=1) * 1e6 for name, call in calls.items()}
        for _ in range(ROUNDS if shape.flops < ROUND_FLOPS else 1)
    ]
    us = {name: statistics.median(times[name] for times in rounds) for name in calls}
    return case(shape) | {"us": us, "extra_mb": megabytes}
