"""Checks and times one shape for `fp8mm bench`, in fp8mm and in its baseline."""

import statistics
import timeit
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

import fp8mm
from fp8mm._cli.baselines import Baseline, Operand, Workload, describe
from fp8mm._measure.timer import Graph, Timer, cold_copies, graph_calls

CHECKED_SIDE = 256
# This is a share of an element's magnitude plus sqrt(K), the typical one. It allows for long unpromoted sums.
TOLERANCE = 0.05
FLOATS_TOLERANCE = 0.3  # Rounding both operands to e4m3 moves a sum by about 4% of the typical one.


@dataclass
class Measurement:
    """One row of the output. Its fields are the keys in JSON, and whatever was not measured stays None."""

    m: int
    n: int
    k: int
    kernel: str
    correct: bool
    error: float | None  # It is None if the result holds a NaN or an infinity, which JSON cannot express.
    us: float | None = None
    tflops: float | None = None
    gb_per_s: float | None = None
    baseline_us: float | None = None
    speedup: float | None = None
    no_baseline_reason: str | None = None
    # These are for the product from bfloat16 operands, which fp8mm quantizes in every call and the baseline does not.
    floats_us: float | None = None
    floats_baseline_us: float | None = None
    floats_speedup: float | None = None


def measure(
    timer: Timer | None, baseline: Baseline | None, m: int, n: int, k: int, accumulation: str, out_dtype: str
) -> Measurement:
    """Runs on the timer's GPU, or with no timer on the CPU. A wrong result is not timed."""
    rng = np.random.default_rng(0)
    values = [rng.standard_normal((rows, k), np.float32) for rows in (m, n)]

    def race(operands: Sequence[Operand]) -> Measurement:
        size = operands[1][0].nbytes
        copies = cold_copies(size) if timer else 1
        calls = graph_calls(2 * m * n * k, size, copies)
        return _race(timer, baseline, Workload(operands[0], operands[1], accumulation, out_dtype, copies, calls))

    row = race([(pair.data, pair.scale) for pair in (fp8mm.quantize(each, device="cpu") for each in values)])
    if row.correct:
        floats = race([(each.astype(ml_dtypes.bfloat16), np.ones((len(each), 1), np.float32)) for each in values])
        row.floats_us, row.floats_baseline_us, row.floats_speedup = floats.us, floats.baseline_us, floats.speedup
        row.correct, row.no_baseline_reason = floats.correct, row.no_baseline_reason or floats.no_baseline_reason
    return row


def _race(timer: Timer | None, baseline: Baseline | None, workload: Workload) -> Measurement:
    (host_a, scale_a), (host_b, scale_b) = workload.a, workload.b
    (m, k), n = host_a.shape, len(host_b)
    place: Callable[[Any], Any] = fp8mm.to_device if timer else np.asarray
    options: dict[str, Any] = {"accumulation": workload.accumulation, "out_dtype": workload.out_dtype}
    options |= {"stream": timer.stream} if timer else {"device": "cpu"}
    if workload.is_quantized:
        options |= {"scale_a": place(scale_a), "scale_b": place(scale_b.T)}
    a, weights = place(host_a), [place(host_b).T for _ in range(workload.copies)]

    out = fp8mm.matmul(a, weights[0], **options)
    error, correct = compare(out.numpy() if timer else out, workload)
    kernel = fp8mm.explain(a, weights[0], out=out, **options).kernel
    row = Measurement(m, n, k, str(kernel), correct, error if np.isfinite(error) else None)
    if not correct:
        return row

    def call(index: int = 0) -> None:
        fp8mm.matmul(a, weights[index % len(weights)], out=out, **options)

    graphs = {"fp8mm": timer.capture(call, workload.calls) if timer else Graph(call, 1)}
    if baseline:
        row.no_baseline_reason = _enter_baseline(baseline, workload, graphs)
    times = timer.race(graphs) if timer else _race_on_cpu(graphs)
    row.us = us = times["fp8mm"]
    size = host_a.nbytes + host_b.nbytes + m * n * (4 if workload.out_dtype == "float32" else 2)
    row.tflops, row.gb_per_s = 2 * m * n * k / us / 1e6, size / us / 1e3
    if "baseline" in times:
        row.baseline_us, row.speedup = times["baseline"], times["baseline"] / us
    return row


def compare(result: Any, workload: Workload) -> tuple[float, bool]:
    """Returns the relative error over a grid of the result's elements, and whether each one is within its bound."""
    rows, columns = (np.linspace(0, side - 1, min(side, CHECKED_SIDE)).round().astype(int) for side in result.shape)
    samples = (workload.a, rows), (workload.b, columns)
    left, right = (data[index].astype(np.float64) * scale[index] for (data, scale), index in samples)
    exact = left @ right.T
    errors = abs(result[np.ix_(rows, columns)].astype(np.float64) - exact)
    tolerance = TOLERANCE if workload.is_quantized else FLOATS_TOLERANCE
    is_right = (errors <= tolerance * (abs(exact) + np.sqrt(left.shape[1]))).all()
    return float(np.linalg.norm(errors) / np.linalg.norm(exact)), bool(is_right)


def _enter_baseline(baseline: Baseline, workload: Workload, graphs: dict[str, Graph]) -> str | None:
    """Adds the baseline's graph to the race, or returns the reason that it cannot take part."""
    try:
        product, graph = baseline.prepare(workload)
    except Exception as refusal:  # The type of a refusal differs between versions of PyTorch.
        return describe(refusal)
    error, correct = compare(product, workload)
    if not correct:
        return f"its result is wrong, with a relative error of {error:.1e}"
    graphs["baseline"] = graph
    return None


def _race_on_cpu(graphs: Mapping[str, Graph]) -> dict[str, float]:
    return {
        name: statistics.median(timeit.repeat(graph.replay, number=1, repeat=5)) * 1e6 for name, graph in graphs.items()
    }
