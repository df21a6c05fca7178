"""What each kernel is given. The stand-in records it, so this needs no GPU."""

import numpy as np
import pytest
from support.dlpack import Producer, address_of
from support.kernel_parameters import parameters_of
from support.products import BFLOAT16, E4M3, E5M2
from support.stand_in import StandIn, with_stand_in

import fp8mm
from fp8mm._ops.operations import add_and_linear, quantize_both_ways

M, N, K = 300, 520, 400


def on_gpu(shape, dtype=np.float32):
    return fp8mm.to_device(np.zeros(shape, dtype))


def launched():
    """The kernels' names, and their parameters."""
    launches = StandIn().take_launches()
    return [launch.kernel.decode() for launch in launches], [parameters_of(launch) for launch in launches]


def described(operand):
    return operand.data, operand.dtype, operand.group_stride, operand.row_stride, operand.column_stride


def matrix(tensor_map):
    columns, rows, halves, runs, groups = tensor_map.shape
    assert halves == runs == 1
    return tensor_map.address, (columns, rows, groups), tensor_map.strides[0]


@with_stand_in()
def test_a_product_is_given_its_own_arrays():
    a, weight, out = on_gpu((M, K), E5M2), on_gpu((N, K), E4M3), on_gpu((M, N), np.float16)
    scale_a, scale_b, bias = on_gpu((M, 1)), on_gpu(N, BFLOAT16), on_gpu((1, N), np.float16)
    fp8mm.matmul(a, weight.T, scale_a, scale_b, bias=bias, out=out)
    (kernel,), (gemm,) = launched()
    assert kernel.endswith("e5m2_e4m3")
    assert (gemm.m, gemm.n, gemm.k, gemm.groups, gemm.operands.offsets) == (M, N, K, 1, None)
    assert matrix(gemm.a_maps.whole) == matrix(gemm.a_maps.edge) == (address_of(a), (K, M, 1), K)
    assert matrix(gemm.b_maps.whole) == matrix(gemm.b_maps.edge) == (address_of(weight), (K, N, 1), K)
    assert described(gemm.operands.scale_a) == (address_of(scale_a), "FLOAT32", 0, 4, 0)
    assert described(gemm.operands.scale_b) == (address_of(scale_b), "BFLOAT16", 0, 0, 2)
    assert described(gemm.operands.bias) == (address_of(bias), "FLOAT16", 0, 0, 2)
    assert described(gemm.operands.out) == (address_of(out), "FLOAT16", 0, 2 * N, 2)


@with_stand_in()
def test_the_boxes_and_the_tiles_cover_the_operands():
    for m in 1, 40, M, 4000:
        out = fp8mm.matmul(on_gpu((m, K), E4M3), on_gpu((N, K), E4M3).T, 1, 1)
        _, (gemm,) = launched()
        for maps, rows in (gemm.a_maps, m), (gemm.b_maps, N):
            assert maps.whole.box[0] == 128 and maps.edge.box[1] == (rows % maps.whole.box[1] or maps.whole.box[1])
        choice = gemm.choice
        assert gemm.a_maps.whole.box[1] << choice.log_cluster_n == choice.tile_rows
        assert choice.tile_rows * choice.cluster_tiles_m << choice.log_cluster_m >= m
        assert gemm.k_blocks_per_plane * choice.split_k + gemm.longer_planes == -(-K // 128)
    assert (gemm.store, gemm.out_map.address) == ("TMA_STORE", address_of(out))
    assert (gemm.out_map.shape, gemm.out_map.strides[0]) == ((N, m, 1), 2 * N)


@with_stand_in()
def test_numbers_travel_by_value():
    fp8mm.matmul(on_gpu((M, K), E4M3), on_gpu((N, K), E4M3).T, 0.5, 3, activation="silu")
    _, (gemm,) = launched()
    assert (gemm.operands.scale_a.data, gemm.operands.scale_b.data, gemm.activation) == (0, 0, "SILU")
    assert (gemm.operands.scale_a.value, gemm.operands.scale_b.value) == (0.5, 3)


@with_stand_in()
def test_batches_and_groups_step_through_their_matrices():
    weights, scale_b, offsets = on_gpu((3, N, K), E4M3), on_gpu((3, 1, N)), on_gpu(3, np.int32)
    fp8mm.matmul(on_gpu((3, M, K), E4M3), weights.mT, on_gpu((3, M)), scale_b)
    fp8mm.grouped_matmul(on_gpu((M, K), E4M3), weights.mT, on_gpu(M), scale_b, offsets)
    _, (batched, grouped) = launched()
    for gemm in batched, grouped:
        assert (gemm.m, gemm.groups, gemm.b_group_step) == (M, 3, 1)
        assert (*matrix(gemm.b_maps.whole)[1:], gemm.b_maps.whole.strides[-1]) == ((K, N, 3), K, N * K)
        assert described(gemm.operands.scale_b) == (address_of(scale_b), "FLOAT32", 4 * N, 0, 4)
    assert (batched.a_group_step, batched.operands.scale_a.group_stride, batched.operands.out.group_stride) == (
        1,
        4 * M,
        2 * M * N,
    )
    assert (grouped.a_group_step, grouped.operands.scale_a.group_stride, grouped.operands.out.group_stride) == (0, 0, 0)
    assert (batched.operands.offsets, described(grouped.operands.offsets)) == (
        None,
        (address_of(offsets), "INT32", 4, 0, 0),
    )


@with_stand_in()
def test_repacked_operands_are_read_from_where_they_were_copied():
    a, b = on_gpu((M, K + 1), E4M3), on_gpu((K + 1, N), E4M3)
    fp8mm.matmul(a, b, 1, 1)
    kernels, (*copies, gemm) = launched()
    assert sorted(kernels[:2]) == ["repack_columns", "repack_rows"]
    targets = {copy.source.data: (copy.target.data, copy.target.strides[1]) for copy in copies}
    for operand, maps in (a, gemm.a_maps), (b, gemm.b_maps):
        assert (maps.whole.address, maps.whole.strides[0]) == targets[address_of(operand)]
    first, second = sorted([gemm.a_maps.whole, gemm.b_maps.whole], key=lambda each: each.address)
    assert first.address + first.shape[1] * first.strides[0] <= second.address


@with_stand_in()
def test_unevenly_spaced_rows_of_out_are_copied_back():
    memory = np.zeros((2, 6, N), np.float32)
    out = Producer(memory[:, :5], fp8mm.to_device(memory))
    fp8mm.matmul(on_gpu((2, 5, K), E4M3), on_gpu((N, K), E4M3).T, 1, 1, out=out)
    _, (gemm, copy) = launched()
    assert (copy.source.data, copy.source.strides[1]) == (gemm.operands.out.data, gemm.operands.out.row_stride)
    assert (copy.target.data, copy.target.strides[:3]) == (out.managed.data, [4, 4 * N, 24 * N])


@pytest.mark.parametrize("is_static", [False, True])
@with_stand_in()
def test_linear_multiplies_what_it_quantized(is_static):
    x, scale = on_gpu((M, K), BFLOAT16), on_gpu(1)
    fp8mm.linear(x, on_gpu((N, K), E4M3), 1, **({"input_scale": scale} if is_static else {"amax_limit": 7}))
    (kernel, _), (quantize, gemm) = launched()
    assert (kernel, quantize.x, quantize.x_pitch) == ("quantize_rows_thin_bfloat16_e4m3", address_of(x), 2 * K)
    assert matrix(gemm.a_maps.whole) == (quantize.data, (K, M, 1), quantize.data_pitch)
    assert quantize.feeds_product
    if is_static:
        assert quantize.step == "SCALE_BY_FACTOR"
        assert described(quantize.given) == described(gemm.operands.scale_a) == (address_of(scale), "FLOAT32", 0, 0, 0)
    else:
        assert (quantize.step, quantize.amax_limit) == ("SCALE_BY_ROW", 7)
        assert described(gemm.operands.scale_a) == (quantize.scale, "FLOAT32", 0, 4, 0)


@with_stand_in()
def test_the_quantizer_is_given_the_addend_and_the_total():
    x, addend, weight = on_gpu((M, K), BFLOAT16), on_gpu((M, K), BFLOAT16), on_gpu((N, K), E4M3)
    _, total = add_and_linear(x, addend, weight, 1, rms_weight=on_gpu(K))
    fp8mm.linear(x, weight, 1, rms_weight=on_gpu(K))
    _, (adding, _, plain, _) = launched()
    assert (adding.addition.addend, adding.addition.total) == (address_of(addend), address_of(total))
    assert (plain.addition.addend, plain.addition.total) == (0, 0)


@with_stand_in()
def test_only_whole_aligned_vectors_reach_the_short_quantizers():
    def kind(x, **options):
        fp8mm.quantize(x, **options)
        (kernel,), _ = launched()
        return kernel.split("_")[2]

    assert [kind(on_gpu((3, k), BFLOAT16)) for k in (4096, 4104, 16384, 16392)] == ["thin", "kept", "kept", "any"]
    assert kind(on_gpu((1000, 4096), BFLOAT16)) == "kept"
    x, odd, gains = on_gpu((3, 72), BFLOAT16), on_gpu((3, 68), BFLOAT16), on_gpu(144, BFLOAT16)
    assert [kind(each) for each in (x[:, :64], x[:, :60], x[:, 4:68], odd[:, :64])] == ["thin", "any", "any", "any"]
    weights = gains[:72], gains[4:76], gains[::2], on_gpu(72, np.float16)
    assert [kind(x, rms_weight=weight) for weight in weights] == ["thin", "any", "any", "any"]


@with_stand_in()
def test_a_single_row_is_handed_to_the_gemm_as_floats():
    x, weight = on_gpu(K, np.float16), on_gpu((N, K), E4M3)
    fp8mm.linear(x, weight, 1, amax_limit=7)
    fp8mm.linear(x, weight, 1, input_scale=0.25)
    _, (dynamic, static) = launched()
    for gemm in dynamic, static:
        assert (gemm.operands.a.data, gemm.k, gemm.operands.a.dtype) == (address_of(x), K, "FLOAT16")
    assert (dynamic.operands.scale_a, dynamic.amax_limit) == (None, 7)
    assert static.operands.scale_a.value == 0.25


@with_stand_in()
def test_a_tensor_s_scale_comes_from_the_maxima_of_its_segments():
    data, scale = fp8mm.quantize(on_gpu((5, 20000)), axis=None, format="e5m2")
    _, (segments, whole, encode) = launched()
    assert (segments.step, whole.step, encode.step) == ("FIND_AMAX", "FIND_AMAX", "SCALE_BY_AMAX")
    assert (whole.x, whole.columns, encode.given.data) == (segments.scale, segments.items, whole.scale)
    assert (encode.data, encode.scale) == (address_of(data), address_of(scale))
    assert not encode.feeds_product


@with_stand_in()
def test_quantizing_both_ways_takes_two_launches_that_share_their_maxima():
    rows, row_scale, columns, column_scale = quantize_both_ways(x := on_gpu((300, 200), BFLOAT16))
    kernels, (find, encode) = launched()
    assert kernels == ["quantize_both_ways_bfloat16_e4m3"] * 2
    assert (find.step, encode.step, find.x, encode.x) == ("FIND_AMAX", "SCALE_BY_AMAX", address_of(x), address_of(x))
    assert (encode.data, encode.data_pitch, encode.scale) == (address_of(columns), 304, address_of(column_scale))
    lines = encode.by_lines
    assert (lines.data, lines.pitch, lines.scale) == (address_of(rows), 208, address_of(row_scale))
    assert lines.maxima == find.by_lines.maxima == find.maxima + 4 * 200 * find.runs
    assert StandIn().calls()["cuMemsetD32Async"] == 1


@with_stand_in()
def test_dequantize_broadcasts_its_scale():
    data, scale = on_gpu((M, K), E5M2), on_gpu((M, 1), BFLOAT16)
    out = fp8mm.dequantize(data, scale, out_dtype="float16")
    _, (walk,) = launched()
    assert (walk.shape[:2], walk.source_dtype, walk.scale_dtype) == ([K, M], "E5M2", "BFLOAT16")
    assert [(each.data, each.strides[:2]) for each in (walk.source, walk.scale, walk.target)] == [
        (address_of(data), [1, K]),
        (address_of(scale), [0, 2]),
        (address_of(out), [2, 2 * K]),
    ]


@with_stand_in()
def test_every_host_array_reaches_the_kernel_as_a_copy_on_the_device():
    arrays = [np.zeros((M, K), E4M3), np.zeros((2, N, K), E4M3).swapaxes(1, 2), np.ones(M), np.ones((2, N))]
    arrays += [np.array([1, 2], np.int32), np.ones((2, N))]
    fp8mm.grouped_matmul(*arrays[:-1], bias=arrays[-1], device="cuda")
    _, (gemm,) = launched()
    given = {each.data for each in vars(gemm.operands).values() if each and each is not gemm.operands.out}
    assert len(given - {0, *(array.ctypes.data for array in arrays)}) == len(arrays)


@pytest.mark.parametrize("half", [264, 261])
@with_stand_in()
def test_a_gated_weight_is_loaded_in_runs_from_each_half_in_turn(half):
    weight = on_gpu((2 * half, K), E4M3)
    fp8mm.matmul(on_gpu((M, K), E4M3), weight.T, 1, 1, activation="silu", gated=True)
    _, (*copies, gemm) = launched()
    assert (gemm.gated, gemm.n, gemm.result_columns) == (1, 528, half)
    whole, edge = gemm.b_maps.whole, gemm.b_maps.edge
    for each in whole, edge:
        assert (each.shape, each.strides[:3]) == ((K, 8, 2, 33, 1), (K, 264 * K, 8 * K))
        assert each.box[:3] == (128, 8, 2)
    assert edge.box[3] == (33 % whole.box[3] or whole.box[3])
    if half % 8 == 0:
        assert (copies, whole.address) == ([], address_of(weight))
    else:
        (copy,) = copies
        assert copy.shape[:3] == [K, half, 2]
        assert (copy.source.data, copy.source.strides[:3]) == (address_of(weight), [1, K, half * K])
        assert (copy.target.data, copy.target.strides[:3]) == (whole.address, [1, K, 264 * K])


@pytest.mark.parametrize("has_blocks", [False, True], ids=["rowwise", "blocks"])
@with_stand_in()
def test_slices_of_a_long_k_are_summed_by_a_kernel_that_runs_the_epilogue(has_blocks):
    m, n, k = 64, 66, 1 << 17
    a, weight, bias, out = on_gpu((m, k), E4M3), on_gpu((n, k), E4M3), on_gpu(n), on_gpu((m, n), BFLOAT16)
    scale_a, scale_b = (on_gpu((m, k // 128)), on_gpu((k // 128, n))) if has_blocks else (on_gpu(m), on_gpu(n))
    fp8mm.matmul(a, weight.T, scale_a, scale_b, bias=bias, activation="relu", out=out)
    (_, kernel), (gemm, total) = launched()
    choice, sums = gemm.choice, gemm.operands.out
    assert kernel == "sum_slices" and total.slices == gemm.groups == choice.k_slices > 1
    assert gemm.k_blocks_per_plane * choice.split_k * choice.k_slices + gemm.longer_planes == k // 128
    assert (gemm.planes_per_group, gemm.a_group_step, gemm.b_group_step) == (choice.split_k, 0, 0)
    assert matrix(gemm.a_maps.whole) == (address_of(a), (k, m, 1), k)
    assert (total.m, total.n, total.pitch) == (m, n, 68)
    assert described(sums) == (total.sums, "FLOAT32", 4 * m * total.pitch, 4 * total.pitch, 4)

    assert (gemm.activation, gemm.operands.bias) == ("NO_ACTIVATION", None)
    assert (total.activation, total.operands.bias.data) == ("RELU", address_of(bias))
    assert described(total.operands.out) == (address_of(out), "BFLOAT16", 0, 2 * n, 2)
    # Each scale must be applied by exactly one of the two kernels.
    scaling = (gemm if has_blocks else total).operands
    assert (scaling.scale_a.data, scaling.scale_b.data) == (address_of(scale_a), address_of(scale_b))
    if has_blocks:
        assert total.operands.scale_a is total.operands.scale_b is None
    else:
        assert [(each.data, each.value) for each in (gemm.operands.scale_a, gemm.operands.scale_b)] == [(0, 1)] * 2


@with_stand_in()
def test_block_scales_are_read_in_place_along_k():
    a, weight, scale_a = on_gpu((M, K), E4M3), on_gpu((N, K), E4M3), on_gpu((M, 4))
    for rows, log_block_columns in (5, 7), (N, 0):
        scale_w = on_gpu((rows, 4), BFLOAT16)
        fp8mm.matmul(a, weight.T, scale_a, scale_w.T)
        _, (gemm,) = launched()
        assert gemm.log_block_columns == log_block_columns
        assert described(gemm.operands.scale_a) == (address_of(scale_a), "FLOAT32", 0, 16, 4)
        assert described(gemm.operands.scale_b) == (address_of(scale_w), "BFLOAT16", 0, 2, 8)


@pytest.mark.parametrize("normalizes", [False, True])
@with_stand_in()
def test_floats_beside_block_scales_are_quantized_by_blocks(normalizes):
    rms_weight = on_gpu(K, BFLOAT16) if normalizes else None
    fp8mm.linear(on_gpu((M, K), BFLOAT16), on_gpu((N, K), E4M3), on_gpu((5, 4)), rms_weight=rms_weight)
    (kernel, _), (quantize, gemm) = launched()
    assert kernel == ("normalize" if normalizes else "quantize") + "_blocks_thin_bfloat16_e4m3"
    assert quantize.rms_weight.data == (address_of(rms_weight) if normalizes else 0)
    assert gemm.a_maps.whole.address == quantize.data
    assert described(gemm.operands.scale_a) == (quantize.scale, "FLOAT32", 0, 4, 4 * M)
    assert (quantize.scale_row_step, quantize.scale_block_step) == (1, M)


@with_stand_in()
def test_the_block_scales_of_many_rows_are_written_as_the_gemm_fetches_them_fastest():
    weight, scale = on_gpu((N, K), E4M3), on_gpu((5, 4))
    for rows, steps in ((64,), (4, 1)), ((65,), (1, 68)), ((3, 50), (1, 152)):
        fp8mm.linear(on_gpu((*rows, K), BFLOAT16), weight, scale)
        _, (quantize, gemm) = launched()
        assert (quantize.scale_row_step, quantize.scale_block_step) == steps
        assert described(gemm.operands.scale_a) == (quantize.scale, "FLOAT32", 0, 4 * steps[0], 4 * steps[1])
    fp8mm.quantize(on_gpu((M, K)), block=(1, 128))
    _, (quantize,) = launched()
    assert (quantize.scale_row_step, quantize.scale_block_step) == (4, 1)


@with_stand_in()
def test_columns_are_quantized_in_two_passes_over_the_array_itself():
    x = on_gpu((M, N), np.float16)
    data, scale = fp8mm.quantize(x, axis=0)
    kernels, (finding, encoding) = launched()
    assert kernels == ["quantize_columns_float16_e4m3"] * 2
    assert finding.step == "FIND_AMAX" and vars(encoding) == vars(finding) | {"step": "SCALE_BY_AMAX"}
    assert (encoding.x, encoding.x_pitch, encoding.lines, encoding.line_length) == (address_of(x), 2 * N, M, N)
    assert (encoding.data, encoding.scale) == (address_of(data), address_of(scale)) and encoding.maxima
    assert encoding.tiles_across == -(-2 * N // 256) and encoding.runs == -(-M // (128 * encoding.tiles_per_run))


@with_stand_in()
def test_square_blocks_are_quantized_one_to_a_tile():
    x = on_gpu((M, K))
    data, scale, *_ = fp8mm.quantize(x, block=(128, 128))
    (kernel,), (tiles,) = launched()
    assert (kernel, tiles.runs, tiles.tiles_across) == ("quantize_squares_float32_e4m3", 3, 4)
    assert (tiles.x, tiles.data, tiles.scale) == (address_of(x), address_of(data), address_of(scale))
