"""The ``mps-recipes`` command."""

import sys

from mps_ports.support import require

# The kinds of error whose message tells the user what to change, so that a traceback would only hide it.
_USER_ERRORS = (ValueError, OSError, FloatingPointError, ImportError, MemoryError)


def main() -> None:
    """Run the recipe that the command line names."""
    try:
        require("recipes", "typer", "filelock", "matplotlib", "pooch", "psutil", "tqdm")
        from ._cli import app

        app(prog_name="mps-recipes")
    except _USER_ERRORS as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
