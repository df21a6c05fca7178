"""The summary of serve.py's results."""

from collections.abc import Sequence

from harness.results import Row
from harness.tables import Table, speed_table, transposed


def serving_tables(rows: Sequence[Row]) -> list[Table]:
    phases: dict[str, list[Row]] = {}
    each = [["case", "forward us", "vLLM's", "speed", "tokens/s", "vLLM's", "speed (least to most of the rounds)"]]
    for row in rows:
        phases.setdefault(row["case"].rpartition(" ")[0], []).append(row)
        us, tokens = row["us"], row["tokens_per_s"]
        forward = f"{us['fp8mm']:.0f}", f"{us['vllm']:.0f}", f"{us['vllm'] / us['fp8mm']:.2f}"
        gain = "{median:.2f} ({least:.2f} to {most:.2f})".format(**row["wall_gain"])
        each.append([row["case"], *forward, f"{tokens['fp8mm']:.0f}", f"{tokens['vllm']:.0f}", gain])
    return [transposed(speed_table(phases, [("fp8mm", "vllm")])), each]
