"""Fills the compilers' caches on disk from many processes at once, before anything is timed."""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor

from harness.results import describe_error

Job = Callable[[], object]


def run(jobs: Mapping[str, Job]) -> None:
    """A job that fails costs only time, since its section then compiles for itself."""
    workers = min(len(jobs), len(os.sched_getaffinity(0)))
    if workers < 2:
        return
    # Each process ends with its job, and so gives its GPU memory back.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        futures = {name: pool.submit(_timed, job) for name, job in jobs.items()}
        for name, future in futures.items():
            error = future.exception()
            outcome = f"failed: {describe_error(error)}" if error else f"took {future.result():.0f} s"
            print(f"warming {name} {outcome}", file=sys.stderr, flush=True)


def _timed(job: Job) -> float:
    start = time.monotonic()
    job()
    return time.monotonic() - start
