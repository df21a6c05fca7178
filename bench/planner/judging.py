"""Says what the planner's choices lose to the best timed launches, and what each variant is worth."""

from collections import defaultdict
from statistics import geometric_mean

import numpy as np

from fp8mm._planner import cost
from harness import shapes
from harness.results import Row, shape_of
from harness.tables import markdown
from planner.timings import Timings

WORST_SHOWN = 8


def planner(timings: Timings) -> str:
    """Judges the model that is in use. The best of many timings is a little lucky, so the losses run high."""
    picks = timings.fastest(np.array(cost.Samples(timings.launches).predict()))
    times = {"behind ours": timings.own, "behind a foreign kernel": timings.foreign, "over both": timings.blend()}
    losses = {name: timings.over_least(each)[picks] for name, each in times.items()}
    groups: dict[str, list[int]] = defaultdict(list)
    for index, row in enumerate(timings.rows):
        groups[_family(row)].append(index)
        groups[f"all on {row['gpu']}"].append(index)
    table = [["the planner's loss: mean (worst)", "shapes", *losses]]
    for name, members in sorted(groups.items()):
        cells = (f"{geometric_mean(each[members]) - 1:.1%} ({each[members].max() - 1:.0%})" for each in losses.values())
        table.append([name, str(len(members)), *cells])
    worst, bests = [["worst choices", "loss", "planned", "best"]], timings.fastest(times["over both"])
    for index in np.argsort(-losses["over both"])[:WORST_SHOWN]:
        launches = (str(timings.candidates[each[index]]) for each in (picks, bests))
        worst.append([_describe(timings.rows[index]), f"{losses['over both'][index] - 1:.0%}", *launches])
    return f"{markdown(table)}\n\n{markdown(worst)}"


def variants(timings: Timings) -> str:
    """A variant is worth what the shapes that it wins would lose without it."""
    times, names = timings.blend(), np.array([each.variant["mainloop"] for each in timings.candidates])
    table = [["variant", "timed on", "wins", "their mean loss without it", "worst"]]
    for name in sorted(set(names)):
        losses = timings.least(np.where(names == name, np.inf, times)) / timings.least(times) - 1
        timed, won = np.logical_or.reduceat(names == name, timings.starts).sum(), losses[losses > 0]
        worst = f"{losses.max():.1%} at {_describe(timings.rows[losses.argmax()])}"
        table.append([name, str(timed), str(len(won)), *((f"{won.mean():.1%}", worst) if len(won) else ("", ""))])
    return markdown(table)


def _family(row: Row) -> str:
    options = row["options"]
    regime = "groups" if "groups" in options else options.get("accumulation") or shapes.regime_of(row["m"])
    return f"{options.get('scales', 'rowwise')}, {regime}"


def _describe(row: Row) -> str:
    options = row["options"]
    words = [f"{options['groups']} groups"] if "groups" in options else []
    return " ".join([str(shape_of(row)), *words, *(value for value in options.values() if isinstance(value, str))])
