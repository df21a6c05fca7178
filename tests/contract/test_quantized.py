"""Quantized as a value, on each kind of array."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from support.blocks import quantized_in_blocks
from support.child_process import child_environment
from support.frameworks import GPU_KINDS, HOST_KINDS, kind_named
from support.products import E4M3, E5M2, assert_equal, lossless, product

import fp8mm
from fp8mm import Quantized


@pytest.fixture(params=HOST_KINDS + GPU_KINDS)
def kind(request):
    return kind_named(request.param)


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_the_operator_applies_the_scales(kind, rng, format):
    x, weight = lossless(rng, (5, 32), np.float16), lossless(rng, (8, 32))
    a, w, expected = kind.move(x), fp8mm.quantize(kind.move(weight), format=format), product(x, weight.T, 1, 1)
    assert (w.format, w.shape, w.T.shape, w.mT.format) == (format, (8, 32), (32, 8), format)
    assert_equal(kind.fetch(a @ w.T), expected, np.float16)
    assert_equal(kind.fetch(fp8mm.linear(a, w)), expected, np.float16)
    assert_equal(kind.fetch(fp8mm.quantize(a) @ w.mT), expected, kind.default_dtype)
    assert_equal(kind.fetch(w @ a.T), expected.T, kind.default_dtype)
    assert_equal(kind.fetch(w @ kind.move(x[0])), expected[0], kind.default_dtype)
    assert_equal(kind.fetch(fp8mm.matmul(kind.move(weight[0]), kind.move(x[0]))), np.asarray(expected[0, 0]))
    assert_equal(kind.fetch(w.T.dequantize()), weight.T)
    assert_equal(kind.fetch(Quantized(*w, format).dequantize(out_dtype="float16")), weight, np.float16)


@pytest.mark.parametrize("block", [(1, 128), (128, 128)], ids=str)
def test_blocks_on_each_kind_of_array(kind, rng, block):
    x, weight = rng.standard_normal((5, 300), np.float32), rng.standard_normal((140, 300), np.float32)
    w, expected = (
        fp8mm.quantize(kind.move(weight), block=block),
        Quantized(*quantized_in_blocks(weight, block), None, block),
    )
    assert (w.block, w.T.block, w.T.T.block) == (block, block[::-1], block)
    assert_equal(kind.fetch(w.scale), expected.scale)
    assert_equal(kind.fetch(w.T.dequantize()), expected.dequantize(device="cpu").T)
    result = fp8mm.matmul(kind.move(x), w.T, accumulation="invariant")
    assert_equal(kind.fetch(result), fp8mm.reference.linear(x, expected))


def test_one_scale_for_the_whole_tensor_survives_transposition(kind, rng):
    x = np.full((2, 3, 16), 3.5, np.float32) * rng.choice([-1, 0.5], (2, 3, 16)).astype(np.float32)
    assert_equal(kind.fetch(fp8mm.quantize(kind.move(x), axis=None).mT.dequantize()), x.swapaxes(1, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("name", HOST_KINDS)
def test_a_host_query_meets_weights_that_stay_on_the_gpu(rng, name):
    kind, x, weight = kind_named(name), lossless(rng, (5, 32)), lossless(rng, (8, 32))
    w, bias, expected = fp8mm.to_device(fp8mm.quantize(weight)), weight[:, 0].copy(), x @ weight.T
    assert all(type(array) is fp8mm.DeviceArray for array in w)
    assert_equal(kind.fetch(kind.move(x) @ w.T), expected)
    assert_equal(kind.fetch(fp8mm.linear(kind.move(x), w, bias=kind.move(bias))), expected + bias)
    assert_equal(kind.fetch(fp8mm.matmul(kind.move(x), fp8mm.to_device(weight).T)), expected)
    assert_equal(fp8mm.matmul(w, kind.move(x.T), out_dtype="float32").numpy(), expected.T)
    assert_equal(fp8mm.dequantize(w.data, kind.move(w.scale.numpy())).numpy(), weight)
    on_host, on_gpu = np.zeros((5, 8), np.float32), fp8mm.to_device(np.zeros((5, 8), np.float32))
    assert_equal(fp8mm.matmul(fp8mm.to_device(x), w.T, out=on_host), expected)
    assert_equal(fp8mm.matmul(kind.move(x), w.T, out=on_gpu).numpy(), expected)


def test_it_unpacks_and_cannot_be_changed(rng):
    w = fp8mm.quantize(lossless(rng, (8, 32)))
    data, scale = w
    assert w.data is data and w.scale is scale
    assert repr(w).startswith("Quantized(data=array(") and "format='e4m3'" in repr(w)
    with pytest.raises(AttributeError):
        w.format = "e5m2"
    with pytest.raises(ValueError, match="mT needs at least two dimensions"):
        _ = fp8mm.quantize(np.ones(3)).mT


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((np.ones((2, 3), np.float32), 1), TypeError, "data has dtype float32.*fp8mm.quantize"),
        ((np.ones((2, 3), np.uint8), 1), TypeError, "data has dtype uint8.*format='e4m3'"),
        ((np.ones((2, 3), E4M3), 1, "e5m2"), TypeError, "format is 'e5m2', but data has dtype float8_e4m3fn"),
        ((np.ones((2, 3), np.uint8), 1, "fp8"), ValueError, "format is 'fp8'"),
        (([1], 1), TypeError, "data is a list"),
        ((np.ones((2, 3), E4M3), None), TypeError, "scale is None"),
        ((np.ones((2, 3), E4M3), np.ones((2, 1), np.int32)), TypeError, "scale has dtype int32"),
        ((np.ones((3, 3), E4M3), np.ones(3)), ValueError, r"scale has shape \(3,\).*Keep the reduced axis"),
    ],
)
def test_the_constructor_refuses_what_does_not_fit(arguments, error, message):
    with pytest.raises(error, match=message):
        Quantized(*arguments)


@pytest.mark.parametrize("name", [*HOST_KINDS, pytest.param("cupy", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("options", [{"format": "e5m2"}, {"block": (1, 128)}], ids=str)
def test_it_pickles_and_copies(rng, name, options):
    kind, x = kind_named(name), lossless(rng, (4, 20))
    w = fp8mm.quantize(kind.move(x), **options)
    for restored in pickle.loads(pickle.dumps(w)), copy.deepcopy(w):
        assert type(restored) is type(w) and restored.data is not w.data and restored.data.dtype == w.data.dtype
        fetch = np.asarray if name == "jax:cpu" else kind.fetch  # JAX unpickles onto its default device.
        assert_equal(fetch(restored.dequantize()), x)


@pytest.mark.parametrize("imports", ["fp8mm, torch", "torch, fp8mm"])
def test_torch_load_reads_it_by_default_whichever_is_imported_first(tmp_path, rng, imports):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(lossless(rng, (4, 20)))
    w = fp8mm.quantize(x, format="e5m2")
    pairs = [w, fp8mm.quantize(x, block=(1, 128)), Quantized(w.data.view(torch.uint8), w.scale, "e5m2")]
    torch.save({"x": x, "pairs": pairs}, tmp_path / "saved.pt")
    program = (
        f"import sys, {imports}; saved = torch.load(sys.argv[1], weights_only=True)\n"
        "print([(torch.equal(w.dequantize(), saved['x']), w.format, w.block) for w in saved['pairs']])\n"
        "print(type(torch.__loader__).__name__)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "saved.pt"], env=child_environment())
    expected = [(True, "e5m2", None), (True, "e4m3", (1, 128)), (True, "e5m2", None)]
    assert printed.decode().splitlines() == [str(expected), "SourceFileLoader"]


def test_torch_load_still_reads_it_after_the_caller_s_own_allowance_has_ended(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save(fp8mm.quantize(torch.ones(2, 3)), tmp_path / "saved.pt")
    with torch.serialization.safe_globals([Quantized]):
        torch.load(tmp_path / "saved.pt")
    assert torch.load(tmp_path / "saved.pt").dequantize().tolist() == [[1] * 3] * 2


def test_it_is_a_tree_for_a_jax_that_is_imported_later():
    pytest.importorskip("jax")
    program = (
        "import importlib.util, sys, numpy, fp8mm; w = fp8mm.quantize(numpy.ones((2, 3)), device='cpu')\n"
        "assert importlib.util.find_spec('jax') and not {'jax', 'torch'} & set(sys.modules)\n"
        "import jax; print([jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(w)])"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], env=child_environment(), text=True)
    assert printed.strip() == "['.data', '.scale']"


@pytest.mark.parametrize("library", ["jax", "torch"])
def test_tree_maps_keep_the_format_and_take_any_leaves(library):
    module = pytest.importorskip(library)
    tree_map = module.tree.map if library == "jax" else module.utils._pytree.tree_map
    w = Quantized(np.ones((2, 3), E5M2).view(np.uint8), np.full((2, 1), 3, np.float32), "e5m2")
    assert tree_map(np.copy, {"w": w})["w"].dequantize().tolist() == [[3] * 3] * 2
    assert tuple(tree_map(np.size, w)) == (6, 2)


@pytest.mark.parametrize("imports", ["fp8mm, flax", "flax, fp8mm"])
def test_flax_saves_and_restores_it(imports):
    pytest.importorskip("flax")
    program = (
        f"import {imports}, numpy; x = numpy.arange(512.0).reshape(2, 256)\n"
        "w, blank = (fp8mm.quantize(each, block=(1, 128), device='cpu') for each in (x, 0 * x))\n"
        "back = flax.serialization.from_bytes({'w': blank}, flax.serialization.to_bytes({'w': w}))['w']\n"
        "print(back.block, (back.dequantize(device='cpu') == w.dequantize(device='cpu')).all())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], env=child_environment(), text=True)
    assert printed.strip() == "(1, 128) True"


def test_compiled_pytorch_code_unpacks_it_as_it_would_a_tuple(rng):
    torch = pytest.importorskip("torch")

    @torch.compile(backend="eager", fullgraph=True)
    def restore(pair):
        data, scale = pair
        return data.float() * scale

    x = torch.from_numpy(lossless(rng, (4, 16)))
    assert torch.equal(restore(fp8mm.quantize(x)), x)
