"""One side of one job, as a process of its own. It notes the seconds that are left once the imports are taken out."""

import importlib
import runpy
import sys
import threading
import time
from pathlib import Path
from typing import Any

from . import PYG_EXTENSIONS, note, settings


class ImportClock:
    """Adds up the main thread's time in imports, wherever they are: the recipes and the patches import late."""

    def __init__(self) -> None:
        self.seconds, self._is_running = 0.0, False
        machinery: Any = importlib.import_module("importlib._bootstrap")
        self._load, machinery._find_and_load = machinery._find_and_load, self._timed_load

    def _timed_load(self, *arguments: object, **options: object) -> object:
        if self._is_running or threading.current_thread() is not threading.main_thread():
            return self._load(*arguments, **options)
        self._is_running, start = True, time.perf_counter()
        try:
            return self._load(*arguments, **options)
        finally:
            self._is_running = False
            self.seconds += time.perf_counter() - start


def start(way: str, program: str, port: str, command: list[str]) -> None:
    """Start a program, or a recipe's command, as a user would."""
    if way == "recipe":
        program, sys.argv[1:] = "mps_recipes", command
    elif way == "run":
        program, sys.argv[1:] = "mps_ports", ["run", "-m", program]
    elif way == "patch":
        importlib.import_module("mps_ports").patch(port)
    try:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        # After so few epochs, a recipe may write all its results and then say that they are not to be trusted.
        if stop.code and not Path("out/metrics.json").exists():
            raise


def main() -> None:
    job = settings()
    if job.way != "stock":
        # The patch would leave an NVIDIA GPU's searches to these, where a Mac's are ours.
        sys.modules.update(dict.fromkeys(PYG_EXTENSIONS))  # type: ignore[arg-type]
    if job.laptop:
        importlib.import_module("_run").use_laptop_slice()
    imports, begun = ImportClock(), time.perf_counter()
    start(job.way, f"{__package__}.{job.program}", job.port, job.command)
    note("after imports", time.perf_counter() - begun - imports.seconds, "s")


if __name__ == "__main__":
    main()
