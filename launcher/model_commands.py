"""Commands that use a trained model."""

import typer

app = typer.Typer()
