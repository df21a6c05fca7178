"""The mixture-of-experts layer."""

import math
import re

import numpy as np
import pytest
from support.dlpack import allocation_of
from support.experts import EXACT, SCALE_KINDS, by_linear, in_float64, random_layer
from support.layouts import GUARD_BYTE, LAYOUTS, guarded, interior
from support.products import BFLOAT16, E4M3, E5M2, assert_equal, map_arrays, wide

import fp8mm
from fp8mm import Quantized, moe

FLOATS = [BFLOAT16, np.float16, np.float32]
ROWS_AND_BLOCKS = [("row", "row"), ("square", "square")]
ACTIVATIONS = {
    None: lambda y: y,
    "silu": lambda y: y / (1 + np.exp(-y)),
    "gelu": lambda y: y * (1 + np.vectorize(math.erf)(y / 2**0.5)) / 2,
}


def check(run, layer, **options):
    expected = by_linear(**layer, **options)
    assert_equal(run(moe, **layer, **options, **EXACT), expected, expected.dtype)


@pytest.mark.parametrize(
    "kinds", [*zip(SCALE_KINDS, SCALE_KINDS, strict=True), ("row", "square"), ("run", "row")], ids=str
)
@pytest.mark.parametrize("dtype", FLOATS)
def test_each_expert_is_two_calls_of_linear(run, rng, kinds, dtype):
    check(run, random_layer(rng, width=272, inner=192, kinds=kinds, dtype=dtype))


@pytest.mark.parametrize("kinds", ROWS_AND_BLOCKS, ids=str)
@pytest.mark.parametrize("accumulation", ["accurate", "fast"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_result_is_near_that_of_unquantized_tokens(run, rng, kinds, accumulation, activation):
    layer = random_layer(rng, (70,), width=512, inner=256, kinds=kinds)
    options = {} if activation == "silu" else {"activation": activation}
    result, expected = (
        run(moe, **layer, **options, accumulation=accumulation),
        in_float64(**layer, activate=ACTIVATIONS[activation]),
    )
    # Three roundings to e4m3 cost about 2.7% each.
    assert (np.linalg.norm(wide(result) - expected, axis=1) < 0.09 * np.linalg.norm(expected, axis=1)).all()


# The routing changes its method after 256 slots, and a block scatters 32 of them at most.
@pytest.mark.parametrize("kinds", ROWS_AND_BLOCKS, ids=str)
@pytest.mark.parametrize(
    ("tokens", "top", "experts"),
    [
        *[(0, 2, 4), (5, 0, 4), (1, 1, 1), (1, 8, 128), (32, 8, 33), (257, 1, 7), (3, 33, 5), (2, 300, 64)],
        *[(20, 6, 1024), (400, 5, 1024), (12000, 3, 31)],
    ],
)
def test_any_number_of_tokens_slots_and_experts(run, rng, tokens, top, experts, kinds):
    layer = random_layer(rng, (tokens,), top, experts, width=16, inner=8, kinds=kinds)
    layer["expert_ids"].flat[:1] = experts - 1
    check(run, layer, residual=layer["x"])


@pytest.mark.parametrize("kinds", ROWS_AND_BLOCKS, ids=str)
@pytest.mark.parametrize("dtype", [BFLOAT16, np.float32])
@pytest.mark.parametrize(("width", "inner"), [(1, 1), (13, 5), (131, 70), (8192 + 137, 8), (16, 0), (0, 8)])
def test_any_widths(run, rng, width, inner, dtype, kinds):
    layer = random_layer(rng, (3,), width=width, inner=inner, kinds=kinds, dtype=dtype)
    check(run, layer, residual=layer["x"])


@pytest.mark.parametrize("tokens", [(), (2, 3), (2, 0, 3)], ids=str)
def test_tokens_may_have_any_axes(run, rng, tokens):
    check(run, random_layer(rng, tokens))


@pytest.mark.parametrize("tokens", [7, 700])
@pytest.mark.parametrize("expert", [0, 3])
def test_one_expert_may_take_every_slot_and_the_others_are_not_used(run, rng, tokens, expert):
    layer = random_layer(rng, (tokens,), top=3)
    layer["expert_ids"][...] = expert
    for array in *layer["gate_up"], *layer["down"]:
        array[np.arange(4) != expert] = np.nan
    assert np.isfinite(wide(by_linear(**layer))).all()
    check(run, layer)


@pytest.mark.parametrize("tokens", [12, 300])
@pytest.mark.parametrize("share", [0.5, 1])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_an_id_out_of_range_adds_nothing_whatever_its_weight(run, rng, tokens, share, dtype):
    layer = random_layer(rng, (tokens,), top=3)
    limits = np.iinfo(dtype)
    strays = [-1, 4, 1024, limits.min, limits.max, *[2**32 + 1, 1 - 2**32] * (dtype == np.int64)]
    is_stray = rng.random((tokens, 3)) < share
    layer["expert_ids"] = np.where(is_stray, rng.choice(strays, (tokens, 3)), layer["expert_ids"]).astype(dtype)
    layer["expert_weights"][is_stray] = np.nan
    assert np.isfinite(wide(by_linear(**layer))).all()
    check(run, layer)


def test_slots_are_added_in_their_order(run, rng):
    layer = random_layer(rng, (2,), top=3, dtype=np.float32)
    layer["expert_ids"][...] = [[3, 3, 0], [3, 0, 3]]
    layer["expert_weights"][...] = [[2**40, -(2**40), 1], [2**40, 1, -(2**40)]]
    kept, absorbed = run(moe, **layer)
    assert kept.all() and not absorbed.any()


def test_a_token_that_is_not_finite_spoils_only_its_own_result(run, rng):
    layer = random_layer(rng)
    layer["x"][[2, 5], 7] = np.nan, np.inf
    assert np.isnan(wide(by_linear(**layer))).any(1).nonzero()[0].tolist() == [2, 5]
    check(run, layer)


@pytest.mark.parametrize("kinds", ROWS_AND_BLOCKS, ids=str)
@pytest.mark.parametrize("tokens", [3, 1500])
def test_the_bits_repeat(run, rng, tokens, kinds):
    layer = random_layer(rng, (tokens,), top=4, experts=6, width=1024, inner=128, kinds=kinds)
    assert len({run(moe, **layer).tobytes() for _ in range(3)}) == 1


@pytest.mark.parametrize("out_dtype", FLOATS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_type_of_result_weight_and_residual(run, rng, dtype, out_dtype):
    layer = random_layer(rng, dtype=np.float16)
    layer["expert_weights"] = layer["expert_weights"].astype(dtype)
    check(run, layer, residual=rng.standard_normal((9, 48)).astype(dtype), out_dtype=out_dtype)


@pytest.mark.parametrize("out_dtype", [np.float32, np.float16])
@pytest.mark.parametrize("is_weighted_down", [False, True])
def test_inner_values_may_pass_the_range_of_float16_tokens(run, rng, out_dtype, is_weighted_down):
    layer = random_layer(rng, width=256, inner=128, dtype=np.float16)
    layer["x"] *= 1000
    (layer["expert_weights"] if is_weighted_down else layer["down"].scale)[...] /= 1000
    result, expected = run(moe, **layer, out_dtype=out_dtype), in_float64(**layer, activate=lambda y: y.clip(0))
    assert np.linalg.norm(wide(result) - expected) < 0.09 * np.linalg.norm(expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_float64_on_the_host_is_read_as_float32(rng, device):
    layer = random_layer(rng, dtype=np.float32)
    widened = {name: wide(layer[name]) for name in ("x", "expert_weights")}
    assert_equal(moe(**layer | widened, **EXACT, device=device), by_linear(**layer))


def test_a_pair_s_shapes_tell_its_kind_of_scale(run, rng):
    for kind, shapes in {"row": [(4, -1)], "expert": [(4,), (4, 1)], "square": [], "run": []}.items():
        layer = random_layer(rng, width=256, inner=256, kinds=(kind, kind))
        expected = by_linear(**layer)
        for shape in None, *shapes:
            pairs = {name: (layer[name].data, layer[name].scale.reshape(shape)) for name in ("gate_up", "down")}
            assert_equal(run(moe, **layer | pairs, **EXACT), expected, BFLOAT16)


def test_a_pair_whose_blocks_may_start_anew_after_the_gate_is_refused(run, rng):
    layer = random_layer(rng, width=256, inner=224, kinds=("square", "square"))
    check(run, layer)
    with pytest.raises(ValueError, match=r"gate_up.scale has shape \(4, 4, 2\), which has two meanings.* anew at 224"):
        run(moe, **layer | {"gate_up": tuple(layer["gate_up"])})


def test_one_scale_for_all_experts_and_e5m2_codes(run, rng):
    layer = random_layer(rng)
    codes = layer["down"].data.astype(np.float32).astype(E5M2)
    expected = by_linear(**layer | {"down": Quantized(codes, np.full((4, 1, 1), 0.25, np.float32))})
    for down in (codes, 0.25), Quantized(codes.view(np.uint8), np.full((1, 1, 1), 0.25, BFLOAT16), format="e5m2"):
        assert_equal(run(moe, **layer | {"down": down}, **EXACT), expected, BFLOAT16)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tokens", [(10,), (2, 5)], ids=str)
def test_any_layout(run, rng, layout, tokens):
    layer = random_layer(rng, tokens, top=3)
    layer |= {"residual": layer["x"][..., ::-1].copy(), "expert_ids": layer["expert_ids"].astype(np.int64)}
    moved = {
        name: map_arrays(layout, each) if isinstance(each, Quantized) else layout(each) for name, each in layer.items()
    }
    out = layout(np.zeros_like(layer["x"]))
    assert run(moe, **moved, out=out, **EXACT) is out
    assert_equal(out, by_linear(**layer), BFLOAT16)


@pytest.mark.parametrize("tokens", [(9,), (3, 3)], ids=str)
def test_nothing_is_written_around_out(run, rng, tokens):
    layer = random_layer(rng, tokens, width=45)
    out = interior(np.zeros_like(layer["x"]))
    run(moe, **layer, out=out, **EXACT)
    assert_equal(out, by_linear(**layer), BFLOAT16)
    out[...] = guarded(out.shape, out.dtype)
    assert (allocation_of(out) == GUARD_BYTE).all()


def test_out_may_be_x_and_the_residual(run, rng):
    layer = random_layer(rng)
    expected = by_linear(**layer, residual=layer["x"])
    assert_equal(run(moe, **layer, residual=layer["x"], out=layer["x"], **EXACT), expected, BFLOAT16)


def test_the_reference_follows_the_tensor_cores_in_the_default_mode(rng):
    layer = random_layer(rng, width=272, inner=192, dtype=np.float32)
    assert_equal(fp8mm.reference.moe(**layer, activation="relu"), by_linear(**layer))


def codes(*shape, dtype=E4M3):
    return np.zeros(shape, dtype)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


SHARED = ones(10, 48, dtype=BFLOAT16)
REFUSALS = [
    ({"x": ones(9, 48, dtype=np.int32)}, TypeError, "x has dtype int32"),
    ({"x": Quantized(codes(9, 48), 1.0)}, TypeError, "x is a Quantized"),
    ({"x": ones()}, ValueError, "x has shape (); it must be [..., H]"),
    ({"gate_up": ones(4, 64, 48)}, TypeError, "it must be a Quantized, or a pair"),
    ({"gate_up": (ones(4, 64, 48), 1.0)}, TypeError, "gate_up has dtype float32"),
    ({"gate_up": (codes(4, 64, 48, dtype=np.uint8), 1.0)}, TypeError, "fp8mm.Quantized(*gate_up, format="),
    ({"gate_up": (codes(4, 64, 48), None)}, TypeError, "gate_up.scale is None"),
    ({"gate_up": (codes(4, 48, 64), 1.0)}, ValueError, "Swap its last two axes"),
    ({"gate_up": (codes(4, 63, 48), 1.0)}, ValueError, "it must be [E, 2I, 48]"),
    ({"gate_up": (codes(64, 48), 1.0)}, ValueError, "it must be [E, 2I, 48]"),
    ({"gate_up": (codes(0, 64, 48), 1.0)}, ValueError, "from 1 to 1024 experts"),
    ({"gate_up": (codes(1025, 2, 48), 1.0)}, ValueError, "from 1 to 1024 experts"),
    ({"gate_up": (codes(4, 64, 48), ones(4, 2))}, ValueError, "(4,) for each expert"),
    ({"gate_up": Quantized(codes(4, 64, 48), ones(4, 1, 48))}, ValueError, "gate_up was quantized along the wrong"),
    ({"down": Quantized(codes(4, 48, 32), ones(4, 1, 32), block=(128, 1))}, ValueError, "along the wrong axis"),
    ({"down": Quantized(codes(4, 48, 32, dtype=E5M2), ones(4, 1, 1), block=(128, 128))}, TypeError, "down is e5m2"),
    ({"down": (codes(4, 32, 48), 1.0)}, ValueError, "[E, H, I], which is (4, 48, 32)"),
    ({"expert_ids": ones(9, 2)}, TypeError, "expert_ids has dtype float32"),
    ({"expert_ids": ones(9, dtype=np.int32)}, ValueError, "it must be [9, top]"),
    ({"expert_ids": ones(8, 2, dtype=np.int32)}, ValueError, "it must be [9, top]"),
    ({"expert_weights": ones(9, 3)}, ValueError, "the shape of expert_ids, (9, 2)"),
    ({"expert_weights": None}, TypeError, "expert_weights is None"),
    ({"residual": ones(48)}, ValueError, "the shape of x, (9, 48)"),
    ({"activation": "swiglu"}, ValueError, "activation is 'swiglu'"),
    ({"out_dtype": "e4m3"}, TypeError, "out_dtype is 'e4m3'"),
    ({"out": codes(9, 48)}, TypeError, "out has dtype float8_e4m3fn"),
    ({"out": ones(9, 48), "out_dtype": "float16"}, TypeError, "Leave out_dtype out"),
    ({"out": ones(9, 47)}, ValueError, "the shape of x, (9, 48)"),
    ({"x": SHARED[:9], "out": SHARED[1:]}, ValueError, "out overlaps x"),
]


@pytest.mark.parametrize(("changes", "error", "words"), REFUSALS, ids=[words for *_, words in REFUSALS])
def test_refusals(run, rng, changes, error, words):
    with pytest.raises(error, match=re.escape(words)):
        run(moe, **random_layer(rng) | changes)
