"""The tuner against the stand-in driver, and the fit on timings that follow a known model."""

import itertools
import json
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from support.stand_in import StandIn, with_stand_in

from fp8mm._launch import hardware
from fp8mm._measure import tuning
from fp8mm._measure.timer import Timer
from fp8mm._planner import cost

BENCH = Path(__file__).parents[2] / "bench"


@with_stand_in()
def check_tuner(folder):
    import torch
    from support.stand_in_torch import StandInTorch

    sys.path.insert(0, str(BENCH))
    from planner import timings, tuner, workloads

    driver, timer = StandIn(), Timer()
    StandInTorch().stream = timer.stream

    def capture(call, calls):
        driver.take_launches()
        timer.capture(call, 1)
        return [launch.kernel.decode() for launch in driver.take_launches()]

    def race(graphs, **_):
        for name, kernels in graphs.items():
            assert name in timings.NEIGHBOURS or name.partition("/")[0] in kernels[name.endswith("own") :]
        return {name: {"own": 6, "foreign": 2}.get(name, 16) for name in graphs}

    def untouched(pool, device):
        pool.codes, pool.position = torch.empty(int(workloads.MOST_WEIGHT_BYTES), dtype=torch.float8_e4m3fn), 0

    fake = types.SimpleNamespace(capture=capture, race=race, gpu_name="stand-in")
    tuner.Rig = lambda: types.SimpleNamespace(timer=fake, device="cpu", foreign_kernel=lambda _: None)
    tuner.Pool.__init__ = untouched
    workloads.in_turns = lambda *arguments, endless=workloads.in_turns: itertools.islice(endless(*arguments), 16)
    path = folder / "run.json.xz"
    assert tuner.main(["--out", str(path)]) == 0
    rows = timings.load(path)["rows"]
    kinds = {(row["options"].get("scales"), "groups" in row["options"]) for row in rows}
    assert len(rows) == 16 and len(kinds) == 4
    assert {tuple(times) for row in rows for times in row["launches"].values()} == {(10, 14)}

    assert tuner.main(["--out", str(path), "--variants", "skinny_16x64"]) == 0
    rows = timings.load(path)["rows"]
    assert 0 < len(rows) < 16 and all("skinny_16x64" in " ".join(row["launches"]) for row in rows)
    assert tuner.main(["--out", str(path), "--seconds", "0"]) == 0
    assert len(timings.load(path)["rows"]) == 1


def test_the_tuner_times_each_launch_behind_both_neighbours(tmp_path):
    if not hasattr(pytest.importorskip("torch").Tensor, "__dlpack_c_exchange_api__"):
        pytest.skip("needs PyTorch 2.10")
    check_tuner(folder=tmp_path)


@with_stand_in()
def check_fit(folder):
    sys.path.insert(0, str(BENCH))
    from planner import fitting, timings, workloads

    before = json.loads(Path(cost.MODEL_PATH).read_text())
    files = []
    for seed, bandwidth in enumerate((3.35e6, 4.8e6)):
        card, rows = hardware.describe(0) | {"memory_bytes_per_us": bandwidth}, []
        for shape, options in itertools.islice(workloads.in_turns(["mid", "mid", "mid", "groups"], seed), 20):
            found = tuning.candidates(*shape, **options, hardware=card)[:20]
            # Behind a foreign kernel, a dense product's pair costs 4 us more than the model expects.
            extra = 0 if "groups" in options else 4
            launches = {str(c): [c.predicted_us, c.predicted_us + extra * (c.cluster[:2] != (1, 1))] for c in found}
            rows.append(shape._asdict() | {"options": options, "launches": launches | {"gone/1x1x1/1/4/1": [1, 1]}})
        files.append(folder / f"{seed}.json.xz")
        timings.save(files[-1], {"environment": {"gpu": f"card {seed}", "hardware": card}, "rows": rows})
    measured = timings.Timings([timings.load(path) for path in files])
    assert (len(measured.rows), measured.unlisted) == (40, 40)

    def loss(model):
        cost.use_model(model)
        picks = measured.fastest(np.array(cost.Samples(measured.launches).predict()))
        return measured.over_least(measured.foreign)[picks].mean() - 1

    fitting.main([*map(str, files), "--out", str(folder / "cost.json"), "--foreign-share", "1", "--steps", "10"])
    assert loss(json.loads((folder / "cost.json").read_text())) < loss(before) / 2


def test_the_fit_learns_what_a_foreign_neighbour_costs_on_two_cards(tmp_path):
    pytest.importorskip("scipy")
    check_fit(folder=tmp_path)
