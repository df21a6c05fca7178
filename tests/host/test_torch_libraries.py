"""What fp8mm adds to PyTorch, transformers and peft starts with the first FP8 layer, and leaves other models alone."""

import json
import pickle
import subprocess
import sys

import pytest
from support.child_process import child_environment

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from fp8mm.torch import Linear, convert  # noqa: E402


def run(program, folder):
    subprocess.run([sys.executable, "-c", program], env=child_environment(), cwd=folder, check=True, timeout=180)


def test_a_layer_that_was_made_before_transformers_was_imported_is_saved_rightly(tmp_path):
    pytest.importorskip("transformers", minversion="5.17")
    program = """
import sys, torch, fp8mm.torch
assert not torch.nn.modules.module._global_module_registration_hooks
layer = fp8mm.torch.Linear(256, 64, bias=False)
assert "transformers" not in sys.modules
from support.checkpoints import small_model
model = small_model("llama")
model.lm_head = layer
model.save_pretrained("assigned")
torch.save(model, "whole.pt")
"""
    run(program, tmp_path)
    run('import torch; torch.load("whole.pt", weights_only=False).save_pretrained("unpickled")', tmp_path)
    for name in "assigned", "unpickled":
        assert "quantization_config" in json.loads((tmp_path / name / "config.json").read_text())


def test_a_model_without_fp8_layers_keeps_no_trace():
    peft = pytest.importorskip("peft")
    Linear(8, 8)
    convert(model := nn.Sequential(nn.Linear(8, 8)), "0", scope="all")
    wrapped = nn.Sequential(peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"])))
    assert b"fp8mm" not in pickle.dumps(wrapped)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_list_of_converted_parts_is_sliced_under_the_compiler():
    parts = nn.ModuleList(nn.Sequential(nn.Linear(8, 8)) for _ in range(2))
    for part in parts:
        convert(part)

    def first(x):
        return nn.Sequential(*parts[:1])(x)

    x = torch.randn(2, 8)
    assert torch.equal(torch.compile(first, fullgraph=True, backend="eager")(x), first(x))
