"""Conversion breaks no architecture. `PYTHONPATH=tests python -m support.architectures` tries all that shrink."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from support.architectures import compare, error_of, float_share, logits_of, shrunk_model  # noqa: E402
from torch import nn  # noqa: E402

from fp8mm.torch import convert, convert_for_training  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

COVERED = ["llama", "qwen2", "gemma3_text", "phi3", "gpt2", "falcon", "gpt_neox", "opt", "bert", "bart", "vit"]
COVERED += ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "phimoe"]
PARTLY_COVERED = ["t5", "mamba", "mobilebert", "bloom", "deberta", "llama4_text", "jetmoe", "rwkv"]


@pytest.mark.parametrize("model_type", COVERED + PARTLY_COVERED)
def test_a_converted_model_computes_the_same(model_type):
    model = shrunk_model(model_type)
    report, error, allowed = compare(model)
    assert 0 < error < allowed
    assert model_type in PARTLY_COVERED or float_share(model, report) < 0.1


@pytest.mark.parametrize(("model_type", "name"), [("mixtral", "experts"), ("gpt2", "c_fc"), ("falcon", "dense")])
def test_the_default_scope_says_how_to_convert_the_rest(model_type, name):
    lines = str(convert(shrunk_model(model_type))).splitlines()
    assert any(f".{name}" in line and "B): " in line and 'pass scope="all"' in line for line in lines)


def test_layers_whose_weights_the_model_reads_are_converted_and_load_their_floats():
    saved, loaded = shrunk_model("t5"), shrunk_model("t5")
    for parameter in saved.parameters():
        parameter.data *= 1.5
    assert list(convert(loaded).skipped) == ["lm_head"]
    loaded.load_state_dict(saved.state_dict())
    convert(saved)
    assert torch.equal(logits_of(loaded), logits_of(saved))


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_oss"])
def test_floats_load_as_the_float_model_lays_them_out(model_type):
    saved, loaded = shrunk_model(model_type, intermediate_size=64), shrunk_model(model_type, intermediate_size=64)
    convert(loaded, scope="all")
    for parameter in saved.parameters():
        parameter.data *= 1.5
    loaded.load_state_dict(saved.state_dict())
    convert(saved, scope="all")
    assert torch.equal(logits_of(loaded), logits_of(saved))


@pytest.mark.parametrize("function", [convert, convert_for_training])
def test_a_router_that_is_a_linear_layer_stays_in_float(function):
    skipped = function(shrunk_model("afmoe"), skip=()).skipped
    assert [name for name, why in skipped.items() if "routes" in why] == [
        f"model.layers.{i}.mlp.router.gate" for i in (1, 2, 3)
    ]


def test_a_router_is_known_by_the_stack_of_matrices_beside_it():
    block = nn.ModuleDict({"stack": nn.Module(), "layer": nn.Linear(8, 8)})
    for shape, converted in ((8, 4, 4), []), ((8, 1, 1), ["layer"]):
        block.stack.weight = nn.Parameter(torch.ones(shape))
        assert convert(block).converted == converted


def test_tying_again_gives_a_float_head():
    model = shrunk_model("llama", tie_word_embeddings=True)
    expected = logits_of(model)
    assert "lm_head" in convert(model, skip=(), untie=True).converted
    model.tie_weights()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert error_of(logits_of(model), expected) < 0.08


@pytest.mark.parametrize(("model_type", "products"), [("llama", 4), ("phi3", 4), ("qwen3_moe", 2)])
def test_a_compiled_decoder_layer_has_the_fewest_products(model_type, products):
    convert(model := shrunk_model(model_type, num_hidden_layers=1), scope="all")
    calls = []

    def recording(graph, _inputs):
        calls.extend(node for node in graph.graph.nodes if "fp8mm.linear" in str(node.target))
        return graph

    expected = logits_of(model)
    torch.compiler.reset()
    model.model.layers[0].compile(fullgraph=True, backend=recording)
    assert torch.equal(logits_of(model), expected)
    assert len(calls) == products
    assert sum(call.kwargs.get("gated", False) for call in calls) == (model_type != "qwen3_moe")
