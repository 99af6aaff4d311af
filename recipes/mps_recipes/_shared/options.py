"""Options that every recipe takes, and their defaults."""

from pathlib import Path
from typing import Annotated, Any, Protocol, Self, TypeVar

import typer

from .limits import MAX_SEED

Quick = Annotated[bool, typer.Option("--quick", help="A short offline run, on generated data unless you give files.")]
Device = Annotated[str | None, typer.Option(help="mps, cuda or cpu.", show_default="the first that is available")]
Out = Annotated[Path | None, typer.Option(help="The folder for the results.", show_default="results/RECIPE")]
Seed = Annotated[int, typer.Option(min=0, max=MAX_SEED, help="The random seed.")]
Resume = Annotated[bool, typer.Option("--resume", help="Resume from the last checkpoint in --out.")]


class _NamedTuple(Protocol):
    def _replace(self, *_: Any, **changes: Any) -> Self: ...


Settings = TypeVar("Settings", bound=_NamedTuple)


def with_given(defaults: Settings, **options: object) -> Settings:
    """Return a recipe's settings, with the options that the user gave in place of the defaults.

    Args:
        defaults: A named tuple of default settings.
        **options: New values for its fields. None means that the option was not given.
    """
    return defaults._replace(**{name: value for name, value in options.items() if value is not None})
