"""Keep a results folder to one run at a time, and to the results of one state of one model."""

import contextlib
import itertools
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from ._inputs import EARLIER_RUNS, METRICS, OTHER_METRICS, Inputs

# The file stays after the run. Removing it would let two later runs lock two different files of this name.
_LOCK = ".mps-recipes.lock"
# The scratch folders of ``mps_ports.support.staged``.
_UNFINISHED = ".partial-????????"


@contextlib.contextmanager
def locked(folder: Path, option: str) -> Iterator[None]:
    """Keep other runs out of a folder. The system releases the lock when the process ends, even if it is killed.

    Args:
        folder: The folder.
        option: The command-line option that names it, for the error message.

    Raises:
        OSError: If another run holds the folder.
    """
    try:
        lock = filelock.FileLock(folder / _LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise OSError(f"Another run is writing to {folder}. Wait for it to end, or choose another {option}.") from None
    with lock:
        yield


def _recipe_of(metrics: Path) -> str | None:
    """Return the name of the recipe that wrote a ``metrics.json``, or None if none did."""
    try:
        recipe = json.loads(metrics.read_bytes())["recipe"]
        return recipe if re.fullmatch(r"[a-z0-9-]{1,50}", recipe) else None
    except (ValueError, KeyError, TypeError):
        return None


class ResultsFolder:
    """Clears the way for a run's results, and deletes no finished file to do so. Recipes use it through ``Run``.

    Args:
        path: The folder, which exists.
        recipe: The name of the recipe that runs.
        inputs: The run's inputs, which are never moved.
    """

    def __init__(self, path: Path, recipe: str, inputs: Inputs) -> None:
        self._path, self._recipe, self._inputs = path, recipe, inputs
        self._destination: Path | None = None

    def find(self, patterns: Iterable[str]) -> list[Path]:
        """Return the files and folders that have these names, which may have wildcards."""
        return sorted({path for pattern in patterns for path in self._path.glob(pattern)})

    def remove_unfinished(self, outputs: Iterable[str]) -> None:
        """Delete what a killed run was writing. Only ``outputs`` are searched, since other folders may be in use."""
        for path in self.find([_UNFINISHED, *(f"{name}/**/{_UNFINISHED}" for name in outputs)]):
            shutil.rmtree(path, ignore_errors=True)

    def set_aside(self, paths: list[Path], prefix: str = "") -> Path:
        """Move files and folders into a new folder among the earlier runs, and return it. A run makes only one.

        Args:
            paths: What to move.
            prefix: What comes before the number in the new folder's name.

        Raises:
            ValueError: If one of them is an input. Nothing is moved then.
        """
        for path in paths:
            self._inputs.refuse_to_replace(path)
        if self._destination is None or any((self._destination / path.name).exists() for path in paths):
            numbered = (self._path / EARLIER_RUNS / f"{prefix}{number}" for number in itertools.count(1))
            self._destination = next(folder for folder in numbered if not folder.exists())
            self._destination.mkdir(parents=True)
        for path in paths:
            path.rename(self._destination / path.name)
        return self._destination

    def keep_foreign_metrics(self) -> Path | None:
        """Move a ``metrics.json`` that this recipe did not write out of the way, and return where it is now."""
        metrics = self._path / METRICS
        if not metrics.exists() or (recipe := _recipe_of(metrics)) == self._recipe:
            return None
        if recipe is None or (kept := self._path / OTHER_METRICS.replace("*", recipe)).exists():
            return self.set_aside([metrics]) / METRICS
        return metrics.rename(kept)
