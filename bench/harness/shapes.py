"""The problems that the benchmarks run. Weights are N x K."""

import argparse
import random
from collections.abc import Sequence
from typing import NamedTuple


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def traffic(self) -> int:
        """The bytes of FP8 operands and a 16-bit result."""
        return (self.m + self.n) * self.k + 2 * self.m * self.n


BLOCK = 128
REGIMES = {"decode": range(1, 65), "mid": range(65, 513), "prefill": range(513, 8193)}

LLAMA3_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
LLAMA3_70B_ON_8_GPUS = [(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)]
LLAMA3_70B = [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)]
QWEN25_7B = [(4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)]
QWEN25_32B = [(7168, 5120), (5120, 5120), (55296, 5120), (5120, 27648)]
DEEPSEEK_V3 = [(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)]


def parse(text: str) -> Shape:
    sizes = text.split("x")
    if len(sizes) != 3 or not all(size.isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not three positive sizes, such as 16x4096x4096")
    return Shape(*map(int, sizes))


def regime_of(m: int) -> str:
    return next((name for name, rows in REGIMES.items() if m in rows), "prefill")


def _cross(rows: Sequence[int], weights: Sequence[tuple[int, int]]) -> list[Shape]:
    return [Shape(m, n, k) for m in rows for n, k in weights]


def _one_per_regime(weights: Sequence[tuple[int, int]]) -> list[Shape]:
    """Each weight once in each regime, with M at even steps of its logarithm, dealt out at random."""
    shapes, dealer = [], random.Random(0)
    for rows in REGIMES.values():
        ranks = sorted(range(len(weights)), key=lambda _: dealer.random())
        for step, rank in enumerate(ranks):
            m = rows[0] * (rows[-1] / rows[0]) ** ((step + 0.5) / len(weights))
            shapes.append(Shape(round(m), *weights[rank]))
    return shapes


# The products of one decoder layer, in the order in which it runs them.
LAYERS = {"Llama 3 8B": LLAMA3_8B, "Llama 3 70B / 8": LLAMA3_70B_ON_8_GPUS}
OTHER_LAYERS = {"Llama 3 70B": LLAMA3_70B, "Qwen2.5 7B": QWEN25_7B, "Qwen2.5 32B": QWEN25_32B}
SUITE_ROWS = (1, 16, 64, 128, 256, 512, 1024, 4096, 8192)
OTHER_ROWS = (1, 8, 40, 200, 1500)

SUITES = {
    "suite": _cross(SUITE_ROWS, LLAMA3_8B + LLAMA3_70B_ON_8_GPUS),
    "models": _one_per_regime(LLAMA3_70B[:2] + QWEN25_7B + QWEN25_32B[:2] + DEEPSEEK_V3),
    "llama3-70b": _cross((1, 32, 256, 2048), LLAMA3_70B),
    "qwen2.5": _cross((1, 32, 256, 2048), QWEN25_7B + QWEN25_32B),
    "deepseek-v3": _cross((1, 32, 256, 2048), DEEPSEEK_V3),
    "squares": [Shape(side, side, side) for side in (512, 1024, 2048, 3072, 4096, 8192, 16384)],
    # These are Gram matrices and weight gradients.
    "long-k": [
        *(
            Shape(side, side, k)
            for side, k in ((64, 1 << 18), (128, 1 << 16), (256, 1 << 20), (384, 100_000), (512, 1 << 17))
        ),
        *(Shape(768, 768, 16384), Shape(1024, 1024, 32768), Shape(16, 4096, 65536), Shape(256, 2048, 32768)),
    ],
    # These are queries against a database of embeddings.
    "search": [Shape(m, n, k) for m in (1, 64, 1024) for n, k in ((1_000_000, 768), (500_000, 384), (200_000, 1536))],
}

SUSTAINED = [Shape(4096, 4096, 4096), Shape(8192, 8192, 8192), Shape(4096, 28672, 4096)]
MEMORY_BOUND = Shape(1, 67584, 16384)
COMPUTE_BOUND = Shape(8192, 8192, 8192)
ODD_N = _cross((1, 32, 256, 4096), [(3420, 1280), (50257, 768), (50257, 4096)])
# Several times the size of L2, and with an odd K.
REPACKED = Shape(1, 28672, 8191)
QUANTIZED = [(1, 4096), (16, 14336), (4096, 4096), (8192, 14336)]
QUANTIZED_LARGE = [(4096, 4096), (16384, 4096), (8192, 14336), (262144, 256)]
EPILOGUES = [
    *(Shape(16, 14336, 4096), Shape(128, 8192, 8192), Shape(512, 4096, 4096), Shape(4096, 4096, 4096)),
    *(Shape(4096, 14336, 4096), Shape(8192, 3072, 768), Shape(8192, 8192, 1024), Shape(2048, 5120, 1280)),
]
# These are the sizes of X, each with the axis that its Gram matrix sums over.
GRAM = [(500_000, 512, 0), (100_000, 2048, 0), (32768, 8192, 0), (8192, 4096, 1)]
# Llama 3 8B's MLP has this width and this inner width.
MLP, MLP_ROWS = (4096, 14336), (1, 16, 128, 512, 4096)
BLOCK_SCALED = SUITES["suite"] + _cross(SUITE_ROWS[:-1], DEEPSEEK_V3)
ERROR_AGAINST_K = [Shape(2048, 2048, k) for k in (128, 1024, 4096, 16384, 65536)]
HOST = [Shape(16, 4096, 4096), Shape(1024, 4096, 4096)]
# No other section uses this weight, so every M up to this one is new to the libraries.
UNSEEN = Shape(2000, 2304, 1152)
CPU = [Shape(1, 4096, 4096), Shape(64, 4096, 4096), Shape(2048, 2048, 2048), Shape(2048, 6144, 8192)]

# Groups, and the shape of an average one.
GROUPED = [
    (8, Shape(4, 4096, 14336)),
    (8, Shape(1024, 4096, 14336)),
    (32, Shape(8, 4096, 7168)),
    (32, Shape(256, 4096, 7168)),
    (128, Shape(32, 1536, 2048)),
]
MORE_GROUPED = [
    (16, Shape(96, 8192, 5120)),
    (64, Shape(2, 2816, 2048)),
    (64, Shape(384, 2048, 1408)),
    (256, Shape(16, 7168, 256)),
]


class Experts(NamedTuple):
    experts: int
    top: int
    width: int
    inner: int

    def __str__(self) -> str:
        return f"{self.top} of {self.experts} experts of {self.width}x{self.inner}"


# These are Qwen3-30B-A3B, Mixtral 8x7B, and DeepSeek-V3 on one of eight GPUs.
MOE = [Experts(128, 8, 2048, 768), Experts(8, 2, 4096, 14336), Experts(256, 8, 7168, 256)]
MOE_TOKENS = (1, 16, 128, 1024, 8192)

# Each has tokens, a width and an inner width. The first is Llama 3 8B's.
TRAINING = [(8192, 4096, 14336), (2048, 4096, 14336), (8192, 2048, 8192), (8192, 1024, 4096), (8192, 512, 2048)]
FROZEN = [Shape(m, n, k) for m in (256, 4096) for n, k in ((4096, 4096), (14336, 4096), (4096, 14336))]
