"""A Quantized selects and joins as the array that it stands for does."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy import s_
from support.frameworks import GPU_KINDS, HOST_KINDS, kind_named
from support.products import BFLOAT16, E4M3, assert_equal, integers, map_arrays, powers_of_two

import fp8mm
from fp8mm import Quantized, concatenate

ROOT = Path(__file__).resolve().parents[2]
IDS, MASK = np.array([4, 0, 4, -1]), np.arange(6) % 3 != 1
INDICES = [
    *(s_[1:4], s_[::2], s_[3], s_[-1, 2], s_[1, 2, 3], s_[4:2], s_[..., 2:9], s_[None, :, 1], s_[np.int64(2)]),
    *(
        IDS,
        IDS[:0],
        IDS.reshape(2, 2),
        MASK,
        s_[:, IDS],
        s_[..., IDS],
        s_[IDS, IDS],
        s_[IDS, :, IDS],
        s_[1:3, MASK[:5]],
    ),
    np.arange(30).reshape(6, 5) % 4 == 0,
]
SCALES = [(6, 5, 1), (6, 1, 20), (1, 5, 1), (6, 1, 1), (1,), ()]
BLOCK_INDICES = {
    (128, 128): [s_[1], s_[[1, 1, 0]], s_[:, 128:], s_[0, :256, 128:256], s_[:, -44:999], s_[:, 5:5], s_[None, 1]],
    (1, 128): [s_[1], s_[0, 7], s_[:, 7], s_[0, 3:200:7], s_[:, IDS], s_[[1, 0], [5, 9]], s_[1, IDS, 128:]],
    (128, 1): [s_[1], s_[0, :, 7], s_[..., 7], s_[..., IDS], s_[0, 128:, 3:200:7]],
}


@pytest.fixture(params=HOST_KINDS + GPU_KINDS)
def kind(request):
    return kind_named(request.param)


def example(rng, shape, scale_shape, block=None):
    return Quantized(integers(rng, shape), np.asarray(powers_of_two(rng, scale_shape)), block=block)


def blocks(rng, shape, block, batch=()):
    return example(rng, shape, (*batch, -(-shape[-2] // block[0]), -(-shape[-1] // block[1])), block)


def moved(kind, w):
    return map_arrays(lambda array: kind.move(array) if isinstance(array, np.ndarray) else array, w)


def values(w):
    return w.dequantize(device="cpu")


def assert_stands_for(kind, w, expected):
    assert w.shape == expected.shape
    assert_equal(kind.fetch(Quantized(*w, w.format, w.block).dequantize()), expected)


def is_read_in_place(w, depth):
    strides = list(w.data.stride() if hasattr(w.data, "stride") else w.data.strides)
    return strides.pop(depth) == 1 and not any(stride % 16 for stride in strides)


def test_it_has_the_sizes_of_an_array(kind, rng):
    w = moved(kind, example(rng, (6, 20), (6, 1)))
    assert (len(w), w.ndim, w.nbytes, len(w.T), len(w[:0]), w[0, 0].ndim) == (6, 2, 144, 20, 0, 0)
    with pytest.raises(TypeError, match="no length"):
        len(w[0, 0])


@pytest.mark.parametrize("scale_shape", SCALES, ids=str)
def test_a_selection_keeps_each_element_s_scale(kind, rng, scale_shape):
    w = example(rng, (6, 5, 20), scale_shape)
    there, expected = moved(kind, w), values(w)
    # JAX compiles each new selection, which is slow.
    for index in INDICES[SCALES.index(scale_shape) % 3 :: 3] if hasattr(kind, "jax") else INDICES:
        assert_stands_for(kind, there[index], expected[index])


def test_indices_may_be_lists_or_the_framework_s_own_arrays(kind, rng):
    w = example(rng, (6, 20), (6, 1))
    there, expected = moved(kind, w), values(w)
    assert_stands_for(kind, there[kind.move(IDS.astype(np.int32))], expected[IDS])
    for index in IDS.tolist(), MASK.tolist(), []:
        assert_stands_for(kind, there[index], expected[index])
    assert_stands_for(kind, Quantized(there.data, 2.0, "e4m3")[IDS], w.data[IDS].astype(np.float32) * 2)


@pytest.mark.parametrize("block", BLOCK_INDICES, ids=str)
@pytest.mark.parametrize("batch", [2, 1])
def test_whole_blocks_are_selected(kind, rng, block, batch):
    w = blocks(rng, (2, 300, 260), block, (batch,))
    there, expected = moved(kind, w), values(w)
    for index in BLOCK_INDICES[block][batch - 1 :: 2] if hasattr(kind, "jax") else BLOCK_INDICES[block]:
        assert_stands_for(kind, there[index], expected[index])


@pytest.mark.parametrize("block", [None, (1, 128)], ids=str)
def test_selections_are_operands(kind, rng, block):
    w = blocks(rng, (6, 300), block) if block else example(rng, (6, 300), (6, 1))
    there, expected = moved(kind, w), values(w) @ values(w).T
    for left, right, wanted in [
        (there[2], there[IDS].T, expected[2, IDS]),
        (there[MASK], there.T[:, IDS], expected[MASK][:, IDS]),
        (there[1:], there[3], expected[1:, 3]),
    ]:
        assert_equal(kind.fetch(fp8mm.matmul(left, right, out_dtype="float32")), wanted)


def test_copies_are_laid_out_as_products_read_them(kind, rng):
    if hasattr(kind, "jax"):
        pytest.skip("XLA chooses its own layouts")
    w, squares = moved(kind, example(rng, (6, 20), (6, 1))), moved(kind, blocks(rng, (2, 9, 20), (128, 128), (2,)))
    assert all(is_read_in_place(each, -1) for each in (w[IDS], w[MASK], concatenate([w, w]), squares[[1, 0]]))
    assert all(is_read_in_place(each, -2) for each in (w.T[:, IDS], squares.mT[[1, 0]], concatenate([squares.mT])))


def test_a_slice_is_a_view(rng):
    w = example(rng, (6, 20), (6, 1))
    assert np.shares_memory(w[2:4].data, w.data) and np.shares_memory(w[::-1].scale, w.scale)


@pytest.mark.parametrize(
    "index", [s_[:100], s_[3], s_[64:], s_[::2], s_[::-1], IDS, s_[:, 5], s_[:, :200], s_[..., None]], ids=str
)
def test_an_index_that_cuts_a_block_is_refused(rng, index):
    with pytest.raises(ValueError, match=r"cuts a block|move a block"):
        blocks(rng, (300, 260), (128, 128))[index]


@pytest.mark.parametrize("index", [6, [0, -7], MASK[:5], s_[0, 0, 0], s_[..., ...], 1.0, True, "data"], ids=str)
def test_a_bad_index_is_refused(kind, rng, index):
    if index.__class__ in (int, list) and (hasattr(kind, "jax") or hasattr(kind, "cupy") or hasattr(kind, "torch")):
        pytest.skip("the framework has its own rule for an index that is out of bounds")
    with pytest.raises(IndexError):
        moved(kind, example(rng, (6, 20), (6, 1)))[index]


def test_arithmetic_is_refused(kind, rng):
    w = moved(kind, example(rng, (6, 20), (6, 1)))
    for attempt in lambda: 2 * w, lambda: w + w, lambda: -w, lambda: w / 2, lambda: w.scale * w, lambda: np.asarray(w):
        with pytest.raises(TypeError):
            attempt()


def test_concatenation_keeps_every_kind_of_scale(kind, rng):
    rows, single = example(rng, (6, 20), (6, 1)), example(rng, (3, 20), ())
    number, narrow = (
        Quantized(single.data.view(np.uint8), 0.5, "e4m3"),
        Quantized(rows.data, rows.scale.astype(BFLOAT16)),
    )
    squares, runs = blocks(rng, (300, 200), (128, 128)), blocks(rng, (5, 200), (1, 128))
    for parts in [
        [rows, rows[:0], single, number, narrow],
        [number, Quantized(single.data, 4)],
        [rows.T, example(rng, (6, 20), (6, 1)).T],
        [rows[0], rows[1]],
        [squares[128:256], squares[:0], squares, squares[:0]],
        [runs, runs[2:3]],
        [blocks(rng, (2, 5, 200), (128, 128), (1,)), blocks(rng, (3, 5, 200), (128, 128), (3,))],
    ]:
        joined = concatenate(moved(kind, part) for part in parts)
        assert_stands_for(kind, joined, np.concatenate([values(part) for part in parts]))


def test_parts_that_share_a_scale_go_on_sharing_it(kind, rng):
    w = moved(kind, example(rng, (6, 20), (1, 20)))
    assert concatenate([w[4:], w[:4]]).scale is w.scale


def test_parts_that_do_not_fit_are_refused(rng):
    w, squares = example(rng, (6, 20), (6, 1)), blocks(rng, (6, 20), (128, 128))
    for parts, error, message in [
        ([], ValueError, "parts is empty"),
        (w, TypeError, "a list of them"),
        ([w, w.data], TypeError, "Part 1 is a ndarray"),
        ([w, w.T], ValueError, r"Part 1 has shape \(20, 6\)"),
        ([w[0, 0]], ValueError, "no axes"),
        ([w, squares], ValueError, r"block=\(128, 128\)"),
        ([w, Quantized(w.data.view(np.uint8), 1, "e5m2")], ValueError, "Part 1 is e5m2"),
        ([squares, squares], ValueError, "would start at 6, inside a block"),
    ]:
        with pytest.raises(error, match=message):
            concatenate(parts)
    with pytest.raises(TypeError, match="arrays of torch, and part 0 those of numpy"):
        concatenate([w, moved(kind_named("torch:cpu"), w)])


@pytest.mark.gpu
def test_host_rows_extend_a_resident_index(rng):
    w = example(rng, (3000, 100), (3000, 1))
    ids = rng.integers(0, 3000, 5000)
    joined = concatenate([fp8mm.to_device(w)[ids], w[::-1]])
    assert_equal(joined.dequantize().numpy(), np.concatenate([values(w)[ids], values(w)[::-1]]))
    assert fp8mm.explain(joined[:4], joined.T).repacking == ()


def traced_program(w, squares, ids):
    data, scale = w[1:]
    joined = concatenate([w[ids], Quantized(data, scale), w.T[:, 2][None]])
    return joined, squares[128:].dequantize(), scale * (len(w) + w.ndim + w.nbytes)


def check_traced(kind, rng, trace):
    for rows in 6, 7, 9:
        w, squares = example(rng, (rows, 20), (rows, 1)), blocks(rng, (130, 20), (128, 128))
        arguments = moved(kind, w), moved(kind, squares), kind.move(IDS.astype(np.int32))
        (joined, *results), (expected, *others) = trace(*arguments), traced_program(*arguments)
        assert_stands_for(kind, joined, kind.fetch(expected.dequantize()))
        assert hasattr(kind, "jax") or is_read_in_place(joined, -1)
        for result, other in zip(map(kind.fetch, results), map(kind.fetch, others), strict=True):
            assert_equal(result, other, other.dtype)


@pytest.mark.parametrize(
    ("name", "backend"), [("torch:cpu", "aot_eager"), pytest.param("torch:cuda", "inductor", marks=pytest.mark.gpu)]
)
def test_it_means_the_same_under_torch_compile(rng, name, backend):
    kind = kind_named(name)
    kind.torch.compiler.reset()
    check_traced(kind, rng, kind.torch.compile(traced_program, backend=backend, fullgraph=True))


def test_its_operator_keeps_its_order_under_torch_compile(rng):
    kind = kind_named("torch:cpu")
    w, x = moved(kind, example(rng, (16, 16), (1, 1))), kind.move(integers(rng, (16, 16), np.float32))
    for function in lambda: w @ x, lambda: x @ w, lambda: w @ w.T:
        assert kind.torch.equal(kind.torch.compile(function, backend="eager")(), function())


def test_it_means_the_same_under_jax_jit(rng):
    kind = kind_named("jax:cpu")
    check_traced(kind, rng, kind.jax.jit(traced_program))


def test_the_docs_save_an_index_and_map_it_back(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    section = (ROOT / "docs" / "api.md").read_text().partition("### Saving an index")[2]
    whole, queries = fp8mm.quantize(rng.standard_normal((1200, 100))), rng.standard_normal((3, 100))
    names = {"np": np, "fp8mm": fp8mm, "index": whole, "queries": queries}
    exec(re.search(r"```python\n(.*?)```", section, re.S)[1], names)
    assert isinstance(names["index"].data, np.memmap)
    assert_equal(names["index"].data.view(E4M3), whole.data, E4M3)
    assert_equal(names["scores"], queries @ whole[:1000].T)
