"""Options that every recipe takes, and their defaults."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

Quick = Annotated[bool, typer.Option("--quick", help="A short offline run, on generated data unless you give files.")]
Device = Annotated[str | None, typer.Option(help="mps, cuda or cpu.", show_default="the first that is available")]
Out = Annotated[Path | None, typer.Option(help="The folder for the results.", show_default="results/RECIPE")]
Seed = Annotated[int, typer.Option(min=0, help="The random seed.")]

Settings = TypeVar("Settings", bound=Any)


def with_given(defaults: Settings, **options: Any) -> Settings:
    """Lay the options that were given over a named tuple of defaults."""
    return defaults._replace(**{name: value for name, value in options.items() if value is not None})
