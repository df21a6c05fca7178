"""Tables of speed, from a section's rows."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean, median

from harness import shapes
from harness.results import Row, is_ours

Table = list[list[str]]
Groups = Mapping[str, Sequence[Row]]

QUALIFIERS = {"graph_us": " in a CUDA graph", "slowest_us": " in the slowest capture", "sustained_us": " sustained"}


def speedups(rows: Iterable[Row], ours: str, peer: str, measure: str = "us") -> list[tuple[float, Row]]:
    """The peer's time over ours, in each row that has both."""
    timed = (row for row in rows if {ours, peer} <= row.get(measure, {}).keys())
    return [(row[measure][peer] / row[measure][ours], row) for row in timed]


def by_regime(rows: Sequence[Row]) -> Groups:
    groups = {name: [row for row in rows if shapes.regime_of(row["m"]) == name] for name in shapes.REGIMES}
    return {name: members for name, members in groups.items() if members} | {"all": list(rows)}


def speed_table(groups: Groups, pairs: Sequence[tuple[str, str]], measure: str = "us") -> Table:
    table = []
    for ours, peer in pairs:
        ratios = [speedups(rows, ours, peer, measure) for rows in groups.values()]
        if any(ratios):
            table.append([f"{ours} / {peer}", *map(mean_and_worst, ratios)])
    several = any(len(rows) > 1 for rows in groups.values())
    title = "speed" + QUALIFIERS.get(measure, "")
    return [[f"{title}: geometric mean (worst case)" if several else title, *groups], *table]


def mean_and_worst(ratios: Sequence[tuple[float, Row]]) -> str:
    if not ratios:
        return ""
    worst, row = min(ratios, key=lambda pair: pair[0])
    mean = f"{geometric_mean(ratio for ratio, _ in ratios):.3f}"
    return mean if len(ratios) == 1 else f"{mean} ({worst:.3f} at {row['case']})"


def each_case(rows: Sequence[Row]) -> Table:
    """Returns a line for each case, with the speed of each of our entrants over each peer."""
    names = dict.fromkeys(name for row in rows for name in row.get("us", {}))
    pairs = [(ours, peer) for ours in names for peer in names if is_ours(ours) and not is_ours(peer)]
    groups = {row["case"]: [row] for row in rows} | ({"all": list(rows)} if len(rows) > 1 else {})
    return transposed(speed_table(groups, pairs))


def transposed(table: Table) -> Table:
    return [list(line) for line in zip(*table, strict=True)]


def error_table(rows: Sequence[Row]) -> Table:
    """Entrants that only repeat another's call behind a foreign kernel are left out."""
    names = dict.fromkeys(name for row in rows for name in row.get("error", {}) if "unchained" not in name)
    errors = {name: [row["error"][name] for row in rows if name in row.get("error", {})] for name in names}
    lines = [[name, f"{median(each):.1e}", f"{max(each):.1e}"] for name, each in errors.items()]
    return [["relative error", "median", "worst"], *lines]


def markdown(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [table[0], ["-" * width for width in widths], *table[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
