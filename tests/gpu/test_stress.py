"""Many problems, huge problems, threads, races and exhaustion. Operands are small integers, so results are exact."""

import ctypes
import itertools
import random
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.products import E4M3, assert_equal, exact_problem, product

import fp8mm

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

POISON = 0x7F  # NaN in both FP8 types, and huge or NaN in the wider ones
GUARD = 64
PAST_32_BITS = 2**31 + 2**20


@pytest.fixture(autouse=True)
def give_memory_back():
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()


def integers(*shape):
    return torch.randint(-3, 4, shape, device="cuda", dtype=torch.float16)


def float8(values):
    return values.to(torch.float8_e4m3fn)


def guarded(rng, shape, dtype):
    """A poisoned view in a random layout, and the poisoned bytes that it lies in."""
    kind = rng.choice(["aligned"] * 4 + ["dense", "padded", "transposed", "stepped"])
    rows, columns = shape
    strides = {
        "aligned": (-(-columns // 16) * 16 + rng.choice([0, 16]), 1),
        "dense": (columns, 1),
        "padded": (columns + rng.randint(1, 9), 1),
        "transposed": (1, rows + rng.choice([0, 3])),
        "stepped": (2 * columns + 1, 2),
    }[kind]
    start = GUARD + (0 if kind in ("aligned", "dense") else rng.randint(0, 17))
    size = start + rows * strides[0] + columns * strides[1] + GUARD
    memory = torch.full((size * dtype.itemsize,), POISON, dtype=torch.uint8, device="cuda")
    return memory.view(dtype).as_strided(shape, strides, start), memory


def placed(rng, values, dtype):
    return guarded(rng, values.shape, dtype)[0].copy_(values.to(dtype))


def random_size(rng, largest):
    size = int(largest ** rng.random())
    return rng.choice([size, size, -(-size // 16) * 16, -(-size // 128) * 128 + rng.randint(-1, 1), rng.randint(0, 9)])


@pytest.mark.parametrize("seed", range(8))
def test_random_problems_write_their_result_and_nothing_else(seed):
    rng = random.Random(seed)
    wide = [torch.float32, torch.bfloat16, torch.float16]
    narrow = [torch.float8_e4m3fn] * 4 + [torch.float8_e5m2]
    for _ in range(500):
        m, n, k = random_size(rng, 3000), random_size(rng, 5000), random_size(rng, 1500)
        a, weight, bias = integers(m, k), integers(n, k), integers(1, n)
        scale_a, scale_b = 2.0 ** integers(m, 1).clamp(max=0), -(2.0 ** integers(1, n).clamp(max=0))
        out, memory = guarded(rng, (m, n), rng.choice(wide))
        options = {"accumulation": rng.choice(["accurate", "fast", "invariant"])}
        expected = a.double() @ weight.double().T * scale_b * scale_a
        if rng.random() < 0.5:
            options["bias"] = placed(rng, bias, rng.choice(wide))
            expected += bias
        if rng.random() < 0.2:
            options["activation"] = "relu"
            expected = expected.relu()
        arguments = (
            placed(rng, a, rng.choice(narrow)),
            placed(rng, weight, rng.choice(narrow)).T,
            placed(rng, scale_a, rng.choice(wide)),
            placed(rng, scale_b, rng.choice(wide)),
        )
        fp8mm.matmul(*arguments, out=out, **options)
        case = f"{m}x{n}x{k}: {fp8mm.explain(*arguments, out=out, **options)}"
        assert torch.equal(out, expected.float().to(out.dtype)), case
        out.copy_(memory.view(out.dtype)[0].clone())
        assert (memory == POISON).all(), case


def zeros_but_the_last_row(rows, columns):
    matrix = torch.zeros(rows, columns, dtype=torch.uint8, device="cuda").view(torch.float8_e4m3fn)
    matrix[-1] = float8(integers(columns))
    return matrix


@pytest.mark.parametrize(
    ("m", "n", "k", "out_dtype"),
    [
        pytest.param(PAST_32_BITS // 1024, 64, 1024, torch.bfloat16, id="a"),
        pytest.param(PAST_32_BITS // 1000, 16, 1000, torch.bfloat16, id="a repacked"),
        pytest.param(8, PAST_32_BITS // 1024, 1024, torch.bfloat16, id="b, skinny"),
        pytest.param(256, PAST_32_BITS // 8192, 8192, torch.bfloat16, id="b, persistent"),
        pytest.param(PAST_32_BITS // 8192, 8192, 16, torch.bfloat16, id="out by TMA"),
        pytest.param(PAST_32_BITS // 8191, 8191, 16, torch.float16, id="out masked"),
        pytest.param(16, PAST_32_BITS // 16, 16, torch.bfloat16, id="out of few rows"),
    ],
)
def test_more_than_2_to_the_31_elements(m, n, k, out_dtype):
    a, weight = zeros_but_the_last_row(m, k), zeros_but_the_last_row(n, k)
    out = torch.full((m, n), torch.nan, dtype=out_dtype, device="cuda")
    fp8mm.matmul(a, weight.T, 1.0, 1.0, bias=torch.full((1,), 0.5, device="cuda").expand(n), out=out)
    assert out[-1, -1] == (a[-1].float() @ weight[-1].float() + 0.5).to(out_dtype)
    out[-1, -1] = 0.5
    assert out.min() == out.max() == 0.5


def test_transposing_and_quantizing_more_than_2_to_the_31_elements():
    k = 4096
    weight = zeros_but_the_last_row(k, PAST_32_BITS // k)
    assert torch.equal(
        fp8mm.matmul(float8(torch.ones(1, k, device="cuda")), weight, 1.0, 1.0)[0], weight[-1].bfloat16()
    )
    x = fp8mm.dequantize(weight, 1.0, out_dtype="bfloat16")
    assert torch.equal(x[-1], weight[-1].bfloat16())
    for axis in (-1, None):
        data, scale = fp8mm.quantize(x, axis=axis)
        alone, scale_alone = fp8mm.quantize(x[-1])
        assert torch.equal(data[-1].view(torch.uint8), alone.view(torch.uint8))
        assert scale.flatten()[-1] == scale_alone


def test_eight_threads_on_eight_streams():
    def work(seed):
        rng = random.Random(seed)
        with torch.cuda.stream(torch.cuda.Stream()):
            a, b = integers(600, 520), integers(520, 392)
            expected = (a.double() @ b.double()).float()
            a, b = float8(a), float8(b)
            sizes = [rng.randint(1, 600) for _ in range(300)]
            results = [fp8mm.matmul(a[:m], b, 1.0, 1.0, out_dtype="float32") for m in sizes]
            return all(torch.equal(result, expected[: len(result)]) for result in results)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


LATE_WRITER = """
extern "C" __global__ void write_late(char* target, const char* source, long long size) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (const long long end = clock64() + 2000000; clock64() < end;) continue;
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < size; i += gridDim.x * blockDim.x)
    target[i] = source[i];
}
"""


@pytest.fixture(scope="module")
def write_late():
    """Queues a kernel that lets its successor start at once, sleeps, and only then copies `source` to `target`."""
    kernel = pytest.importorskip("cupy").RawKernel(LATE_WRITER, "write_late")
    return lambda target, source: kernel(
        (4,), (256,), (np.uint64(target.data_ptr()), np.uint64(source.data_ptr()), np.int64(target.nbytes))
    )


@pytest.mark.parametrize("m", [4, 200, 1500])
def test_no_kernel_runs_ahead_of_a_predecessor_that_writes_late(write_late, m):
    n, k = 384, 1024
    a, weights, x = float8(integers(m, k)), float8(integers(2, n, k)), integers(m, k)
    odd, row_major = float8(integers(m, k - 3)), float8(integers(k - 3, n))
    scale_a, scale_b, bias = (integers(size).float() for size in (m, n, n))
    offsets = torch.tensor([m // 3, m], dtype=torch.int32, device="cuda")
    experts = (weights, 2.0**-6), (float8(integers(2, k, n // 2)), 2.0**-6)
    routing = torch.randint(2, (m, 2), device="cuda"), integers(m, 2)
    residual = integers(m, k)
    calls = [
        (lambda: fp8mm.moe(x, *experts, *routing, residual=residual), [x, weights, *routing, residual]),
        (lambda: fp8mm.matmul(a, weights[0].T, scale_a, scale_b, bias=bias), [a, weights, scale_a, scale_b, bias]),
        (lambda: fp8mm.grouped_matmul(a, weights.mT, 1.0, 1.0, offsets), [offsets, weights]),
        (lambda: fp8mm.matmul(odd, row_major, 1.0, 1.0), [odd, row_major]),
        (lambda: fp8mm.linear(x, weights[0], scale_b), [x, weights, scale_b]),
        (lambda: fp8mm.dequantize(a, scale_a[:, None]), [a, scale_a]),
    ]
    for call, inputs in calls:
        expected = call()
        for target in inputs:
            source = target.clone()
            target.view(torch.uint8).zero_()
            write_late(target, source)
            assert torch.equal(call(), expected)

    # Nor may a result be written early: the predecessor would overwrite it.
    out = torch.empty(m, n, dtype=torch.bfloat16, device="cuda")
    expected, zeros = fp8mm.matmul(a, weights[0].T, 1.0, 1.0), torch.zeros_like(out)
    write_late(out, zeros)
    assert torch.equal(fp8mm.matmul(a, weights[0].T, 1.0, 1.0, out=out), expected)


@pytest.mark.parametrize(("tokens", "inner"), [(1, 128), (6, 256), (200, 128), (6, 0)])
def test_layers_in_one_graph_each_use_their_own_routing(tokens, inner):
    """The second product reads its offsets early, from scratch memory that the previous layer filled too."""
    count, width = 70, 256
    x, shares = integers(tokens, width), integers(tokens, 2)
    experts = [(float8(integers(count, *shape)), 2.0**-6) for shape in ((2 * inner, width), (width, inner))]
    routings = torch.randint(count, (40, tokens, 2), device="cuda")
    expected = [fp8mm.moe(x, *experts, ids, shares).cpu() for ids in routings]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [fp8mm.moe(x, *experts, ids, shares) for ids in routings]
    for _ in range(20):
        graph.replay()
        assert torch.equal(torch.stack(results).cpu(), torch.stack(expected))


def resident_bytes():
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.whole_gpu
def test_100_000_calls_with_changing_m_take_no_more_memory():
    largest = 5000
    a, weight = float8(integers(largest, 256)), float8(integers(128, 256))
    repacked = fp8mm.to_device(np.ones((256, 128), E4M3))
    native_rows = [fp8mm.to_device(np.ones((m, 256), E4M3)) for m in (1, 100, 1000)]
    sizes = itertools.cycle(range(1, largest + 1))

    def call_often(times):
        for m in itertools.islice(sizes, times):
            fp8mm.matmul(a[:m], weight.T, 1.0, 1.0)
            if m % 10 == 0:
                fp8mm.matmul(native_rows[m % 3], repacked, 1.0, 1.0)
        torch.cuda.synchronize()
        return resident_bytes(), torch.cuda.mem_get_info()[0]

    host_before, free_before = call_often(2 * largest)
    host_after, free_after = call_often(100_000)
    assert host_after - host_before < 1 << 20
    assert free_after >= free_before


@pytest.mark.whole_gpu
def test_a_good_call_follows_running_out_of_memory():
    side = 1 << 19  # the result would take 512 GiB
    tall = fp8mm.to_device(np.ones((side, 16), E4M3))
    with pytest.raises(fp8mm.DriverError, match=r"(?i)out.of.memory"):
        fp8mm.matmul(tall, tall.T, 1.0, 1.0)
    problem = exact_problem(33, 255, 513)
    assert_equal(fp8mm.matmul(**problem, device="cuda"), product(**problem))
