"""Functions and classes that take the place of torch's own, without upsetting code that recognises those."""

import copyreg
import functools
import operator
import pkgutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType, MethodType
from typing import Any

from .changes import change, replace
from .wrapping import Method


class _Function:
    """A wrapper that is equal to the function that it wraps.

    torch and torchvision keep their own functions in sets, to decide which ones obey the default device, work on a
    lazy module's parameters, or keep a tensor's subclass. An ordinary wrapper would not be found there.
    """

    def __init__(self, stock: Method, wrapper: Method) -> None:
        functools.update_wrapper(self, stock)
        self._stock, self._wrapper = stock, wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._stock, *args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return MethodType(self, instance) if instance is not None and hasattr(self._stock, "__get__") else self

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._stock

    def __hash__(self) -> int:
        return hash(self._stock)

    def __reduce__(self) -> Any:
        """A pickle names torch's own function, so that it loads without mps-ports."""
        if isinstance(self._stock, FunctionType):
            return pkgutil.resolve_name, (f"{self._stock.__module__}:{self._stock.__qualname__}",)
        return self._stock.__reduce__()


@change
def wrap_function(undo: ExitStack, owner: object, name: str, wrapper: Method) -> None:
    """Wrap a function or method of torch's, which is then called as ``wrapper(torch_function, *args, **kwargs)``."""
    stock = getattr(owner, name)
    ours = _Function(stock, wrapper)
    # TorchScript finds its operators by the function's id. torch 2.16 has no TorchScript.
    operators: dict[int, str] = getattr(sys.modules.get("torch.jit._builtins"), "_get_builtin_table", dict)()
    undo.enter_context(replace(owner, name, ours))
    # A later wrapper of the same function may outlive this one, and would go on calling it.
    undo.callback(setattr, ours, "_wrapper", operator.call)
    if id(stock) in operators:
        operators[id(ours)] = operators[id(stock)]
        undo.callback(operators.pop, id(ours))


class _StandIn(type):
    """The metaclass of what ``stand_in_class`` returns."""

    def __new__(mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> Any:
        if not bases:
            return super().__new__(mcs, name, bases, namespace)
        # A program's own subclass derives from torch's class.
        return type(name, tuple(base._stock if isinstance(base, _StandIn) else base for base in bases), namespace)

    def __call__(cls, /, *args: Any, **kwargs: Any) -> object:
        return cls._build(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return bool(cls._is_instance(instance))

    def __subclasscheck__(cls, subclass: type) -> bool:
        return subclass is cls or issubclass(subclass, cls._stock)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls._stock, name)


# A pickle names torch's own class. That of a generator needs this, because it looks up ``torch.Generator``.
copyreg.pickle(_StandIn, lambda cls: (pkgutil.resolve_name, (f"{cls.__module__}:{cls.__name__}",)))


def stand_in_class(stock: Any, build: Callable[..., object], is_instance: Callable[[object], bool]) -> type:
    """Return a class with the name and attributes of ``stock``, for annotations and ``isinstance`` as well as calls.

    Args:
        stock: torch's class.
        build: What a call of the class does.
        is_instance: What ``isinstance`` answers.
    """
    hooks = {"_stock": stock, "_build": staticmethod(build), "_is_instance": staticmethod(is_instance)}
    return _StandIn(stock.__name__, (), {"__module__": stock.__module__, "__doc__": stock.__doc__, **hooks})
