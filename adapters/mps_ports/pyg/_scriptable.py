"""Wrap one of PyG's functions or methods so that TorchScript still compiles the original."""

import functools
import types
from typing import Any

from torch import Tensor

from .._core.changes import Change, rebind, replace
from .._core.wrapping import Method, wrap


def around(stock: Method, wrapper: Method) -> Method:
    """Return ``wrap(stock, wrapper)`` as a function of upstream's module."""
    call = wrap(stock, wrapper)
    # TorchScript reads the source of the wrapped function, but looks its names up in the wrapper's globals.
    in_upstreams_module = types.FunctionType(call.__code__, stock.__globals__, closure=call.__closure__)
    vars(in_upstreams_module).update(vars(call))
    return functools.update_wrapper(in_upstreams_module, stock, updated=())


def ours_on_mps(ours: Method) -> Method:
    """Return a wrapper that calls ``ours`` if an argument is on ``mps``, and otherwise the wrapped function."""

    def by_device(stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        on_mps = any(isinstance(value, Tensor) and value.is_mps for value in (*args, *kwargs.values()))
        return (ours if on_mps else stock)(*args, **kwargs)

    return by_device


def wrap_function(stock: Method, wrapper: Method) -> Change:
    """Return the row that wraps a function under all its names."""
    return rebind(stock, around(stock, wrapper))


def wrap_method(cls: type, name: str, wrapper: Method) -> Change:
    """Return the row that wraps a method."""
    return replace(cls, name, around(getattr(cls, name), wrapper))
