"""The report's charts, as SVG. They hold no user's text: the page's legend says which colour is which run."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FixedLocator, MaxNLocator, NullFormatter

from dist_train.evaluation.metrics import RECALLS
from dist_train.report.run_summary import RunSummary
from dist_train.runtime.files import read_json

COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#475569")
POINTS = 200
"""Steps are averaged down to about this many."""
MAX_MARKERS = 1500
"""Beyond that, a scatter's markers are drawn as one picture."""
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "softexposure",
    "font.size": 9,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#cbd5e1",
    "axes.labelcolor": "#475569",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eef2f7",
    "xtick.color": "#64748b",
    "ytick.color": "#64748b",
}


def draw(runs: Sequence[RunSummary]) -> dict[str, bytes]:
    """By title. A chart with nothing to show is left out."""
    charts = {}
    with matplotlib.rc_context(STYLE):
        for title, plot in CHARTS.items():
            figure = Figure((4.4, 2.7), layout="constrained")
            axes = figure.add_subplot()
            plot(axes, list(zip(runs, COLOURS, strict=False)))
            if axes.has_data():
                figure.savefig(file := io.BytesIO(), format="svg", dpi=200, metadata={"Date": None})
                charts[title] = file.getvalue()
    return charts


Coloured = list[tuple[RunSummary, str]]


def _loss(axes: Axes, runs: Coloured) -> None:
    for run, colour in runs:
        rows = run.curves[np.isfinite(run.curves["loss"])]
        if len(rows):
            axes.plot(_means(rows["step"]), _means(rows["loss"]), color=colour, linewidth=1.3)
    _by_step(axes, "loss")


def _map(axes: Axes, runs: Coloured) -> None:
    for run, colour in runs:
        rows = run.curves[np.isfinite(run.curves["map"])]
        if len(rows):
            axes.plot(rows["step"], rows["map"], "o-", color=colour, linewidth=1.3, markersize=3.5)
            if (chance := read_json(run.run.evaluation).get("map_chance")) is not None:
                axes.axhline(chance, color=colour, linewidth=0.8, linestyle="--")
                axes.annotate("chance", (0, chance), (4, 3), textcoords="offset points", color="#64748b")
    _by_step(axes, "mAP")


def _speed(axes: Axes, runs: Coloured) -> None:
    for run, colour in runs:
        if len(rows := run.curves):
            speeds = _means(rows["images"]) / _means(rows["seconds"])
            axes.plot(_means(rows["step"]), speeds, color=colour, linewidth=1.3)
    axes.set_ylim(bottom=0)
    _by_step(axes, "images a second")


def _time(axes: Axes, runs: Coloured) -> None:
    stages = {stage: None for run, _ in runs for stage in run.timings}
    order = sorted(stages, key=lambda stage: -max(run.timings.get(stage, 0) for run, _ in runs))
    height = 0.8 / len(runs)
    for number, (run, colour) in enumerate(runs):
        places = np.arange(len(order)) - 0.4 + (number + 0.5) * height
        axes.barh(places, [run.timings.get(stage, 0) for stage in order], height, color=colour)
    axes.set_yticks(range(len(order)), order, parse_math=False)
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    axes.set_xlabel("seconds")


def _frequency(axes: Axes, runs: Coloured) -> None:
    for run, colour in runs:
        known = run.known_positives()
        rows = run.scorecard.classes if run.scorecard else []
        points = [
            (known[row["label"]], row["ap"])
            for row in rows
            if row["ap"] is not None and row["label"] in known
        ]
        if points:
            many = len(points) > MAX_MARKERS
            size, alpha = (3, 0.3) if many else (14, 0.65)
            counts, precisions = np.transpose(points)
            axes.scatter(counts, precisions, size, colour, alpha=alpha, linewidths=0, rasterized=many)
    axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    steps = (1, 3) if axes.get_xlim()[1] < 3000 else (1,)
    axes.xaxis.set_major_locator(FixedLocator([0, *(step * 10**n for n in range(9) for step in steps)]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="known positives in training", ylabel="AP", ylim=(-2, 102))


def _precision_recall(axes: Axes, runs: Coloured) -> None:
    for run, colour in runs:
        if run.scorecard and run.scorecard.curves:
            curves = np.array(list(run.scorecard.curves.values()))
            axes.fill_between(
                100 * RECALLS,
                *np.quantile(curves, [0.25, 0.75], axis=0),
                color=colour,
                alpha=0.12,
                linewidth=0,
            )
            axes.plot(100 * RECALLS, np.median(curves, 0), color=colour, linewidth=1.3)
    axes.set(xlabel="recall", ylabel="precision: median class and quartiles", xlim=(0, 100), ylim=(-2, 102))


def _chances(axes: Axes, runs: Coloured) -> None:
    for run, colour in runs:
        if run.unknowns and (counts := run.unknowns.histogram) is not None:
            edges = np.linspace(0, 1, len(counts) + 1)
            axes.stairs(counts, edges, fill=True, color=colour, alpha=0.12)
            axes.stairs(counts, edges, color=colour, linewidth=1.3)
    axes.set(xlabel="calibrated probability of being present", ylabel="unknown labels", yscale="log")
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_minor_formatter(NullFormatter())


def _by_step(axes: Axes, label: str) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set(xlabel="step", ylabel=label)
    axes.set_xlim(left=0)


def _means(values: np.ndarray) -> np.ndarray:
    return np.array([part.mean() for part in np.array_split(values, min(POINTS, len(values)))])


CHARTS = {
    "Training loss": _loss,
    "Validation mAP": _map,
    "Speed": _speed,
    "Where the time went": _time,
    "AP against class frequency": _frequency,
    "Precision against recall": _precision_recall,
    "What the exposure stage believes": _chances,
}
