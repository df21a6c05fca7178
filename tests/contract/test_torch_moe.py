"""The mixture-of-experts layer in PyTorch: eager, compiled, and in a CUDA graph."""

import numpy as np
import pytest
from support.experts import EXACT, by_linear, random_layer
from support.frameworks import Torch
from support.products import BFLOAT16, assert_equal, map_arrays
from support.torch_operands import device_fixture, torch  # noqa: F401

import fp8mm
from fp8mm.torch import Experts, moe, quantize


def as_tensors(layer, device):
    move = Torch(torch, device).move
    return {
        name: map_arrays(move, each) if isinstance(each, fp8mm.Quantized) else move(each)
        for name, each in layer.items()
    }


def check(result, layer):
    assert_equal(Torch(torch, result.device.type).fetch(result), by_linear(**layer), BFLOAT16)


@pytest.mark.parametrize("form", [lambda weight: weight, tuple], ids=["Quantized", "pair"])
def test_one_compilation_serves_any_tokens_and_routing(device, rng, form):
    compiled = torch.compile(moe, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager")
    for tokens in 5, 150:
        layer = random_layer(rng, (tokens,), width=272, inner=64, kinds=("square", "row"))
        layer["residual"] = -layer["x"]
        tensors = as_tensors(layer, device)
        tensors |= {name: form(tensors[name]) for name in ("gate_up", "down")}
        check(moe(**tensors, **EXACT), layer)
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            check(compiled(**tensors, **EXACT), layer)


def test_the_operator_s_fake_matches_it(device, rng):
    x, gate_up, down, *routing = as_tensors(random_layer(rng, (2, 3)), device).values()
    arguments = x.transpose(0, 1), *gate_up, *down, *(each.transpose(0, 1) for each in routing), torch.float32
    torch.library.opcheck(torch.ops.fp8mm.moe.default, arguments, test_utils="test_faketensor")


@pytest.mark.parametrize("block", [None, (128, 128)])
def test_both_ways_of_experts_agree(device, block):
    """The same experts run as one call of moe, and as grouped products around a function."""
    torch.manual_seed(0)
    state = {}
    for name, rows in ("gate_up_proj", 256), ("down_proj", 128):
        state[name], state[f"{name}_scale"] = quantize(torch.randn(5, rows, 128, device=device) / 11, block=block)
    named, custom = (
        Experts(5, 128, 128, device=device, activation=activation, block=block)
        for activation in ("relu", lambda sums: sums[:, :128].relu() * sums[:, 128:])
    )
    for experts in named, custom:
        experts.load_state_dict(state)
    x, shares = torch.randn(20, 128, device=device), torch.rand(20, 2, device=device)
    ids = torch.randint(-1, 3, (20, 2), device=device)
    inputs = x.requires_grad_(), shares.requires_grad_()
    passes = [(y := each(x, ids, shares), *torch.autograd.grad(y.sum(), inputs)) for each in (custom, named)]
    for result, expected, bound in zip(*passes, (0.02, 0.02, 0.06), strict=True):
        assert (result - expected).norm() < bound * expected.norm()


def test_fp8_data_without_its_scale_is_refused(device, rng):
    tensors = as_tensors(random_layer(rng), device)
    with pytest.raises(TypeError, match="down is a Tensor; it must be floats, a Quantized"):
        moe(**tensors | {"down": tensors["down"].data})


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["row", "square"])
@pytest.mark.parametrize("tokens", [1, 20, 500])
def test_a_graph_replays_under_new_routing(rng, tokens, kind):
    layer = random_layer(rng, (tokens,), top=3, experts=16, width=144, inner=64, kinds=(kind, kind))
    tensors = as_tensors(layer, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fp8mm.moe(**tensors, **EXACT)
    for low, high in (0, 16), (5, 6), (-8, 24), (16, 20), (0, 16):
        layer["expert_ids"] = rng.integers(low, high, (tokens, 3), np.int32)
        tensors["expert_ids"].copy_(torch.from_numpy(layer["expert_ids"]))
        graph.replay()
        check(result, layer)
