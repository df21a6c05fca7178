"""What a DeviceArray's selections ask of the copy kernels. The stand-in runs none, so these tests follow the walk."""

import ctypes

import numpy as np
import pytest
from numpy import s_
from support.kernel_parameters import parameters_of
from support.products import E4M3, assert_equal, integers, powers_of_two
from support.stand_in import StandIn, with_stand_in

import fp8mm
from fp8mm._arrays import device_array

IDS = np.array([3, 0, -1, 3])


def copy_and_run(*arguments, launch_copy=device_array.copy_into):
    """The stand-in frees memory at once, so a copy must run while its temporaries are alive."""
    launch_copy(*arguments)
    for launch in StandIn().take_launches():
        walk = parameters_of(launch)
        size = 1 if walk.source_dtype in ("E4M3", "UINT8") else 4
        assert launch.kernel != b"repack_rows" or walk.offsets.strides[0] == 0
        for position in np.ndindex(*walk.shape[: walk.rank]):
            source, target, offset = (
                operand.data + int(np.dot(position, operand.strides[: walk.rank]))
                for operand in (walk.source, walk.target, walk.offsets)
            )
            ctypes.memmove(target, source + (offset and ctypes.c_int64.from_address(offset).value), size)


@with_stand_in()
def test_a_device_array_selects_as_numpy_does():
    device_array.copy_into = copy_and_run
    x = np.arange(4 * 5 * 16, dtype=np.float32).reshape(4, 5, 16)
    array = fp8mm.to_device(x)
    assert (len(array), array.nbytes) == (4, x.nbytes)
    for index in s_[1:3], s_[::-2, 4], s_[1, 2, 3], s_[None, ..., 9:2:-3], s_[9:]:
        assert_equal(array[index].numpy(), np.asarray(x[index]))
    assert StandIn().calls()["cuLaunchKernelEx"] == 0
    for index in IDS, s_[:, IDS], s_[::-1, :, IDS], s_[1, :, IDS], s_[IDS[:, None], IDS], x[..., 0] % 3 == 0, []:
        assert_equal(array[index].numpy(), x[index])
    assert StandIn().calls()["cuLaunchKernelEx"] == 6
    for index in 4, [-5], s_[IDS, IDS[:3]], np.ones(2), np.array([2**63], np.uint64):
        with pytest.raises(IndexError):
            array[index]


@with_stand_in()
def test_joined_parts_are_read_in_place():
    device_array.copy_into = copy_and_run
    rng = np.random.default_rng(0)
    w = fp8mm.Quantized(integers(rng, (5, 20)), powers_of_two(rng, (5, 1)))
    joined = fp8mm.concatenate([fp8mm.to_device(w)[1:], fp8mm.Quantized(w.data[::-1], 0.5), w])
    assert_equal(joined.data.numpy(), np.concatenate([w.data[1:], w.data[::-1], w.data]), E4M3)
    assert_equal(joined.scale.numpy(), np.concatenate([w.scale[1:], np.full((5, 1), 0.5), w.scale]))
    assert fp8mm.explain(joined[IDS], joined.T).repacking == ()


@with_stand_in()
def test_a_gather_is_ordered_among_the_work_of_other_streams():
    stand_in = StandIn()
    stand_in.make_current(0)
    first, second = stand_in.create_stream(), stand_in.create_stream()
    w = fp8mm.quantize(fp8mm.to_device(np.ones((5, 32), np.float32)), stream=first)
    fp8mm.dequantize(w[IDS], stream=second)
    quantization, *gathers, dequantization = stand_in.take_launches()
    assert len(gathers) == 2
    assert all(gather.waits_for(quantization) and dequantization.waits_for(gather) for gather in gathers)
