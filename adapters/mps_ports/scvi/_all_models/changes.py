"""The changes to the code that scvi-tools' models share, for the patch and for a class that needs no patch."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Iterator

from ..._core.changes import Change, change, replace, together
from ..._core.safe_operators import safe_operators
from ..._core.wrapping import only_when
from .._upstream.scvi_tools import forget_probes
from . import devices, differential_expression, inference, likelihoods

_is_patched = False
# The patches and the running methods that hold the safe operators.
_users = 0
_is_in_our_method = contextvars.ContextVar("is_in_our_method", default=False)
_are_wrappers_installed, _installing = False, threading.Lock()


def _table() -> list[Change]:
    """Return the shared changes. Each must be a wrapper from ``wrap``, so that ``only_when`` can keep it inert."""
    parts = devices, likelihoods, inference, differential_expression
    return [row for part in parts for row in part.table()]


def _count_users(step: int) -> None:
    """Only the first and the last user make scvi-tools probe again, since a probe in a step would spoil its trace."""
    global _users
    _users += step
    if _users == max(step, 0):
        forget_probes()


@change
def _operators(undo: contextlib.ExitStack) -> None:
    _count_users(1)
    undo.callback(_count_users, -1)
    undo.enter_context(safe_operators())


def shared_changes() -> Change:
    """Return the part of ``patch("scvi")`` that serves all models."""
    return together([_operators(), replace(sys.modules[__name__], "_is_patched", True), *_table()])


def _install_wrappers() -> None:
    """Wrap the shared code, once and for good. For stock models the wrappers only call upstream's code."""
    global _are_wrappers_installed
    with _installing:
        if not _are_wrappers_installed:
            # They take the place of the wrappers of a patch that is in force, and so must serve that too.
            with only_when(lambda: _is_patched or _is_in_our_method.get()):
                table = _table()
            together(table).__enter__()
            _are_wrappers_installed = True


@contextlib.contextmanager
def as_if_patched() -> Iterator[None]:
    """Put the shared changes in force for this block, in this thread. The safe operators serve every thread."""
    _install_wrappers()
    token = _is_in_our_method.set(True)
    try:
        with _operators():
            yield
    finally:
        _is_in_our_method.reset(token)
