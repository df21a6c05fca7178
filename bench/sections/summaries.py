"""The headline figures of each section, as tables of text."""

import math
from collections.abc import Mapping, Sequence
from statistics import geometric_mean

from harness import shapes
from harness.results import Row, shape_of
from harness.tables import (
    Groups,
    Table,
    by_regime,
    each_case,
    error_table,
    mean_and_worst,
    speed_table,
    speedups,
    transposed,
)
from serving.table import serving_tables

ACTIVATIONS = ("relu", "silu", "gelu")
MOE_ENTRANTS = ("fp8mm", "fp8mm blocks", "torch rowwise", "torch bfloat16")
MATMUL_PAIRS = [
    ("fp8mm", "rowwise"),
    ("fp8mm", "tensorwise"),
    ("fp8mm", "vLLM"),
    ("fp8mm", "rowwise fast"),
    ("fp8mm", "bfloat16"),
    ("fp8mm", "DeepGEMM"),  # Results stored by version 0.1 have it here.
    ("fp8mm fast", "rowwise fast"),
    ("fp8mm fast", "tensorwise fast"),
    ("fp8mm unchained", "rowwise unchained"),
    ("fp8mm unchained", "tensorwise unchained"),
    ("fp8mm unchained", "vLLM unchained"),
    ("fp8mm fast", "vLLM"),
]
LAYER_PAIRS = [
    *(("fp8mm", peer) for peer in ("tensorwise", "rowwise", "DeepGEMM", "vLLM")),
    *(("fp8mm unchained", f"{peer} unchained") for peer in ("tensorwise", "DeepGEMM", "vLLM")),
    *(("fp8mm linear", f"{peer} linear") for peer in ("DeepGEMM", "vLLM")),
]
BLOCK_PAIRS = [
    *(("fp8mm", peer) for peer in ("DeepGEMM", "vLLM", "blockwise", "fp8mm rowwise")),
    ("fp8mm row-major", "fp8mm"),
]
EXPERT_PAIRS = [("fp8mm", "best of vLLM rows"), ("fp8mm blocks", "best of vLLM blocks")]


def summarize(section: str, rows: Sequence[Row], roofline: Sequence[Row]) -> list[Table]:
    each = {row["case"]: [row] for row in rows}
    regimes = by_regime([row for row in rows if "m" in row])
    match section:
        case "error":
            return []
        case "roofline":
            return [_limits_table(rows)]
        case "sustained":
            return [speed_table(each, MATMUL_PAIRS, "sustained_us"), _rates_table(rows)]
        case "host":
            return [_host_table(rows)]
        case "layers" | "other-layers" | "block-layers":
            return [
                speed_table(regimes, LAYER_PAIRS),
                speed_table(regimes, LAYER_PAIRS[:1], "slowest_us"),
                error_table(rows),
            ]
        case "epilogues":
            by_k = {"K from 4096": [row for row in rows if row["k"] >= 4096]}
            by_k |= {"K near 1024": [row for row in rows if row["k"] < 4096], "all": list(rows)}
            pairs = [(f"fp8mm {name}", peer) for name in ACTIVATIONS for peer in ("fp8mm", f"separate {name}")]
            return [speed_table(by_k, [*pairs, ("fp8mm float32", "tensorwise float32")])]
        case "mlp":
            peers = "fp8mm GEMMs alone", "compiled bfloat16", "compiled rowwise"
            return [speed_table(each | {"all": list(rows)}, [("fp8mm", peer) for peer in peers])]
        case "training":
            peers = "bfloat16 compiled", "torchao tensorwise compiled", "torchao rowwise compiled"
            pairs = [("fp8mm", "bfloat16"), *(("fp8mm compiled", peer) for peer in peers)]
            return [speed_table(each, pairs, measure) for measure in ("us", "graph_us")]
        case "frozen":
            pairs = [("fp8mm", "bfloat16"), ("fp8mm FP8 backward", "bfloat16")]
            return [speed_table(each, pairs, measure) for measure in ("us", "graph_us")]
        case "block-scales":
            return [speed_table(regimes, BLOCK_PAIRS), error_table(rows)]
        case "gram":
            return [transposed(speed_table(each, [("fp8mm", "bfloat16"), ("fp8mm", "fp8mm quantized by hand")]))]
        case "serving":
            return serving_tables(rows)
        case "top-k":
            return [_search_table(rows)]
        case "quantize-modes":
            return [_passes_table(rows)]
        case "long-k" | "search":
            return [speed_table(each | {"all": list(rows)}, MATMUL_PAIRS[:2]), _share_table(each, roofline)]
        case "invariant":
            return [speed_table(regimes, [("fp8mm invariant", "fp8mm")])]
        case "odd-n":
            return [speed_table(regimes, [("fp8mm", "fp8mm aligned"), ("fp8mm", "rowwise aligned")])]
        case "repack":
            return [_repack_table(rows)]
        case "quantize":
            return [speed_table(each, [("fp8mm", "compiled"), ("compiled for any M", "compiled")])]
        case "linear":
            return [speed_table(regimes, [("fp8mm", "bfloat16"), ("fp8mm", "compiled + rowwise")])]
        case "grouped":
            main = [row for row in rows if (row["groups"], shape_of(row)) in shapes.GROUPED]
            groups = {"main cases": main, "others": [row for row in rows if row not in main]}
            return [speed_table(groups, [("fp8mm", "torch")])]
        case "groups-along-k" | "groups-along-n":
            pairs = [("fp8mm", "torch"), ("fp8mm", "torch bfloat16"), ("fp8mm from floats", "torch bfloat16")]
            return [speed_table(each | {"all": list(rows)}, pairs)]
        case "moe":
            timed = _with_best_of_vllm(rows)
            by_routing = {row["routing"]: [each for each in timed if each["routing"] == row["routing"]] for row in rows}
            pairs = [(ours, peer) for ours in MOE_ENTRANTS[:2] for peer in MOE_ENTRANTS[2:]]
            return [
                speed_table(by_routing, pairs + EXPERT_PAIRS),
                _floor_table(by_routing, roofline),
                error_table(rows),
            ]
        case _ if section == "shapes" or section in shapes.SUITES:
            return [speed_table(regimes, MATMUL_PAIRS), _share_table(regimes, roofline), error_table(rows)]
    return [each_case(rows)]


def against_fastest_peers(sections: Mapping[str, Sequence[Row]]) -> Table:
    """Gathers the comparisons that matter most from the sections that `run.py peers` runs."""
    layers, blocks = sections.get("layers", []), sections.get("block-scales", [])
    suite = [row for row in blocks if shape_of(row) in shapes.SUITES["suite"]]
    experts = _with_best_of_vllm(sections.get("moe", []))
    unchained = "fp8mm unchained", "tensorwise unchained"
    lines = {
        "vLLM rowwise, layer order, unchained": (layers, "fp8mm unchained", "vLLM unchained"),
        "DeepGEMM, one shape repeated": (suite, "fp8mm", "DeepGEMM"),
        "Its quantizer and DeepGEMM, layer order": (
            sections.get("block-layers", []),
            "fp8mm linear",
            "DeepGEMM linear",
        ),
        "Tensorwise, other models' shapes": (sections.get("models", []), "fp8mm", "tensorwise"),
        "The same, unchained": (sections.get("models", []), *unchained),
        "Tensorwise, other models' layers": (sections.get("other-layers", []), "fp8mm", "tensorwise"),
        "The best of vLLM's experts, row scales": (experts, *EXPERT_PAIRS[0]),
        "The best of vLLM's experts, block scales": (experts, *EXPERT_PAIRS[1]),
    }
    table = [["speed over: geometric mean", *shapes.REGIMES, "all (worst case)"]]
    for name, (rows, ours, peer) in lines.items():
        if ratios := speedups(rows, ours, peer):
            parts = ([ratio for ratio, row in ratios if shapes.regime_of(row["m"]) == each] for each in shapes.REGIMES)
            table.append(
                [name, *(f"{geometric_mean(part):.3f}" if part else "" for part in parts), mean_and_worst(ratios)]
            )
    return table


def _with_best_of_vllm(rows: Sequence[Row]) -> list[Row]:
    def best(times: Mapping[str, float]) -> dict[str, float]:
        kinds = {
            kind: [us for name, us in times.items() if name.startswith(kind)] for kind in ("vLLM rows", "vLLM blocks")
        }
        return {f"best of {kind}": min(each) for kind, each in kinds.items() if each}

    return [row | {"us": row["us"] | best(row["us"])} for row in rows if "us" in row]


def _search_table(rows: Sequence[Row]) -> Table:
    groups = {row["case"]: [row] for row in rows} | {"the plain cases": [row for row in rows if not row["kind"]]}
    table = transposed(speed_table(groups, [("fp8mm", "bfloat16"), ("fp8mm", "fp8mm product alone")]))
    times = [f"{row['us']['fp8mm'] / 1e3:.3f}" if "fp8mm" in row.get("us", {}) else "" for row in rows]
    return [[*line, time] for line, time in zip(table, ["fp8mm, ms", *times, ""], strict=True)]


def _limits(roofline: Sequence[Row]) -> tuple[float, float] | None:
    """Bytes and floating-point operations per microsecond."""
    best = {row["limit"]: (shape_of(row), min(row["us"].values())) for row in roofline if row.get("us")}
    if len(best) < 2:
        return None
    return best["memory"][0].traffic / best["memory"][1], best["compute"][0].flops / best["compute"][1]


def _limits_table(roofline: Sequence[Row]) -> Table:
    table = [["best rate of any entrant", "measured"]]
    if limits := _limits(roofline):
        table += [["memory", f"{limits[0] / 1e6:.2f} TB/s"], ["compute", f"{limits[1] / 1e6:.0f} TFLOP/s"]]
    return table


def _share_table(groups: Groups, roofline: Sequence[Row]) -> Table:
    table = [["share of the measured roofline: geometric mean", *groups]]
    if not (limits := _limits(roofline)):
        return table

    def share(rows: Sequence[Row], name: str) -> str:
        timed = [(shape_of(row), row["us"][name]) for row in rows if name in row.get("us", {})]
        shares = [max(shape.traffic / limits[0], shape.flops / limits[1]) / us for shape, us in timed]
        return f"{geometric_mean(shares):.0%}" if shares else ""

    names = ("fp8mm", "rowwise", "tensorwise", "fp8mm fast", "rowwise fast")
    return table + [[name, *(share(rows, name) for rows in groups.values())] for name in names]


def _floor_table(groups: Groups, roofline: Sequence[Row]) -> Table:
    """The floor is the time to read the touched FP8 weights or to do the arithmetic, whichever is longer."""
    table = [["share of the floor: geometric mean (worst case)", *groups]]
    if not (limits := _limits(roofline)):
        return table

    def share(rows: Sequence[Row], name: str) -> str:
        timed = [row for row in rows if name in row.get("us", {})]
        floors = [(max(row["weight_bytes"] / limits[0], row["flops"] / limits[1]), row) for row in timed]
        return mean_and_worst([(floor / row["us"][name], row) for floor, row in floors])

    return table + [[name, *(share(rows, name) for rows in groups.values())] for name in MOE_ENTRANTS]


def _rates_table(rows: Sequence[Row]) -> Table:
    def rates(row: Row, name: str) -> str:
        times = [row[measure][name] for measure in ("us", "sustained_us") if name in row.get(measure, {})]
        return " / ".join(f"{shape_of(row).flops / us / 1e6:.0f}" for us in times)

    names = dict.fromkeys(name for row in rows for name in row.get("us", {}))
    header = ["TFLOP/s: burst / sustained", *(row["case"] for row in rows)]
    return [header, *([name, *(rates(row, name) for row in rows)] for name in names)]


def _repack_table(rows: Sequence[Row]) -> Table:
    table = [["TB/s, read and written", "repacking", "plain copy"]]
    for _, row in speedups(rows, "fp8mm", "fp8mm in place"):
        times = row["us"]["fp8mm"] - row["us"]["fp8mm in place"], row["us"]["copy"]
        table.append([row["case"], *(f"{2 * row['n'] * row['k'] / us / 1e6:.2f}" if us > 0 else "" for us in times)])
    return table


def _passes_table(rows: Sequence[Row]) -> Table:
    """A copy moves four bytes for each element, and quantizing it must move three."""
    timed = [row for row in rows if "copy" in row.get("us", {})]
    table = [["time over one read and one write", *(row["case"] for row in timed)]]
    for name in dict.fromkeys(name for row in timed for name in row["us"] if name != "copy"):
        shares = [row["us"].get(name, math.nan) / (0.75 * row["us"]["copy"]) for row in timed]
        table.append([name, *(f"{share:.2f}" for share in shares)])
    return table


def _host_table(rows: Sequence[Row]) -> Table:
    table = [["host time", "case", "measured"]]
    products = ("fp8mm", "rowwise"), ("fp8mm out=", "rowwise"), ("fp8mm out=", "rowwise out=")
    for ours, peer in (*products, ("fp8mm linear", "bfloat16 Linear"), ("fp8mm Linear", "bfloat16 Linear")):
        table += [[f"{ours} / {peer}", row["case"], f"{1 / ratio:.2f}"] for ratio, row in speedups(rows, ours, peer)]
    for name in ("fp8mm out=", "rowwise out="):
        for _, row in speedups(rows, name, f"{name}, new M"):
            added = row["us"][f"{name}, new M"] - row["us"][name]
            table.append([f"{name}: added by a new M", row["case"], f"{added:.1f} us"])
    return table
