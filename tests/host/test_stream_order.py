"""Order among streams, and graph capture, against the stand-in driver."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest
from support.dlpack import Producer, address_of
from support.products import BFLOAT16, E4M3
from support.stand_in import StandIn, with_stand_in
from support.stand_in_cupy import StandInCuPy

import fp8mm

PER_THREAD_STREAM = 2
CODES = np.ones((16, 128), E4M3)


@pytest.mark.parametrize("readers", [2, 40])
@with_stand_in(stays_busy=1)
def test_a_write_waits_for_every_thread_that_read_on_its_own_default_stream(readers):
    a, shared = fp8mm.to_device(CODES), fp8mm.to_device(np.ones((16, 16), np.float32))
    for _ in range(readers):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(fp8mm.quantize, shared, stream=PER_THREAD_STREAM).result()
    fp8mm.matmul(a, a.T, 1, 1, out=shared, stream=PER_THREAD_STREAM)
    *reads, write = StandIn().take_launches()
    assert len(reads) == readers and not reads[1].waits_for(reads[0])
    assert all(map(write.waits_for, reads))


@with_stand_in()
def test_finished_reads_are_forgotten():
    weight = fp8mm.to_device(CODES)
    for _ in range(200):
        fp8mm.dequantize(weight, 1, stream=PER_THREAD_STREAM)
    assert StandIn().live()["events"] <= 16


@with_stand_in(stays_busy=1)
def test_an_array_that_dies_while_a_blocking_stream_captures_is_freed_afterwards():
    driver = StandIn()
    driver.make_current(0)
    arrays = [fp8mm.to_device(CODES), fp8mm.dequantize(fp8mm.to_device(CODES), 1, stream=driver.create_stream())]
    with driver.capture(blocking=True):
        arrays.clear()
    assert driver.live()["allocations"] == 2
    fp8mm.to_device(CODES)
    assert driver.live()["allocations"] == driver.live()["events"] == 0


@with_stand_in()
def test_another_framework_s_stream_is_followed_but_not_into_a_capture():
    driver, cupy = StandIn(), StandInCuPy()

    class Captured(cupy.ndarray):
        """fp8mm takes each type for a framework of its own."""

    a, scale, out = fp8mm.to_device(CODES), cupy.empty((16,), np.float32), cupy.empty((16, 16), np.float32)
    cupy.stream = driver.create_stream()
    fp8mm.quantize(scale)
    fp8mm.matmul(a, a.T, scale, 1)
    producer, consumer = driver.take_launches()
    assert consumer.stream != producer.stream and consumer.waits_for(producer)

    first = Captured((16, 128), np.uint8, cupy.empty((16, 128), np.uint8).data)
    with driver.capture() as stream:
        streams = iter([stream, 0, 0])
        cupy.cuda.get_current_stream = lambda _: type("Stream", (), {"ptr": next(streams)})
        fp8mm.matmul(first, a.T, scale, 1, out=out, format="e4m3")
    assert [launch.captured for launch in driver.take_launches()] == [True]


@with_stand_in()
def test_a_call_that_cannot_join_a_capture_is_refused_and_the_capture_survives():
    driver, cupy = StandIn(), StandInCuPy()
    a, scale = fp8mm.to_device(CODES), cupy.empty((16,), np.float32)
    with driver.capture(blocking=True) as cupy.stream:
        with pytest.raises(ValueError, match=r"scale_a's framework is being captured.*as stream"):
            fp8mm.matmul(a, a.T, scale, 1)
        with pytest.raises(ValueError, match="being captured, but a is on the host"):
            fp8mm.matmul(CODES, CODES.T, 1, 1, stream=cupy.stream)
    assert driver.take_launches() == []


@with_stand_in()
def test_a_dlpack_producer_is_not_asked_to_hold_a_captured_stream_back():
    driver, a = StandIn(), fp8mm.to_device(CODES)
    lender, out = Producer(CODES, a), fp8mm.to_device(np.zeros((16, 16), np.float32))
    driver.make_current(0)
    with driver.capture() as stream:
        fp8mm.matmul(lender, a.T, 1, 1, out=out, stream=stream)
    fp8mm.matmul(lender, a.T, 1, 1, out=out, stream=stream)
    assert lender.streams == [-1, stream]


@with_stand_in()
def test_cupy_s_pool_lends_scratch_memory_except_to_a_graph():
    driver, cupy = StandIn(), StandInCuPy()
    x, weight, out = cupy.empty((8, 128), np.float32), cupy.empty((16, 128), np.uint8), cupy.empty((8, 16), np.float32)
    cupy.sizes.clear()
    fp8mm.linear(x, weight, 1, format="e4m3", out=out)
    assert len(cupy.sizes) == 1 and driver.calls()["cuMemAllocFromPoolAsync"] == 0
    with driver.capture() as cupy.stream:
        fp8mm.linear(x, weight, 1, format="e4m3", out=out)
    assert len(cupy.sizes) == 1 and driver.calls()["cuMemAllocFromPoolAsync"] == 1


@with_stand_in()
def test_float64_is_not_narrowed_into_memory_that_a_graph_would_outlive():
    driver, cupy = StandIn(), StandInCuPy()
    x, weight = cupy.empty((8, 128), np.float64), cupy.empty((16, 128), np.uint8)
    narrow, scale = x.astype(np.float32), cupy.empty((16,), np.float64)
    fp8mm.linear(x, weight, scale, format="e4m3")
    assert len(driver.take_launches()) == 4  # Each of the two is searched for rows that its copy has lost.
    with driver.capture() as cupy.stream:
        for name, first in ("x", x), ("weight_scale", narrow):
            with pytest.raises(TypeError, match=f"^{name} has dtype float64, and the graph.*Cast {name} to float32"):
                fp8mm.linear(first, weight, scale, format="e4m3")
        fp8mm.linear(narrow, weight, 1, format="e4m3")
    assert [launch.captured for launch in driver.take_launches()] == [True, True]


@with_stand_in()
def test_the_cuda_array_interface_describes_what_it_can_in_stream_order():
    driver, a = StandIn(), fp8mm.to_device(CODES)
    driver.make_current(0)
    result = fp8mm.matmul(a, a.T, 1, 1, out_dtype="float32", stream=driver.create_stream())
    interface = result.__cuda_array_interface__
    fp8mm.dequantize(a, 1)
    producer, on_legacy_stream = driver.take_launches()
    assert on_legacy_stream.waits_for(producer)
    described = {"version": 3, "typestr": "<f4", "shape": (16, 16), "strides": None, "stream": 1}
    assert interface == described | {"data": (address_of(result), False)}
    assert result.T.__cuda_array_interface__["strides"] == (4, 64)
    for dtype in E4M3, BFLOAT16:
        assert not hasattr(fp8mm.to_device(np.ones(3, dtype)), "__cuda_array_interface__")


@pytest.mark.skipif(find_spec("jax") is None, reason="JAX is not installed")
@with_stand_in()
def test_jax_still_copies_a_device_array_through_the_host():
    import jax

    jax.config.update("jax_platforms", "cpu")
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert (jax.numpy.asarray(fp8mm.to_device(x).T) == x.T).all()
