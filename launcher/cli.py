"""The `softexposure` command. Commands import their work when called, so that `--help` is instant."""

import typer

from launcher import cluster_commands, data_commands, model_commands, train_commands
from sharding.errors import reported

app = typer.Typer(
    help="Train multi-label image classifiers on partially labelled data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(data_commands.app)
app.add_typer(train_commands.app)
app.add_typer(cluster_commands.app)
app.add_typer(model_commands.app)


def main() -> None:
    with reported():
        app(prog_name="softexposure")
