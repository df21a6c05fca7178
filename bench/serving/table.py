"""The summary of serve.py's results."""

import math
from collections.abc import Sequence
from statistics import fmean, geometric_mean, stdev

from harness.results import Row
from harness.tables import Table, speed_table, transposed


def serving_tables(rows: Sequence[Row]) -> list[Table]:
    phases: dict[str, list[Row]] = {}
    each = [["case", "forward us", "vLLM's", "speed", "tokens/s", "vLLM's", "speed"]]
    for row in rows:
        phases.setdefault(row["case"].rpartition(" ")[0], []).append(row)
        us, tokens = row["us"], row["tokens_per_s"]
        forward = f"{us['fp8mm']:.0f}", f"{us['vllm']:.0f}", f"{us['vllm'] / us['fp8mm']:.2f}"
        rates = (f"{geometric_mean(tokens[name]):.0f}" for name in ("fp8mm", "vllm"))
        each.append([row["case"], *forward, *rates, _wall_speed([row])])
    forward_table = transposed(speed_table(phases, [("fp8mm", "vllm")]))
    wall_table = [["speed by the wall clock", "geometric mean ± two standard errors"]]
    return [forward_table, wall_table + [[name, _wall_speed(cases)] for name, cases in phases.items()], each]


def _wall_speed(rows: Sequence[Row]) -> str:
    """Each round is one sample: the mean over these cases of its two turns' ratio."""
    turns = (zip(row["tokens_per_s"]["fp8mm"], row["tokens_per_s"]["vllm"], strict=True) for row in rows)
    logarithms = [fmean(math.log(ours / stock) for ours, stock in pairs) for pairs in zip(*turns, strict=True)]
    speed = math.exp(fmean(logarithms))
    if len(logarithms) == 1:
        return f"{speed:.3f}"
    return f"{speed:.3f} ± {2 * speed * stdev(logarithms) / math.sqrt(len(logarithms)):.3f}"
