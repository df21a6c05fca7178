"""Draws a suite's speed over each peer against M."""

from pathlib import Path
from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure

from harness.results import Document
from harness.tables import speedups

PEERS = {
    "bfloat16": ("bfloat16 matmul", "#999999"),
    "rowwise": ("torch._scaled_mm, rowwise scales", "#0072B2"),
    "tensorwise": ("torch._scaled_mm, tensorwise scales", "#D55E00"),
    "vLLM": ("vLLM's CUTLASS kernels, rowwise scales", "#009E73"),
}


def draw(document: Document, path: Path) -> None:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for peer, (label, colour) in PEERS.items():
        points = [(row["m"], ratio) for ratio, row in speedups(document["rows"], "fp8mm", peer)]
        if points:
            rows = sorted({m for m, _ in points})
            means = [geometric_mean(ratio for m, ratio in points if m == chosen) for chosen in rows]
            axes.plot(rows, means, color=colour, linewidth=2, label=f"over {label}")
            axes.scatter([m for m, _ in points], [ratio for _, ratio in points], 12, colour, alpha=0.5, linewidths=0)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    ticks = sorted({row["m"] for row in document["rows"]})
    axes.set_xticks(ticks, [str(m) for m in ticks])
    axes.set_xlabel("M (a dot for each weight shape; lines are geometric means)")
    axes.set_ylabel("speed of fp8mm over the peer")
    axes.set_title(f"fp8mm.matmul, accurate accumulation, on {document['environment']['gpu']}")
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    # The same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "fp8mm", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
