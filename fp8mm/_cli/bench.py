"""`fp8mm bench`: checks and times matmul on this machine, beside a baseline where there is one."""

import argparse
import json
import math
import sys
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field

import fp8mm
from fp8mm._cli.baselines import NoBaseline, open_baseline
from fp8mm._cli.measurement import Measurement, measure
from fp8mm._cuda.devices import unavailable_reason
from fp8mm._measure.timer import Timer

FORMAT_VERSION = 1
GPU_SHAPES = [(m, 4096, 4096) for m in (1, 16, 64, 256, 1024, 4096)] + [
    (side, side, side) for side in (1024, 2048, 8192)
]
CPU_SHAPES = [(1, 1024, 1024), (64, 1024, 1024), (512, 512, 512)]
HEADER = (
    f"{'M':>6} {'N':>6} {'K':>6} {'time (us)':>11} {'TFLOP/s':>9} {'GB/s':>8} {'error':>8}"
    f" {'baseline (us)':>14} {'speedup':>8} {'from floats':>12} {'unquantized':>12} {'speedup':>8}  kernel"
)


@dataclass
class Results:
    """The whole run. Its fields are the keys in JSON."""

    accumulation: str
    out_dtype: str
    gpu: str | None = None
    no_gpu_reason: str | None = None
    baseline: str | None = None
    no_baseline_reason: str | None = None
    rows: list[Measurement] = field(default_factory=list)
    failure: str | None = None  # This is the error that ended the run early.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The baseline is cuBLASLt on a GPU, if PyTorch is installed with CUDA, and NumPy on the CPU."
    parser.add_argument("sizes", nargs="*", type=int, metavar="M N K", help="shapes to time (default: a few)")
    parser.add_argument("--accumulation", choices=["accurate", "fast", "invariant"], default="accurate")
    parser.add_argument("--out-dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--json", action="store_true", help="print one JSON document in place of the table")


def run(arguments: argparse.Namespace) -> int:
    sizes: list[int] = arguments.sizes
    if len(sizes) % 3 or any(size < 1 for size in sizes):
        received = " ".join(map(str, sizes))
        print(f"fp8mm bench: got {received}; give positive sizes in threes, such as 16 4096 4096.", file=sys.stderr)
        return 2
    shapes = list(zip(sizes[::3], sizes[1::3], sizes[2::3], strict=True))
    results = Results(arguments.accumulation, arguments.out_dtype)
    try:
        _fill_in(results, shapes, show_table=not arguments.json)
    except (fp8mm.DriverError, MemoryError, ValueError) as error:
        results.failure = str(error) or type(error).__name__
        print(f"fp8mm bench: {results.failure}", file=sys.stderr)
    if arguments.json:
        print(json.dumps({"format_version": FORMAT_VERSION, **asdict(results)}, indent=2))
    return 0 if results.failure is None and all(row.correct for row in results.rows) else 1


def _fill_in(results: Results, shapes: list[tuple[int, int, int]], *, show_table: bool) -> None:
    results.no_gpu_reason = unavailable_reason()
    timer = None if results.no_gpu_reason else Timer()
    results.gpu = timer.gpu_name if timer else None
    with ExitStack() as cleanup:
        try:
            baseline = cleanup.enter_context(open_baseline(timer))
            results.baseline = baseline.name
        except NoBaseline as reason:
            baseline, results.no_baseline_reason = None, str(reason)
        if show_table:
            print(_heading(results), flush=True)
        for m, n, k in shapes or (GPU_SHAPES if timer else CPU_SHAPES):
            results.rows.append(measure(timer, baseline, m, n, k, results.accumulation, results.out_dtype))
            if show_table:
                print(_line(results.rows[-1], on_gpu=timer is not None), flush=True)


def _heading(results: Results) -> str:
    machine = results.gpu or f"No usable GPU, so this runs on the CPU. {results.no_gpu_reason}"
    settings = f"e4m3 to {results.out_dtype}, {results.accumulation} accumulation; error is relative to float64"
    baseline = f"Baseline: {results.baseline}" if results.baseline else f"No baseline: {results.no_baseline_reason}"
    floats = "From floats, fp8mm quantizes two bfloat16 operands in each call, and the baseline leaves them unquantized"
    return "\n".join([machine, settings, floats, baseline, HEADER])


def _line(row: Measurement, *, on_gpu: bool) -> str:
    timing = f"{row.us:11.1f} {row.tflops:9.{1 if on_gpu else 3}f} {row.gb_per_s:8.1f}" if row.us else "WRONG RESULT"
    error = math.nan if row.error is None else row.error
    baseline = f"{row.baseline_us:14.1f} {row.speedup:8.2f}" if row.baseline_us else f"{'-':>14} {'-':>8}"
    floats = f"{row.floats_us:12.1f}" if row.floats_us else f"{'WRONG RESULT' if row.us else '-':>12}"
    floats += (
        f" {row.floats_baseline_us:12.1f} {row.floats_speedup:8.2f}" if row.floats_speedup else f" {'-':>12} {'-':>8}"
    )
    note = f"  (no baseline: {row.no_baseline_reason})" if row.no_baseline_reason else ""
    return f"{row.m:6} {row.n:6} {row.k:6} {timing:>30} {error:8.1e} {baseline} {floats}  {row.kernel}{note}"
