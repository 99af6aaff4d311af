"""Make environments with uv."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def uv(*arguments: object, **options: Any) -> str:
    if shutil.which("uv") is None:
        sys.exit(f"This needs uv. Run it through run.py, which installs that: python3 run.py python {sys.argv[0]} ...")
    command = ["uv", "--quiet", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def create(folder: Path, python: str) -> dict[str, str]:
    """Make an empty environment, and return the variables that activate it."""
    # uv sees only the active one of pyenv's Pythons.
    uv("venv", "--clear", "--python", next(Path.home().glob(f".pyenv/versions/{python}.*/bin/python"), python), folder)
    return os.environ | {"VIRTUAL_ENV": str(folder), "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}
