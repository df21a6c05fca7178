"""The driver of bench/serve.py, with stand-ins for the engines."""

import concurrent.futures
import importlib
import json
import sys
import threading
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Returns a function that runs the benchmark, and gives the order in which the engines were timed."""
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "bench")
    script = importlib.import_module("serve")
    engine, own, turns = script.engine, threading.local(), []
    monkeypatch.setattr(script, "ProcessPoolExecutor", lambda *_: concurrent.futures.ThreadPoolExecutor(1))
    monkeypatch.setattr(script.metadata, "version", lambda _: "1")
    monkeypatch.setattr(sys, "argv", ["serve.py", "--models", "llama-rows", "--rounds", "2", "--out", str(tmp_path)])

    def tokens_per_s(case):
        turns.append(own.is_ours)
        is_first_round = len(turns) <= 2 * len(engine.CASES)
        return 121.0 if own.is_ours and is_first_round else 100.0

    def run(hidden=1.05, kernel="Fp8mmLinearKernel"):
        def start(_model, is_ours, _layers):
            own.is_ours = is_ours
            return engine.Started("GPU", 2, [kernel if is_ours else "Stock"], np.full(4, hidden if is_ours else 1.0))

        monkeypatch.setattr(engine, "start", start)
        monkeypatch.setattr(engine, "tokens_per_s", tokens_per_s)
        monkeypatch.setattr(engine, "forward_us", lambda _: 80.0 if own.is_ours else 100.0)
        script.main()
        return turns

    return run


def test_engines_take_turns_and_both_speeds_are_reported(serve, tmp_path, capsys):
    assert serve() == [False, True] * 7 + [True, False] * 7
    rows = json.loads((tmp_path / "serving.json").read_text())["rows"]
    assert [row["us"] for row in rows] == [{"fp8mm": 80, "vllm": 100}] * 7
    summary = capsys.readouterr().out
    assert "1.250" in summary and "1.100 ± 0.210" in summary


@pytest.mark.parametrize(
    "fault, message",
    [({"hidden": 1.5}, "off by 0.50"), ({"hidden": np.nan}, "off by nan"), ({"kernel": "Stock"}, "left")],
)
def test_a_wrong_or_idle_plug_in_is_not_timed(serve, tmp_path, fault, message):
    with pytest.raises(SystemExit, match=message):
        serve(**fault)
    assert not (tmp_path / "serving.json").exists()
