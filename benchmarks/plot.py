"""Draw the JSON files of the benchmarks: an overview of several, or the curves of a sweep."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.chained_workloads import EIGHT
from benchmarks.everyday import PROGRAMS
from benchmarks.model_workloads import MODELS
from benchmarks.results import Result, geometric_mean, load
from benchmarks.sweep import ITEM_SIZES, OPS
from benchmarks.workloads import GROUPS

LABELS = {"refuse": "refuse", "compile": "torch.compile", "xla": "XLA", "eager": "eager PyTorch"}
COLOURS = {"refuse": "#0072b2", "compile": "#e69f00", "xla": "#009e73", "eager": "#b0b0b0"}
OVERVIEW = {
    "memory-bound workloads": GROUPS["memory"],
    "products with epilogues": GROUPS["gemm"],
    "chains, such as attention": EIGHT,
    "everyday programs": PROGRAMS,
    "PyTorch models": MODELS,
}


def overview(results: Sequence[Result]) -> Figure:
    """A dot for each workload, at its speed over the best peer's."""
    groups = {
        label: speed_ups
        for label, names in OVERVIEW.items()
        if (speed_ups := [result.speed_up() for result in results if result.name in names])
    }
    figure = Figure(figsize=(9, 1 + 0.45 * len(groups)), layout="constrained")
    axes, rng = figure.add_subplot(), np.random.default_rng(0)
    for place, speed_ups in enumerate(groups.values()):
        heights, mean = place + rng.uniform(-0.2, 0.2, len(speed_ups)), geometric_mean(speed_ups)
        axes.scatter(speed_ups, heights, s=16, color=COLOURS["refuse"], alpha=0.6, linewidths=0)
        axes.vlines(mean, place - 0.35, place + 0.35, color=COLOURS["compile"], linewidth=2.5)
    axes.axvline(1, color="black", linewidth=0.6, linestyle="--")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(groups)), [f"{len(x)} {label}" for label, x in groups.items()])
    axes.invert_yaxis()
    device = max(result.device for result in results)
    axes.set_xlabel(f"Speed over the best peer's, on an {device}. Bars are geometric means.")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def sweep(results: Sequence[Result]) -> Figure:
    """A panel for each op and dtype."""
    figure = Figure(figsize=(13, 6), layout="constrained")
    grid = figure.subplots(len(ITEM_SIZES), len(OPS), sharex=True, squeeze=False)
    highest = np.nanmax([r.percent_of_copy(name) for r in results for name in LABELS])
    for panels, dtype in zip(grid, ITEM_SIZES, strict=True):
        for axes, (op, function) in zip(panels, OPS.items(), strict=True):
            members = [r for r in results if (r.function, r.dtype) == (function.__name__, dtype)]
            _draw_curves(axes, members)
            axes.set(title=f"{op}, {dtype}", ylim=(0, 1.05 * max(100, highest)))
            _finish(axes, "% of copy speed" if axes is panels[0] else "")
    figure.supxlabel("row width")
    _add_title_and_legend(figure, results)
    return figure


def _contenders(results: Sequence[Result]) -> list[str]:
    return [name for name in LABELS if any(name in result.microseconds for result in results)]


def _draw_curves(axes: Axes, results: Sequence[Result]) -> None:
    results = sorted(results, key=lambda result: result.shapes[0][1])
    widths = [result.shapes[0][1] for result in results]
    for name in _contenders(results):
        speeds = [result.percent_of_copy(name) for result in results]
        layer = 3 if name == "refuse" else 2
        axes.plot(widths, speeds, ".-", label=LABELS[name], color=COLOURS[name], zorder=layer)
    axes.set_xscale("log", base=2)


def _finish(axes: Axes, label: str) -> None:
    axes.axhline(100, color="black", linewidth=0.6, linestyle="--")
    axes.set_ylabel(label)
    axes.spines[["top", "right"]].set_visible(False)


def _add_title_and_legend(figure: Figure, results: Sequence[Result]) -> None:
    device = max(result.device for result in results)
    handles: dict[str, Artist] = {}
    for axes in figure.axes:
        artists, labels = axes.get_legend_handles_labels()
        handles.update(zip(labels, artists, strict=True))
    figure.legend(
        list(handles.values()),
        list(handles),
        title=f"{device}: higher is better",
        loc="outside upper center",
        ncols=len(handles),
        frameon=False,
    )


CHARTS = {"overview": overview, "sweep": sweep}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("chart", choices=list(CHARTS))
    parser.add_argument("results", type=Path, nargs="+", help="JSON files")
    parser.add_argument("picture", type=Path, help="the SVG or PNG file to write")
    options = parser.parse_args()
    results = [result for path in options.results for result in load(path)]
    with rc_context({"svg.fonttype": "none"}):  # text stays text, and the file small
        CHARTS[options.chart](results).savefig(options.picture, dpi=130)


if __name__ == "__main__":
    main()
