"""Every gradient of fp8mm.torch's functions, against float64.

Operands are signed powers of two, which any scale along any axis quantizes exactly. Rows and columns differ in
magnitude, and each row and column of a gradient is held to the bound by itself, so one wrong scale shows.
"""

import itertools
from functools import partial

import pytest
from support.gradients import EXACT, assert_near, by_experts, exactly_quantized, leaves, powers, routes
from support.torch_operands import device_fixture, torch  # noqa: F401

from fp8mm.torch import Experts, dequantize, grouped_matmul, linear, matmul, moe, quantize

E4M3 = torch.float8_e4m3fn
BLOCKS = [None, (128, 128), (1, 128)]
ENDS = [7, 7, 30, 41]  # One group is empty, and the axis goes on to 45.
NOISY = 0.12  # This allows for a gradient that was rounded to FP8. A wrong scale is off by a factor of two or more.


def check(ours, theirs, inputs, bound=EXACT, wrap=lambda function: function):
    """Both functions take `inputs`, the second in float64."""
    inputs, doubles = leaves(inputs), leaves([each.double() for each in inputs])
    result, expected = wrap(ours)(*inputs), theirs(*doubles)
    slope = powers(result.device, *result.shape)
    gradients = torch.autograd.grad(result, inputs, slope.to(result.dtype))
    references = torch.autograd.grad(expected, doubles, slope.double())
    for gradient, reference, operand in zip(gradients, references, inputs, strict=True):
        assert (gradient.shape, gradient.dtype) == (operand.shape, operand.dtype)
        assert_near(gradient, reference, bound)


def compiled(device):
    return torch.compile(fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager")


def by_groups(a, b, bias=None, ends=ENDS):
    parts = [slice(*pair) for pair in itertools.pairwise([0, *ends])]
    bias = torch.zeros((), device=a.device).expand(len(ENDS), b.shape[-1]) if bias is None else bias
    if b.dim() == 3:
        return torch.cat([*(a[rows] @ b[g] + bias[g] for g, rows in enumerate(parts)), 0 * a[ends[-1] :] @ b[0]])
    if a.dim() == 2:
        return torch.stack([a[:, part] @ b[part] + bias[g] for g, part in enumerate(parts)])
    bias = bias.expand(len(ENDS), -1)[0]
    return torch.cat(
        [*(a[g] @ b[:, part] + bias[part] for g, part in enumerate(parts)), 0 * a[0] @ b[:, ends[-1] :]], 1
    )


GROUPED = {
    "M": ((45, 20), (4, 20, 34), (4, 34)),
    "K": ((20, 45), (45, 34), (4, 34)),
    "N": ((4, 20, 34), (34, 45), (45,)),
}


@pytest.mark.parametrize("a", [(24,), (9, 24), (2, 1, 9, 24)], ids=str)
@pytest.mark.parametrize("b", [(24,), (24, 10), (3, 24, 10), (2, 1, 24, 10)], ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_matmul_for_vectors_and_batches(device, a, b, is_transposed):
    a, b = powers(device, *a), powers(device, *b)
    b = b.mT.contiguous().mT if is_transposed and b.dim() > 1 else b
    check(matmul, torch.matmul, [a, b])
    check(lambda a: matmul(a, b), lambda a: a @ b.double(), [a])
    check(lambda b: matmul(a, b), lambda b: a.double() @ b, [b])


@pytest.mark.parametrize("shapes", [((24, 10), (10,)), ((24, 10), (1, 10)), ((3, 24, 10), (3, 10))], ids=str)
def test_the_bias_and_the_residual_of_matmul(device, shapes):
    inputs = [powers(device, *shape) for shape in ((2, 3, 9, 24), *shapes, (2, 3, 9, 10))]
    check(
        lambda a, b, bias, residual: matmul(a, b, bias=bias, residual=residual),
        lambda a, b, bias, residual: a @ b + bias.unsqueeze(-2) + residual,
        inputs,
    )


@pytest.mark.parametrize("fp8_backward", [False, True])
@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize("sizes", [(200, 300), (200, 40)], ids=str)
def test_an_fp8_operand_on_either_side_is_frozen(device, sizes, block, fp8_backward):
    weight, dense = exactly_quantized(powers(device, *sizes), block)
    x, options = powers(device, 9, sizes[1]), {"fp8_backward": fp8_backward}
    check(lambda x: matmul(x, weight.T, **options), lambda x: x @ dense.T, [x])
    check(lambda x: matmul(x, weight.data.T, None, weight.scale.T, **options), lambda x: x @ dense.T, [x])
    if block != (128, 128):
        check(lambda x: matmul(weight, x.T, **options), lambda x: dense @ x.T, [x])
        check(lambda x: linear(weight, x, **options), lambda x: dense @ x.T, [x])
        check(lambda x: matmul(weight[0], x.T, **options), lambda x: dense[0] @ x.T, [x])
    if block is None:
        check(lambda x: matmul(x, weight[0], **options), lambda x: x @ dense[0], [x])


def test_a_trained_weight_under_every_option_of_linear(device):
    def theirs(x, weight, bias, norm):
        gate, up = (torch.nn.functional.rms_norm(x, (64,), norm, 0) @ weight.T + bias).chunk(2, -1)
        return torch.nn.functional.silu(gate) * up

    def ours(x, weight, bias, norm):
        return linear(x, weight, None, bias, rms_weight=norm, rms_eps=0, activation="silu", gated=True)

    x = powers(device, 2, 40, 64).sign() * powers(device, 2, 40, 1)
    check(ours, theirs, [x, powers(device, 96, 64) / 8, powers(device, 96), powers(device, 64)], 2 * NOISY)
    for options in {"amax_limit": 1e4}, {"input_scale": 1.0}:
        check(lambda x, w, o=options: linear(x, w, **o), lambda x, w: x @ w.T, [x, powers(device, 96, 64)])


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("axis", GROUPED)
def test_groups_along_each_axis(device, axis, is_compiled):
    offsets, wrap = torch.tensor(ENDS, device=device), compiled(device) if is_compiled else lambda function: function
    inputs = [powers(device, *shape) for shape in GROUPED[axis]]
    check(lambda a, b, bias: grouped_matmul(a, b, offsets=offsets, bias=bias), by_groups, inputs, wrap=wrap)


@pytest.mark.parametrize("axis", GROUPED)
def test_groups_with_one_fp8_operand(device, axis):
    offsets, (a, b) = torch.tensor(ENDS, device=device), (powers(device, *shape) for shape in GROUPED[axis][:2])
    check(lambda a: grouped_matmul(a, quantize(b, axis=-2), offsets=offsets), lambda a: by_groups(a, b.double()), [a])
    check(lambda b: grouped_matmul(quantize(a), b, offsets=offsets), lambda b: by_groups(a.double(), b), [b])


@pytest.mark.parametrize(
    ("side", "shape", "meaning"),
    [
        ("a", (4, 4), (4, 4, 1)),
        ("a", (4, 1), (1, 4, 1)),
        ("a", (4, 1, 1), (4, 1, 1)),
        ("a", (1, 4, 1), (1, 4, 1)),
        ("b", (4, 4), (4, 1, 4)),
        ("b", (4,), (1, 1, 4)),
        ("b", (4, 1), (4, 1, 1)),
        ("b", (4, 1, 1), (4, 1, 1)),
    ],
    ids=str,
)
def test_groups_along_k_under_every_form_of_scale(device, side, shape, meaning):
    """There are as many groups as rows and columns, so a scale that is read along the wrong axis still fits."""
    offsets, a, b = torch.tensor(ENDS, device=device), powers(device, 4, 45), powers(device, 45, 4)
    scale = (2.0 ** (torch.arange(torch.Size(shape).numel(), device=device) % 3)).reshape(shape)

    def ours(x):
        operands = (a.to(E4M3), x, scale, None) if side == "a" else (x, b.to(E4M3), None, scale)
        return grouped_matmul(*operands, offsets, out_dtype=torch.float32)

    def theirs(x):
        return by_groups(*((a.double(), x) if side == "a" else (x, b.double()))) * scale.reshape(meaning)

    check(ours, theirs, [b if side == "a" else a])


@pytest.mark.parametrize("fp8_backward", [False, True])
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_frozen_groups(device, block, fp8_backward):
    offsets, (weight, dense) = torch.tensor(ENDS, device=device), exactly_quantized(powers(device, 4, 150, 135), block)
    check(
        lambda a: grouped_matmul(a, weight.mT, offsets=offsets, fp8_backward=fp8_backward),
        lambda a: by_groups(a, dense.mT),
        [powers(device, 45, 135)],
    )


def test_more_groups_than_pytorch_takes_at_once(device):
    weight, dense = exactly_quantized(powers(device, 1030, 8, 16), None)
    offsets = torch.arange(1, 1031, device=device)
    check(
        lambda a: grouped_matmul(a, weight.mT, offsets=offsets),
        lambda a: (dense @ a[..., None])[..., 0],
        [powers(device, 1030, 16)],
    )


def test_rows_past_the_last_offset_reach_no_gradient(device):
    inputs = leaves([powers(device, *shape) for shape in GROUPED["M"]])
    slope, offsets = powers(device, 45, 34), torch.tensor(ENDS, device=device)
    inputs[0].data[ENDS[-1] :], slope[ENDS[-1] :] = torch.nan, torch.nan
    for is_trained in True, False:
        wanted = inputs if inputs[1].requires_grad_(is_trained).requires_grad else inputs[::2]
        result = grouped_matmul(*inputs[:2], offsets=offsets, bias=inputs[2], activation="silu")
        assert all(each.isfinite().all() for each in torch.autograd.grad(result, wanted, slope))


def experts(device, block=None):
    return [exactly_quantized(powers(device, 5, *shape) / 16, block) for shape in ((2 * 136, 144), (144, 136))]


@pytest.mark.parametrize("way", ["eager", "compiled", "fp8_backward"])
@pytest.mark.parametrize("block", BLOCKS[:2], ids=str)
def test_moe(device, block, way):
    (gate_up, dense_up), (down, dense_down) = experts(device, block)
    ids, shares = routes(device, (2, 20), 3, 5)
    options = {"fp8_backward": True} if way == "fp8_backward" else {}
    check(
        lambda x, residual: moe(x, gate_up, down, ids, shares, residual=residual, **options),
        lambda x, residual: by_experts(x, dense_up, dense_down, ids, shares) + residual,
        [powers(device, 2, 20, 144), powers(device, 2, 20, 144)],
        NOISY if options else 0.015 if device == "cuda" else EXACT,
        compiled(device) if way == "compiled" else lambda function: function,
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_weights_of_slots_in_moe(device, dtype):
    (gate_up, dense_up), (down, dense_down) = experts(device)
    (ids, shares), x = routes(device, (40,), 8, 5), powers(device, 40, 144)
    check(
        lambda x, shares: moe(x, gate_up, tuple(down), ids, shares),
        lambda x, shares: by_experts(x, dense_up, dense_down, ids, shares),
        [x.to(dtype), shares],
        0.03 if device == "cuda" or dtype == torch.bfloat16 else EXACT,
    )


def test_moe_gives_the_same_result_with_a_gradient_and_keeps_nothing_for_each_slot(device):
    (gate_up, _), (down, _) = experts(device)
    (ids, shares), x = routes(device, (40,), 3, 5), torch.randn(40, 144, device=device)
    expected = moe(x, gate_up, down, ids, shares)
    result = moe(x.requires_grad_(), gate_up, down, ids, shares)
    assert torch.equal(result, expected)
    given = {each.data_ptr() for each in (x, *gate_up, *down, ids, shares)}
    assert {each.data_ptr() for each in result.grad_fn.saved_tensors} == given


@pytest.mark.parametrize("is_compiled", [False, True])
def test_moe_trains_floating_weights(device, is_compiled):
    ids, shares = routes(device, (400,), 3, 4)
    ids[ids == 2] = 0
    weights = [dequantize(each).float()[:4] for each, _ in experts(device)]
    check(
        lambda x, gate_up, down: moe(x, gate_up, down, ids, shares),
        lambda x, gate_up, down: by_experts(x, gate_up, down, ids, shares),
        [powers(device, 400, 144), *weights],
        2 * NOISY,
        compiled(device) if is_compiled else lambda function: function,
    )


def rounded(x, axis):
    """Rounds float64 to e4m3, with a scale for each run along this axis."""
    scale = x.abs().amax(axis, keepdim=True).clamp(min=1e-30) / 448
    return (x / scale).to(E4M3).double() * scale


class RoundedLinear(torch.autograd.Function):
    """This is the table of docs/training.md in float64. Unless the weight is trained, it is FP8 already."""

    @staticmethod
    def forward(ctx, x, weight, fp8_backward):
        ctx.save_for_backward(x, weight)
        ctx.fp8_backward = fp8_backward
        return rounded(x, 1) @ rounded(weight, 1).T

    @staticmethod
    def backward(ctx, slope):
        x, weight = ctx.saved_tensors
        if ctx.needs_input_grad[1]:
            return rounded(slope, 1) @ rounded(weight, 0), rounded(slope, 0).T @ rounded(x, 0), None
        scale = weight.abs().amax(1)
        return (rounded(slope * scale, 1) / scale if ctx.fp8_backward else slope) @ weight, None, None


def by_rounded_experts(x, ids, shares, *stacks, fp8_backward=False):
    """Each stack is a weight, and then any two factors of an update."""

    def times(rows, expert, weight, *factors):
        result = RoundedLinear.apply(rows, weight[expert], fp8_backward)
        return result + times(times(rows, expert, factors[1]), expert, factors[0]) if factors else result

    total = torch.zeros_like(x)
    for expert in range(len(stacks[0][0])):
        tokens, slots = (ids == expert).nonzero().T
        gate, up = times(x[tokens], expert, *stacks[0]).chunk(2, -1)
        terms = times(torch.nn.functional.silu(gate) * up, expert, *stacks[1])
        total = total.index_add(0, tokens, terms * shares[tokens, slots, None])
    return total


@pytest.mark.parametrize("way", ["trained", "fp8_backward", "adapted"])
def test_experts_round_each_operand_as_the_manual_says(way):
    """The reference rounds too, so the bound need not allow for FP8's noise, and a scale that is a little off shows.

    A GPU's shorter sums would round some values to their neighbours. It runs the same rules, over exact products above.
    """
    torch.manual_seed(0)
    x, shares = (powers("cpu", 200, size) * torch.rand(200, size).add(1) for size in (144, 2))
    ids, bound = routes("cpu", (200,), 2, 5)[0], 0.02
    (gate_up, dense_up), (down, dense_down) = experts("cpu")
    if way == "trained":
        inputs = [x, *(each.float() * torch.rand(each.shape).add(1) for each in (dense_up, dense_down))]
        ours = partial(moe, expert_ids=ids, expert_weights=shares)
        return check(ours, lambda x, *both: by_rounded_experts(x, ids, shares, *zip(both)), inputs, bound)
    if way == "fp8_backward":
        return check(
            lambda x: moe(x, gate_up, down, ids, shares, fp8_backward=True),
            lambda x: by_rounded_experts(x, ids, shares, [dense_up], [dense_down], fp8_backward=True),
            [x],
            bound,
        )
    module = Experts(5, 144, 136)
    module.gate_up_proj, module.down_proj = dequantize(gate_up), dequantize(down)
    factors = [torch.randn(5, *shape) / 24 for shape in ((272, 16), (16, 144), (144, 16), (16, 136))]
    return check(
        lambda x, *factors: module(x, ids, shares, {"gate_up_proj": [factors[:2]], "down_proj": [factors[2:]]}),
        lambda x, *factors: by_rounded_experts(x, ids, shares, [dense_up, *factors[:2]], [dense_down, *factors[2:]]),
        [x, *factors],
        bound,
    )


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_frozen_experts_have_second_derivatives(device, block):
    (gate_up, dense_up), (down, dense_down) = experts(device, block)
    ids, shares = routes(device, (20,), 3, 5)

    def slope_of(function, *weights):
        return lambda x: torch.autograd.grad(function(x, *weights, ids, shares).sum(), x, create_graph=True)[0]

    inputs = [powers(device, 20, 144)]
    check(slope_of(moe, gate_up, down), slope_of(by_experts, dense_up, dense_down), inputs, 0.03)


def test_moe_refuses_the_same_for_floating_weights(device):
    gate_up, down = (dense.float() for _, dense in experts(device))
    (ids, shares), x = routes(device, (4,), 2, 5), powers(device, 4, 144)
    given = {"x": x, "gate_up": gate_up, "down": down, "expert_ids": ids, "expert_weights": shares}
    for change, error, message in (
        ({"down": down[:, :8]}, ValueError, r"must be \[E, 2I, H\] and \[E, H, I\]"),
        ({"gate_up": gate_up[:, 1:]}, ValueError, r"must be \[E, 2I, H\] and \[E, H, I\]"),
        ({"residual": x.expand(3, 4, 144)}, ValueError, "it must have the shape of x"),
        ({"expert_ids": ids.to(torch.int8)}, TypeError, "it must be int32 or int64"),
        ({"expert_weights": ids}, TypeError, "expert_weights has dtype torch.int64"),
        ({"x": x.to(E4M3)}, TypeError, "x has dtype torch.float8_e4m3fn"),
        ({"x": x[:, 1:]}, ValueError, r"where x, of shape \(4, 143\), is"),
        ({"out_dtype": "e4m3"}, TypeError, "it must be bfloat16, float16 or float32"),
    ):
        with pytest.raises(error, match=message):
            moe(**given | change)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_copying_the_halves_of_a_large_gate_changes_nothing(device, dtype, monkeypatch):
    weights, (ids, shares) = [dense.to(dtype) for _, dense in experts(device)], routes(device, (40,), 3, 5)
    inputs, results = leaves([powers(device, 40, 144).to(dtype), *weights]), []
    for least in 1, 2**40:
        monkeypatch.setattr("fp8mm.torch._ops.gradients._LEAST_COPIED", least)
        results.append((y := moe(*inputs, ids, shares), *torch.autograd.grad(y.sum(), inputs)))
    for result, expected in zip(*results, strict=True):
        assert_near(result.ravel(), expected.ravel(), EXACT)


def test_float16_tokens_may_have_inner_values_and_unweighted_results_beyond_its_range(device):
    gate_up, down = powers(device, 2, 64, 32) * 64, powers(device, 2, 32, 32)
    (ids, shares), x = routes(device, (40,), 2, 2), powers(device, 40, 32) * 64
    result, expected = moe(x.half(), gate_up, down, ids, shares / 2**14), by_experts(x, gate_up, down, ids, shares)
    assert result.dtype == torch.float16 and expected.abs().max() > 2**20
    assert_near(result.ravel(), expected.ravel() / 2**14, NOISY)


@pytest.mark.parametrize("is_trained", [False, True])
def test_moe_takes_no_tokens(device, is_trained):
    weights = [dense.float().requires_grad_() if is_trained else each for each, dense in experts(device)]
    x = torch.zeros(0, 144, device=device, requires_grad=True)
    moe(x, *weights, *routes(device, (0,), 2, 5)).sum().backward()
    assert x.grad.shape == x.shape and not any(each.grad.any() for each in weights if is_trained)


def captured(step):
    """Returns a function that replays the step, and returns its results. Capturing fails if anything waits."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    torch.cuda.synchronize()

    def replay():
        graph.replay()
        return results

    return replay


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("way", ["frozen", "fp8_backward", "trained", "adapted"])
def test_a_graph_replays_both_passes_of_moe_under_new_routing(way, dtype):
    weights = [dense.to(dtype).requires_grad_() if way == "trained" else each for each, dense in experts("cuda")]
    (ids, shares), x = routes("cuda", (60,), 3, 5), torch.randn(60, 144, device="cuda", dtype=dtype)
    wanted = [x.requires_grad_(), shares.requires_grad_(), *weights[: 2 * (way == "trained")]]

    run = partial(moe, x, *weights, ids, shares, fp8_backward=way == "fp8_backward")
    if way == "adapted":
        module, factors = (
            Experts(5, 144, 136, True, "cuda", dtype),
            leaves(powers("cuda", 5, *s) for s in ((144, 4), (4, 136))),
        )
        module.gate_up_proj, module.down_proj = map(dequantize, weights)
        run = partial(module, x, ids, shares, {"down_proj": [factors]})
        wanted += [*module.requires_grad_().parameters(), *factors]

    def step():
        result = run()
        return torch.autograd.grad(result.square().sum(), wanted)

    replay = captured(step)
    for count in 5, 1, 9:
        ids.copy_(routes("cuda", (60,), 3, count)[0])
        assert all(map(torch.equal, replay(), step()))


@pytest.mark.gpu
@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize("axis", GROUPED)
def test_a_graph_follows_new_offsets_along_each_axis(axis, is_fp8):
    """Groups grow past whole tiles, shrink and empty, so whatever an earlier replay left behind would show."""
    shapes = [[700 if size == 45 else size for size in shape] for shape in GROUPED[axis]]
    (a, b, bias), offsets = leaves([powers("cuda", *shape) for shape in shapes]), torch.tensor(ENDS, device="cuda")
    slope = powers("cuda", *by_groups(a.detach(), b.detach()).shape)
    operands = (quantize(a.detach()), quantize(b.detach(), axis=-2)) if is_fp8 else (a, b)

    def passes(result, inputs):
        return result.detach(), *torch.autograd.grad(result, inputs[2 * is_fp8 :], slope.to(result.dtype))

    options = {"offsets": offsets, "bias": bias, "out_dtype": torch.float32}
    replay = captured(lambda: passes(grouped_matmul(*operands, **options), (a, b, bias)))
    for ends in [129, 130, 400, 700], [0, 0, 0, 700], [5, 261, 261, 290], [0, 0, 0, 0], [128, 256, 512, 699], ENDS:
        offsets.copy_(torch.tensor(ends))
        doubles = leaves([each.double() for each in (a, b, bias)])
        for result, expected in zip(replay(), passes(by_groups(*doubles, ends), doubles), strict=True):
            assert_near(result, expected, EXACT)
