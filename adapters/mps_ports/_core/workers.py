"""Carry a patch into spawned processes, such as a data loader's workers on macOS."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing import spawn
from typing import Any

from .changes import Change, change, replace
from .patching import patch_on_import
from .wrapping import Method, wrap

_calls: list[Callable[[], None]] = []


def _prepare_new_process(path: list[str], calls: list[Callable[[], None]]) -> None:
    sys.path[:] = path
    for call in calls:
        call()


class _CallWhenUnpickled:
    """Unpickling this object makes some calls."""

    def __init__(self, path: list[str], calls: list[Callable[[], None]]) -> None:
        self._arguments = path, calls

    def __reduce__(self) -> tuple[Any, ...]:
        return _prepare_new_process, self._arguments


def _with_calls(stock: Method, name: str) -> dict[str, Any]:
    settings = stock(name)
    return settings | {__name__: _CallWhenUnpickled(settings["sys_path"], _calls.copy())}


@change
def call_in_spawned_processes(undo: ExitStack, call: Callable[[], None]) -> None:
    """Make a picklable call first thing in every process that is spawned.

    A new process unpickles its parent's settings before it imports the main script, so the call travels with those.
    """
    undo.enter_context(replace(spawn, "get_preparation_data", wrap(spawn.get_preparation_data, _with_calls)))
    _calls.append(call)
    undo.callback(_calls.remove, call)


def in_spawned_processes(port: str) -> Change:
    """Patch ``port`` in each spawned process, when that process imports the framework."""
    return call_in_spawned_processes(functools.partial(patch_on_import, port))
