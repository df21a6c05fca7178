"""The results on disk: one JSON file for each section, with the machine and versions that it was measured on."""

import contextlib
import datetime
import json
import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

from harness.shapes import Shape

FORMAT_VERSION = 1

# One case: its name in "case", and measures such as "us" and "error", each a mapping from entrant to value.
Row = dict[str, Any]
Document = dict[str, Any]


def case(shape: Shape) -> Row:
    return {"case": str(shape), **shape._asdict()}


def shape_of(row: Row) -> Shape:
    return Shape(row["m"], row["n"], row["k"])


def is_ours(entrant: str) -> bool:
    return entrant.startswith("fp8mm")


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def describe_machine(commit: str | None) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in ("fp8mm", "numpy", "ml_dtypes", "torch", "triton", "nvidia-cublas", "nvidia-cublas-cu12",
                    "deep-gemm", "sgl-deep-gemm", "vllm", "transformers", "torchao"):  # fmt: skip
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return {
        "date": datetime.date.today().isoformat(),
        "commit": commit or _first_line("git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"),
        "cpu": f"{cpu}, {len(os.sched_getaffinity(0))} cores",
        "versions": versions,
    }


def describe_gpu(name: str) -> dict[str, Any]:
    driver = _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    return {"gpu": name, "driver": driver}


def save(folder: Path, section: str, environment: dict[str, Any], rows: list[Row], failure: str | None) -> None:
    head = {"format_version": FORMAT_VERSION, "section": section, "environment": environment, "failure": failure}
    # A row to a line keeps the files small and their diffs readable.
    lines = ",\n".join(json.dumps(_compact(row)) for row in rows)
    (folder / f"{section}.json").write_text(f'{json.dumps(head)[:-1]}, "rows": [\n{lines}\n]}}\n')


def load(folder: Path) -> dict[str, Document]:
    """The documents by section. Other JSON files in the folder are passed over."""
    documents = {}
    for path in sorted(folder.glob("*.json")):
        document = json.loads(path.read_text())
        if isinstance(document, dict) and "section" in document:
            if document.get("format_version") != FORMAT_VERSION:
                raise ValueError(f"{path} is not in format {FORMAT_VERSION}; run its section again.")
            documents[document["section"]] = document
    return documents


def _compact(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _compact(item) for key, item in value.items() if item != {}}
    if isinstance(value, list):
        return [_compact(item) for item in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value


def _first_line(*command: str) -> str | None:
    try:
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    return output.partition("\n")[0]
