"""Keep a results folder to one run at a time, and to the results of one state of one model."""

import contextlib
import itertools
import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import filelock

from .inputs import EARLIER_RUNS, METRICS, OTHER_METRICS, Inputs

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
    """Clears the way for a run's results, and deletes no finished file to do so. It is ``Run.folder``.

    Args:
        path: The folder, which exists.
        recipe: The name of the recipe that runs.
        inputs: The run's inputs, which are never moved. A method that would move one raises ``ValueError``.
        say: What prints a line.
    """

    def __init__(self, path: Path, recipe: str, inputs: Inputs, say: Callable[[str], None]) -> None:
        self._path, self._recipe, self._inputs, self._say = path, recipe, inputs, say
        self._destination: Path | None = None

    def _find(self, patterns: Iterable[str]) -> list[Path]:
        return sorted({path for pattern in patterns for path in self._path.glob(pattern)})

    def remove_unfinished(self, outputs: Iterable[str]) -> None:
        """Delete what a killed run was writing. Only ``outputs`` are searched, since other folders may be in use."""
        for path in self._find([_UNFINISHED, *(f"{name}/**/{_UNFINISHED}" for name in outputs)]):
            shutil.rmtree(path, ignore_errors=True)

    def _move(self, patterns: Iterable[str], prefix: str = "") -> Path:
        """Move what has these names into this run's numbered folder among the earlier runs, and return that."""
        paths = self._find(patterns)
        for path in paths:
            self._inputs.refuse_to_replace(path)
        if self._destination is None or any((self._destination / path.name).exists() for path in paths):
            numbered = (self._path / EARLIER_RUNS / f"{prefix}{number}" for number in itertools.count(1))
            self._destination = next(folder for folder in numbered if not folder.exists())
            self._destination.mkdir(parents=True)
        for path in paths:
            path.rename(self._destination / path.name)
        return self._destination

    def set_aside_run(self, names: Sequence[str]) -> None:
        """Move an earlier training to ``earlier-runs/N``, if any of ``names`` exists. They may have wildcards."""
        if self._find(names):
            folder = self._move([*names, METRICS, OTHER_METRICS])
            self._say(f"The earlier run's checkpoint is now in {folder}. To resume it, give that as --out.")

    def set_aside_outdated(self, names: Sequence[str]) -> None:
        """Move the results of a model that is being trained further to ``earlier-runs/outdated-N``."""
        if self._find(names):
            folder = self._move([*names, METRICS, OTHER_METRICS], "outdated-")
            self._say(f"The results from before this training are now in {folder}.")

    def set_aside_results(self, names: Sequence[str]) -> None:
        """Move the earlier results of a recipe that trains nothing to ``earlier-runs/N``. A training's stay."""
        if self._find(names):
            self.keep_foreign_metrics()
            folder = self._move([*names, METRICS, OTHER_METRICS.replace("*", self._recipe)])
            self._say(f"The earlier run's results are now in {folder}.")

    def keep_foreign_metrics(self) -> None:
        """Move a ``metrics.json`` that this recipe did not write out of the way."""
        metrics = self._path / METRICS
        if not metrics.exists() or (recipe := _recipe_of(metrics)) == self._recipe:
            return
        if recipe is None or (kept := self._path / OTHER_METRICS.replace("*", recipe)).exists():
            kept = self._move([METRICS]) / METRICS
        else:
            metrics.rename(kept)
        self._say(f"The folder's {METRICS} was not this recipe's, and is now {kept}.")
