"""Commands that train."""

import os
from pathlib import Path
from typing import Annotated

import typer

Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [KEY=VALUE]...",
        help="A YAML file or a recipe's name, then settings. `softexposure keys` lists them.",
        show_default=False,
    ),
]
Ranks = Annotated[
    int | None,
    typer.Option(min=1, max=256, help="Ranks to start here. Default: one a GPU, or one on the CPU."),
]


def train(settings: Settings = None, ranks: Ranks = None) -> None:
    """Train a model: data.train=DATASET data.val=DATASET run.dir=FOLDER. The same command resumes."""
    _run("train", settings or [], ranks)


def index(settings: Settings = None, ranks: Ranks = None) -> None:
    """Compute the embeddings and neighbours that `train` needs with the same settings, ahead of time."""
    _run("index", settings or [], ranks)


def keys() -> None:
    """List the settings, their defaults and the recipes."""
    from dist_train.config.parsing import recipes
    from dist_train.config.schema import Config

    for name, section in Config():
        for key, field in type(section).model_fields.items():
            default = "" if field.default is None else f"={field.default}"
            print(f"{name}.{key}{default}\n    {' '.join((field.description or '').split())}")
    print(f"\nRecipes: {', '.join(recipes())}")


def demo(
    out: Annotated[
        Path | None, typer.Option(help="Keep the images, data sets and runs in this new folder.")
    ] = None,
) -> None:
    """Draw images, hide most of their labels, and train with and without soft exposure."""
    from launcher.demo import run_demo

    run_demo(out)


def _run(job: str, settings: list[str], ranks: int | None) -> None:
    from dist_train.config.parsing import parse

    config = parse(settings)
    if "WORLD_SIZE" not in os.environ:
        import torch

        ranks = ranks or (0 if config.engine.device == "cpu" else torch.cuda.device_count())
        if ranks > 1:
            from launcher.cluster.local import run_ranks

            raise typer.Exit(run_ranks([job, *settings], ranks))
    from dist_train.runtime.interrupts import exit_statuses
    from dist_train.training import jobs

    with exit_statuses():
        getattr(jobs, job)(config)
