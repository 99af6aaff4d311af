"""Carry a patch into spawned processes, such as a data loader's workers on macOS."""

import sys
from multiprocessing import spawn
from typing import Any

from ._changes import Replace
from ._patching import patch


def _arrive(path: list[str], port: str) -> None:
    sys.path[:] = path
    patch(port)


class _PatchOnArrival:
    def __init__(self, path: list[str], port: str) -> None:
        self._arguments = path, port

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self._arguments


def in_spawned_processes(port: str) -> Replace:
    """A patch row. A new process unpickles its parent's settings first, before it imports the main script."""
    stock = spawn.get_preparation_data

    def with_patch(name: str) -> dict[str, Any]:
        settings = stock(name)
        return settings | {f"{__name__}.{port}": _PatchOnArrival(settings["sys_path"], port)}

    return Replace(spawn, "get_preparation_data", with_patch)
