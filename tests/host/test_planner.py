"""The planner is a pure function of the shape and the hardware, so most of it is tested with no driver at all."""

import itertools
import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
from support.dlpack import Producer
from support.products import E4M3
from support.stand_in import StandIn, with_stand_in

import fp8mm
from fp8mm._measure import tuning
from fp8mm._planner import cost

SHARED_BYTES = 232448


def hardware(sm_count=132, **changes):
    clusters = [0] + [sm_count // size for size in range(1, 9)]
    return {
        "key": 0,
        "sm_count": sm_count,
        "shared_bytes_per_block": SHARED_BYTES,
        "memory_bytes_per_us": 3.35e6,
        "typical_clusters_at_once": clusters,
        "clusters_at_once": clusters,
    } | changes


def random_shapes(count, largest=2**15):
    rng = random.Random(0)
    return [tuple(int(largest ** rng.random()) for _ in range(3)) for _ in range(count)]


@pytest.mark.parametrize("sm_count", [16, 78, 114, 132])
def test_every_candidate_covers_the_problem_and_fits_the_gpu(sm_count):
    for m, n, k in [*random_shapes(30), (1, 1, 0), (2**30, 1, 1), (1, 2**30, 2**30)]:
        found = tuning.candidates(m, n, k, accumulation="fast", hardware=hardware(sm_count))
        assert found
        for candidate in found:
            variant, choice, (along_m, along_n, split) = candidate.variant, candidate.choice, candidate.cluster
            assert 0 <= choice["cluster_tiles_m"] * along_m * variant["tile_m"] - m < along_m * variant["tile_m"]
            columns = choice["tile_columns"]
            assert 0 <= choice["cluster_tiles_n"] * along_n * columns - n < along_n * columns
            assert columns == variant["tile_n"] or (variant["schedule"] == "skinny" and columns < variant["tile_n"])
            assert columns % (8 * along_m) == 0
            assert 0 < choice["clusters"] * along_m * along_n * split <= sm_count * choice["blocks_per_sm"]
            tiles_m = choice["cluster_tiles_m"] * along_m
            assert along_m > 1 or (tiles_m - 1) * choice["tile_rows"] < m  # A lone block never checks for rows.
            assert m <= tiles_m * choice["tile_rows"] <= tiles_m * variant["tile_m"]
            tiles = choice["cluster_tiles_m"] * choice["cluster_tiles_n"] * choice["k_slices"]
            assert split == 1 or choice["clusters"] == tiles
            assert choice["warp_buffer_bytes"] >= (split - 1) * variant["warp_sum_bytes"]
            buffers = choice["warp_buffers"] * choice["warp_buffer_bytes"]
            used = variant["header_bytes"] + buffers + choice["stages"] * variant["stage_bytes"]
            assert (used + choice["spare_bytes"]) * choice["blocks_per_sm"] <= SHARED_BYTES


@pytest.mark.parametrize("formats", list(itertools.product(("e4m3", "e5m2"), repeat=2)))
def test_accumulation_modes_get_only_kernels_that_keep_their_promise(formats):
    for shape, accumulation in itertools.product(random_shapes(10), ("accurate", "invariant")):
        found = tuning.candidates(*shape, formats=formats, accumulation=accumulation, hardware=hardware())
        assert {(each.variant["a_format"], each.variant["b_format"]) for each in found} == {formats}
        assert all(each.variant["summation"] != "fast" for each in found)
        assert accumulation == "accurate" or all(
            each.choice["split_k"] == each.choice["k_slices"] == 1 for each in found
        )


def test_the_schedule_follows_the_regime():
    def best(*shape, **options):
        return tuning.candidates(*shape, hardware=hardware(), **options)[0]

    assert best(4, 5120, 5120).variant["schedule"] == "skinny"
    assert best(4, 1024, 16384).choice["split_k"] > 1
    assert best(6000, 5120, 5120).variant["schedule"] == "cooperative"
    assert best(6000, 5120, 5120, accumulation="fast").variant["summation"] == "fast"


def test_few_rows_keep_as_many_weights_in_flight_as_memory_can_use():
    def stages(n, **changes):
        found = tuning.candidates(8, n, 4096, accumulation="invariant", hardware=hardware(**changes))
        choice = next(each.choice for each in found if re.fullmatch(r"skinny_16x64.*/1x1x1/1/\d+/1", str(each)))
        # The block still takes so much shared memory that no second one joins it.
        assert choice["stages"] * 80 * 128 + choice["spare_bytes"] == 16 * 80 * 128
        return choice["stages"]

    assert (stages(8192), stages(8192, memory_bytes_per_us=4.8e6), stages(1024)) == (6, 9, 16)


def test_chips_of_one_model_make_the_same_choices():
    fewer_clusters = hardware(clusters_at_once=[0, 132, 66, 39, 28, 21, 17, 14, 13])
    for shape in random_shapes(40):
        choices = {str(tuning.candidates(*shape, hardware=chip)[0]) for chip in (hardware(), fewer_clusters)}
        assert len(choices) == 1, shape


def test_the_model_has_a_correction_only_for_variants_that_exist():
    corrections = json.loads(Path(cost.MODEL_PATH).read_text())["corrections"]
    assert set(corrections) <= {variant["mainloop"] for variant in tuning.VARIANTS}


@with_stand_in()
def test_a_call_launches_the_best_of_all_candidates_though_its_search_stops_early():
    for m, n, k in random_shapes(150, 2**12):
        a, weight = (fp8mm.to_device(np.zeros((rows, -(-k // 16) * 16), E4M3)) for rows in (m, n))
        fp8mm.matmul(a, weight.T, 1.0, 1.0)
        (launch,) = StandIn().take_launches()
        found = tuning.candidates(m, n, a.shape[1])
        best = [each for each in found if each.predicted_us == found[0].predicted_us]
        assert (launch.kernel.decode(), launch.cluster) in [
            (each.variant["name"], np.prod(each.cluster)) for each in best
        ]
        assert launch.dependent


@with_stand_in()
def test_only_a_long_grouped_product_waits_for_an_idle_gpu():
    weights = fp8mm.to_device(np.zeros((2, 8192, 4096), E4M3))
    for rows, is_dependent in (8, True), (400, True), (8000, False):
        a, offsets = fp8mm.to_device(np.zeros((rows, 4096), E4M3)), np.array([rows // 2, rows], np.int32)
        fp8mm.grouped_matmul(a, weights.mT, 1.0, 1.0, fp8mm.to_device(offsets))
        (launch,) = StandIn().take_launches()
        assert launch.dependent == is_dependent


@with_stand_in()
def test_linear_is_one_launch_only_for_a_single_short_row():
    # A K of 4100 also makes the weight be repacked. N is too large for K to be cut into slices.
    for m, k, launches in (1, 4096, 1), (2, 1024, 2), (1, 2**14, 2), (1, 4100, 3):
        weight = fp8mm.to_device(np.zeros((8192, k), E4M3))
        fp8mm.linear(fp8mm.to_device(np.zeros((m, k), np.float16)), weight, 1.0)
        assert len(StandIn().take_launches()) == launches, (m, k)


@with_stand_in()
def test_an_unaligned_single_row_is_copied_and_takes_the_same_kernel():
    weight, row = fp8mm.to_device(np.zeros((6144, 4096), E4M3)), np.zeros((1, 4097), np.float16)
    kernels = []
    for offset in 0, 2:
        x = Producer(row[:, :4096], fp8mm.to_device(row), offset)
        fp8mm.linear(x, weight, 1.0)
        kernels.append([(launch.kernel, launch.cluster) for launch in StandIn().take_launches()])
    assert kernels[1][1:] == kernels[0]


@pytest.mark.parametrize("grouping", ["batched", "along_m", "along_n", "along_k"])
def test_groups_get_launches_that_fit_the_gpu(grouping):
    for (m, n, k), groups in zip(random_shapes(30, 2**13), itertools.cycle([1, 8, 256, 2**16])):
        found = tuning.candidates(m, n, k, groups=groups, grouping=grouping, hardware=hardware())
        assert found and np.isfinite([each.predicted_us for each in found]).all()
        for candidate in found:
            choice, (along_m, along_n, split) = candidate.choice, candidate.cluster
            assert 0 < choice["clusters"] * np.prod(candidate.cluster) <= 132 * choice["blocks_per_sm"]
            tiles_m = groups * choice["cluster_tiles_m"]
            if grouping == "along_m":  # The worst sizes are single rows, beside one group that has all the others.
                singles = min(groups, m - 1)
                tiles_m = singles + -(-(m - singles) // candidate.variant["tile_m"])
            assert split == 1 or choice["clusters"] == tiles_m * choice["cluster_tiles_n"]
            assert split == 1 or grouping in ("batched", "along_m")
            # Only the device knows where a group starts, so no tile is shared along its axis, and none is found early.
            assert not choice["has_settled_offsets"]
            assert {"along_m": along_m, "along_n": along_n}.get(grouping, 1) == 1


def test_the_tile_follows_the_size_of_an_average_group():
    def tile_m(rows):
        found = tuning.candidates(64 * rows, 4096, 4096, groups=64, grouping="along_m", hardware=hardware())
        return found[0].variant["tile_m"]

    assert tile_m(2) <= 64 < 128 <= tile_m(1024)


def test_a_fused_launch_has_room_for_its_share_of_the_row():
    for _, n, k in random_shapes(30, 2**13):
        found = tuning.candidates(1, n, k, is_fused=True, hardware=hardware())
        assert found
        for candidate in found:
            variant, choice = candidate.variant, candidate.choice
            assert variant["is_fused"] and choice["input_bytes"] * choice["split_k"] >= k
            buffers = choice["warp_buffers"] * choice["warp_buffer_bytes"]
            used = variant["header_bytes"] + buffers + choice["stages"] * variant["stage_bytes"]
            assert (used + choice["input_bytes"] + choice["spare_bytes"]) * choice["blocks_per_sm"] <= SHARED_BYTES


def test_few_tiles_with_a_long_k_fill_the_gpu():
    for shape in (256, 256, 2**20), (128, 128, 2**18), (64, 512, 2**19):
        best = tuning.candidates(*shape, hardware=hardware())[0]
        assert best.choice["k_slices"] > 1 and best.choice["clusters"] * np.prod(best.cluster) >= 112


def test_no_launch_leaves_room_for_a_second_block_that_it_does_not_need():
    for shape in random_shapes(30):
        for each in tuning.candidates(*shape, hardware=hardware()):
            tiles = each.choice["cluster_tiles_m"] * each.choice["cluster_tiles_n"] * each.choice["k_slices"]
            assert each.choice["blocks_per_sm"] == 1 or tiles > 132 // np.prod(each.cluster)


@pytest.mark.parametrize("scales", ["rowwise", "blockwise", "columnwise"])
@pytest.mark.parametrize("options", [{"gated": True}, {"out_dtype": "float32"}, {"out_dtype": "e4m3"}], ids=str)
def test_every_epilogue_and_kind_of_scale_has_a_launch_with_room_for_a_piece(scales, options):
    for shape in random_shapes(15):
        found = tuning.candidates(*shape, scales=scales, hardware=hardware(), **options)
        assert found
        for each in found:
            assert each.variant["scales"] == scales or (each.variant["scales"], scales) == ("columnwise", "blockwise")
            assert each.variant["schedule"] == "skinny" or each.choice["warp_buffer_bytes"] >= 2048
            assert each.choice["warp_buffer_bytes"] % 1024 == 0
            assert "gated" not in options or each.choice["tile_columns"] % (16 * each.cluster[0]) == 0


@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (8192, 8192, 8192), (4096, 4096, 14336)])
def test_fast_accumulation_spares_large_products_their_promotions(shape):
    assert tuning.candidates(*shape, accumulation="fast", hardware=hardware())[0].variant["summation"] == "fast"
