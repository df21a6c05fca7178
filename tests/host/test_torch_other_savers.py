"""A converted model of another library than transformers saves itself, and that library loads it rightly."""

import pytest

torch = pytest.importorskip("torch")
hub = pytest.importorskip("huggingface_hub")

from torch import nn  # noqa: E402

from fp8mm.torch import Linear, convert  # noqa: E402


def assert_comes_back(model, load, folder):
    layers = {name: model.get_submodule(name) for name in convert(model, scope="all").converted}
    model.save_pretrained(str(folder))
    again = load(str(folder))
    assert layers
    for name, layer in layers.items():
        assert model.get_submodule(name) is layer and isinstance(layer, Linear)
        assert torch.equal(again.get_submodule(name).weight, layer.quantized.data.float() * layer.weight_scale)
    convert(again, scope="all")
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


class Mixed(nn.Module, hub.PyTorchModelHubMixin):
    def __init__(self, width=20):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, 32), nn.LayerNorm(32), nn.Linear(32, 8))


def test_a_model_with_the_hubs_mixin_comes_back(tmp_path):
    assert_comes_back(Mixed(24), Mixed.from_pretrained, tmp_path)


def test_a_limit_that_floats_cannot_hold_is_refused(tmp_path):
    convert(model := Mixed(), amax_limit=3.0)
    with pytest.raises(ValueError, match=r"would load without layers\.0\.input_scale_ub"):
        model.save_pretrained(tmp_path / "new")
    assert not any(tmp_path.iterdir())


def test_a_model_of_diffusers_comes_back(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.DiTTransformer2DModel(num_attention_heads=2, attention_head_dim=16, num_layers=1, sample_size=4)
    assert_comes_back(model, type(model).from_pretrained, tmp_path)


def test_a_model_of_sentence_transformers_comes_back(tmp_path):
    library, transformers = pytest.importorskip("sentence_transformers"), pytest.importorskip("transformers")
    from sentence_transformers.sentence_transformer.modules import Dense

    config = transformers.BertConfig(vocab_size=8, hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
    transformers.BertModel(config).save_pretrained(tmp_path / "bert")
    transformers.BertTokenizer().save_pretrained(tmp_path / "bert")
    model = library.SentenceTransformer(str(tmp_path / "bert"), device="cpu")
    model.append(Dense(32, 16))
    assert_comes_back(model, lambda folder: library.SentenceTransformer(folder, device="cpu"), tmp_path / "saved")
