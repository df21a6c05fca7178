"""Each framework's GPU arrays, streams and graphs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import frameworks
from support.products import BFLOAT16, assert_equal, exact_problem, product, quantized

import fp8mm

pytestmark = pytest.mark.gpu

DELAY_CYCLES = 100_000_000  # This is some 50 ms, so work that is not queued behind it runs long before.
PROBLEM = exact_problem(24, 40, 50)  # K = 50 needs repacking, and so scratch memory.
EXPECTED = product(**PROBLEM)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch was built without CUDA")
    return torch


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jax():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no CUDA plugin")
    return jax


@pytest.fixture
def in_torch(torch):
    return frameworks.Torch(torch, "cuda")


@pytest.fixture
def in_cupy(cupy):
    return frameworks.CuPy(cupy)


@pytest.fixture
def in_jax(jax):
    return frameworks.Jax(jax, "gpu")


@pytest.fixture
def in_native():
    return frameworks.Native()


@pytest.fixture
def tensors(torch, in_torch):
    tensors = in_torch.move_all(PROBLEM)
    fp8mm.matmul(**tensors)  # This loads the kernels, which may block.
    torch.cuda.synchronize()
    return tensors


@pytest.fixture
def produce_late(torch):
    """Returns a tensor of zeros that gets the given one's values only after a delay on the current stream."""

    def produce(tensor):
        late = torch.zeros_like(tensor)
        torch.cuda._sleep(DELAY_CYCLES)
        return late.copy_(tensor)

    return produce


@pytest.mark.parametrize("check", [frameworks.check_products, frameworks.check_quantization])
@pytest.mark.parametrize("kind", ["in_torch", "in_cupy", "in_jax", "in_native"])
def test_results_are_of_the_callers_kind(request, kind, check):
    check(request.getfixturevalue(kind))


@pytest.mark.parametrize("spelling", ["current", "object", "handle"])
def test_torch_work_is_queued_on_the_callers_stream(torch, in_torch, tensors, produce_late, spelling):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        fp8mm.matmul(**tensors)  # This fills the stream's share of the allocator.
        arguments = tensors | {"bias": produce_late(tensors["bias"])}
        if spelling == "current":
            result = fp8mm.matmul(**arguments)
    if spelling != "current":
        result = fp8mm.matmul(**arguments, stream=side if spelling == "object" else side.cuda_stream)
    assert not side.query(), "the call waited for the GPU"
    (segment,) = [s for s in torch.cuda.memory_snapshot() if 0 <= result.data_ptr() - s["address"] < s["total_size"]]
    assert segment["stream"] == side.cuda_stream
    side.synchronize()
    assert_equal(in_torch.fetch(result), EXPECTED, BFLOAT16)


def test_torch_without_the_exchange_api(torch, in_torch, tensors, produce_late, monkeypatch):
    older = frameworks.tensor_type_without_exchange_api(torch, monkeypatch)
    with torch.cuda.stream(torch.cuda.Stream()):
        arguments = tensors | {"bias": produce_late(tensors["bias"])}
        result = fp8mm.matmul(**{name: tensor.as_subclass(older) for name, tensor in arguments.items()})
        assert_equal(in_torch.fetch(result), EXPECTED, BFLOAT16)


@pytest.mark.parametrize("kind", ["in_torch", "in_native"])
def test_a_new_thread_needs_no_context(request, kind):
    kind = request.getfixturevalue(kind)
    arguments = kind.move_all(PROBLEM)
    with ThreadPoolExecutor(1) as pool:
        assert_equal(kind.fetch(pool.submit(fp8mm.matmul, **arguments).result()), EXPECTED, BFLOAT16)


def test_first_calls_with_repacking_replay_from_a_torch_graph(torch, in_torch, tensors):
    def inputs(seed):
        problem = exact_problem(19, 77, 123, seed=seed)
        return problem | {"b": np.ascontiguousarray(problem["b"]), "scale_a": np.full(1, 2.0**seed, np.float32)}

    arguments = in_torch.move_all(inputs(0))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fp8mm.matmul(**arguments, out_dtype=torch.float32)
        data, scale = fp8mm.quantize(result, axis=0)
    for seed in 1, 2:
        for name, tensor in in_torch.move_all(inputs(seed)).items():
            arguments[name].copy_(tensor)
        graph.replay()
        expected = product(**inputs(seed))
        assert_equal(in_torch.fetch(result), expected)
        for tensor, array in zip((data, scale), quantized(expected, axis=0), strict=True):
            assert_equal(in_torch.fetch(tensor), array, array.dtype)


def test_a_captured_grouped_matmul_follows_new_offsets(torch, in_torch, tensors):
    a, b = in_torch.move(PROBLEM["a"]), in_torch.move(np.stack([PROBLEM["b"]] * 2))
    scales, offsets = in_torch.move(np.float32([1, 2]).reshape(2, 1, 1)), in_torch.move(np.int32([0, 0]))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fp8mm.grouped_matmul(a, b, 1, scales, offsets, out_dtype="float32")
    for first, second in (3, 24), (20, 21), (0, 9):
        offsets.copy_(in_torch.move(np.int32([first, second])))
        graph.replay()
        row_scales = np.repeat([1, 2, 0], [first, second - first, 24 - second])[:, None]
        assert_equal(in_torch.fetch(result), product(PROBLEM["a"], PROBLEM["b"], row_scales, 1))


def test_host_and_gpu_tensors_do_not_mix(tensors):
    with pytest.raises(ValueError, match=r"bias is on cpu and a is on cuda:\d"):
        fp8mm.matmul(**tensors | {"bias": tensors["bias"].cpu()})


@pytest.mark.parametrize("explicit", [False, True])
def test_cupy_work_is_queued_on_the_callers_stream(torch, cupy, in_cupy, tensors, produce_late, explicit):
    arguments = in_cupy.move_all(PROBLEM) | in_cupy.options
    cupy.cuda.Device().synchronize()
    torch_side = torch.cuda.Stream()
    side = cupy.cuda.Stream(non_blocking=True)
    with torch.cuda.stream(torch_side):
        late = produce_late(tensors["bias"])
        with side:
            arguments["bias"] = cupy.from_dlpack(late)  # This makes `side` wait for the delay.
    if explicit:
        result = fp8mm.matmul(**arguments, stream=side)
    else:
        with side:
            result = fp8mm.matmul(**arguments)
    side.synchronize()
    assert_equal(in_cupy.fetch(result), EXPECTED)


def test_cupy_views_bfloat16_and_graphs(cupy, in_cupy):
    arguments = in_cupy.move_all(PROBLEM) | in_cupy.options
    arguments |= {name: arguments[name][::-1] for name in ("a", "scale_a")}
    assert_equal(in_cupy.fetch(fp8mm.matmul(**arguments, out_dtype="bfloat16")), EXPECTED[::-1], BFLOAT16)
    out, wide = cupy.zeros(EXPECTED.shape, np.float32), cupy.zeros((4, 8), np.float64)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        fp8mm.matmul(**arguments, out=out)
        with pytest.raises(TypeError, match="x has dtype float64, and the graph"):
            fp8mm.quantize(wide)
        graph = stream.end_capture()
        graph.launch(stream)
        graph.launch(stream)
        stream.synchronize()
    assert_equal(in_cupy.fetch(out), EXPECTED[::-1])


@pytest.mark.parametrize("kind", ["in_jax", "in_native"])
def test_a_result_waits_for_another_frameworks_stream(request, torch, tensors, produce_late, kind):
    kind = request.getfixturevalue(kind)
    arguments = kind.move_all(PROBLEM)
    kind.fetch(fp8mm.matmul(**arguments))  # JAX compiles its allocation now, and not during the delay.
    with torch.cuda.stream(torch.cuda.Stream()):
        result = fp8mm.matmul(**arguments | {"bias": produce_late(tensors["bias"])})
    assert_equal(kind.fetch(result), EXPECTED, BFLOAT16)


def test_torch_waits_for_a_call_that_writes_its_tensor(torch, in_torch, in_native, tensors):
    arguments = in_native.move_all(PROBLEM)
    out = torch.zeros(EXPECTED.shape, device="cuda")
    torch.cuda.synchronize()
    torch.cuda._sleep(DELAY_CYCLES)  # This is on the legacy stream, where DeviceArrays run.
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_equal(in_torch.fetch(fp8mm.matmul(**arguments, out=out)), EXPECTED)


def test_jax_does_not_reuse_an_input_that_a_kernel_still_needs(torch, jax, in_jax, tensors):
    arguments = in_jax.move_all(PROBLEM)
    jax.block_until_ready([fp8mm.matmul(**arguments), arguments["bias"] + 1])
    torch.cuda._sleep(DELAY_CYCLES)
    result = fp8mm.matmul(**arguments | {"bias": arguments["bias"] + 1})
    jax.block_until_ready([arguments["bias"] + 99 for _ in range(20)])
    assert_equal(in_jax.fetch(result), EXPECTED + 1, BFLOAT16)


def test_device_arrays_cross_dlpack_both_ways_in_stream_order(torch, in_torch, in_native, tensors, produce_late):
    arguments = in_native.move_all(PROBLEM)
    producer, worker, consumer = (torch.cuda.Stream() for _ in range(3))
    with torch.cuda.stream(producer):
        late = produce_late(tensors["bias"])
        arguments["bias"] = fp8mm.to_device(late)
    result = fp8mm.matmul(**arguments, stream=worker)
    with torch.cuda.stream(consumer):
        assert_equal(in_torch.fetch(torch.from_dlpack(result.T)), EXPECTED.T, BFLOAT16)
    assert_equal(result.numpy(), EXPECTED, BFLOAT16)
    assert torch.from_dlpack(arguments["bias"]).data_ptr() == late.data_ptr()


def test_torch_s_green_context_keeps_its_order(torch, in_torch, tensors, produce_late):
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    green.set_context()
    try:
        fp8mm.matmul(**tensors)
        result = in_torch.fetch(fp8mm.matmul(**tensors | {"bias": produce_late(tensors["bias"])}))
    finally:
        green.pop_context()
        torch.cuda.synchronize()
    assert_equal(result, EXPECTED, BFLOAT16)


def test_a_write_waits_for_readers_on_two_threads_default_streams(torch, in_native, tensors):
    per_thread = 2
    arguments = in_native.move_all(PROBLEM)
    shared = fp8mm.to_device(np.ones(EXPECTED.shape, np.float32))

    def read(cycles):
        with torch.cuda.stream(torch.cuda.ExternalStream(per_thread)):
            torch.cuda._sleep(cycles)
        return fp8mm.quantize(shared, stream=per_thread).scale

    # The threads stay alive until the end, since a thread's stream goes with it.
    with ThreadPoolExecutor(1) as slow, ThreadPoolExecutor(1) as quick:
        for pool in slow, quick:
            pool.submit(read, 1).result().numpy()
        scales = [slow.submit(read, DELAY_CYCLES).result(), quick.submit(read, 1).result()]
        fp8mm.matmul(**arguments, out=shared, stream=torch.cuda.Stream())
        for scale in scales:
            assert_equal(scale.numpy(), quantized(np.ones(EXPECTED.shape, np.float32))[1])
    assert_equal(shared.numpy(), EXPECTED)


def test_a_tensor_whose_storage_was_freed_is_refused(torch):
    for offset in 0, 64:
        flat = torch.ones(offset + 256, device="cuda")
        view = flat[offset:].view(8, 32)
        flat.untyped_storage().resize_(0)
        with pytest.raises(TypeError, match="no memory of its own"):
            fp8mm.quantize(view)


def test_the_imaginary_part_of_a_conjugate_is_refused(torch):
    with pytest.raises(ValueError, match="lazily negated"):
        fp8mm.quantize(torch.ones(8, 32, dtype=torch.complex64, device="cuda").conj().imag)


def test_torch_s_allocator_lends_the_scratch_memory_and_gets_it_back(torch, tensors):
    out = fp8mm.matmul(**tensors)
    before = torch.cuda.memory_stats()
    fp8mm.matmul(**tensors, out=out)
    after = torch.cuda.memory_stats()
    assert after["allocation.all.allocated"] == before["allocation.all.allocated"] + 1
    assert after["allocation.all.freed"] >= before["allocation.all.freed"] + 1
    assert after["allocated_bytes.all.current"] <= before["allocated_bytes.all.current"]


def test_a_torch_graph_takes_cupy_s_arrays_and_refuses_jax_s(torch, cupy, in_torch, in_cupy, in_jax, tensors):
    from_cupy, from_jax = in_cupy.move(PROBLEM["scale_a"]), in_jax.move(PROBLEM["scale_a"])
    lent, native = fp8mm.to_device(from_jax.block_until_ready()), fp8mm.to_device(PROBLEM["a"])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(TypeError, match=r"scale_a is a JAX array.*to_device"):
            fp8mm.matmul(**tensors | {"scale_a": from_jax})
        with pytest.raises(ValueError, match="framework is being captured"):
            fp8mm.matmul(**tensors | {"a": native})
        results = [fp8mm.matmul(**tensors | {"scale_a": scale}) for scale in (from_cupy, lent)]
    graph.replay()
    for result in results:
        assert_equal(in_torch.fetch(result), EXPECTED, BFLOAT16)


def test_freeing_a_device_array_spares_a_blocking_stream_s_capture(cupy, in_cupy):
    arguments = in_cupy.move_all(PROBLEM) | in_cupy.options
    out = cupy.zeros(EXPECTED.shape, np.float32)
    doomed = list(fp8mm.quantize(fp8mm.to_device(np.ones((4, 16), np.float32))))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream() as stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        doomed.clear()
        fp8mm.matmul(**arguments, out=out)
        graph = stream.end_capture()
        graph.launch(stream)
        stream.synchronize()
    assert_equal(in_cupy.fetch(out), EXPECTED)


def test_cupy_s_pool_lends_the_scratch_memory(cupy, in_cupy):
    x = np.random.default_rng(0).integers(-2, 3, (24, 50)).astype(np.float32)
    operands = in_cupy.move(x), in_cupy.move(PROBLEM["b"].T), 1
    out, pool = cupy.zeros(EXPECTED.shape, np.float32), cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        fp8mm.linear(*operands, input_scale=1, out=out, **in_cupy.options)
    assert pool.total_bytes() > 0 and pool.used_bytes() == 0
    assert_equal(in_cupy.fetch(out), product(x, PROBLEM["b"], 1, 1))


def test_cupy_asarray_shares_a_device_array_in_stream_order(torch, cupy, in_native, tensors):
    arguments, side = in_native.move_all(PROBLEM), torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(DELAY_CYCLES)
    result = fp8mm.matmul(**arguments, out_dtype="float32", stream=side)
    shared = cupy.asarray(result)
    assert_equal(shared.get(), EXPECTED)
    assert_equal(cupy.asarray(result.T).get(), EXPECTED.T)
    shared += 1
    assert_equal(result.numpy(), EXPECTED + 1)


def test_cupy_s_device_names_a_gpu(cupy):
    assert fp8mm.explain(**PROBLEM, device=cupy.cuda.Device(0)).device == "cuda:0"
