"""Draws the rows that scripts/bench --json wrote: a panel for each workload, with its floor."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    options = parser.parse_args()

    times: dict[str, dict[str, float]] = {}
    for row in json.loads(options.figures.read_text()):
        bars = times.setdefault(row["workload"], {})
        if "floor_ms" in row:
            bars["floor"] = sum(row["floor_ms"].values())
        bars[row["system"]] = min(row["step_ms"], bars.get(row["system"], row["step_ms"]))

    plt.rcParams["svg.fonttype"] = "none"
    figure = plt.figure(figsize=(7, 1.7 * len(times)), layout="constrained")
    for number, (workload, bars) in enumerate(times.items(), start=1):
        axes = figure.add_subplot(len(times), 1, number)
        colours = [{"dstrain": "tab:blue", "floor": "lightgrey"}.get(name, "grey") for name in bars]
        axes.bar_label(axes.barh(list(bars), list(bars.values()), color=colours), fmt="{:,.0f}", padding=3)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        axes.set(xlabel=f"{workload}: milliseconds a step")
    figure.savefig(options.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
