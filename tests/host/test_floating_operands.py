"""What the launches are given when both operands are floats."""

import itertools

import numpy as np
import pytest
from support.dlpack import address_of
from support.kernel_parameters import parameters_of
from support.products import BFLOAT16, E4M3
from support.stand_in import StandIn, with_stand_in

import fp8mm
from fp8mm._cpu import gemm as cpu_gemm


def launched():
    return [parameters_of(launch) for launch in StandIn().take_launches()]


@with_stand_in()
def test_each_operand_is_read_from_its_own_codes():
    a, weight = (fp8mm.to_device(np.zeros((rows, 400), BFLOAT16)) for rows in (300, 522))
    for gated in False, True:
        fp8mm.matmul(a, weight.T, gated=gated)
        of_b, of_a, *copies, gemm = launched()
        assert (of_a.x, of_b.x) == (address_of(a), address_of(weight))
        assert (gemm.a_maps.whole.address, gemm.operands.scale_a.data) == (of_a.data, of_a.scale)
        assert (gemm.operands.scale_b.data, gemm.operands.scale_b.column_stride) == (of_b.scale, 4)
        # Halves of 261 rows are padded after they are quantized.
        way = [of_b.data, *(copy.target.data for copy in copies)]
        assert way == [*(copy.source.data for copy in copies), gemm.b_maps.whole.address] and len(copies) == gated
        places = sorted([(of_a.data, 300 * 400), (of_a.scale, 1200), (of_b.data, 522 * 400), (of_b.scale, 2088)])
        assert all(start + size <= after for (start, size), (after, _) in itertools.pairwise(places))


@with_stand_in()
def test_a_matrix_times_its_transpose_is_quantized_once():
    on_host = np.zeros((2, 300, 400), np.float32)
    for x in on_host, on_host[0], fp8mm.to_device(on_host), fp8mm.to_device(on_host[0]):
        transposed = x.swapaxes(-2, -1) if isinstance(x, np.ndarray) else x.mT
        for a, b, passes in (x, transposed, 1), (transposed, x, 2):
            assert fp8mm.explain(a, b).repacking == ("a: it is quantized", "b: it shares the codes of a")
            uploads = StandIn().calls()["cuMemcpyHtoDAsync"]
            fp8mm.matmul(a, b)
            assert StandIn().calls()["cuMemcpyHtoDAsync"] - uploads == isinstance(x, np.ndarray)
            *quantizers, gemm = launched()
            assert len(quantizers) == passes
            assert gemm.a_maps.whole.address == gemm.b_maps.whole.address == quantizers[-1].data
            assert gemm.operands.scale_a.data == gemm.operands.scale_b.data == quantizers[-1].scale
    assert fp8mm.explain(on_host[0], on_host[1].T).repacking == ("a: it is quantized", "b: it is quantized")


@with_stand_in()
def test_an_a_that_a_batch_shares_is_quantized_or_repacked_once():
    a, codes = fp8mm.to_device(np.zeros((100, 256), np.float32)), fp8mm.to_device(np.zeros((256, 100), E4M3)).T
    stack = np.zeros((50, 16, 256), np.float32)
    for block in None, (1, 128):
        b = fp8mm.to_device(fp8mm.quantize(stack, block=block, device="cpu")).mT
        assert fp8mm.explain(a, b).scratch_bytes == fp8mm.explain(a, b[0]).scratch_bytes
        fp8mm.matmul(a, b[0]), fp8mm.matmul(a, b)
        alone, single, quantizer, gemm = launched()
        assert (quantizer.x, quantizer.items) == (address_of(a), alone.items)
        assert (gemm.a_maps.whole.address, gemm.a_group_step, gemm.b_group_step) == (quantizer.data, 0, 1)
        scales, expected = gemm.operands.scale_a, single.operands.scale_a
        assert (scales.data, scales.group_stride) == (quantizer.scale, 0)
        assert (scales.row_stride, scales.column_stride) == (expected.row_stride, expected.column_stride)
    b = fp8mm.to_device(fp8mm.quantize(stack, device="cpu")).mT
    assert fp8mm.explain(codes, b, 1.0).scratch_bytes == codes.size
    fp8mm.matmul(codes, b, 1.0)
    copy, gemm = launched()
    assert (gemm.a_maps.whole.address, gemm.a_group_step, gemm.groups) == (copy.target.data, 0, 50)


@with_stand_in()
def test_float64_that_would_arrive_as_zeros_is_not_uploaded():
    with pytest.raises(ValueError, match="x has values along axis 1 that reach only 1e-50"):
        fp8mm.to_device(np.array([[1, 2], [0, 1e-50]]))
    assert fp8mm.to_device(np.array([[1, 1e-50], [0, 0]])).numpy().tolist() == [[1, 0], [0, 0]]


@pytest.mark.parametrize("transposed", [False, True])
def test_the_cpu_quantizes_it_once_too(monkeypatch, transposed):
    x, counts, quantize = np.ones((3000, 8), np.float32), [], cpu_gemm.quantize

    def counting(rows, *results, **options):
        counts.append(rows.size)
        quantize(rows, *results, **options)

    monkeypatch.setattr(cpu_gemm, "quantize", counting)
    fp8mm.matmul(*((x.T, x) if transposed else (x, x.T)), device="cpu")
    assert sum(counts) == x.size
