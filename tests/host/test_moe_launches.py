"""What the kernels of a mixture of experts are given, as the stand-in records it."""

import itertools
import re

import numpy as np
import pytest
from support.dlpack import address_of
from support.experts import random_layer
from support.kernel_parameters import parameters_of
from support.stand_in import StandIn, with_stand_in

import fp8mm

TOP, EXPERTS, WIDTH, INNER = 4, 20, 1160, 128


def launch_layer(tokens, kind="row", top=TOP, **options):
    layer = random_layer(np.random.default_rng(0), (tokens,), top, EXPERTS, WIDTH, INNER, (kind, kind))
    layer = {name: fp8mm.to_device(each) for name, each in layer.items()}
    layer["gate_up"] = fp8mm.quantize(layer["gate_up"].dequantize(), block=layer["gate_up"].block)  # This pads rows.
    StandIn().take_launches()
    out = fp8mm.moe(**layer, residual=layer["x"], **options)
    return layer, out, StandIn().take_launches()


@pytest.mark.parametrize(("tokens", "kind"), [(1, "row"), (64, "square"), (65, "row"), (1000, "square")])
@with_stand_in()
def test_each_kernel_reads_what_the_one_before_it_wrote(tokens, kind):
    layer, out, launches = launch_layer(tokens, kind, out_dtype="float32")
    slots, by = tokens * TOP, "rows" if kind == "row" else "blocks"
    names = [launch.kernel.decode() for launch in launches]
    assert all(launch.dependent for launch in launches)
    assert names[:-4] == ["moe_count"] * (slots > 256) + [f"moe_scatter_{by}_bfloat16"]
    assert names[-3].startswith(f"quantize_{by}_") and names[-3].endswith("_bfloat16_e4m3")
    assert names[-1] == "moe_combine_float32"
    *counts, scatter, first, quantize, second, combine = map(parameters_of, launches)

    assert (scatter.x.data, scatter.x.row_stride) == (address_of(layer["x"]), 2 * WIDTH * (tokens > 1))
    assert (scatter.ids.data, scatter.ids.row_stride, scatter.ids.column_stride) == (
        address_of(layer["expert_ids"]),
        4 * TOP * (tokens > 1),
        4,
    )
    assert (scatter.tokens, scatter.top, scatter.experts, scatter.width) == (tokens, TOP, EXPERTS, WIDTH)
    assert scatter.slots_per_block * scatter.blocks_per_token >= TOP
    assert launches[-5].grid[0] == tokens * scatter.blocks_per_token + 3
    assert bool(scatter.lower_ids) == bool(counts)
    for count in counts:
        assert (count.lower_ids, count.rows, count.chunk_slots) == (
            scatter.lower_ids,
            scatter.rows,
            scatter.chunk_slots,
        )
        assert launches[0].grid[0] * count.chunk_slots >= slots

    a, scale_a, hidden = first.a_maps.whole, first.operands.scale_a, first.operands.out
    assert (a.address, a.shape, a.strides[0]) == (scatter.codes, (WIDTH, slots, 1, 1, 1), scatter.code_pitch)
    assert (scale_a.data, scale_a.row_stride) == (scatter.scales, 4 if kind == "row" else 40)
    assert (first.gated, first.activation, second.gated, second.activation) == (1, "SILU", 0, "NO_ACTIVATION")
    assert (first.choice.has_settled_offsets, second.choice.has_settled_offsets) == (False, True)
    assert (quantize.x, quantize.x_pitch, second.a_maps.whole.address) == (
        hidden.data,
        hidden.row_stride,
        quantize.data,
    )
    for gemm, weight in (first, layer["gate_up"]), (second, layer["down"]):
        assert (gemm.m, gemm.groups, gemm.operands.offsets.data) == (slots, EXPERTS, scatter.offsets)
        assert (gemm.b_maps.whole.address, gemm.operands.scale_b.data) == tuple(map(address_of, weight))

    results = second.operands.out
    assert (results.data, results.row_stride, results.dtype) == (combine.results, combine.result_pitch, "FLOAT32")
    assert (combine.rows, combine.weights.data) == (scatter.rows, address_of(layer["expert_weights"]))
    assert (combine.residual.data, combine.out.data) == (address_of(layer["x"]), address_of(out))
    assert (combine.blocks_per_token, launches[-1].grid[0]) == (3, 3 * tokens)

    lasting = [(scatter.rows, 4 * slots), (scatter.offsets, 4 * EXPERTS), (hidden.data, slots * hidden.row_stride)]
    lasting += [(quantize.data, slots * quantize.data_pitch), (quantize.scale, 4 * slots)]
    lasting += [(count.lower_ids, 4 * 32 * (EXPERTS + 1)) for count in counts]
    inputs = [(scatter.codes, slots * scatter.code_pitch), (scatter.scales, slots * scale_a.row_stride)]
    for live in inputs, [(results.data, slots * results.row_stride)]:
        assert all(start + size <= later for (start, size), (later, _) in itertools.pairwise(sorted(lasting + live)))


@with_stand_in()
def test_no_tokens_launch_nothing_and_no_slots_leave_the_residual():
    assert launch_layer(0)[2] == []
    (launch,) = launch_layer(3, top=0)[2]
    assert (launch.kernel, parameters_of(launch).top) == (b"moe_combine_bfloat16", 0)


@pytest.mark.parametrize(
    ("experts", "top", "width", "inner"), [(128, 8, 2048, 768), (8, 2, 4096, 14336), (256, 8, 7168, 256)]
)
@pytest.mark.parametrize("block", [None, (128, 128)])
def test_scratch_memory_is_as_documented_and_less_than_an_unfused_layer_s(experts, top, width, inner, block):
    jax = pytest.importorskip("jax")
    from fp8mm.jax import moe, quantize

    def layer(x, gate_up, down, ids, weights):
        return moe(x, quantize(gate_up, block=block), quantize(down, block=block), ids, weights)

    shapes = (8192, width), (experts, 2 * inner, width), (experts, width, inner), (8192, top), (8192, top)
    types = *["bfloat16"] * 3, "int32", "float32"
    program = jax.jit(layer).lower(*map(jax.ShapeDtypeStruct, shapes, types)).as_text()
    scratch = int(re.search(r"fp8mm_moe_v1.*tensor<(\d+)xui8>", program)[1])
    slots, scales = 8192 * top, inner // 32 if block else 4
    assert 0 <= scratch - slots * (2 * width + 3 * inner + 4 + scales) - 132 * experts < 2048
    assert scratch < slots * (2 * width + 4 * inner)
