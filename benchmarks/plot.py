"""Draw the JSON of `benchmarks.run` as a bar chart, or that of `benchmarks.sweep` as curves."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.results import Result, load
from benchmarks.sweep import ITEM_SIZES, OPS
from benchmarks.workloads import GROUPS

LABELS = {"refuse": "refuse", "compile": "torch.compile", "xla": "XLA", "eager": "eager PyTorch"}
COLOURS = {"refuse": "#0072b2", "compile": "#e69f00", "xla": "#009e73", "eager": "#b0b0b0"}


def headline(results: Sequence[Result]) -> Figure:
    """Memory-bound workloads against a copy, and GEMMs against their best peer."""

    def percent_of_best_peer(result: Result, contender: str) -> float:
        return 100 * result.speed_up() * result.time("refuse") / result.time(contender)

    panels = [
        (members, label, score)
        for group, label, score in [
            ("memory", "% of copy speed", Result.percent_of_copy),
            ("gemm", "% of the best peer's speed", percent_of_best_peer),
        ]
        if (members := [result for result in results if result.name in GROUPS[group]])
    ]
    figure = Figure(figsize=(11, 3.8 * len(panels)), layout="constrained")
    for position, (members, label, score) in enumerate(panels, start=1):
        axes = figure.add_subplot(len(panels), 1, position)
        _draw_bars(axes, members, score)
        _finish(axes, label)
    _add_title_and_legend(figure, results)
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


def _draw_bars(
    axes: Axes, results: Sequence[Result], score: Callable[[Result, str], float]
) -> None:
    names = _contenders(results)
    places = np.arange(len(results))
    for position, name in enumerate(names):
        width = 0.8 / len(names)
        offset = (position + 0.5) * width - 0.4
        heights = [score(result, name) for result in results]
        axes.bar(places + offset, heights, width, label=LABELS[name], color=COLOURS[name])
    axes.set_xticks(places, [result.name for result in results], rotation=35, ha="right")
    axes.margins(x=0.01)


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


CHARTS = {"headline": headline, "sweep": sweep}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("chart", choices=list(CHARTS))
    parser.add_argument("results", type=Path, help="a JSON file")
    parser.add_argument("picture", type=Path, help="the SVG or PNG file to write")
    options = parser.parse_args()
    CHARTS[options.chart](load(options.results)).savefig(options.picture, dpi=130)


if __name__ == "__main__":
    main()
