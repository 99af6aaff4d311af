"""Options that every recipe takes."""

from pathlib import Path
from typing import Annotated

import typer

Quick = Annotated[bool, typer.Option("--quick", help="A short offline run, on generated data unless you give files.")]
Device = Annotated[str | None, typer.Option(help="mps, cuda or cpu.", show_default="the first that is available")]
Out = Annotated[Path | None, typer.Option(help="The folder for the results.", show_default="results/RECIPE")]
Seed = Annotated[int, typer.Option(min=0, help="The random seed.")]
