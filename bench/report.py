"""Turns saved results into summary.md, tables.md and speedup.svg. Needs no GPU."""

import argparse
import importlib.util
from collections.abc import Sequence
from pathlib import Path

from harness import results
from harness.results import Document, Row
from harness.tables import Table, markdown
from sections.summaries import against_fastest_peers, summarize

MEASURES = {
    "us": ("microseconds", "{:.1f}"),
    "slowest_us": ("microseconds, slowest capture", "{:.1f}"),
    "graph_us": ("microseconds, in a CUDA graph", "{:.1f}"),
    "sustained_us": ("microseconds, sustained", "{:.1f}"),
    "extra_mb": ("extra MB", "{:.1f}"),
    "error": ("relative error", "{:.1e}"),
}


def write_report(folder: Path) -> str:
    """Write the files into the folder that holds the JSON, and return the summary."""
    documents = results.load(folder)
    roofline = documents.get("roofline", {}).get("rows", [])
    summary, details = ["# Summary"], ["# Every measurement"]
    for section, document in documents.items():
        rows = document["rows"]
        heading = [f"## {section}", _provenance(document)]
        # Errors are a section's subject only where nothing is timed; the JSON has them all.
        timed = any("us" in row for row in rows)
        measured = [_measure_table(rows, name) for name in MEASURES if name != "error" or not timed]
        headlines = summarize(section, rows, roofline) or measured
        summary += heading + _problems(document) + [markdown(table) for table in headlines if len(table) > 1]
        details += heading + [markdown(table) for table in measured if len(table) > 1]
    if len(table := against_fastest_peers({section: document["rows"] for section, document in documents.items()})) > 1:
        summary += ["## Against the fastest peers", markdown(table)]
    for name, blocks in (("summary.md", summary), ("tables.md", details)):
        (folder / name).write_text("\n\n".join(blocks) + "\n")
    if documents.get("suite", {}).get("rows") and importlib.util.find_spec("matplotlib"):
        from harness.plot import draw

        draw(documents["suite"], folder / "speedup.svg")
    return "\n\n".join(summary)


def _provenance(document: Document) -> str:
    environment = document["environment"]
    machine = f"{environment['gpu']}, driver {environment['driver']}" if "gpu" in environment else environment["cpu"]
    peer = "torch" if "gpu" in environment else "numpy"
    return f"{machine}; {peer} {environment['versions'][peer]}; commit {environment['commit']}; {environment['date']}."


def _problems(document: Document) -> list[str]:
    """Whatever is missing from the figures, so that a mean over fewer cases does not pass for the whole."""
    lines = [f"**Incomplete:** {document['failure']}"] if document["failure"] else []
    for kind, label in (("wrong", "**Wrong, and not timed:**"), ("refused", "Refused:")):
        cases: dict[str, list[tuple[str, str]]] = {}
        for row in document["rows"]:
            for name, reason in row.get(kind, {}).items():
                cases.setdefault(name, []).append((row["case"], reason))
        lines += [f"{label} {name} in {len(found)} cases, first {': '.join(found[0])}" for name, found in cases.items()]
    return lines


def _measure_table(rows: Sequence[Row], measure: str) -> Table:
    title, number = MEASURES[measure]
    rows = [row for row in rows if measure in row]
    names = list(dict.fromkeys(name for row in rows for name in row[measure]))
    notes = [key for key in ("kernel", "fast_promotes") if any(key in row for row in rows)]
    table = [[title, *names, *notes]]
    for row in rows:
        cells = [number.format(row[measure][name]) if name in row[measure] else "" for name in names]
        table.append([row["case"], *cells, *(str(row[key]) for key in notes)])
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where run.py wrote its JSON files")
    folder = parser.parse_args().folder
    try:
        if not results.load(folder):
            parser.error(f"{folder} holds no results; make some with bench/run.py --out {folder}")
    except ValueError as error:
        parser.error(str(error))
    print(write_report(folder))


if __name__ == "__main__":
    main()
