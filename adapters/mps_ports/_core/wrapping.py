"""Put our code around upstream's functions and methods."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .changes import Change, replace

Method = Callable[..., Any]

_condition: contextvars.ContextVar[Callable[[], bool] | None] = contextvars.ContextVar("condition", default=None)


@contextlib.contextmanager
def only_when(condition: Callable[[], bool]) -> Iterator[None]:
    """Let each function that ``wrap`` makes in this block call upstream's directly, unless ``condition()`` holds."""
    token = _condition.set(condition)
    try:
        yield
    finally:
        _condition.reset(token)


def unwrapped(method: Method) -> Method:
    """Return the function that ``wrap`` has made this one from, or else this one."""
    inner = getattr(method, "_upstream", method)
    # Another's wrapper around ours has a copy of our attributes, if it used functools.wraps.
    return inner if getattr(method, "__wrapped__", inner) is inner else method


def wrap(upstream: Method, wrapper: Method) -> Method:
    """Return a function with upstream's name and signature that calls ``wrapper(upstream, ...)``."""
    # If the method is wrapped already, the new wrapper takes the place of the old one.
    upstream = unwrapped(upstream)
    condition = _condition.get()

    @functools.wraps(upstream)
    def method(*arguments: Any, **options: Any) -> Any:
        if condition is not None and not condition():
            return upstream(*arguments, **options)
        return wrapper(upstream, *arguments, **options)

    vars(method).update(_upstream=upstream, _wrapper=wrapper)
    if upstream.__qualname__.startswith("DataHooks."):
        # Lightning would follow __wrapped__ to its own empty hook, decide that it is not overridden, and skip it.
        del method.__wrapped__
    return method


def wrapped(kind: type, wrappers: Mapping[str, Method]) -> dict[str, Method]:
    """Return new methods for a class, by name. The class itself is not changed.

    Args:
        kind: Upstream's class.
        wrappers: A function for each method to wrap. It is called as ``wrapper(upstream_method, self, *args,
            **kwargs)``.
    """
    return {name: wrap(getattr(kind, name), wrapper) for name, wrapper in wrappers.items()}


def wrapping_changes(kind: type, wrappers: Mapping[str, Method]) -> list[Change]:
    """Return the rows of a patch table that give a class the methods of ``wrapped(kind, wrappers)``."""
    return [replace(kind, name, method) for name, method in wrapped(kind, wrappers).items()]


def with_subclasses(kind: type) -> list[type]:
    """Return a class and all that derive from it, each after one of its bases."""
    children: list[type] = kind.__subclasses__()
    return list(dict.fromkeys([kind, *(each for child in children for each in with_subclasses(child))]))
