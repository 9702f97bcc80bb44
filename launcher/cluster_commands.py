"""Commands that start and check jobs on clusters."""

import typer

app = typer.Typer()
