"""The accuracy benchmark's results as Markdown tables and a plot."""

from statistics import mean, stdev

from matplotlib.figure import Figure

from benchmarks.accuracy_cases import LOSSES, MASKS, PLOTS, SHARES, VARIANTS, Case


def tables(results: dict[Case, dict]) -> str:
    def scores(model, labels, loss):
        return [float(row["map"]) for case, row in results.items() if case[:3] == (model, labels, loss)]

    def cell(values):
        return "" if not values else f"{mean(values):.1f}" + (f" ± {stdev(values):.1f}" if values[1:] else "")

    lines = []
    for model, shown in (("tuned", ["se-i", "ls", *LOSSES]), ("probe", LOSSES)):
        header = [model, *(f"`{loss}`" for loss in shown), "full labels", "gap closed"]
        rows = [header, ["---"] * len(header)]
        for labels in MASKS:
            found = [scores(model, labels, loss) for loss in shown]
            full = scores(model, f"{labels.split('-')[0]}-full", "cse")
            peer = max(mean(values) for values in found[-len(LOSSES) : -1])
            closed = (mean(found[-1]) - peer) / (mean(full) - peer)
            rows.append([labels, *map(cell, found), cell(full), f"{closed:.0%}"])
        lines += [*(f"| {' | '.join(row)} |" for row in rows), ""]
    lines += [
        f"{loss}, {name}: {cell(scores(name, 'coco-paper10', loss))}" for name, (loss, _) in VARIANTS.items()
    ]
    return "\n".join(lines)


def plot(results: dict[Case, dict], path) -> None:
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
