"""The Inductor pass, in vLLM's own compiler and on graphs that it must leave alone."""

import pytest
import torch
import transformers
from support.served_products import direct_products, fused_into
from support.vllm_on_cpu import PREFERS_TRANSFORMERS, engine, load, run
from torch._inductor.pattern_matcher import fwd_only
from vllm.compilation.passes.inductor_pass import CallableInductorPass, pass_context
from vllm.config.utils import Range
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul

import fp8mm
from fp8mm.vllm._fusion import FusionPass
from fp8mm.vllm._operators import ADD_AND_LINEAR, LINEAR

NORM, ADD_AND_NORM = torch.ops.vllm_ir.rms_norm.default, torch.ops.vllm_ir.fused_add_rms_norm.default


def error(result, expected):
    return ((result.float() - expected.float()).norm() / expected.float().norm()).item()


GRAPH_SIZES = []
TWO_LAYERS = {"rms_weight": 1, "addend rms_weight": 1, "addend rms_weight silu": 2, "": 4}


def note_graph(graph):
    GRAPH_SIZES.append(len(graph.nodes))


def run_compiled(folder, ids, **arguments):
    settings = {"post_grad_custom_post_pass": CallableInductorPass(note_graph)}
    settings["cpp.vec_isa_ok"] = False  # Probing the processor takes longer than the rest.
    compilation = {"mode": 3, "backend": "inductor", "cudagraph_mode": "NONE", "compile_sizes": []}
    compilation["inductor_compile_config"] = settings
    compilation["pass_config"] = {"fuse_norm_quant": False, "fuse_act_quant": False}  # These need a GPU.
    with engine(folder, enforce_eager=False, compilation_config=compilation, **arguments) as config:
        model = load(config)
        run(config, model, ids[:5], torch.arange(5))
        with direct_products() as products:
            return run(config, model, ids, torch.arange(len(ids))), products


def test_a_compiled_model_is_fused_and_gives_the_float_result(checkpoint, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    folder, _ = checkpoint("LLAMA", "fp8-block", mlp_bias=True)
    with engine(folder / "fp8") as config:
        load(config)  # The first model of a process makes the shared rotary embedding, which changes its cache key.
    ids = torch.arange(129)
    result, products = run_compiled(folder / "fp8", ids)
    assert products == TWO_LAYERS
    floats = transformers.AutoModel.from_pretrained(folder / "floats", dtype=torch.float32)
    expected = floats(ids[None]).last_hidden_state[0]
    assert error(result, expected) < 0.1
    assert GRAPH_SIZES, "the user's own pass must still run"

    GRAPH_SIZES.clear()
    restarted, products_again = run_compiled(folder / "fp8", ids)
    assert torch.equal(restarted, result) and products_again == products
    assert not GRAPH_SIZES, "a second start must find its graphs in vLLM's cache"


@pytest.mark.skipif(not PREFERS_TRANSFORMERS, reason="this vLLM has classes of its own for the common models")
def test_a_model_from_transformers_is_fused_too(checkpoint, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    folder, ids = checkpoint("LLAMA", "fp8-block", mlp_bias=True)[0], torch.arange(129)
    result, products = run_compiled(folder / "fp8", ids, model_impl="transformers")
    assert products == TWO_LAYERS
    expected = transformers.AutoModel.from_pretrained(folder / "floats", dtype=torch.float32)(ids[None])[0][0]
    assert error(result, expected) < 0.1


def linear(x, weight, scale, input_scale=None):
    return LINEAR.overload(x, weight, scale, None, None, input_scale, x.dtype)


def halves(y):
    return y[..., : y.shape[-1] // 2], y[..., y.shape[-1] // 2 :]


def gelu(approximate):
    return lambda y: GeluAndMul.forward_native(type("Settings", (), {"approximate": approximate}), y)


def add_and_norm(layer, x, gain, dtype=torch.bfloat16):
    normalized, total = ADD_AND_NORM(layer(x), x.to(dtype) * 2, gain, 0.5)
    return layer(normalized), total


def product_is_read_again(layer, x, gain):
    return layer(ADD_AND_NORM(y := layer(x), x, gain, 0.5)[0]), y


def norm_is_read_again(layer, x, gain):
    return layer(normalized := ADD_AND_NORM(layer(x), x, gain, 0.5)[0]), normalized


def sum_is_read_earlier(layer, x, gain):
    total = x + x.cos()
    return total.sin(), layer(NORM(total, gain, 0.5))


def in_a_batch(layer, x, gain):
    def flattening(x):
        return layer(x.view(5, 64)).view(1, 5, 64)

    total = x[None] + flattening(x)
    return SiluAndMul.forward_native(flattening(NORM(total, gain, 0.5))), total


def added(operation):
    return lambda layer, x, gain: layer(NORM(operation(layer(x), x), gain, 0.5))


silu = torch.nn.functional.silu
# Each has a function of a layer, its input and a norm's weight, and what each product has absorbed afterwards.
GRAPH_CASES = {
    "silu": (lambda layer, x, _: SiluAndMul.forward_native(layer(x)), ["silu"]),
    "gelu": (lambda layer, x, _: gelu("none")(layer(x)), ["gelu"]),
    "gelu_tanh": (lambda layer, x, _: gelu("tanh")(layer(x)), ["gelu_tanh"]),
    "halves swapped": (lambda layer, x, _: silu(halves(y := layer(x))[1]) * halves(y)[0], [""]),
    "interleaved": (lambda layer, x, _: silu((y := layer(x))[..., ::2]) * y[..., 1::2], [""]),
    "clamped": (lambda layer, x, _: silu((h := halves(layer(x)))[0].clamp(max=0.5)) * h[1], [""]),
    "gate is read again": (lambda layer, x, _: ((a := silu((h := halves(layer(x)))[0])) * h[1], a), [""]),
    "halves of two products": (lambda layer, x, _: silu(halves(layer(x))[0]) * halves(layer(-x))[1], ["", ""]),
    "norm": (lambda layer, x, gain: layer(NORM(x, gain, 0.5)), ["rms_weight"]),
    "Gemma's norm": (lambda layer, x, gain: layer(NORM(x, gain.float() + 1, 0.5)), ["rms_weight"]),
    "norm without weight": (lambda layer, x, _: layer(NORM(x, None, 0.5)), [""]),
    "norm with one weight": (lambda layer, x, gain: layer(NORM(x, gain[:1], 0.5)), [""]),
    "norm over a part": (lambda layer, x, gain: layer(NORM(x, gain, 0.5, 16)), [""]),
    "add and norm": (add_and_norm, ["", "addend rms_weight"]),
    "wider residual": (lambda layer, x, gain: add_and_norm(layer, x, gain, torch.float32), ["", ""]),
    "in a batch": (in_a_batch, ["", "addend rms_weight silu"]),
    "plain addition": (added(torch.add), ["", "addend rms_weight"]),
    "scaled addition": (added(lambda y, x: torch.add(y, x, alpha=2)), ["", "rms_weight"]),
    "wider addition": (added(lambda y, x: y + x.float()), ["", "rms_weight"]),
    "added to itself": (added(lambda y, _: y + y), ["", "addend rms_weight"]),
    "added number": (added(lambda y, _: y + 1), ["", "rms_weight"]),
    "strided addend": (added(lambda y, x: y + x.T.contiguous().T), ["", "rms_weight"]),
    "sum without a norm": (lambda layer, x, _: layer(layer(x) + x), ["", ""]),
    "sum is read earlier": (sum_is_read_earlier, ["rms_weight"]),
    "sum is read later": (lambda layer, x, gain: layer(NORM(y := x + x.cos(), gain, 0.5)) * y, ["addend rms_weight"]),
    "product is read again": (product_is_read_again, ["", "addend rms_weight"]),
    "norm is read again": (norm_is_read_again, ["", ""]),
    "broadcast residual": (lambda layer, x, gain: layer(ADD_AND_NORM(layer(x), x[:1], gain, 0.5)[0]), ["", ""]),
}


@pytest.mark.parametrize("input_scale", [None, 0.05])
@pytest.mark.parametrize("name", GRAPH_CASES)
def test_a_graph_is_fused_only_where_it_means_the_same(name, input_scale):
    case, expected = GRAPH_CASES[name]
    torch.manual_seed(0)
    weight = fp8mm.quantize(torch.randn(64, 64) / 8, device="cpu")
    inputs = [torch.randn(5, 64).bfloat16(), torch.randn(64).bfloat16(), weight.data, weight.scale]
    inputs += [torch.tensor(input_scale)] if input_scale else []

    def function(x, gain, *parts):
        results = case(lambda x: linear(x, *parts), x, gain)
        return results if isinstance(results, tuple) else (results,)

    module = fwd_only(function, inputs)
    with pass_context(Range(1, 128)):
        FusionPass()(module.graph)
    module.graph.lint()
    module.recompile()
    operators = {each.overload: each for each in (LINEAR, ADD_AND_LINEAR)}
    products = [operators[node.target].named(node.args) for node in module.graph.nodes if node.target in operators]
    assert [fused_into(arguments) for arguments in products] == expected
    for result, unfused in zip(module(*inputs), function(*inputs), strict=True):
        assert result.dtype == unfused.dtype
        assert error(result, unfused) < 0.03


def test_an_addend_stays_contiguous_where_inductor_would_compute_it_inside_a_wider_array():
    """The first layer of an Eagle3 drafter joins its residual to the embeddings."""
    torch.manual_seed(0)
    data, scale = fp8mm.quantize(torch.randn(64, 128) / 8, device="cpu")
    x, gain = torch.randn(8, 64).bfloat16(), torch.randn(64).bfloat16()

    def function(x):
        residual = x.cos()
        y = linear(torch.cat([x.sin(), residual], -1), data, scale)
        normalized, total = ADD_AND_NORM(y, residual, gain, 0.5)
        return torch.cat([linear(normalized, data[:, :64], scale), total])

    options = {"post_grad_custom_post_pass": FusionPass(), "cpp.vec_isa_ok": False, "fx_graph_cache": False}
    with pass_context(Range(1, 128)), direct_products() as products:
        result = torch.compile(function, fullgraph=True, options=options)(x)
    assert products == {"": 1, "addend rms_weight": 1}
    assert error(result, function(x)) < 0.03
