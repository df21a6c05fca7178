"""Compiles every kernel to an sm_90a cubin, and writes the manifest that the package loads them by."""

import hashlib
import json
import logging
import multiprocessing
import os
import re
import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

from .codegen import generated_headers
from .nvrtc import BuildError, Compiler
from .variants import VARIANTS, Variant

SOURCES = Path(__file__).parent
UTILITY_MODULES = (
    "quantize",
    "quantize_tiles",
    "dequantize",
    "sum_slices",
    "select",
    "repack",
    "groups",
    "moe_scatter",
    "moe_combine",
    "float64",
    "idle",
)
OPTIONS = ("--gpu-architecture=sm_90a", "--std=c++20", "--ptxas-options=-v", "--device-as-default-execution-space")

# ptxas reports each of these as mere information, though each costs a large part of the speed.
FAULTS = {
    "spills registers": r"\b[1-9]\d* bytes spill",
    "keeps an array in local memory": r"\b[1-9]\d* bytes stack frame",
    "has serialized WGMMA or an ignored setmaxnreg": r"Potential Performance Loss|\bC75(08|1[0145])\b",
}

log = logging.getLogger(__name__)


def check_report(name: str, report: str) -> None:
    if "bytes spill stores" not in report:
        raise BuildError(f"{name} has no resource report to check:\n{report}")
    for fault, pattern in FAULTS.items():
        if re.search(pattern, report):
            raise BuildError(f"{name} {fault}:\n{report}")


def reported_sizes(ptx: str) -> dict[str, int]:
    """What gemm::report_sizes wrote."""
    line = "".join(re.findall(r"// sizes:(.*)", ptx))
    return {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", line)}


def with_includes(source: str, headers: dict[str, str]) -> dict[str, str]:
    """`headers` and every file that `source` includes. NVRTC gets no search path, so no toolkit header can slip in."""
    for name in re.findall(r'^#include "(.+)"', source, re.MULTILINE):
        if name not in headers:
            text = (SOURCES / name).read_text()
            headers = with_includes(text, {**headers, name: text})
    return headers


find_compiler = cache(Compiler)


class Builder:
    def __init__(self, target: Path, cache: Path) -> None:
        self.compiler = find_compiler()
        self.target = target
        self.cache = cache

    def module(self, name: str, source_name: str, generated: dict[str, str]) -> dict[str, int]:
        """Writes `name`.cubin, compiling only if something it is made from has changed. Returns its sizes."""
        source = (SOURCES / source_name).read_text()
        headers = with_includes(source, generated)
        key = hashlib.sha256(repr((self.compiler.version, OPTIONS, source, headers)).encode()).hexdigest()
        cubin, record = self.cache / f"{key}.cubin", self.cache / f"{key}.json"
        if not record.exists():
            log.info("compiling %s", name)
            compiled = self.compiler.compile(source_name, source, headers, OPTIONS)
            cubin.write_bytes(compiled.cubin)
            record.write_text(json.dumps({"report": compiled.log, "sizes": reported_sizes(compiled.ptx)}))
        recorded = json.loads(record.read_text())
        check_report(name, recorded["report"])
        shutil.copyfile(cubin, self.target / f"{name}.cubin")
        return dict(recorded["sizes"])

    def variant(self, variant: Variant) -> dict[str, Any]:
        sizes = self.module(variant.name, "gemm.cu", generated_headers(variant))
        return {"name": variant.name, "mainloop": variant.mainloop, **asdict(variant), **sizes}


def build_one(target: Path, cache: Path, kernel: str | Variant) -> dict[str, Any]:
    builder = Builder(target, cache)
    return builder.module(kernel, f"{kernel}.cu", {}) if isinstance(kernel, str) else builder.variant(kernel)


def build(target: Path, cache: Path) -> None:
    """Fills `target` with the cubins and manifest.json."""
    builder = Builder(target, cache)
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    cache.mkdir(parents=True, exist_ok=True)
    # NVRTC's threads mostly wait for each other. A forked process also knows this package by the name setup.py gave it.
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")) as pool:
        built = list(pool.map(partial(build_one, target, cache), [*VARIANTS, *UTILITY_MODULES]))
    manifest = {"compiler": builder.compiler.version, "variants": built[: len(VARIANTS)]}
    (target / "manifest.json").write_text(json.dumps(manifest, indent=1))
