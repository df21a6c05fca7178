"""Fits the planner's cost model to the tuner's timings, or only judges it on them. Needs no GPU."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import Bounds, minimize

from fp8mm._measure import tuning
from fp8mm._planner import cost
from planner import judging
from planner.timings import STORED, SUFFIX, Floats, Timings, load

Model = dict[str, dict[str, float]]

# The planner must rank a shape's launches, so an error common to all of them counts for less.
FORGIVEN_SHARE = 0.75
# A launch matters less the slower it is than its shape's best, as this power of the ratio.
FOCUS = 4.0
# How firmly the logarithms are held to where they start (rates) and to zero (corrections).
RATE_PULL, CORRECTION_PULL = 0.1, 1.0
REACH = 2.0  # No logarithm moves further, so a trial step cannot overflow.
# What a wrong pick loses counts too, with this weight. Launches predicted within about TIE of the best share the pick.
REGRET_WEIGHT, TIE = 2.0, 0.015
# An error counts as its square up to about this size, and beyond it only in proportion.
NOISE = 0.03


def fit(timings: Timings, start: Model, foreign_share: float, steps: int) -> Model:
    rates = list(start["rates"])
    corrections = sorted({variant["mainloop"] for variant in tuning.VARIANTS})
    prior = np.log([*start["rates"].values(), *[1.0] * len(corrections)])
    pulls = np.array([RATE_PULL] * len(rates) + [CORRECTION_PULL] * len(corrections))
    # The planner cannot know what runs before a call, so one launch must serve behind both kinds of kernel.
    microseconds = timings.blend(foreign_share)
    slowdowns = timings.over_least(microseconds)
    samples, weights, losses = cost.Samples(timings.launches), slowdowns**-FOCUS, np.log(slowdowns)

    def model_of(logarithms: Floats) -> Model:
        values = np.exp(logarithms).tolist()
        return {
            "rates": dict(zip(rates, values[: len(rates)], strict=True)),
            "corrections": dict(zip(corrections, values[len(rates) :], strict=True)),
        }

    def loss(logarithms: Floats) -> float:
        cost.use_model(model_of(logarithms))
        predicted = np.array(samples.predict())
        errors = np.log(predicted / microseconds)
        ranking_errors = weights * (errors - FORGIVEN_SHARE * timings.spread(timings.average(errors, weights)))
        regrets = timings.average(losses, timings.over_least(predicted) ** (-1 / TIE))
        misfit = NOISE * np.hypot(ranking_errors, NOISE).sum()
        return float(misfit + REGRET_WEIGHT * regrets.sum() + pulls @ (logarithms - prior) ** 2)

    options = {"maxiter": steps, "maxfun": np.inf, "maxcor": 30, "eps": 1e-5}
    bounds = Bounds(prior - REACH, prior + REACH)
    fitted = model_of(minimize(loss, prior, method="L-BFGS-B", bounds=bounds, options=options).x)
    return {part: {name: float(f"{value:.4g}") for name, value in fitted[part].items()} for part in fitted}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help=f"from tune.py (default: all in {STORED})")
    parser.add_argument("--out", type=Path, help="the model to write, such as fp8mm/_planner/cost.json; else no fit")
    parser.add_argument("--judge", nargs="+", type=Path, metavar="FILE", help="other timings to judge the fit on")
    parser.add_argument(
        "--foreign-share", type=float, default=0.5, help="how much times behind a foreign kernel count, from 0 to 1"
    )
    parser.add_argument("--steps", type=int, default=150, help="the most steps of the fit (default: %(default)s)")
    arguments = parser.parse_args(argv)
    if not 0 <= arguments.foreign_share <= 1:
        parser.error(f"--foreign-share is {arguments.foreign_share}; it must be from 0 to 1")
    try:
        timings = Timings([load(path) for path in arguments.files or sorted(STORED.glob(f"*{SUFFIX}"))])
        judged = Timings([load(path) for path in arguments.judge]) if arguments.judge else timings
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"{len(timings.launches)} launches of {len(timings.rows)} shapes; {timings.unlisted} are no longer listed.")
    print(judging.variants(timings), judging.planner(judged), sep="\n\n")
    if arguments.out:
        model = fit(timings, json.loads(Path(cost.MODEL_PATH).read_text()), arguments.foreign_share, arguments.steps)
        arguments.out.write_text(json.dumps(model, indent=1) + "\n")
        cost.use_model(model)
        print(f"\nAfter the fit, on {'other' if arguments.judge else 'the same'} shapes:\n\n{judging.planner(judged)}")
