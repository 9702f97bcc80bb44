"""Commands that make and describe data sets."""

import typer

app = typer.Typer()
