"""Each kind of host array. Calls that name no device run on the GPU where there is one."""

import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from support import frameworks
from support.dlpack import Producer
from support.products import BFLOAT16, assert_equal, exact_problem, product, quantized

import fp8mm


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.fixture
def tensors(torch):
    return frameworks.Torch(torch, "cpu").move_all(exact_problem(4, 8, 16))


@pytest.mark.parametrize("check", [frameworks.check_products, frameworks.check_quantization])
def test_results_are_of_the_callers_kind(check, torch, jax):
    check(frameworks.Torch(torch, "cpu"))
    check(frameworks.Jax(jax, "cpu"))


def test_kinds_mix_and_the_first_argument_decides(torch, jax, tensors):
    problem = exact_problem(4, 8, 16)
    others = {"b": tensors["b"], "scale_a": frameworks.Jax(jax, "cpu").move(problem["scale_a"])}
    assert_equal(fp8mm.matmul(**problem | others | {"bias": Producer(problem["bias"])}), product(**problem))
    assert fp8mm.matmul(**problem | {"a": tensors["a"]}).dtype == torch.bfloat16


def test_any_frameworks_dtype_names_the_result(torch, jax):
    problem = exact_problem(2, 3, 5)
    for dtype in "bfloat16", BFLOAT16, np.dtype(BFLOAT16), torch.bfloat16, jax.numpy.bfloat16:
        assert_equal(fp8mm.matmul(**problem, out_dtype=dtype), product(**problem), BFLOAT16)


def test_numpy_float64_is_accepted_and_gives_float32():
    problem = exact_problem(4, 8, 16)
    doubles = {name: problem[name].astype(np.float64) for name in ("scale_a", "scale_b", "bias")}
    assert_equal(fp8mm.matmul(**problem | doubles), product(**problem))
    x = np.random.default_rng(0).standard_normal((3, 16))
    assert fp8mm.quantize(x).data.tobytes() == quantized(x)[0].tobytes()
    weight = problem["b"].T
    assert_equal(fp8mm.linear(x, weight, 1), fp8mm.linear(x.astype(np.float32), weight, 1))


def test_numpy_oddities():
    problem = exact_problem(4, 8, 16)
    unaligned = np.zeros((4, 8), [("tag", "u1"), ("value", "f4")])["value"]
    unaligned[0] = problem["bias"]
    assert_equal(fp8mm.matmul(**problem | {"bias": unaligned[0]}), product(**problem))
    with pytest.raises(ValueError, match="out has elements that are not aligned"):
        fp8mm.matmul(**problem, out=unaligned)
    with pytest.raises(TypeError, match="bias is a masked array"):
        fp8mm.matmul(**problem | {"bias": np.ma.masked_less(problem["bias"], 0)})
    with pytest.raises(TypeError, match="out is read-only"):
        fp8mm.matmul(**problem, out=np.broadcast_to(np.float32(0), (4, 8)))


def swapped(array):
    bits = array.view(f"u{array.itemsize}").byteswap()
    return bits.view(array.dtype.newbyteorder())


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float32, np.float64])
def test_byte_swapped_inputs_are_read_and_left_alone(dtype):
    problem = exact_problem(4, 8, 16)
    floats = {name: swapped(problem[name].astype(dtype)) for name in ("scale_a", "scale_b", "bias")}
    before = floats["bias"].tobytes()
    assert_equal(fp8mm.matmul(**problem | floats), product(**problem))
    assert floats["bias"].tobytes() == before
    x = problem["a"].astype(dtype)
    assert fp8mm.quantize(swapped(x).T).data.tobytes() == fp8mm.quantize(x.T).data.tobytes()


def test_byte_swapped_offsets_and_results():
    problem = exact_problem(4, 8, 16)
    out = swapped(np.full((4, 16), 7, np.float32))
    fp8mm.matmul(**problem, out=out[:, ::2])
    assert (out[:, ::2] == product(**problem)).all() and (out[:, 1::2] == 7).all()
    a, b = problem["a"], problem["b"]
    assert_equal(fp8mm.grouped_matmul(a, np.stack([b, b]), 1, 1, swapped(np.int32([1, 4]))), product(a, b, 1, 1))


def test_what_np_load_gives_for_fp8_is_read_as_codes(tmp_path):
    problem = exact_problem(4, 8, 16)
    np.savez(tmp_path / "saved.npz", **problem, halves=problem["bias"].astype(BFLOAT16))
    loaded = dict(np.load(tmp_path / "saved.npz"))
    halves = loaded.pop("halves")
    assert loaded["a"].dtype == np.dtype("V1")
    assert_equal(fp8mm.matmul(**loaded, format="e4m3"), product(**problem))
    assert_equal(fp8mm.dequantize(loaded["a"], 1, format="e4m3"), problem["a"].astype(np.float32))
    for refused in (
        lambda: fp8mm.matmul(**loaded),
        lambda: fp8mm.Quantized(loaded["a"], 1.0),
        lambda: fp8mm.quantize(loaded["a"]),
    ):
        with pytest.raises(TypeError, match=r"has dtype V1; .*np.load.*\.view\(ml_dtypes.float8_e4m3fn\)"):
            refused()
    with pytest.raises(TypeError, match=r"bias\.view\(ml_dtypes\.bfloat16\)"):
        fp8mm.matmul(**problem | {"bias": halves})


def test_any_frameworks_cpu_device_names_the_cpu(torch, jax):
    for device in torch.device("cpu"), torch.device("cpu", 0), "cpu:0", *jax.devices("cpu"):
        assert fp8mm.explain(**exact_problem(2, 3, 5), device=device).backend == "cpu"


def test_quantized_data_has_the_reduced_axis_contiguous_and_an_aligned_pitch():
    x = np.ones((2, 20, 33), np.float32)
    assert fp8mm.quantize(x).data.strides == (960, 48, 1)
    assert fp8mm.quantize(x, axis=1).data.strides == (1056, 1, 32)


def test_the_device_and_the_stream_are_honoured_or_refused():
    problem = exact_problem(2, 3, 5)
    assert fp8mm.explain(**problem).backend == ("cuda" if fp8mm.is_available() else "cpu")
    assert fp8mm.explain(**problem, device="cpu").backend == "cpu"
    with pytest.raises(ValueError, match="device is 'gpu'"):
        fp8mm.matmul(**problem, device="gpu")
    with pytest.raises(ValueError, match="runs on the CPU"):
        fp8mm.matmul(**problem, device="cpu", stream=0)
    with pytest.raises(fp8mm.DriverError):
        fp8mm.matmul(**problem, device="cuda:63")


def test_any_dlpack_producer_is_read_and_gets_its_memory_back():
    problem = {name: np.ascontiguousarray(array) for name, array in exact_problem(4, 8, 16).items()}
    producers = {name: Producer(array, with_strides=False) for name, array in problem.items()}
    assert_equal(fp8mm.matmul(**producers), product(**problem), BFLOAT16)
    assert [(producer.streams, len(producer.returned)) for producer in producers.values()] == [([None], 1)] * 5


def test_a_dlpack_array_that_is_read_only_or_on_another_kind_of_device_is_refused():
    producer = Producer(np.ones(3, np.float32))
    producer.managed.device[0] = 10
    with pytest.raises(TypeError, match="x is on a device of DLPack type 10"):
        fp8mm.quantize(producer)

    class ReadOnly:
        array = np.frombuffer(bytes(24), np.float32).reshape(2, 3)
        __dlpack__, __dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    with pytest.raises(TypeError, match=r"out .*read-?only"):
        fp8mm.matmul(**exact_problem(2, 3, 5), out=ReadOnly())


def test_torch_without_the_exchange_api(torch, tensors, monkeypatch):
    older = frameworks.tensor_type_without_exchange_api(torch, monkeypatch)
    arguments = {name: tensor.as_subclass(older) for name, tensor in tensors.items()}
    out = torch.zeros(4, 20)[:, 3:11].as_subclass(older)
    assert torch.equal(fp8mm.matmul(**arguments), fp8mm.matmul(**tensors))
    assert_equal(fp8mm.matmul(**arguments, out=out).numpy(), product(**exact_problem(4, 8, 16)))
    assert out._version == 1


def test_torch_gradients_are_never_dropped(torch, tensors):
    bias = torch.nn.Parameter(tensors["bias"])
    with pytest.raises(ValueError, match=r"bias requires grad.*bias\.detach\(\)"):
        fp8mm.matmul(**tensors | {"bias": bias})
    with torch.no_grad():
        assert torch.equal(fp8mm.matmul(**tensors | {"bias": bias}), fp8mm.matmul(**tensors))


def test_torch_subclasses_are_asked_through_their_own_hook(torch, tensors):
    class Negated(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return function.__name__ == "is_neg" or super().__torch_function__(function, types, args, kwargs)

    with pytest.raises(ValueError, match="bias is a lazily negated view"):
        fp8mm.matmul(**tensors | {"bias": tensors["bias"].as_subclass(Negated)})
    frozen = torch.nn.Parameter(tensors["a"], requires_grad=False)
    assert torch.equal(fp8mm.matmul(**tensors | {"a": frozen}), fp8mm.matmul(**tensors))


@pytest.mark.parametrize("member", [True, property(lambda _: True)], ids=["value", "property"])
def test_torch_subclasses_may_override_requires_grad(torch, tensors, member):
    kind = type("Learned", (torch.Tensor,), {"requires_grad": member})
    with pytest.raises(ValueError, match="bias requires grad"):
        fp8mm.matmul(**tensors | {"bias": tensors["bias"].as_subclass(kind)})


def test_a_proxy_of_a_torch_tensor_is_refused(tensors):
    with pytest.raises(TypeError, match="b is a ProxyType; it must be an array of PyTorch"):
        fp8mm.matmul(**tensors | {"b": weakref.proxy(tensors["b"])})


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torch_tangents_are_never_dropped(torch, tensors):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        bias = forward_ad.make_dual(tensors["bias"], torch.ones(8))
        with pytest.raises(ValueError, match="bias has a forward-mode tangent"):
            fp8mm.matmul(**tensors | {"bias": bias})
        assert torch.equal(fp8mm.matmul(**tensors | {"bias": bias.detach()}), fp8mm.matmul(**tensors))


def test_torch_autograd_notices_an_overwritten_out(torch, tensors):
    out = torch.ones(4, 8)
    loss = (torch.ones(4, 8, requires_grad=True) * out).sum()
    fp8mm.matmul(**tensors, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert torch.equal(fp8mm.matmul(**tensors, out=torch.ones(4, 8)), out)


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_torch_compile_steps_around_a_call(torch):
    def round_trip(x):
        data, scale = fp8mm.quantize(x + 1, device="cpu")
        squares = fp8mm.matmul(data, data.T, scale, scale.T, device="cpu")
        return squares.float() @ fp8mm.dequantize(data, scale, device="cpu") * 2

    x = torch.arange(6.0).reshape(2, 3)
    assert torch.equal(torch.compile(round_trip, backend="eager")(x), round_trip(x))


def test_torch_tensors_that_are_not_plain_memory_are_refused(torch, tensors):
    for bias, error, message in (
        (torch.ones(8, dtype=torch.complex64).conj().imag, ValueError, "resolve_neg"),
        (torch.ones(8).to_sparse(), TypeError, "bias has layout torch.sparse_coo"),
        (torch.ones(8, device="meta"), TypeError, "on meta"),
        (torch._efficientzerotensor(8), TypeError, "no memory"),
        (torch.ones(8, dtype=torch.int64), TypeError, "bias has dtype int64"),
    ):
        with pytest.raises(error, match=message):
            fp8mm.matmul(**tensors | {"bias": bias})
    with pytest.raises(TypeError, match="a has dtype float8_e4m3fnuz"):
        fp8mm.matmul(**tensors | {"a": tensors["a"].view(torch.float8_e4m3fnuz)})


def test_jax_arrays_are_immutable_and_tracers_are_refused(jax):
    kind = frameworks.Jax(jax, "cpu")
    with pytest.raises(TypeError, match="out is read-only or immutable"):
        fp8mm.matmul(**exact_problem(2, 3, 5), out=kind.move(np.zeros((2, 3), np.float32)))
    with pytest.raises(TypeError, match=r"x is being traced.*fp8mm\.jax"):
        jax.jit(lambda x: fp8mm.quantize(x))(kind.move(np.ones(3, np.float32)))


def python_in(folder, code):
    return subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)


def test_importing_loads_no_framework_and_no_cuda_library():
    result = python_in(
        Path(fp8mm.__file__).parents[1],
        "import sys, fp8mm\n"
        "print({'torch', 'jax', 'cupy', 'numpy', 'cuda.bindings'} & set(sys.modules))\n"
        "print('libcuda' in open('/proc/self/maps').read())\n"
        "print(all(map(callable, [fp8mm.reference.matmul, fp8mm.hygiene.check, fp8mm.driver.entry_point])))",
    )
    assert result.stdout.split() == ["set()", "False", "True"], result.stderr


def test_a_framework_module_that_was_not_imported_says_so():
    result = python_in(Path(fp8mm.__file__).parents[1], "import fp8mm; fp8mm.torch.convert")
    assert "Run `import fp8mm.torch` first" in result.stderr


def test_importing_an_unbuilt_checkout_says_how_to_build_it(tmp_path):
    shutil.copytree(Path(fp8mm.__file__).parent, tmp_path / "fp8mm", ignore=shutil.ignore_patterns("*.so", "_cubins"))
    assert "is not built" in (message := python_in(tmp_path, "import fp8mm").stderr) and "pip install ." in message
