"""The tuner's timings, on disk and as arrays. A file holds one run on one card, as compressed JSON."""

import json
import lzma
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fp8mm._measure import tuning
from harness.results import Document, Row, shape_of

Floats = NDArray[np.float64]

FORMAT_VERSION = 1
STORED, SUFFIX = Path(__file__).parent / "stored", ".json.xz"
# A row's "launches" gives each launch its microseconds behind these kernels, in this order.
NEIGHBOURS = ("own", "foreign")


def save(path: Path, run: Document) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION} | run, separators=(",", ":"))
    partial = path.with_name(f"{path.name}.partial")  # A run that is killed keeps what it saved before.
    partial.write_bytes(lzma.compress(text.encode()))
    partial.replace(path)


def load(path: Path) -> Document:
    try:
        run: Document = json.loads(lzma.decompress(path.read_bytes()))
    except lzma.LZMAError as error:
        raise ValueError(f"{path} is not a file of timings from bench/tune.py ({error}).") from error
    if run.get("format_version") != FORMAT_VERSION:
        raise ValueError(f"{path} is not in format {FORMAT_VERSION}; run bench/tune.py again.")
    return run


class Timings:
    """Holds the timed launches that the planner still lists, shape after shape, each with its own card."""

    def __init__(self, runs: Sequence[Document]) -> None:
        self.rows: list[Row] = []
        self.candidates: list[tuning.Candidate] = []
        self.launches: list[dict[str, Any]] = []
        self.unlisted = 0
        microseconds, starts = [], []
        for run in runs:
            hardware = run["environment"]["hardware"]
            for row in run["rows"]:
                found = tuning.candidates(*shape_of(row), **row["options"], hardware=hardware)
                timed = [candidate for candidate in found if str(candidate) in row["launches"]]
                self.unlisted += len(row["launches"]) - len(timed)
                if timed:
                    starts.append(len(self.launches))
                    self.rows.append(row | {"gpu": run["environment"]["gpu"]})
                    self.candidates += timed
                    self.launches += [{"hardware": hardware, "shape": c.shape, "choice": c.choice} for c in timed]
                    microseconds += [row["launches"][str(candidate)] for candidate in timed]
        if not starts:
            raise ValueError("There are no timings of launches that the planner lists; make some with bench/tune.py.")
        self.own, self.foreign = np.array(microseconds, np.float64).T
        # What came before makes no difference to a launch that waits for an idle GPU.
        self.own = np.where([each.choice["starts_alone"] for each in self.candidates], self.foreign, self.own)
        self.starts = np.array(starts)

    def blend(self, foreign_share: float = 0.5) -> Floats:
        blended: Floats = self.own ** (1 - foreign_share) * self.foreign**foreign_share
        return blended

    def spread(self, per_shape: Floats) -> Floats:
        return np.repeat(per_shape, np.diff(self.starts, append=len(self.launches)))

    def average(self, values: Floats, weights: Floats) -> Floats:
        """Returns each shape's weighted mean."""
        return np.add.reduceat(values * weights, self.starts) / np.add.reduceat(weights, self.starts)

    def least(self, times: Floats) -> Floats:
        return np.minimum.reduceat(times, self.starts)

    def over_least(self, times: Floats) -> Floats:
        return times / self.spread(self.least(times))

    def fastest(self, times: Floats) -> NDArray[np.intp]:
        """Returns the index of each shape's launch with the least time."""
        parts = np.split(times, self.starts[1:])
        return np.array([start + part.argmin() for start, part in zip(self.starts, parts, strict=True)])
