"""The gradients of fp8mm.jax, against JAX's own of the same formulas in float64."""

import inspect
from functools import partial

import numpy as np
import pytest
from support.products import BFLOAT16, wide

jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402

import fp8mm  # noqa: E402
from fp8mm.jax import dot_general, grouped_matmul, linear, matmul, matmul_topk, moe, quantize  # noqa: E402

OFFSETS = np.array([7, 7, 21], np.int32)
# Where no value is rounded to FP8, only the sums err. A GPU's tensor cores keep 14 bits of them.
EXACT = {"cpu": 1e-5, "gpu": 2e-3}
ROUNDED = 0.09  # A wrong scale is off by half or more.


def powers(rng, shape):
    """Signed powers of two are quantized without loss along any axis. Each row and column has a size of its own."""
    sizes = [rng.choice([1, 2], np.where(np.arange(len(shape)) == axis, shape, 1)) for axis in range(len(shape))]
    values = rng.choice([-1, -0.5, 0.5, 1], shape)
    for size in sizes[-2:]:
        values = values * size
    return values.astype(np.float32)


def errors_of(rng, function, formula, arguments):
    """Returns, for the result and each gradient, the worst relative error of any of its rows or columns."""
    shape = jax.eval_shape(function, *arguments).shape
    slope = powers(rng, shape)

    def pull_back(function, slope, *arguments):
        result, pull = jax.vjp(function, *arguments)
        return result, *pull(slope)

    ours = jax.jit(partial(pull_back, function))(slope, *arguments)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        exact = jax.jit(partial(pull_back, formula))(wide(slope), *map(wide, arguments))
    errors = []
    for result, expected in zip(ours, map(wide, exact), strict=True):
        assert (result.shape, result.dtype) == (expected.shape, np.float32)
        difference, expected = np.atleast_2d(wide(result) - expected, expected)
        floor = 0.5 * np.sqrt(np.mean(expected**2)) + 1e-30
        sizes = [
            (np.mean(difference**2, axis), np.mean(expected**2, axis)) for axis in (-1, -2) if expected.shape[axis] > 1
        ]
        errors.append(max((np.sqrt(wrong) / np.maximum(np.sqrt(size), floor)).max() for wrong, size in sizes))
    return errors


def members(length):
    """Says for each group which indices it holds."""
    return np.searchsorted(OFFSETS, np.arange(length), side="right") == np.arange(len(OFFSETS))[:, None]


def grouped(a, b, bias):
    return grouped_matmul(a, b, offsets=OFFSETS, bias=bias)


EXACT_CASES = {
    "matmul": (
        lambda a, b, bias, residual: matmul(a, b, bias=bias, residual=residual),
        lambda a, b, bias, residual: a @ b + bias + residual,
        [(2, 12, 40), (40, 24), (24,), (2, 12, 24)],
    ),
    "broadcast batches": (matmul, jnp.matmul, [(2, 1, 12, 40), (3, 40, 24)]),
    "a vector on the left": (matmul, jnp.matmul, [(40,), (3, 40, 24)]),
    "a vector on the right": (matmul, jnp.matmul, [(12, 40), (40,)]),
    "linear": (
        lambda x, w, bias: linear(x, w, bias=bias, activation="relu"),
        lambda x, w, bias: jax.nn.relu(x @ w.T + bias),
        [(12, 40), (24, 40), (24,)],
    ),
    "groups along M": (
        grouped,
        lambda a, b, bias: jnp.einsum("gm,gmn->mn", members(24), a @ b + bias[:, None]),
        [(24, 40), (3, 40, 16), (3, 16)],
    ),
    "groups along K": (
        grouped,
        lambda a, b, bias: jnp.einsum("gk,mk,kn->gmn", members(24), a, b) + bias[:, None],
        [(12, 24), (24, 16), (3, 16)],
    ),
    "groups along N": (
        grouped,
        lambda a, b, bias: jnp.einsum("gn,gmn->mn", members(24), a @ b + bias),
        [(3, 12, 40), (40, 24), (24,)],
    ),
    "vmap": (jax.vmap(jax.jit(linear), (0, None)), lambda x, w: x @ w.T, [(12, 40), (24, 40)]),
    "remat": (jax.checkpoint(linear), lambda x, w: x @ w.T, [(12, 40), (24, 40)]),
    "scan": (lambda x, stack: jax.lax.map(partial(linear, x), stack), lambda x, w: x @ w.mT, [(12, 40), (2, 24, 40)]),
}


@pytest.mark.parametrize("case", EXACT_CASES)
def test_every_floating_operand_has_a_gradient(jax_device, rng, case):
    function, formula, shapes = EXACT_CASES[case]
    arguments = [powers(rng, shape) for shape in shapes]
    if case == "linear":
        arguments[2] += 0.125  # No sum is then near the kink at zero.
    assert max(errors_of(rng, function, formula, arguments)) < EXACT[jax_device]


@pytest.mark.parametrize("fp8_backward", [False, True])
@pytest.mark.parametrize("block", [None, (1, 128), (128, 128)], ids=str)
def test_frozen_weights_pass_the_gradient_on(jax_device, rng, block, fp8_backward):
    floats = powers(rng, (3, 140, 200))
    stack, options = fp8mm.quantize(floats, block=block, device="cpu"), {"fp8_backward": fp8_backward}

    def function(x):
        return linear(x, stack[0], **options) + grouped_matmul(x, stack.mT, offsets=OFFSETS, **options)

    def formula(x):
        return x @ floats[0].T + jnp.einsum("gm,gmn->mn", members(24), x @ floats.mT)

    assert max(errors_of(rng, function, formula, [powers(rng, (24, 200))])) < EXACT[jax_device]


@pytest.mark.parametrize(("rows", "groups"), [(0, 2), (1, 1), (3, 7), (23, 5)])
def test_frozen_groups_may_have_any_sizes(rng, rows, groups):
    stack, x, slope = powers(rng, (groups, 16, 8)), powers(rng, (rows, 16)), powers(rng, (rows, 8))
    pull_back = jax.jit(lambda ends: jax.vjp(partial(grouped_matmul, b=stack, offsets=ends), x)[1](slope)[0])
    extremes = np.zeros(groups), np.full(groups, rows), np.append(np.minimum(np.arange(1, groups), rows), rows)
    for ends in *extremes, *np.sort(rng.integers(0, rows + 1, (20, groups))):
        is_member = np.searchsorted(ends, np.arange(rows), side="right") == np.arange(groups)[:, None]
        expected = np.einsum("gm,mn,gkn->mk", is_member, slope, stack)
        np.testing.assert_array_equal(pull_back(ends.astype(np.int32)), expected)


def test_a_frozen_weight_s_product_does_not_round_the_gradient_unless_asked_to(rng):
    w, x, slope = quantize(powers(rng, (24, 40))), powers(rng, (12, 40)), rng.standard_normal((12, 24), np.float32)
    exact = wide(slope) @ wide(w.dequantize())
    results = [jax.vjp(partial(linear, weight=w, fp8_backward=asked), x)[1](slope)[0] for asked in (False, True)]
    plain, rounded = (np.linalg.norm(result - exact) / np.linalg.norm(exact) for result in results)
    assert plain < 1e-3 < 0.01 < rounded < 0.04


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_normalized_and_gated_layers(jax_device, rng, activation):
    activate = jax.nn.silu if activation == "silu" else partial(jax.nn.gelu, approximate=activation != "gelu")

    def function(x, w, norm):
        return linear(x, w, rms_weight=norm, activation=activation, gated=True)

    def formula(x, w, norm):
        gate, up = jnp.split(x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * norm @ w.T, 2, -1)
        return activate(gate) * up

    arguments = powers(rng, (96, 64)), powers(rng, (128, 64)) / 16, powers(rng, (64,))
    assert max(errors_of(rng, function, formula, arguments)) < ROUNDED


@pytest.mark.parametrize("is_frozen", [True, False])
def test_experts(jax_device, rng, is_frozen):
    weights = [powers(rng, (3, 128, 48)) / 16, powers(rng, (3, 48, 64))]
    frozen, ids = [quantize(weight) for weight in weights], rng.integers(-1, 3, (2, 96, 2), np.int32)

    def function(x, shares, residual, *trained):
        return moe(x, *trained or frozen, ids, shares, residual=residual)

    def formula(x, shares, residual, *trained):
        gate_up, down = trained or weights
        gate, up = jnp.split(jnp.einsum("bth,eih->btei", x, gate_up), 2, -1)
        results = jnp.einsum("btei,ehi->bteh", jax.nn.silu(gate) * up, down)
        return jnp.einsum("bts,btse,bteh->bth", shares, ids[..., None] == np.arange(3), results) + residual

    arguments = [powers(rng, (2, 96, 48)), powers(rng, ids.shape), powers(rng, (2, 96, 48))]
    errors = errors_of(rng, function, formula, arguments + ([] if is_frozen else weights))
    assert max(errors) < 2 * ROUNDED and errors[3] == 0


def test_the_gradient_of_a_mapped_layer_holds_no_weight_for_each_example(rng):
    x, weight = powers(rng, (7, 40)), powers(rng, (24, 40))
    program = jax.jit(jax.grad(lambda w: jax.vmap(linear, (0, None))(x, w).sum())).lower(weight).as_text()
    assert "7x24x40" not in program and "7x40x24" not in program and "while" not in program


def test_each_example_may_have_its_own_gradient(jax_device, rng):
    x, weight = powers(rng, (3, 5, 40)), powers(rng, (24, 40)).astype(BFLOAT16)
    gradients = jax.vmap(jax.grad(lambda w, x: linear(x, w).sum()), (None, 0))(weight, x)
    assert gradients.dtype == BFLOAT16
    np.testing.assert_allclose(wide(gradients), np.broadcast_to(x.sum(1)[:, None], (3, 24, 40)), atol=0.02)


def test_float64_has_a_gradient_too(rng):
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        x, weight = wide(powers(rng, (5, 40))), wide(powers(rng, (24, 40)))
        gradient = jax.grad(lambda w: linear(x, w).sum())(weight)
    assert gradient.dtype == np.float64
    np.testing.assert_allclose(gradient, np.broadcast_to(x.sum(0), weight.shape), atol=1e-5)


def test_what_has_no_gradient_is_refused_rather_than_dropped(rng):
    x = powers(rng, (4, 16))
    w = quantize(x)
    for function, argument, message in [
        (lambda w: linear(x, w).sum(), w, "FP8 data and scales have no gradient"),
        (lambda scale: matmul(x, w.data.T, None, scale).sum(), 1.0, "FP8 data and scales have no gradient"),
        (lambda x: quantize(x).scale.sum(), x, "quantize cannot be differentiated"),
        (lambda x: matmul_topk(x, w.T, 2)[0].sum(), x, "matmul_topk cannot be differentiated"),
        (lambda x: linear(x, w, out_dtype="e4m3").astype("float32").sum(), x, "An FP8 result has no gradient"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            jax.grad(function)(argument)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(partial(linear, weight=w), (x,), (x,))


@pytest.mark.parametrize(
    ("left", "right", "numbers"),
    [
        ((2, 6, 40), (40, 3, 8), (((2,), (0,)), ((), ()))),
        ((6, 3, 8), (24, 8, 3), (((1, 2), (2, 1)), ((), ()))),
        ((40, 2, 12), (24, 40, 2), (([0], [1]), ([1], [2]))),
        ((12,), (24,), (((), ()), ((), ()))),
    ],
)
def test_dot_general_is_jax_s(jax_device, rng, left, right, numbers):
    ours, theirs = (partial(function, dimension_numbers=numbers) for function in (dot_general, jax.lax.dot_general))
    assert max(errors_of(rng, ours, theirs, [powers(rng, left), powers(rng, right)])) < EXACT[jax_device]


def test_dot_general_honours_or_refuses_each_argument():
    assert list(inspect.signature(dot_general).parameters) == list(inspect.signature(jax.lax.dot_general).parameters)
    x, numbers = jnp.ones((4, 4), BFLOAT16), (((1,), (0,)), ((), ()))
    assert dot_general(x, x, numbers).dtype == BFLOAT16
    assert dot_general(x, x.astype(np.float32), numbers).dtype == np.float32
    assert dot_general(x, x, numbers, "default", np.float32).dtype == np.float32
    with pytest.raises(ValueError, match="precision is 'highest'"):
        dot_general(x, x, numbers, "highest")
    with pytest.raises(TypeError, match="rhs must be floats"):
        dot_general(x, x.astype(np.int32), numbers)
    with pytest.raises(TypeError, match="contracting dimensions"):
        dot_general(x, x[:3], numbers)
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        split = jax.device_put(np.ones((4, 4), np.float32), jax.P("i"))
        result = dot_general(split, split, (((0,), (0,)), ((), ())), out_sharding=jax.P(None, "i"))
    assert result.sharding.spec == jax.P(None, "i") and np.allclose(result, 4)


def test_a_flax_mlp_trains_as_it_does_in_bfloat16(jax_device, rng):
    nn = pytest.importorskip("flax.linen")
    x = rng.standard_normal((2048, 32), np.float32)
    y = np.tanh(x @ rng.standard_normal((32, 8)) / 3) + 0.5 * rng.standard_normal((2048, 8))

    def train(product):
        dense = partial(nn.Dense, dtype=jnp.bfloat16, dot_general=product)
        model = nn.Sequential([dense(64), nn.gelu, dense(64), nn.gelu, dense(8)])

        def loss(parameters, x, y):
            return ((model.apply(parameters, x) - y) ** 2).mean()

        def step(parameters, batch):
            gradients = jax.grad(loss)(parameters, *batch)
            return jax.tree.map(lambda value, slope: value - 0.5 * slope, parameters, gradients), None

        start = model.init(jax.random.key(0), x[:1])
        batches = [np.tile(each.reshape(16, 128, -1), (12, 1, 1)).astype(np.float32) for each in (x, y)]
        return float(loss(start, x, y)), float(loss(jax.lax.scan(step, start, batches)[0], x, y))

    (before, in_bfloat16), (_, in_fp8) = train(jax.lax.dot_general), train(dot_general)
    assert in_bfloat16 < 0.45 * before
    assert in_fp8 == pytest.approx(in_bfloat16, rel=0.01)
