"""``python -m mps_sim``: run a script or a module with the simulated device installed."""

import argparse
import functools
import runpy
import sys
from collections.abc import Callable
from multiprocessing import spawn
from pathlib import Path
from typing import Any

from . import install


class _CallWhenUnpickled:
    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call, ()


def _also_in_spawned_processes(call: Callable[[], None]) -> None:
    """Make ``call`` run first in each spawned process, by adding it to the settings that the process unpickles."""
    stock = spawn.get_preparation_data
    vars(spawn)["get_preparation_data"] = lambda name: stock(name) | {__package__: _CallWhenUnpickled(call)}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m mps_sim",
        usage="%(prog)s [--torch RELEASE] [--macos RELEASE] [--no-silent-bugs] (SCRIPT | -m MODULE) [ARGS]",
        description="Run Python code with a simulated mps device.",
    )
    parser.add_argument("--torch", metavar="RELEASE", help="behave as this release (default: the installed one)")
    parser.add_argument("--macos", metavar="RELEASE", help="have the bugs of this macOS (default: of every one)")
    parser.add_argument("--no-silent-bugs", action="store_true", help="run calls that are wrong on some Macs")
    parser.add_argument("-m", dest="module", action="store_true", help="run a module instead of a script")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script or module, and its arguments")
    options = parser.parse_args()
    if not options.command:
        parser.error("name a script, or a module with -m")
    target = options.command[0]
    if not options.module and not Path(target).exists():
        parser.error(f"there is no script {target}")
    as_asked = functools.partial(install, options.torch, macos=options.macos, silent_bugs=not options.no_silent_bugs)
    try:
        as_asked()
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))
    _also_in_spawned_processes(as_asked)

    sys.argv = options.command
    if options.module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(target).resolve().parent)
        runpy.run_path(target, run_name="__main__")


if __name__ == "__main__":
    main()
