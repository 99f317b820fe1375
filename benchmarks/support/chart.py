"""Draws the README's chart: python -m benchmarks.support.chart RESULTS.json docs/benchmarks.svg"""

import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

LABELS = {
    "large": "3x224x224 floats",
    "small": "32 floats",
    "tokens": "Tokenising",
    "jpeg": "JPEG decoding",
    "short": "Six-batch epochs",
    "rows": "Rows of a 188 MB array",
}
COLOURS = {"feedline": "#1b6ca8", "torch": "#e8833a", "best peer": "#8a8a8a"}


def draw(results: dict, path: str) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(7.5, 4), layout="constrained")
    for row, name in enumerate(LABELS):
        rates = [(statistics.median(each["rounds"]), each) for each in results[name] if not each["failure"]]
        best, winner = max(((rate, each["name"]) for rate, each in rates if each["role"] == "peer"))
        for offset, (contender, colour) in enumerate(COLOURS.items(), -1):
            ratio = max((rate for rate, each in rates if each["name"] == contender), default=best) / best
            bar = axes.barh(row + offset * 0.28, ratio, 0.26, color=colour, label=None if row else contender)
            axes.bar_label(bar, [winner if contender == "best peer" else f"{ratio:.2f}"], padding=3, fontsize=8)
    axes.set_yticks(range(len(LABELS)), LABELS.values())
    axes.invert_yaxis()
    axes.set_xlabel("Samples a second, as a multiple of the best of five tuned peers")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text())["suites"]["engine"], sys.argv[2])
