"""What the kernels are given for groups along K and N. The stand-in records it, so this needs no GPU."""

import itertools

import numpy as np
from support.dlpack import address_of
from support.kernel_parameters import parameters_of
from support.products import BFLOAT16, E4M3, E5M2
from support.stand_in import StandIn, with_stand_in

import fp8mm

GROUPS, M, N, K = 5, 300, 520, 400


def on_gpu(shape, dtype=np.float32):
    return fp8mm.to_device(np.zeros(shape, dtype))


def launched():
    launches = StandIn().take_launches()
    return [(launch.kernel.decode(), launch.grid[0], parameters_of(launch)) for launch in launches]


def strides(operand):
    return operand.group_stride, operand.row_stride, operand.column_stride


def check_padded(gemm, cut, first, second):
    assert (gemm.grouping, gemm.groups, gemm.m, gemm.n, gemm.k) == ("ALONG_K", GROUPS, M, N, cut.blocks * 128)
    assert (gemm.operands.offsets.data, gemm.a_group_step, gemm.b_group_step) == (cut.block_ends, 0, 0)
    assert (gemm.choice.split_k, gemm.choice.k_slices, gemm.choice.has_settled_offsets) == (1, 1, False)
    for layout, tensor_map, rows in (first, gemm.a_maps.whole, M), (second, gemm.b_maps.whole, N):
        assert (layout.sources, layout.rows, layout.k, layout.blocks) == (cut.sources, rows, K, cut.blocks)
        assert (layout.codes, (gemm.k, rows, 1, 1, 1)) == (tensor_map.address, tensor_map.shape)
        assert tensor_map.strides[0] == gemm.k


@with_stand_in()
def test_codes_along_k_are_copied_into_room_for_the_most_padding():
    a, weight, offsets = on_gpu((M, K), E5M2), on_gpu((N, K), E4M3), on_gpu(GROUPS, np.int64)
    fp8mm.grouped_matmul(a, weight.T, on_gpu((GROUPS, M)), on_gpu(N), offsets)
    names, grids, (cut, first, second, gemm) = zip(*launched(), strict=True)
    assert names[:3] == ("cut_groups", "copy_groups", "copy_groups") and names[3].endswith("e5m2_e4m3")
    # Four groups of one element take a block each, and the other 396 take four.
    assert (cut.offsets.data, cut.offsets.group_stride, cut.k, cut.blocks) == (address_of(offsets), 8, K, 8)
    assert (first.x, second.x, first.x_pitch, grids[:3]) == (address_of(a), address_of(weight), K, (1, 19, 33))
    check_padded(gemm, cut, first, second)
    assert (strides(gemm.operands.scale_a), strides(gemm.operands.scale_b)) == ((4 * M, 4, 0), (0, 0, 4))
    assert strides(gemm.operands.out) == (2 * M * N, 2 * N, 2)


@with_stand_in()
def test_floats_along_k_are_quantized_from_where_they_lie():
    dy, x, offsets = on_gpu((K, M), BFLOAT16), on_gpu((K, N)), on_gpu(GROUPS, np.int32)
    plan = fp8mm.explain(dy.T, x, offsets=offsets)
    assert plan.repacking == tuple(f"{name}: its groups are quantized and padded" for name in "ab")
    fp8mm.grouped_matmul(dy.T, x, offsets=offsets)
    names, grids, (cut, find_first, first, find_second, second, gemm) = zip(*launched(), strict=True)
    steps = itertools.product(("bfloat16", "float32"), ("find_group_maxima", "quantize_groups"))
    assert names == ("cut_groups", *(f"{step}_{dtype}" for dtype, step in steps), plan.kernel)
    assert (find_first, find_second, grids[1:5]) == (first, second, (3 * 8, 3 * 8, 9 * 8, 9 * 8))
    assert (first.x, first.x_pitch, second.x, second.x_pitch) == (address_of(dy), 2 * M, address_of(x), 4 * N)
    assert StandIn().calls()["cuMemsetD32Async"] == 2
    check_padded(gemm, cut, first, second)
    assert (gemm.operands.scale_a.data, strides(gemm.operands.scale_a)) == (first.scales, (4 * M, 4, 0))
    assert (gemm.operands.scale_b.data, strides(gemm.operands.scale_b)) == (second.scales, (4 * N, 0, 4))

    places = [(cut.ends, 4 * GROUPS), (cut.block_ends, 4 * GROUPS), (cut.sources, 16 * cut.blocks)]
    for each in first, second:
        places += [
            (each.codes, each.rows * gemm.k),
            *((at, 4 * GROUPS * each.rows) for at in (each.maxima, each.scales)),
        ]
    places = [*sorted(places), (min(places)[0] + plan.scratch_bytes, 0)]
    assert all(start + size <= following for (start, size), (following, _) in itertools.pairwise(places))


@with_stand_in()
def test_other_layouts_along_k_are_transposed_first():
    arguments = on_gpu((M, K), BFLOAT16), on_gpu((K, N), E4M3), None, 1.0, on_gpu(GROUPS, np.int32)
    reasons = fp8mm.explain(*arguments).repacking[::2]
    assert reasons == ("a: M is not its contiguous axis", "b: K is not its contiguous axis")
    fp8mm.grouped_matmul(*arguments)
    names, _, (cut, a_copy, _, first, b_copy, second, gemm) = zip(*launched(), strict=True)
    assert names[1] == names[4] == "repack_columns"
    for copy, layout in (a_copy, first), (b_copy, second):
        assert (layout.x, layout.x_pitch) == (copy.target.data, copy.target.strides[1])
    check_padded(gemm, cut, first, second)


@with_stand_in()
def test_groups_along_n_run_in_place_and_assume_no_alignment_of_a_result():
    weight, offsets = on_gpu((4096, K), E4M3), on_gpu(GROUPS, np.int32)
    for rows, residual, store in (2048, None, "SHIFTED"), (2048, on_gpu((2048, 4096)), "MASKED"), (8, None, "MASKED"):
        a = on_gpu((GROUPS, rows, K), E4M3)
        fp8mm.grouped_matmul(a, weight.T, on_gpu((GROUPS, rows)), on_gpu(4096), offsets, residual=residual)
        ((_, _, gemm),) = launched()
        assert (gemm.grouping, gemm.m, gemm.n) == ("ALONG_N", rows, 4096)
        assert (gemm.store, gemm.has_paired_residual) == (f"{store}_STORE", 0)
        assert (gemm.a_group_step, gemm.b_group_step, gemm.choice.log_cluster_n, gemm.choice.split_k) == (1, 0, 0, 1)
        assert (gemm.a_maps.whole.address, gemm.b_maps.whole.address) == (address_of(a), address_of(weight))
        assert 2 * gemm.b_maps.edge.box[1] == gemm.b_maps.whole.box[1]
        assert (strides(gemm.operands.scale_a), strides(gemm.operands.scale_b)) == ((4 * rows, 4, 0), (0, 0, 4))
        assert gemm.operands.out.group_stride == 0


@with_stand_in()
def test_groups_along_n_start_anywhere_in_a_block_of_scales():
    weight = fp8mm.Quantized(on_gpu((N, K), E4M3), on_gpu((5, 4)), block=(128, 128))
    fp8mm.grouped_matmul(on_gpu((GROUPS, M, K)), weight.T, offsets=on_gpu(GROUPS, np.int32))
    _, (name, _, gemm) = launched()
    assert "columnwise" in name and gemm.log_block_columns == 7
    assert (strides(gemm.operands.scale_a), strides(gemm.operands.scale_b)) == ((16 * M, 16, 4), (0, 4, 16))
