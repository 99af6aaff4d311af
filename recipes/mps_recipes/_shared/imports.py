"""Import the frameworks without the garbage collector's repeated passes over them."""

import atexit
import contextlib
import gc
import sys
from collections.abc import Iterator


@atexit.register
def _let_triton_be_freed() -> None:
    """Triton, which torch brings on Linux, prints pages about leaks if its objects outlive Python."""
    if "triton" in sys.modules:
        gc.unfreeze()


@contextlib.contextmanager
def lasting_imports() -> Iterator[None]:
    """Keep the garbage collector from ever scanning what the block imports.

    The frameworks make about a million objects that live as long as the process. Scanning them takes a third of the
    imports' time, and seconds more during the run and at its exit.
    """
    modules, was_enabled = len(sys.modules), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        if was_enabled:
            gc.enable()
