"""Fits the planner's cost model to the tuner's timings, and writes it as JSON. Needs no GPU."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from fp8mm._measure import tuning
from fp8mm._planner import cost
from harness import results

Model = dict[str, dict[str, float]]
Floats = NDArray[np.float64]

# The planner must rank a shape's launches, so an error common to all of them counts for less.
FORGIVEN_SHARE = 0.75
# A launch matters less the slower it is than its shape's best, as this power of the ratio.
FOCUS = 4.0
# How firmly the logarithms are held to where they start (rates) and to zero (corrections).
RATE_PULL, CORRECTION_PULL = 0.03, 0.5
# What a wrong pick loses counts too, with this weight. Launches predicted within about TIE of the best share the pick.
REGRET_WEIGHT, TIE = 12.0, 0.02


@dataclass
class Timings:
    launches: list[dict[str, Any]]
    microseconds: Floats
    starts: NDArray[np.intp]
    """Where each shape's launches begin."""

    def spread(self, per_shape: Floats) -> Floats:
        return np.repeat(per_shape, np.diff(self.starts, append=len(self.launches)))

    def average(self, values: Floats, weights: Floats) -> Floats:
        """For each shape."""
        return np.add.reduceat(values * weights, self.starts) / np.add.reduceat(weights, self.starts)

    def over_least(self, times: Floats) -> Floats:
        return times / self.spread(np.minimum.reduceat(times, self.starts))

    def slowdowns(self) -> Floats:
        return self.over_least(self.microseconds)


def read_timings(folders: Sequence[Path]) -> Timings:
    """Launches that the planner no longer lists are passed over."""
    launches: list[dict[str, Any]] = []
    microseconds, starts = [], []
    for folder in folders:
        document = results.load(folder)["tune"]
        hardware = document["environment"]["hardware"]
        for row in document["rows"]:
            found = tuning.candidates(*results.shape_of(row), **row.get("options", {}), hardware=hardware)
            if timed := [candidate for candidate in found if str(candidate) in row["heats"]]:
                starts.append(len(launches))
                launches += [{"hardware": hardware, "shape": each.shape, "choice": each.choice} for each in timed]
                microseconds += [row["heats"][str(candidate)] for candidate in timed]
    return Timings(launches, np.array(microseconds), np.array(starts))


def fit(timings: Timings, start: Model) -> Model:
    rates = list(start["rates"])
    corrections = sorted({variant["mainloop"] for variant in tuning.VARIANTS})
    prior = np.log([*start["rates"].values(), *[1.0] * len(corrections)])
    pulls = np.array([RATE_PULL] * len(rates) + [CORRECTION_PULL] * len(corrections))
    samples, weights = cost.Samples(timings.launches), timings.slowdowns() ** -FOCUS
    losses = np.log(timings.slowdowns())

    def model_of(logarithms: Floats) -> Model:
        values = np.exp(logarithms).tolist()
        return {
            "rates": dict(zip(rates, values[: len(rates)], strict=True)),
            "corrections": dict(zip(corrections, values[len(rates) :], strict=True)),
        }

    def residuals(logarithms: Floats) -> Floats:
        cost.use_model(model_of(logarithms))
        predicted = np.array(samples.predict())
        errors = np.log(predicted / timings.microseconds)
        ranking_errors = weights * (errors - FORGIVEN_SHARE * timings.spread(timings.average(errors, weights)))
        regrets = timings.average(losses, timings.over_least(predicted) ** (-1 / TIE))
        return np.concatenate([ranking_errors, REGRET_WEIGHT * regrets, pulls * (logarithms - prior)])

    fitted = model_of(least_squares(residuals, prior, loss="soft_l1", f_scale=0.03, max_nfev=100).x)
    return {part: {name: float(f"{value:.4g}") for name, value in fitted[part].items()} for part in fitted}


def planner_loss(timings: Timings, model: Model) -> float:
    """What the model's pick among the timed launches loses to the best of them, as a geometric mean."""
    cost.use_model(model)
    predicted = np.split(np.array(cost.Samples(timings.launches).predict()), timings.starts[1:])
    picks = [start + times.argmin() for start, times in zip(timings.starts, predicted, strict=True)]
    return float(np.exp(np.log(timings.slowdowns()[picks]).mean()) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="where tune.py wrote tune.json")
    parser.add_argument("--out", type=Path, required=True, help="the file to write, such as fp8mm/_planner/cost.json")
    arguments = parser.parse_args()
    for folder in arguments.folders:
        if "tune" not in results.load(folder):
            parser.error(f"{folder} holds no timings; make some with bench/tune.py --out {folder}")
    timings = read_timings(arguments.folders)
    before = json.loads(Path(cost.MODEL_PATH).read_text())
    after = fit(timings, before)
    arguments.out.write_text(json.dumps(after, indent=1) + "\n")
    print(
        f"On these {len(timings.starts)} shapes the planner's loss goes from {planner_loss(timings, before):.1%} "
        f"to {planner_loss(timings, after):.1%}. Judge it on other shapes."
    )
