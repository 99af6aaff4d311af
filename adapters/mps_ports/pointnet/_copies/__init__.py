"""Our ops in place of a program's copy of yanx27's PointNet++ code.

A copy is recognised by its name and its parameters. Since many have been edited, each is compared with ours on its
first call, and goes on serving if they differ.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from types import FunctionType
from typing import Any

from ..._core.changes import Change, change, rebind, replace
from ..._core.wrapping import Method, wrap
from .functions import farthest_point_sample, query_ball_point
from .levels import multi_scale_level, single_scale_level

_FUNCTIONS: dict[str, tuple[Method, tuple[str, ...]]] = {
    "farthest_point_sample": (farthest_point_sample, ("xyz", "npoint")),
    "query_ball_point": (query_ball_point, ("radius", "nsample", "xyz", "new_xyz")),
}
_LEVELS = {"PointNetSetAbstraction": single_scale_level, "PointNetSetAbstractionMsg": multi_scale_level}


def _is_copy(function: Any, parameters: tuple[str, ...]) -> bool:
    """Return whether this is a plain function with just these parameters, which nobody has wrapped."""
    if type(function) is not FunctionType or hasattr(function, "__wrapped__"):
        return False
    found = inspect.signature(function).parameters
    return tuple(found) == parameters and all(each.kind is each.POSITIONAL_OR_KEYWORD for each in found.values())


def _wrapped(stock: Any, ours: Method) -> Method:
    """Return a function that calls ``ours(stock, ...)`` with all arguments by position."""
    signature = inspect.signature(stock)

    def by_position(stock: Method, /, *arguments: Any, **options: Any) -> Any:
        if options or len(arguments) != len(signature.parameters):
            bound = signature.bind(*arguments, **options)
            bound.apply_defaults()
            arguments = bound.args
        return ours(stock, *arguments)

    function = wrap(stock, by_position)
    # TorchScript compiles the program's own code.
    vars(function)["__prepare_scriptable__"] = lambda: stock
    return function


@change
def _replace_function(undo: ExitStack, namespace: dict[str, Any], name: str, ours: Method) -> None:
    stock = namespace[name]
    undo.enter_context(rebind(stock, function := _wrapped(stock, ours)))
    # A module that was loaded from a path need not be in sys.modules, where rebind looks.
    namespace[name] = function
    undo.callback(lambda: namespace.get(name) is function and namespace.update({name: stock}))


def changes(namespace: dict[str, Any]) -> Iterator[Change]:
    """Yield the changes that replace the copies in a module's namespace. This imports nothing."""
    for name, (ours, parameters) in _FUNCTIONS.items():
        if _is_copy(namespace.get(name), parameters):
            yield _replace_function(namespace, name, ours)
    for name, ours in _LEVELS.items():
        kind = namespace.get(name)
        if isinstance(kind, type) and _is_copy(forward := vars(kind).get("forward"), ("self", "xyz", "points")):
            yield replace(kind, "forward", _wrapped(forward, ours))
