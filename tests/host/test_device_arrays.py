"""DeviceArray, streams and lifetimes against the stand-in driver, which copies memory but runs no kernel."""

from types import SimpleNamespace

import numpy as np
import pytest
from support.dlpack import Producer, address_of
from support.layouts import LAYOUTS
from support.products import BFLOAT16, E4M3, assert_equal, exact_problem, integers
from support.stand_in import StandIn, with_stand_in

import fp8mm

NOT_READY = 600


def device_problem(*shape, device="cuda"):
    return {name: fp8mm.to_device(array, device) for name, array in exact_problem(*shape).items()}


@with_stand_in()
def test_a_round_trip_keeps_the_values():
    rng = np.random.default_rng(0)
    for dtype in E4M3, BFLOAT16, np.float32, np.int32:
        x = integers(rng, (3, 4, 5), dtype)
        for moved in [*(layout(x) for layout in LAYOUTS), np.broadcast_to(x[:1], x.shape), x[:0], x[0, 0, 0, ...]]:
            array = fp8mm.to_device(moved)
            assert (array.shape, array.dtype, array.ndim, array.size) == (moved.shape, dtype, moved.ndim, moved.size)
            assert_equal(array.numpy(), moved, dtype)
            assert_equal(np.asarray(array.T), moved.T, dtype)
        assert_equal(fp8mm.to_device(x).mT.numpy(), x.swapaxes(1, 2), dtype)
    assert_equal(fp8mm.to_device(np.arange(3.0)).numpy(), np.arange(3))
    assert repr(fp8mm.to_device(x)) == "DeviceArray(shape=(3, 4, 5), dtype=int32, device='cuda:0')"
    with pytest.raises(TypeError, match="x has dtype int16"):
        fp8mm.to_device(np.arange(3, dtype=np.int16))
    with pytest.raises(ValueError, match="it must be a GPU"):
        fp8mm.to_device(x, "cpu")
    with pytest.raises(TypeError, match="to_device"):
        fp8mm.DeviceArray()


@with_stand_in()
def test_quantized_data_is_read_in_place():
    x = np.ones((24, 100), np.float32)
    from_host, on_device = (
        fp8mm.to_device(fp8mm.quantize(x, device="cpu").data),
        fp8mm.quantize(fp8mm.to_device(x)).data,
    )
    assert fp8mm.explain(from_host, on_device.T, 1, 1).repacking == ()
    assert len(fp8mm.explain(from_host, fp8mm.to_device(np.ones((100, 24), E4M3)), 1, 1).repacking) == 1


@with_stand_in()
def test_explain_says_why_an_array_is_repacked():
    def with_gaps(columns, dtype):
        whole = np.ones((2, 4, columns), dtype)
        return Producer(whole[:, :3], fp8mm.to_device(whole))

    b = fp8mm.to_device(np.ones((8, 16), E4M3)).T
    plan = fp8mm.explain(with_gaps(16, E4M3), b, 1, 1, out=with_gaps(8, np.float32))
    assert plan.repacking == ("a: its rows are not evenly spaced", "out: its rows are not evenly spaced")


@with_stand_in()
def test_each_host_array_is_uploaded_once_and_an_empty_one_is_not_read():
    def uploads(operation, *arguments, **options):
        before = StandIn().calls()
        operation(*arguments, **options)
        return (StandIn().calls() - before)["cuMemcpyHtoDAsync"]

    a, scale = np.ones((4, 16), E4M3), np.ones(4, np.float32)
    assert uploads(fp8mm.matmul, a, a.T, scale, 1) == 3
    assert uploads(fp8mm.matmul, a[:0], a.T, scale[:0], 1) == 1
    assert uploads(fp8mm.linear, a.astype(np.float32), a, 1, input_scale=scale[:1]) == 3


@with_stand_in()
def test_dlpack_shares_memory_both_ways_and_frees_it_last():
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    array = fp8mm.to_device(x)
    view = fp8mm.to_device(Producer(x[::-1, 1::2], array, 36))
    assert address_of(view) == address_of(array) + 36
    assert_equal(view.numpy(), x[::-1, 1::2])
    capsules = [array.__dlpack__(), array.__dlpack__(max_version=(1, 0))]
    assert ["versioned" in repr(capsule) for capsule in capsules] == [False, True]
    forwarder = SimpleNamespace(__dlpack__=array.T.__dlpack__, __dlpack_device__=array.__dlpack_device__)
    assert_equal(fp8mm.to_device(forwarder).numpy(), x.T)
    with pytest.raises(BufferError):
        array.__dlpack__(dl_device=(1, 0))
    del array, view, forwarder
    assert StandIn().live()["allocations"] == 1
    del capsules
    assert StandIn().live()["allocations"] == 0


@with_stand_in(gpus=(90, 90))
def test_gpu_arrays_run_where_they_are_and_never_mix():
    problem = device_problem(4, 16, 32, device="cuda:1")
    assert fp8mm.matmul(**problem).device == "cuda:1"
    assert [launch.gpu for launch in StandIn().take_launches()] == [1]
    for change, message in (
        ({"b": device_problem(4, 16, 32)["b"]}, "b is on cuda:0 and a is on cuda:1"),
        ({"a": Producer(np.ones((4, 32), E4M3), problem["a"]), "scale_a": np.ones(1)}, "on cpu .* or pass a number"),
        ({"device": "cpu"}, "GPU arrays run where they are"),
        ({"device": "cuda:0"}, "GPU arrays run where they are"),
    ):
        with pytest.raises(ValueError, match=message):
            fp8mm.matmul(**problem | change)
    assert StandIn().take_launches() == []


@with_stand_in()
def test_a_result_is_awaited_by_other_streams_without_blocking_the_host():
    driver, problem = StandIn(), device_problem(4, 16, 32)
    driver.make_current(0)
    stream, other_stream = driver.create_stream(), driver.create_stream()
    before = driver.calls()
    result = fp8mm.matmul(**problem, stream=stream)
    assert [launch.stream for launch in driver.take_launches()] == [stream]
    assert not [name for name in driver.calls() - before if "Synchronize" in name or "Memcpy" in name]
    for consume in result.numpy, lambda: result.__dlpack__(stream=other_stream), lambda: fp8mm.quantize(result):
        before = driver.calls()
        consume()
        assert (driver.calls() - before)["cuStreamWaitEvent"] > 0


@with_stand_in()
def test_borrowed_memory_is_held_until_the_kernel_has_finished():
    problem = device_problem(4, 16, 32)
    lender = Producer(exact_problem(4, 16, 32)["a"], problem["a"])
    StandIn().fail("cuEventQuery", code=NOT_READY)
    result = fp8mm.matmul(**problem | {"a": lender})
    assert (lender.streams, lender.returned) == ([1], [])
    fp8mm.matmul(**problem, out=result)
    assert len(lender.returned) == 1


@with_stand_in()
def test_a_first_call_with_repacking_does_not_spoil_a_capture():
    driver, problem = StandIn(), device_problem(4, 16, 33)
    out = fp8mm.to_device(np.zeros((4, 16), np.float32))
    driver.make_current(0)
    with driver.capture() as stream:
        fp8mm.matmul(**problem, out=out, stream=stream)
    assert [launch.captured for launch in driver.take_launches()] == [True] * 3


@with_stand_in()
def test_a_failed_call_leaks_nothing_and_the_next_one_works():
    driver, problem = StandIn(), exact_problem(4, 16, 33)
    fp8mm.matmul(**problem)
    before = driver.live()
    for name in "cuMemAllocFromPoolAsync", "cuMemcpyHtoDAsync", "cuLaunchKernelEx", "cuMemcpyDtoHAsync":
        driver.fail(name, skip=0 if "DtoH" in name else 2)
        with pytest.raises(fp8mm.DriverError, match=name):
            fp8mm.matmul(**problem)
        assert fp8mm.matmul(**problem).shape == (4, 16)
        assert driver.live() == before
