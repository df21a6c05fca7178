"""The one list of GEMM variants. Clusters, stages and the split of K are chosen at run time, so they are not here."""

from dataclasses import dataclass, replace
from typing import Literal

Schedule = Literal["cooperative", "pingpong", "skinny"]
Summation = Literal["fast", "promoted", "overlapped"]
Scales = Literal["rowwise", "blockwise", "columnwise"]
Format = Literal["e4m3", "e5m2"]


@dataclass(frozen=True)
class Variant:
    schedule: Schedule
    summation: Summation
    tile_m: int
    tile_n: int
    warpgroups_down: int
    warpgroups_across: int
    mma_columns: int
    blocks_per_sm: int
    a_format: Format = "e4m3"
    b_format: Format = "e4m3"
    scales: Scales = "rowwise"
    """Block scales take one of the other two. A columnwise variant lets every column of b have its own."""
    is_fused: bool = False
    """Whether it quantizes a single row of floats to a_format itself."""
    selects: bool = False
    """Whether it keeps each row's best results, in place of storing them all."""

    @property
    def mainloop(self) -> str:
        """Variants that share this name run at the same speed, since the formats make no difference to it."""
        suffix = "" if self.scales == "rowwise" else f"_{self.scales}"
        return f"{self.schedule}_{self.tile_m}x{self.tile_n}_{self.summation}{suffix}"

    @property
    def name(self) -> str:
        return (
            f"{self.mainloop}_{'float' if self.is_fused else self.a_format}_{self.b_format}{'_select' * self.selects}"
        )


def cooperative(tile_m: int, tile_n: int, summation: Summation = "promoted") -> Variant:
    """Two warpgroups, one above the other where each can have whole 64-row blocks, else side by side."""
    down, across = (2, 1) if tile_m % 128 == 0 else (1, 2)
    columns = tile_n // across
    # The totals and a partial sum must fit in the registers together.
    registers = (tile_m // down // 64 + 1) * columns // 2
    mma_columns = columns // 2 if summation != "fast" and registers > 192 else columns
    return Variant("cooperative", summation, tile_m, tile_n, down, across, mma_columns, blocks_per_sm=1)


def pingpong(tile_m: int, tile_n: int) -> Variant:
    return Variant("pingpong", "fast", tile_m, tile_n, 1, 1, tile_n, blocks_per_sm=1)


def skinny(tile_m: int, tile_n: int, summation: Summation = "promoted") -> Variant:
    """These are small enough for two blocks on an SM, which hide each other's waits where there are many tiles."""
    return Variant("skinny", summation, tile_m, tile_n, tile_n // 64, 1, tile_m, blocks_per_sm=2)


def tall(tile_m: int) -> Variant:
    """M is on the MMA's column side, which goes in steps of 8 where its rows go in steps of 64."""
    return Variant("skinny", "overlapped" if tile_m <= 112 else "promoted", tile_m, 128, 2, 1, tile_m, 1)


# Each is the fastest on some shapes. A variant that never wins only slows the planner and the build.
E4M3_VARIANTS = [
    *(skinny(tile_m, 64, "overlapped") for tile_m in (16, 32, 48, 64)),
    skinny(16, 128, "overlapped"),
    skinny(32, 128),
    *(tall(tile_m) for tile_m in (48, 88, 104, 144, 184, 200)),
    *(cooperative(64, tile_n, "overlapped") for tile_n in (64, 96, 128)),
    *(cooperative(128, tile_n, "overlapped") for tile_n in (48, 64, 80, 96, 112)),
    *(cooperative(128, tile_n) for tile_n in (128, 144, 160, 176, 192, 208, 224)),
    *(cooperative(192, tile_n) for tile_n in (128, 160, 192)),
    *(cooperative(256, tile_n) for tile_n in (112, 128)),
    cooperative(256, 128, "fast"),
    *(pingpong(128, tile_n) for tile_n in (128, 160)),
]

# The rarer pairings get one variant for each regime.
MIXED_SHAPES = [
    skinny(16, 64, "overlapped"),
    skinny(64, 64, "overlapped"),
    cooperative(128, 128),
    cooperative(256, 128),
    cooperative(256, 128, "fast"),
]
MIXED_FORMATS: list[tuple[Format, Format]] = [("e5m2", "e4m3"), ("e4m3", "e5m2"), ("e5m2", "e5m2")]

# A blockwise variant pays for each segment of its columns, so its widths are multiples of 32.
BLOCKWISE_SHAPES = [
    *(skinny(tile_m, 64, "overlapped") for tile_m in (16, 32, 48)),
    skinny(16, 128, "overlapped"),
    skinny(32, 128),
    *(cooperative(64, tile_n, "overlapped") for tile_n in (64, 128)),
    *(cooperative(128, tile_n, "overlapped") for tile_n in (64, 96)),
    *(cooperative(128, tile_n) for tile_n in (128, 160, 192)),
    cooperative(256, 128),
]
COLUMNWISE_SHAPES = [skinny(16, 64, "overlapped"), skinny(64, 64, "overlapped"), cooperative(128, 128)]

SHARED_SCALES: list[Scales] = ["rowwise", "blockwise"]
# Each warpgroup spans 128 columns, so that a thread's share of a row has a bit each in one word.
SELECTING_SHAPES = [
    *(replace(cooperative(*tile), scales=scales) for scales in SHARED_SCALES for tile in ((64, 256), (256, 128))),
    replace(cooperative(128, 128), scales="columnwise"),
    *(replace(cooperative(128, 128), a_format=a, b_format=b) for a, b in MIXED_FORMATS),
]

VARIANTS = [
    *E4M3_VARIANTS,
    *(replace(shape, scales="blockwise") for shape in BLOCKWISE_SHAPES),
    *(replace(shape, scales="columnwise") for shape in COLUMNWISE_SHAPES),
    *(replace(shape, a_format=a, b_format=b) for a, b in MIXED_FORMATS for shape in MIXED_SHAPES),
    replace(skinny(8, 128, "overlapped"), is_fused=True),
    *(replace(shape, selects=True) for shape in SELECTING_SHAPES),
]
