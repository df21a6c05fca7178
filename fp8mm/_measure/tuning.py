"""The planner's candidates for a shape, and a way to run any of them: for the tuner and the per-variant tests."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from fp8mm._launch.hardware import describe
from fp8mm._planner import catalog, search

# These are in the order of their C enumerations.
ACCUMULATIONS = ("accurate", "fast", "invariant")
GROUPINGS = ("dense", "batched", "along_m", "along_n", "along_k")
FINISHES = ("plain", "activated", "added", "rolled")
RESULT_BYTES = {"e4m3": 1, "e5m2": 1, "bfloat16": 2, "float16": 2, "float32": 4}
GATED_COLUMNS = 16  # A gated N is padded to a multiple of this.
VARIANTS = catalog.variant_entries()


@dataclass(frozen=True)
class Candidate:
    shape: dict[str, int]
    choice: dict[str, int]
    predicted_us: float

    @property
    def variant(self) -> dict[str, Any]:
        return VARIANTS[self.choice["variant"]]

    @property
    def cluster(self) -> tuple[int, int, int]:
        """Blocks along M, N and K."""
        return 1 << self.choice["log_cluster_m"], 1 << self.choice["log_cluster_n"], self.choice["split_k"]

    def __str__(self) -> str:
        geometry = [self.choice[field] for field in ("blocks_per_sm", "stages", "k_slices")]
        if self.choice["tile_columns"] < self.variant["tile_n"]:
            geometry.append(self.choice["tile_columns"])
        return "/".join([self.variant["name"], "x".join(map(str, self.cluster)), *map(str, geometry)])


def candidates(
    m: int,
    n: int,
    k: int,
    *,
    groups: int = 1,
    grouping: str = "batched",
    formats: tuple[str, str] = ("e4m3", "e4m3"),
    is_fused: bool = False,
    selects: bool = False,
    accumulation: str = "accurate",
    scales: str = "rowwise",
    activation: str | None = None,
    gated: bool = False,
    has_residual: bool = False,
    out_dtype: str = "bfloat16",
    hardware: dict[str, Any] | None = None,
) -> list[Candidate]:
    """The planner's own choice comes first. `hardware` defaults to GPU 0's."""
    result_bytes = RESULT_BYTES[out_dtype]
    if activation:
        finish = "activated" if result_bytes == 2 and not has_residual else "rolled"
    elif result_bytes == 1 or gated or (has_residual and (n % 2 or grouping == "along_n")):
        finish = "rolled"
    else:
        finish = "added" if result_bytes == 4 or has_residual else "plain"
    shape = {
        "m": m,
        "n": -(-n // GATED_COLUMNS) * GATED_COLUMNS if gated else n,
        "k": k,
        "groups": groups,
        "grouping": GROUPINGS.index(grouping),
        "a_format": catalog.FORMAT_CODES[formats[0]],
        "b_format": catalog.FORMAT_CODES[formats[1]],
        "is_fused": is_fused,
        "accumulation": ACCUMULATIONS.index(accumulation),
        "scales": catalog.SCALES_CODES[scales],
        "finish": FINISHES.index(finish),
        "selects": selects,
        "gated": gated,
        "result_bytes": result_bytes,
    }
    found = search.candidates(hardware or describe(0), shape)
    return sorted((Candidate(shape, choice, time) for time, choice in found), key=lambda each: each.predicted_us)


@contextmanager
def running(candidate: Candidate) -> Iterator[None]:
    """Calls of the candidate's shape on GPU 0 run it, as long as no other shape comes between them."""
    search.prefer(0, candidate.shape, candidate.choice)
    try:
        yield
    finally:
        search.forget()
