"""fp8mm.jax under vmap, and on arrays that are sharded over several devices."""

import re
from functools import partial

import numpy as np
import pytest
from support.experts import EXACT, random_layer
from support.products import E4M3, assert_equal, integers, lossless, powers_of_two, wide

jax = pytest.importorskip("jax")

from jax.sharding import AxisType, NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402

import fp8mm  # noqa: E402
from fp8mm.jax import grouped_matmul, linear, matmul, matmul_topk, moe, quantize  # noqa: E402

EXAMPLES = 3
on_cpu = partial(fp8mm.quantize, device="cpu")


def floats(*shape):
    return lambda rng: lossless(rng, shape)


def columns(*shape):
    """Floats that are quantized without loss as a second operand."""
    return lambda rng: lossless(rng, (*shape[:-2], shape[-1], shape[-2])).mT


def codes(*shape, **options):
    return lambda rng: on_cpu(lossless(rng, shape), **options)


def scales(*shape):
    return lambda rng: abs(np.asarray(powers_of_two(rng, shape)))


def ends(groups, length):
    return lambda rng: np.sort(rng.integers(0, length + 1, groups, np.int32))


def of_layer(name, **options):
    return lambda rng: random_layer(rng, (8,), dtype=np.float32, **options)[name]


LAYER = [of_layer(name) for name in ("x", "gate_up", "down", "expert_ids", "expert_weights")]
GROUPS = [floats(8, 32), columns(3, 32, 8), ends(3, 8), floats(3, 8), floats(8, 8)]
BARE = [lambda rng: integers(rng, (4, 32)), lambda rng: integers(rng, (32, 8), E4M3), scales(4), scales()]
BLOCKS = [floats(4, 512), codes(512, 512, block=(128, 128))]
CUT_BLOCKS = [floats(4, 256), lambda rng: integers(rng, (384, 256)), scales(3, 2)]


def layer(x, w, bias, residual):
    return linear(x, w, bias=bias, residual=residual)


def groups(a, b, offsets, bias=None, residual=None):
    return grouped_matmul(a, b, offsets=offsets, bias=bias, residual=residual, accumulation="invariant")


def experts(x, *others):
    return moe(x, *others, residual=x, **EXACT)


def assert_trees_equal(result, expected, tolerance=0):
    for ours, theirs in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(wide(ours), wide(theirs), rtol=0, atol=tolerance * abs(wide(theirs)).max())


# Each case has a function, makers of its arguments, which of those are mapped, and whether that takes one call.
MAPPED = {
    "rows": (layer, [floats(4, 32), codes(8, 32), floats(8), floats(4, 8)], [0], True),
    "vectors": (layer, [floats(32), codes(8, 32), floats(8), floats(8)], [0, 3], True),
    "residuals": (layer, [codes(4, 32), floats(8, 32), floats(8), floats(4, 8)], [3], True),
    "weights": (layer, [floats(2, 4, 32), codes(8, 32), floats(8), floats(2, 4, 8)], [1], True),
    "single weights": (layer, [floats(2, 4, 32), codes(1, 32), floats(1), floats(2, 4, 1)], [1], True),
    "columns": (lambda w, x: w @ x, [codes(8, 200, block=(1, 128)), floats(200)], [1], True),
    "bare columns": (matmul, [BARE[0], lambda rng: integers(rng, (32,), E4M3), *BARE[2:]], [1], True),
    "layers": (layer, [floats(4, 32), floats(8, 32), floats(8), floats(4, 8)], [0, 1, 2], True),
    "biases": (layer, [floats(4, 32), codes(8, 32), floats(8), floats(4, 8)], [0, 2], False),
    "limits": (partial(linear, amax_limit=1.75), [floats(4, 32), codes(8, 32)], [1], False),
    "fixed scales": (lambda x, w, s: linear(x, w, input_scale=s), [floats(4, 32), codes(8, 32), scales()], [2], False),
    "bare codes": (matmul, BARE, [0], True),
    "bare scales": (matmul, BARE, [1, 2], True),
    "dot products": (matmul, [floats(32), floats(32)], [0, 1], True),
    "batches": (matmul, [floats(4, 32), columns(2, 32, 8)], [0], True),
    "blocks": (linear, [codes(4, 200, block=(1, 128)), codes(130, 200, block=(128, 128))], [0, 1], True),
    "best": (lambda a, w: matmul_topk(a, w.T, 3), [floats(32), codes(20, 32)], [0], True),
    "best of each": (lambda a, w: matmul_topk(a, w.T, 3), [floats(2, 32), codes(20, 32)], [1], True),
    "routes": (groups, GROUPS, [0, 2], True),
    "stacks": (groups, GROUPS, [1, 2, 4], True),
    "groups along K": (groups, [floats(4, 32), floats(32, 8), ends(3, 32)], [1], False),
    "tokens": (experts, LAYER, [0, 3], True),
    "experts": (experts, LAYER, [2], False),
    "quantize": (partial(quantize, axis=0), [floats(4, 32)], [0], True),
    "per tensor": (partial(quantize, axis=None), [floats(4, 32)], [0], True),
    "norms": (lambda x, weight: quantize(x, rms_weight=weight), [floats(4, 32), floats(32)], [1], False),
}


@pytest.mark.parametrize("case", MAPPED)
def test_vmap_gives_each_example_s_result(jax_device, rng, case):
    function, makers, mapped, is_one_call = MAPPED[case]
    shared = [make(rng) for make in makers]
    examples = [[make(rng) if i in mapped else shared[i] for i, make in enumerate(makers)] for _ in range(EXAMPLES)]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays, -1), *examples)
    arguments = [stacked[i] if i in mapped else each for i, each in enumerate(shared)]
    program = jax.jit(jax.vmap(function, [-1 if i in mapped else None for i in range(len(makers))])).trace(*arguments)
    single = jax.jit(function)
    expected = jax.tree.map(lambda *arrays: np.stack(arrays), *[single(*example) for example in examples])
    assert_trees_equal(program.lower().compile()(*arguments), expected)
    assert is_one_call == all(step.primitive.name != "scan" for step in program.jaxpr.eqns)


def test_nested_vmaps_of_a_jitted_layer_are_the_batched_call(jax_device, rng):
    x, w = lossless(rng, (2, 3, 32)), on_cpu(lossless(rng, (8, 32)))
    program = jax.jit(jax.vmap(jax.vmap(jax.jit(linear), (0, None)), (0, None))).lower(x, w)
    assert "while" not in program.as_text() and program.as_text().count("fp8mm_gemm") == 1
    assert_trees_equal(program.compile()(x, w), linear(x, w))


def test_mapped_vectors_meet_a_matrix_as_the_columns_of_one_product(rng):
    weight, x = lossless(rng, (24, 32)), lossless(rng, (500, 32))
    program = jax.jit(jax.vmap(matmul, (None, 0))).lower(weight, x)
    (call,) = [line for line in program.as_text().splitlines() if "fp8mm_gemm" in line]
    assert "-> (tensor<24x500xf32>" in call
    assert_trees_equal(program.compile()(weight, x), matmul(x, weight.T))


def test_a_matrix_times_its_transpose_is_quantized_once(jax_device, rng):
    x = rng.standard_normal((48, 32), np.float32)
    for operands in (lambda x: (x.T, x)), (lambda x: (x, x.T)):
        program = jax.jit(lambda x, operands=operands: matmul(*operands(x), accumulation="invariant")).lower(x)
        (call,) = [line for line in program.as_text().splitlines() if "fp8mm_gemm" in line]
        assert call.count("xf8E4M3FN>") == 2
        compiled = program.compile()
        assert compiled.as_text().count('custom_call_target="fp8mm_quantize') == 1
        assert_equal(compiled(x), fp8mm.reference.matmul(*operands(x)))


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def mesh(request):
    return jax.make_mesh((2, 2), ("i", "j"), (request.param,) * 2, devices=jax.devices("cpu")[:4])


def sharded(mesh, array, spec):
    """A scale is split as its data is, wherever it has room."""

    def place(leaf):
        entries = [entry if length > 1 else None for entry, length in zip(spec, leaf.shape, strict=False)]
        return jax.device_put(leaf, NamedSharding(mesh, P(*entries)))

    return jax.tree.map(place, array)


def collectives(compiled):
    return set(re.findall(r" (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\(", compiled.as_text()))


IJ = ("i", "j")
DENSE = [floats(8, 32), codes(8, 32), floats(8), floats(8, 8)]
# Each case has a function, makers of its arguments, their specs, the first result's spec, and the collectives it needs.
SHARDED = {
    "rows": (layer, DENSE, [(IJ,), (), (), (IJ,)], (IJ,), ""),
    "columns": (layer, DENSE, [(), (IJ,), (IJ,), ()], (None, IJ), ""),
    "both": (lambda a, w: a @ w.T, DENSE[:2], [("i",), ("j",)], IJ, ""),
    "floats": (matmul, [floats(2, 4, 32), columns(32, 8)], [("i",), (None, "j")], ("i", None, "j"), ""),
    "batches": (matmul, [floats(2, 4, 32), columns(2, 32, 8)], [IJ, ("i",)], IJ, ""),
    "gathered weights": (linear, DENSE[:2], [("i",), ("i",)], ("i",), "all-gather"),
    "depth": (layer, DENSE, [IJ, (None, "j"), (), ("i",)], ("i",), "all-reduce"),
    "depth of floats": (matmul, [floats(8, 32), columns(32, 8)], [(None, IJ), (IJ,)], (), "all-reduce"),
    "activated depth": (partial(linear, activation="relu"), DENSE[:2], [IJ, ()], ("i",), "all-gather"),
    "gated": (partial(linear, gated=True), DENSE[:2], [("i",), ("j",)], ("i",), "all-gather"),
    "blocks": (linear, BLOCKS, [(None, "j"), IJ], (None, "i"), "all-reduce"),
    "cut blocks": (linear, CUT_BLOCKS, [("i",), ("j",), ()], None, "all-gather"),
    "groups": (groups, GROUPS, [("i",), (None, None, "j"), (), (), ()], IJ, ""),
    "groups along N": (groups, [floats(3, 4, 32), columns(32, 8), ends(3, 8)], [(None, "i"), (None, "j"), ()], IJ, ""),
    "groups along K": (groups, [floats(4, 32), floats(32, 8), ends(3, 32)], [("i",), (None, "j"), ()], (None, *IJ), ""),
    "queries": (lambda a, w: matmul_topk(a, w.T, 3), DENSE[:2], [(IJ,), ()], (IJ,), ""),
    "an index": (lambda a, w: matmul_topk(a, w.T, 5), DENSE[:2], [("i",), ("j",)], ("i",), "all-gather"),
    "tokens": (experts, LAYER, [(IJ,), (), (), (IJ,), (IJ,)], (IJ,), ""),
    "experts": (
        lambda x, *others: moe(x, *others, residual=x),
        LAYER,
        [("i",), ("j",), ("j",), ("i",), ("i",)],
        ("i",),
        "all-reduce",
    ),
    "quantize": (quantize, DENSE[:1], [(IJ,)], (IJ,), ""),
    "quantize across": (partial(quantize, axis=0), DENSE[:1], [IJ], IJ, "all-reduce"),
    "per tensor": (partial(quantize, axis=None), DENSE[:1], [IJ], IJ, "all-reduce"),
    "quantize blocks": (partial(quantize, block=(128, 128)), [floats(256, 256)], [IJ], IJ, ""),
    "groups in another order": (groups, GROUPS[:3], [(("j", "i"),), (), ()], (("j", "i"),), ""),
    "vmap": (jax.vmap(linear, (0, None)), DENSE[:2], [("i",), ("j",)], IJ, ""),
}


@pytest.mark.parametrize("case", SHARDED)
def test_sharded_arrays_stay_sharded(mesh, rng, case):
    function, makers, specs, result_spec, needed = SHARDED[case]
    arguments = [make(rng) for make in makers]
    placed = [sharded(mesh, *pair) for pair in zip(arguments, specs, strict=True)]
    compiled = jax.jit(function).lower(*placed).compile()
    result = compiled(*placed)
    expected = jax.jit(function)(*jax.device_put(arguments, jax.devices("cpu")[0]))
    assert_trees_equal(result, expected, 1e-6 if needed == "all-reduce" else 0)
    first = jax.tree.leaves(result)[0]
    assert result_spec is None or first.sharding.is_equivalent_to(NamedSharding(mesh, P(*result_spec)), first.ndim)
    assert collectives(compiled) == set(needed.split())


def test_a_sharded_axis_may_be_mapped_where_the_rows_must_be_sorted(mesh, rng):
    a, b, offsets = lossless(rng, (4, 8, 32)), columns(3, 32, 8)(rng), np.array([2, 2, 7], np.int32)
    result = jax.jit(jax.vmap(groups, (0, None, None)))(sharded(mesh, a, ("i",)), b, offsets)
    assert_equal(np.asarray(result), np.stack([fp8mm.reference.grouped_matmul(each, b, offsets=offsets) for each in a]))


def test_a_call_outside_jit_stays_sharded_too(mesh, rng):
    x, w = lossless(rng, (8, 32)), on_cpu(lossless(rng, (8, 32)))
    result = linear(sharded(mesh, x, ("i",)), sharded(mesh, w, ("j",)))
    assert result.sharding.is_equivalent_to(NamedSharding(mesh, P(*IJ)), 2)
    assert_equal(np.asarray(result), x @ w.dequantize(device="cpu").T)


def loss(weight, x, axis=None):
    total = (linear(x, weight) ** 2).sum()
    return total if axis is None else jax.lax.psum(total, axis)


def test_a_quantized_takes_sharded_arrays_outside_jit_and_the_plain_functions_point_here(mesh, rng):
    x, w = lossless(rng, (8, 32)), on_cpu(lossless(rng, (8, 32)))
    rows = sharded(mesh, x, P("i"))
    assert_trees_equal([rows @ w.T, sharded(mesh, w, P("j")).dequantize()], [linear(x, w), w.dequantize(device="cpu")])
    with pytest.raises(TypeError, match=r"a lies on several devices\. Use fp8mm\.jax"):
        fp8mm.matmul(rows, w.T)


def test_a_data_parallel_gradient_gathers_nothing(mesh, rng):
    weight, x = (rng.standard_normal(shape, np.float32) for shape in ((8, 32), (4, 4, 32)))
    placed = sharded(mesh, weight, ("j",)), sharded(mesh, x, ("i",))
    gradients = jax.jit(jax.grad(loss, (0, 1)))
    with jax.set_mesh(mesh):
        compiled = gradients.lower(*placed).compile()
        results = compiled(*placed)
    assert collectives(compiled) == {"all-reduce"}
    for ours, expected in zip(results, gradients(*jax.device_put((weight, x), jax.devices("cpu")[0])), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5 * abs(np.asarray(expected)).max())


def test_under_shard_map_a_weight_s_gradient_is_summed_over_the_devices(mesh, rng):
    weight, x = (rng.standard_normal(shape, np.float32) for shape in ((8, 32), (8, 32)))
    function = jax.shard_map(partial(loss, axis="i"), mesh=mesh, in_specs=(P(), P("i")), out_specs=P())
    with jax.set_mesh(mesh):
        result = jax.jit(jax.grad(function))(sharded(mesh, weight, ()), sharded(mesh, x, ("i",)))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = sum(np.asarray(jax.grad(loss)(weight, half)) for half in np.split(x, 2))
    np.testing.assert_allclose(result, expected, atol=1e-5 * abs(expected).max())


def test_a_sharded_program_can_be_exported(mesh, rng):
    x, w = lossless(rng, (8, 32)), on_cpu(lossless(rng, (8, 32)))
    placed, unchecked = (sharded(mesh, x, ("i",)), sharded(mesh, w, ())), ["fp8mm_gemm_v1"]
    checks = [jax.export.DisabledSafetyCheck.custom_call(name) for name in unchecked]
    exported = jax.export.export(jax.jit(linear), platforms=["cpu"], disabled_checks=checks)(*placed)
    assert_equal(np.asarray(exported.call(*placed)), x @ w.dequantize(device="cpu").T)
