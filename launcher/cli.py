"""The `softexposure` command."""

import io
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from dist_train.runtime.logs import log_to_stdout
from launcher.commands import cluster, data, model, review, shard, train
from sharding.errors import reported

# In the order of use, which is that of `--help`.
COMMANDS: dict[str, dict[str, Callable[..., None] | typer.Typer]] = {
    "Try it": {"demo": train.demo, "doctor": cluster.doctor},
    "Prepare data": {
        "shard": shard.app,
        "inspect": data.inspect,
        "split": data.split,
        "merge": data.merge,
        "labels": data.labels,
        "mask": data.mask,
    },
    "Train": {
        "train": train.train,
        "keys": train.keys,
        "index": train.index,
        "launch": cluster.launch,
        "ray-node": cluster.ray_node,
    },
    "Use a model": {
        "evaluate": model.evaluate,
        "report": model.report,
        "predict": model.predict,
        "export": model.export,
    },
    "Improve the labels": {
        "suggest": model.suggest,
        "review": review.review,
        "tasks": review.tasks,
        "answers": review.answers,
        "relabel": data.relabel,
    },
}


class _InOrderOfUse(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return [name for commands in COMMANDS.values() for name in commands]


app = typer.Typer(
    cls=_InOrderOfUse,
    help="Train multi-label image classifiers on partially labelled data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for panel, commands in COMMANDS.items():
    for name, command in commands.items():
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, rich_help_panel=panel)
        else:
            app.command(name, rich_help_panel=panel)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"softexposure {version('softexposure')}")
        raise typer.Exit


@app.callback()
def _begin(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    log_to_stdout()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Summaries hold users' names, which a locale may lack.
        sys.stdout.reconfigure(errors="backslashreplace")
    with reported():
        app(prog_name="softexposure")
