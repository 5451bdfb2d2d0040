"""Draws each experiment's CSV file in a folder: the mean over the seeds, and their range."""

import csv
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#555555"]


def draw(path: Path) -> None:
    panels: dict[tuple[str, str], dict[str, dict[float, list[float]]]] = defaultdict(
        lambda: defaultdict(lambda: defaultdict(list))
    )
    for row in csv.DictReader(path.read_text().splitlines()):
        panel = panels[row["measure"], row["x_name"]]
        panel[row["series"]][float(row["x"])].append(float(row["value"]))
    figure, axes = plt.subplots(
        1, len(panels), figsize=(1 + 3.3 * len(panels), 2.9), squeeze=False, layout="constrained"
    )
    for axis, ((measure, x_name), panel) in zip(axes[0], panels.items(), strict=True):
        for (series, points), colour, marker in zip(panel.items(), COLOURS, "os^Dv", strict=False):
            x, y = list(points), np.array(list(points.values()))
            y[y == 0] = np.nan  # What has underflowed has no place on a logarithmic axis.
            axis.plot(x, y.mean(1), color=colour, marker=marker, markersize=4, label=series)
            axis.fill_between(x, y.min(1), y.max(1), color=colour, alpha=0.15, linewidth=0)
        if x_name not in ("steps", "its rank", "share on the nearer"):
            axis.set_xscale("log", base=2)
            axis.xaxis.set_major_formatter("{x:g}")
        if x_name == "its rank":
            axis.set_xticks(x)
        if measure == "score" or measure.startswith(("accuracy", "score without", "a lone")):
            axis.set_ylim(0, 1.03)
        elif axis.dataLim.ymax > 20 * axis.dataLim.ymin:
            axis.set_yscale("log")
        else:
            axis.set_ylim(0, 1.15 * axis.dataLim.ymax)
        axis.set(title=measure, xlabel=x_name)
        axis.spines[["top", "right"]].set_visible(False)
        axis.legend(frameon=False, fontsize=8)
    figure.savefig(path.with_suffix(".png"), dpi=90)


if __name__ == "__main__":
    for table in sorted(Path(sys.argv[1]).glob("*.csv")):
        draw(table)
