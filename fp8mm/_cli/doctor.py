"""`fp8mm doctor`: what fp8mm finds on this machine, and whether it works."""

import argparse
import platform
import textwrap
from collections.abc import Callable, Iterator
from functools import partial

import fp8mm
from fp8mm._cuda import devices, loader
from fp8mm._measure import stream_memory
from fp8mm._planner import catalog

LABEL_WIDTH = 14
HOPPER = (9, 0)
# Few rows and many rows run on different kernels.
GEMM_SHAPES = ((4, 256, 512), (384, 256, 512))
FAILED = "FAILED"

# Each is a label and a text.
Findings = list[tuple[str, str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--require-gpu", action="store_true", help="fail if there is no usable Hopper GPU")


def run(arguments: argparse.Namespace) -> int:
    findings: Findings = []
    try:
        _examine(findings, arguments.require_gpu)
        findings.insert(0, ("verdict", _verdict(findings)))
    finally:  # If the driver hangs, interrupting the command shows how far it came.
        for label, text in findings:
            print(
                textwrap.fill(text, 120, initial_indent=label.ljust(LABEL_WIDTH), subsequent_indent=" " * LABEL_WIDTH)
            )
    return int(any(label == FAILED for label, _ in findings))


def _examine(findings: Findings, requires_gpu: bool) -> None:
    findings.append(("fp8mm", f"{fp8mm.__version__} on Python {platform.python_version()}, {platform.machine()}"))
    findings.append(("kernels", f"compiled by {catalog.compiler()}"))
    hoppers = _find_driver_and_gpus(findings)
    findings += _entry_points()
    findings.append(("backend", "cuda" if fp8mm.is_available() else "cpu"))
    findings.append(_check("GEMM on cpu", partial(_check_gemm, "cpu")))
    for ordinal in hoppers:
        findings.append(
            _check(f"stream memory operations on cuda:{ordinal}", partial(stream_memory.round_trip, ordinal))
        )
        findings.append(_check(f"GEMM on cuda:{ordinal}", partial(_check_gemm, f"cuda:{ordinal}")))
    if requires_gpu and not hoppers:
        findings.append((FAILED, "--require-gpu: there is no usable GPU"))


def _verdict(findings: Findings) -> str:
    reason = devices.unavailable_reason()
    if failures := [text.partition(": ")[0] for label, text in findings if label == FAILED]:
        return f"These checks failed: {', '.join(failures)}. {reason or ''}"
    if reason:
        return f"fp8mm works, but only on the CPU. {reason}"
    return "fp8mm works on the GPU. Host arrays run there too, and GPU arrays run where they are."


def _find_driver_and_gpus(findings: Findings) -> list[int]:
    """Returns the ordinals of the Hopper GPUs."""
    label = "driver"
    try:
        version = loader.version()
        findings.append((label, f"supports CUDA {version // 1000}.{version % 1000 // 10}"))
        label = "GPUs"
        gpus = loader.gpus()
    except fp8mm.DriverError as error:
        findings.append((label, f"none usable ({error.call} failed)"))
        return []
    for gpu in gpus:
        memory = "" if gpu.memory_bytes is None else f", {gpu.memory_bytes / 2**30:.0f} GiB"
        verdict = "" if gpu.capability == HOPPER else " (not Hopper)"
        capability = ".".join(map(str, gpu.capability))
        text = f"{gpu.name}, compute capability {capability}, {gpu.sm_count} SMs{memory}{verdict}"
        findings.append((f"cuda:{gpu.ordinal}", text))
    return [gpu.ordinal for gpu in gpus if gpu.capability == HOPPER]


def _entry_points() -> Iterator[tuple[str, str]]:
    entries = loader.entries()
    if resolved := [f"{entry.name}@{entry.abi}" for entry in entries if entry.resolved]:
        yield "entry points", f"{len(resolved)} of {len(entries)} resolved (name@ABI): {' '.join(resolved)}"
    for entry in entries:
        if not entry.resolved:
            yield "missing", f"{entry.name} ({'required' if entry.required else 'optional'})"


def _check(name: str, check: Callable[[], None]) -> tuple[str, str]:
    try:
        check()
    except RuntimeError as error:
        return FAILED, f"{name}: {error}"
    return "ok", name


def _check_gemm(device: str) -> None:
    # Imported late: every subcommand's module is loaded to build the parser.
    import ml_dtypes
    import numpy as np

    random = np.random.default_rng(0)
    for m, n, k in GEMM_SHAPES:
        # Small integers and powers of two make every step exact.
        a, w = random.integers(-2, 3, (m, k)), random.integers(-2, 3, (n, k))
        scale_a, scale_b = 2.0 ** random.integers(-2, 3, (m, 1)), 2.0 ** random.integers(-2, 3, n)
        a8, w8 = a.astype(ml_dtypes.float8_e4m3fn), w.astype(ml_dtypes.float8_e4m3fn)
        result = fp8mm.matmul(a8, w8.T, scale_a, scale_b, out_dtype="float32", device=device)
        if wrong := np.count_nonzero(result != (a * scale_a) @ (w.T * scale_b)):
            raise RuntimeError(f"{wrong} of {m * n} elements are wrong at {m}x{n}x{k}.")
