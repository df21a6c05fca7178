"""vLLM loads what `save_pretrained` writes."""

import pytest
import torch
import transformers
from support.vllm_on_cpu import engine, load, run

from fp8mm.torch import convert


@pytest.mark.parametrize("second", [{"amax_limit": 30.0}, {"block": (128, 128)}], ids=str)
@pytest.mark.parametrize("name", ["LLAMA", "QWEN3_MOE"])
def test_a_saved_model_is_served(checkpoint, tmp_path, name, second):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(name, "compressed-row")[0] / "floats")
    convert(model, ("lm_head", "mlp"), amax_limit=30.0)
    convert(model, scope="all", **second)
    model.save_pretrained(tmp_path)
    tokens = torch.randn(9, 256, generator=torch.Generator().manual_seed(1)).bfloat16()
    with engine(tmp_path) as config:
        result = run(config, load(config).model.layers[1].mlp, tokens).float()
        expected = model.model.layers[1].mlp(tokens[None])[0].float()
    assert (result - expected).norm() < 0.04 * expected.norm()
