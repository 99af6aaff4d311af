"""Find the script, installed command or module that ``mps-ports run`` was given."""

import builtins
import functools
import importlib.metadata
import importlib.util
import os
import runpy
import shutil
import sys
import sysconfig
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

Start = Callable[[], object]


def _run_source(path: Path) -> None:
    """Run a script as Python does, with an absolute ``__file__`` and no ``__package__``, which ``runpy`` does not."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=str(path), __builtins__=builtins)
    exec(compile(path.read_bytes(), path, "exec"), vars(main))


def _script(name: str) -> Start:
    path = Path(name).absolute()
    if path.suffix == ".ipynb":
        advice = 'Put this in its first cell instead: import mps_ports; mps_ports.patch("cuda"); mps_ports.patch()'
        sys.exit(f"Error: {name} is a notebook, not a script. {advice}")
    sys.path[0] = str(path.resolve().parent)
    if path.suffix == ".pyc" or zipfile.is_zipfile(path):
        return functools.partial(runpy.run_path, name, run_name="__main__")
    return functools.partial(_run_source, path)


def _module(name: str) -> Start:
    sys.path[0] = str(Path.cwd())

    def start() -> None:
        # Finding a module imports the packages above it, so this has to wait until the patches are set up.
        parts = name.split(".")
        for depth in range(1, len(parts) + 1):
            prefix = ".".join(parts[:depth])
            spec = importlib.util.find_spec(prefix) if all(parts) else None
            if spec is None or (prefix != name and spec.submodule_search_locations is None):
                sys.exit(f"Error: There is no module named {name}.")
        runpy.run_module(name, run_name="__main__", alter_sys=True)

    return start


def _command(name: str) -> Start | None:
    """Return the start of an installed command, or None if there is none of this name."""
    scripts = sysconfig.get_path("scripts")
    for entry_point in importlib.metadata.entry_points(group="console_scripts", name=name):
        sys.path[0] = scripts
        return functools.partial(lambda entry: sys.exit(entry.load()()), entry_point)
    path = shutil.which(name, path=os.pathsep.join([scripts, *os.get_exec_path()]))
    if path is None:
        return None
    with Path(path).open("rb") as file:
        first_line = file.readline(1000)
    if not (first_line.startswith(b"#!") and b"python" in first_line):
        advice = "Name the script itself, as in: mps-ports run train.py"
        sys.exit(f"Error: The command {name} is not written in Python, so it cannot be patched. {advice}")
    return _script(path)


def find_program(name: str, is_module: bool) -> Start:
    """Set ``sys.path`` as Python would for this program, and return a function that runs it.

    A file of this name comes before a command. If there is no such program, the process exits with a message.
    """
    if is_module:
        return _module(name)
    try:
        Path(name).open("rb").close()
    except OSError as error:
        reason = f"Error: Cannot read the script {name} ({error.strerror})"
        if Path(name).is_file() or os.sep in name:
            sys.exit(f"{reason}.")
        return _command(name) or sys.exit(f"{reason}, and no installed command has that name.")
    return _script(name)
