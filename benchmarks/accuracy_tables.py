"""The accuracy benchmark's results as Markdown tables and a plot."""

import math
from statistics import fmean

from matplotlib.figure import Figure

from benchmarks.accuracy_cases import (
    MASKS,
    PEER_LOSSES,
    PLOTS,
    RANDOM,
    RENAMED,
    ROUNDS,
    SEEDS,
    SHARES,
    TARGETS,
    TUNED_ON,
    Case,
    cases,
    rounds,
)


def mean(results: dict[Case, dict], case: Case, key: str = "map") -> float:
    """Over the seeds that have been run, or NaN."""
    found = [results[one][key] for seed in SEEDS if (one := case._replace(seed=seed)) in results]
    return fmean(found) if found else math.nan


def table(header, rows) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def trials_table(results: dict[Case, dict], models: list[str]) -> str:
    rows = {model: [mean(results, Case(model, labels)) for labels in TUNED_ON] for model in models}
    cells = ([model, *(f"{value:.2f}" for value in (*row, fmean(row)))] for model, row in rows.items())
    return table(["model", *TUNED_ON, "mean"], cells)


def tables(results: dict[Case, dict]) -> str:
    def figure(*case, key="map"):
        return f"{mean(results, Case(*case), key):.1f}".replace("nan", "")

    def targets(model):
        for labels in TARGETS:
            peers = [results[case] for loss in PEER_LOSSES if (case := Case(model, labels, loss)) in results]
            if (own := results.get(Case(model, labels))) and peers:
                estimate, low, high = (own[key] / own["truth"] for key in ("estimate", "low", "high"))
                ratio = f"{estimate:.2f} ({low:.2f} to {high:.2f}){' ?' * own['undetermined']}"
                pairs = (
                    f"{figure(model, labels, key=key)} / {max(peer[key] for peer in peers):.1f}"
                    for key in ("map", "f1", "best_f1")
                )
                yield [labels, f"{own['truth']:,}", ratio, *pairs]

    columns = [("zero-shot",), ("scikit-learn",), ("default", "pasl"), ("default", "llr"), ("default",)]
    main = [[labels, *(figure(model, labels, *loss) for model, *loss in columns)] for labels in MASKS]
    names = [
        [labels, figure("default", labels), figure("nameless", labels)]
        + [figure("default", labels + how) for how in ("+shuffled", "+codes")]
        for labels in RENAMED
    ]
    answers = [
        [
            name,
            model,
            *(f"{figure(model, labels)} / {figure(model, labels, key='f1')}" for labels in rounds(name)),
        ]
        for name in ROUNDS
        for model in ("default", "probe")
    ]
    header = ["labels", "missing", "estimate over truth", "mAP / peer's", "F1 / peer's", "best F1 / peer's"]
    return "\n\n".join(
        [
            table(["labels", "zero-shot", "scikit-learn", "`pasl`", "`llr`", "default"], main),
            table(["labels", "true names", "no names", "shuffled", "codes"], names),
            table(
                ["model", "labels", "loss", "mAP"], [[*case[:3], figure(*case)] for case in cases()["small"]]
            ),
            table(header, targets("default")),
            table(header, targets("probe")),
            table(["answers", "model", *map(str, range(6))], answers),
            table(["random checks", "mAP"], [[labels, figure("default", labels)] for labels in RANDOM]),
        ]
    )


def plot(results: dict[Case, dict], path) -> None:
    if not all(case in results for case in cases()["paper"]):
        return
    figure = Figure((9, 3.6), layout="constrained")
    colours = {loss: f"C{number}" for number, loss in enumerate(dict.fromkeys(PLOTS[0] + PLOTS[1]))}
    for axes, losses in zip(figure.subplots(1, 2, sharey=True), PLOTS, strict=True):
        for loss, marker in zip(losses, "ox^sD", strict=True):
            points = [float(results[Case("probe", f"coco-keep{share}", loss)]["map"]) for share in SHARES]
            axes.plot(SHARES, points, marker=marker, markersize=4, color=colours[loss], label=loss)
        axes.set(xlabel="positives kept (%)", xticks=SHARES)
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
    figure.axes[0].set_ylabel("mAP of a linear probe")
    figure.savefig(path, dpi=100)
