"""Records what a Hopper GPU makes of NaN, infinities and e5m2 as b.

Usage: PYTHONPATH=tests python -m support.record_special_values OUTPUT.npz

For each case the file holds `CASE/a`, `CASE/w`, `CASE/scale_a`, `CASE/scale_b` and `CASE/bias`, with the FP8 formats
ending the case's name, and the bits of each result as `CASE/ACCUMULATION/OUT_DTYPE/EPILOGUE`.
"""

import itertools
import sys

import numpy as np
from support.products import FLOAT8

import fp8mm

SPECIALS = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], np.float32)
ROWS = 24
# Fast accumulation is left unpromoted only in large problems, so operands are repeated and zero-padded to this size.
LARGE_SIDE = 4096


def operand(rng, kind, k, dtype):
    if kind in ("codes", "tiny"):
        magnitudes = rng.integers(0, 0x7C if kind == "codes" else 0x0C, (ROWS, k))
        return (magnitudes | rng.integers(0, 2, (ROWS, k)) << 7).astype(np.uint8)
    values = rng.standard_normal((ROWS, k), np.float32)
    if kind == "special":
        # Few places, so that specials meet: within an instruction, across two, and across promotions.
        places = [place for place in (0, 1, 40, 130, k - 1) if place < k]
        for row in range(ROWS - 6):
            values[row, rng.choice(places, 1 + row // 6)] = rng.choice(SPECIALS[2 * (row % 3 > 0) :], 1 + row // 6)
        values[-1], values[-2], values[-3] = 0.0, -0.0, 1.0
    with np.errstate(invalid="ignore"):
        return values.astype(dtype).view(np.uint8)


def factor(rng):
    values = rng.standard_normal(ROWS, np.float32)
    values[rng.choice(ROWS, 8, replace=False)] = [*SPECIALS, 1e-41, 1e38]
    return values


def arguments(recording, case, variant, side=ROWS):
    """What to pass to matmul for the result `case/variant`."""
    accumulation, out_dtype, epilogue = variant.split("/")
    a, w, scale_a, scale_b, bias = (
        recording[f"{case}/{name}"][np.arange(side) % ROWS] for name in ("a", "w", "scale_a", "scale_b", "bias")
    )
    a, w = (np.pad(codes, ((0, 0), (0, max(0, side - codes.shape[1])))) for codes in (a, w))
    options = {"format": tuple(case.split("_")[-2:]), "accumulation": accumulation, "out_dtype": out_dtype}
    if epilogue == "sum":
        return (a, w.T, 1.0, 1.0), options
    extras = {"scaled": {}, "relu": {"bias": bias, "activation": "relu"}}[epilogue]
    return (a, w.T, scale_a, scale_b), options | extras


def record(device, large_side=LARGE_SIDE):
    rng, recording = np.random.default_rng(0), {}
    kinds = [("special", 32), ("special", 300), ("codes", 160), ("tiny", 160), ("normal", 160)]
    for (kind, k), a_format, w_format in itertools.product(kinds, FLOAT8, FLOAT8):
        if kind != "special" and w_format == "e4m3":
            continue
        case = f"{kind}_k{k}_{a_format}_{w_format}"
        recording[f"{case}/a"] = operand(rng, kind, k, FLOAT8[a_format])
        recording[f"{case}/w"] = operand(rng, kind, k, FLOAT8[w_format])
        recording |= {f"{case}/{name}": factor(rng) for name in ("scale_a", "scale_b", "bias")}
        variants = ["invariant/float32/sum", "fast/float32/sum"]
        if (kind, k) == ("special", 32):
            types = ("float32", "bfloat16", "float16")
            variants += [f"invariant/{dtype}/{epilogue}" for dtype in types for epilogue in ("scaled", "relu")]
        for variant in variants:
            is_fast = variant.startswith("fast")
            operands, options = arguments(recording, case, variant, large_side if is_fast else ROWS)
            plan = fp8mm.explain(*operands, **options, device=device)
            if is_fast and (plan.promotes or plan.split_k > 1):
                print(f"{case}/{variant} is left out: {plan.kernel} promotes or splits K")
                continue
            result = fp8mm.matmul(*operands, **options, device=device)[:ROWS, :ROWS]
            recording[f"{case}/{variant}"] = result.view(f"u{result.itemsize}").copy()
    return recording


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    np.savez_compressed(sys.argv[1], **record("cuda"))
