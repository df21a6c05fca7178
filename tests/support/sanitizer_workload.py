"""Runs every kernel on small ragged problems, for compute-sanitizer to watch.

Each array is an allocation of its own exact size, so that any access past its end is seen.
"""

import dataclasses

import numpy as np
from support.products import BFLOAT16, FLOAT8

import fp8mm
from fp8mm._measure import tuning
from fp8mm._ops.operations import add_and_linear, quantize_both_ways

OFFSETS = ([0, 1, 40, 40, 150], [90, 20, -5, 2**31 - 1, 7])


def ones(shape, dtype=np.float32):
    return fp8mm.to_device(np.ones(shape, dtype))


def run_variant(variant):
    formats = variant["a_format"], variant["b_format"]
    accumulation = "fast" if variant["summation"] == "fast" else "accurate"
    m, k = variant["tile_m"] + 4, 4 * 128 + 16

    def launches(n, **options):
        found = tuning.candidates(
            m, n, k, formats=formats, scales=variant["scales"], accumulation=accumulation, **options
        )
        return {candidate.cluster: candidate for candidate in found if candidate.variant == variant}

    def run(candidate, expected, **options):
        n = candidate.shape["n"]
        operands = ones((m, k), FLOAT8[formats[0]]), ones((n, k), FLOAT8[formats[1]]).T
        scales = ones(m), ones(n, np.float16)
        if variant["scales"] != "rowwise":
            scale_a = ones((m, 5)) if options.get("gated") else ones((5, m)).T
            scales = scale_a, ones((5, -(-n // 128) if variant["scales"] == "blockwise" else n), np.float16)
        with tuning.running(candidate):
            result = fp8mm.matmul(*operands, *scales, bias=ones(n), accumulation=accumulation, **options)
        assert (result.numpy() == np.array(expected).astype(result.dtype)).all(), candidate

    by_cluster = launches(2 * variant["tile_n"] + 8)
    alone = by_cluster[1, 1, 1]
    run(dataclasses.replace(alone, choice=alone.choice | {"clusters": 1}), k + 1.0, out_dtype="bfloat16")
    shared = [max(by_cluster, key=lambda cluster, axis=axis: (cluster[axis], -sum(cluster))) for axis in range(3)]
    for cluster in set(shared) - {(1, 1, 1)}:
        run(by_cluster[cluster], k + 1.0, out_dtype="bfloat16")
    half, options = 64 if variant["scales"] == "blockwise" else 72, {"gated": True, "out_dtype": "float32"}
    gated = launches(2 * half, has_residual=True, **options)[1, 1, 1]
    run(gated, (k + 1.0) ** 2 + 1, residual=ones((m, half), BFLOAT16), **options)


def run_slices():
    m, n, k = 37, 50, 16384 + 16
    operands = ones((m, k), FLOAT8["e4m3"]), ones((n, k), FLOAT8["e4m3"]).T, ones(m), ones(n)
    found = tuning.candidates(m, n, k, has_residual=True, out_dtype="float32")
    with tuning.running(next(candidate for candidate in found if candidate.choice["k_slices"] > 8)):
        assert (fp8mm.matmul(*operands, residual=ones((m, n)), out_dtype="float32").numpy() == k + 1).all()


def run_fused_variant(variant):
    m, n, k = 1, 2 * variant["tile_n"] + 8, 3 * 128 + 16
    for candidate in tuning.candidates(m, n, k, is_fused=True, out_dtype="float16"):
        if candidate.variant == variant and candidate.choice["blocks_per_sm"] == 1:
            with tuning.running(candidate):
                result = fp8mm.linear(ones((m, k), np.float16), ones((n, k), FLOAT8["e4m3"]), ones(n))
            assert (result.numpy() == k).all(), candidate


def run_selecting_variant(variant):
    formats, (m, n, k) = (variant["a_format"], variant["b_format"]), (5, 16385 + 7, 144)
    operands, scales = (ones((m, k), FLOAT8[formats[0]]), ones((n, k), FLOAT8[formats[1]]).T), (ones(m), ones(n))
    if variant["scales"] != "rowwise":
        scales = ones((m, 2)), ones((2, -(-n // 128) if variant["scales"] == "blockwise" else n))
    options = {"accumulation": "invariant", "out_dtype": "float32", "selects": True}
    found = tuning.candidates(m, n, k, formats=formats, scales=variant["scales"], **options)
    candidate = next(each for each in found if each.variant == variant)
    for best in 1, 3:
        with tuning.running(dataclasses.replace(candidate, choice=candidate.choice | {"clusters": 8})):
            assert (fp8mm.matmul_topk(*operands, best, *scales)[1].numpy() == np.arange(best)).all(), candidate


def run_groups():
    for m in (160, 1500):
        a, b = ones((m, 144), FLOAT8["e4m3"]), ones((5, 144, 136), FLOAT8["e4m3"])
        for offsets in OFFSETS:
            offsets = fp8mm.to_device(np.array(offsets, np.int32))
            fp8mm.grouped_matmul(a, b, ones(m), ones((5, 136)), offsets, bias=ones((5, 136))).numpy()
    fp8mm.matmul(ones((5, 17, 144), FLOAT8["e4m3"]), b, ones((5, 17)), ones((5, 136)), activation="gelu").numpy()


def run_groups_along_k_and_n():
    for offsets in OFFSETS:
        offsets = fp8mm.to_device(np.array(offsets, np.int32))
        for m in 17, 300:
            a, b = ones((m, 163), FLOAT8["e4m3"]), ones((141, 163), FLOAT8["e4m3"]).T
            fp8mm.grouped_matmul(a, b, ones((5, m)), ones((5, 141)), offsets, bias=ones((5, 141))).numpy()
            for dtype in BFLOAT16, np.float16, np.float32:
                fp8mm.grouped_matmul(ones((163, m), dtype).T, ones((163, 136), dtype), offsets=offsets).numpy()
            for options in {}, {"residual": ones((m, 141))}:
                fp8mm.grouped_matmul(ones((5, m, 163), a.dtype), b, ones((5, m)), ones(141), offsets, **options).numpy()


def run_experts():
    for tokens, width, block, dtype in (
        (1, 203, None, BFLOAT16),
        (40, 272, (128, 128), np.float32),
        (150, 48, None, np.float16),
    ):
        gate_up, down = (fp8mm.quantize(ones(shape), block=block) for shape in ((5, 128, width), (5, width, 64)))
        ids = fp8mm.to_device(np.arange(3 * tokens).reshape(tokens, 3) % 7 - 1)
        x = ones((tokens, width), dtype)
        fp8mm.moe(x, gate_up, down, ids, ones((tokens, 3), dtype), residual=x).numpy()


def run_layouts():
    for m, n, k in ((1, 3420, 200), (17, 255, 513), (257, 100, 5), (8352, 33, 16)):
        a, weight = ones((m, k), FLOAT8["e4m3"]), ones((n, k), FLOAT8["e4m3"])
        fp8mm.matmul(a, weight.T, ones(m), ones(n), bias=ones(n)).numpy()
        fp8mm.matmul(ones((k, m), a.dtype).T, ones((k, n), a.dtype), 1.0, ones(1)).numpy()
        fp8mm.linear(ones((m, k), np.float16), weight, ones(n), input_scale=ones(1)).numpy()
        options = {"gated": True, "residual": ones((m, n)), "out_dtype": "e4m3", "out_scale": ones(1)}
        fp8mm.linear(ones((m, k)), ones((2 * n, k), a.dtype), ones(2 * n), rms_weight=ones(k), **options).numpy()


def run_quantization():
    for shape, dtype in (
        ((3, 20001), BFLOAT16),
        ((300, 77), np.float16),
        ((300, 1028), np.float32),
        ((3, 4104), BFLOAT16),
    ):
        for axis in (0, 1, None):
            fp8mm.dequantize(*fp8mm.quantize(ones(shape, dtype), axis=axis)).numpy()
        quantize_both_ways(ones(shape, dtype))[0].numpy()
        weight = ones(shape[1], dtype)
        for options in (
            {"block": (128, 128)},
            {"block": (1, 128)},
            {"block": (1, 128), "rms_weight": weight},
            {"rms_weight": weight},
        ):
            fp8mm.quantize(ones(shape, dtype), **options).dequantize().numpy()
    for (m, k), dtype in (((3, 20008), BFLOAT16), ((301, 72), np.float16), ((530, 260), np.float32)):
        for block in None, (128, 128):
            weight = fp8mm.quantize(ones((8, k)), block=block)
            add_and_linear(ones((m, k), dtype), ones((m, k), dtype), weight, rms_weight=ones(k, dtype))[1].numpy()


if __name__ == "__main__":
    for each in tuning.VARIANTS:
        (run_fused_variant if each["is_fused"] else run_selecting_variant if each["selects"] else run_variant)(each)
    fp8mm.matmul_topk(ones((2049, 16)), ones((16, 20)), 3)[0].numpy()
    run_slices()
    run_groups()
    run_groups_along_k_and_n()
    run_experts()
    run_layouts()
    run_quantization()
    print("workload finished")
