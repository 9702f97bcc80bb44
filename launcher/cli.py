"""The `softexposure` command. Commands import their work when called, so that `--help` is instant."""

import sys

import typer

from launcher import data_commands
from sharding.errors import UserError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(data_commands.app)


def main() -> None:
    try:
        app()
    except UserError as error:
        sys.exit(f"error: {error}")
