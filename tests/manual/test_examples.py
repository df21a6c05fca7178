"""Runs each script of examples/ at a small size."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from support.tiny_hub import save_tiny_model

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a script in this process, which has imported the frameworks already, and returns what it printed."""

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_every_script_is_run_here():
    assert set(re.findall(r'run\("(\w+\.py)"', Path(__file__).read_text())) == {s.name for s in EXAMPLES.glob("*.py")}


def test_the_similarity_search_finds_the_neighbours(run):
    printed = run("similarity_search.py", "--count", 3000, "--width", 128)
    in_fp8, rescored = map(float, re.findall(r"^recall@10.*: (.*)$", printed, re.M))
    assert 0.9 < in_fp8 < rescored == 1
    assert len(re.findall(r"searched in [\d.]+ ms", printed)) == 2


def test_training_learns_as_much_as_in_bfloat16(run, tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("matplotlib")
    printed = run("train.py", "--width", 64, "--batch", 1, "--steps", 20, "--plot", tmp_path / "losses.svg")
    in_bfloat16, in_fp8 = map(float, re.findall(r"and ([\d.]+) on held-out text", printed))
    assert in_fp8 == pytest.approx(in_bfloat16, rel=0.01)
    assert in_fp8 < 5  # An untrained model's loss is about 5.7.
    assert "FP8" in (tmp_path / "losses.svg").read_text()


def test_perplexity_changes_little_and_the_model_shrinks(run, tmp_path):
    printed = run("perplexity.py", save_tiny_model(tmp_path), "--window", 64, "--windows", 2)
    (before, floats), (after, fp8) = (map(float, row) for row in re.findall(r"perplexity (\S+).*?, (\d+) MB", printed))
    assert "Converted 7 of 8" in printed
    assert after == pytest.approx(before, rel=0.02)
    assert fp8 <= floats


def test_generate_saves_the_model_that_it_loaded(run, tmp_path):
    printed = run("generate.py", save_tiny_model(tmp_path / "floats"), "--tokens", 4, "--save", tmp_path / "fp8")
    assert "tokens/s" in printed
    assert "compressed-tensors" in (tmp_path / "fp8" / "config.json").read_text()


def test_generate_answers_with_a_pretrained_model(run, tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("transformers", minversion="5.17")
    from huggingface_hub import snapshot_download
    from support.checkpoints import fp8_modules

    from fp8mm.transformers import from_pretrained

    try:
        folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safe*"])
    except Exception as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {error}")
    question = "What is the capital of France?"
    assert "Paris" in run("generate.py", folder, "--prompt", question, "--tokens", 8, "--save", tmp_path)
    assert len(fp8_modules(from_pretrained(tmp_path))) == 210
