"""Commands that make and describe data sets."""

import json
from pathlib import Path
from typing import Annotated

import typer

from launcher.commands import data_flags as flags
from sharding.options import Protocol


def inspect(
    dataset: flags.Source,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Also read every image against its checksum.")
    ] = False,
) -> None:
    """Show a data set's counts, label density and rarest classes."""
    from sharding import describe
    from sharding.dataset import Dataset

    opened = Dataset.open(dataset)
    if verify:
        describe.verify(opened)
    facts = describe.describe(opened)
    print(json.dumps(facts, indent=2) if as_json else describe.as_text(facts))


def mask(
    dataset: flags.Source,
    protocol: Annotated[Protocol, typer.Option(help="Which labels stay known.")],
    out: flags.Out,
    keep: Annotated[
        float | None, typer.Option(help="The share to keep, where the protocol takes one.")
    ] = None,
    per_class: Annotated[
        int | None, typer.Option(help="Labels to keep of each class, for per-class and spot-check.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same mask.")] = 0,
    checks: Annotated[int | None, typer.Option(min=1, help="Labels to keep, for likeliest.")] = None,
    scores: Annotated[
        Path | None, typer.Option(metavar="FILE", help="From `predict --top-k 0`, where a model chooses.")
    ] = None,
    onto: Annotated[
        str | None, typer.Option(metavar="DATASET", help="An earlier mask, whose labels stay known too.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="CLASS", help="Label only this class anew. Repeatable.")
    ] = None,
) -> None:
    """Hide labels. The new data set shares the images of the old one."""
    from sharding import masks

    print(
        masks.mask(
            dataset,
            out,
            protocol,
            keep,
            per_class,
            seed,
            checks=checks,
            scores=scores,
            onto=onto,
            only=only or (),
        )
    )


def relabel(
    dataset: flags.Source,
    labels: flags.Labels,
    out: flags.Out,
    classes: Annotated[Path | None, typer.Option(metavar="FILE", help="Classes to add, one a line.")] = None,
    minus_one: flags.MinusOneMeans = None,
    skip_missing: flags.SkipMissing = False,
) -> None:
    """Add or correct labels. The new data set shares the images of the old one."""
    from sharding.relabel import relabel

    print(relabel(dataset, labels, out, classes, minus_one, skip_missing))
