"""Carry the patch into spawned processes, such as a data loader's workers on macOS."""

import multiprocessing
from typing import Any

from .._patching import patch


class _PatchOnArrival:
    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, ()


def _arrive() -> _PatchOnArrival:
    patch("pyg")
    return _PatchOnArrival()


class InSpawnedProcesses:
    """A patch row. Each new process gets a copy of its parent's settings, pickled ahead of its work."""

    def __init__(self) -> None:
        self._settings: dict[str, object] = vars(multiprocessing.current_process())["_config"]

    def check(self) -> None:
        """Nothing here can be missing."""

    def apply(self) -> None:
        self._settings[__name__] = _PatchOnArrival()

    def undo(self) -> None:
        self._settings.pop(__name__, None)
