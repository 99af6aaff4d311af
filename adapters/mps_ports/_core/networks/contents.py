"""Read all that a value holds, in a form that can be compared with a later reading."""

import contextvars
import enum
import functools
import inspect
import logging
import random
from collections import deque
from collections.abc import Collection
from types import BuiltinMethodType, EllipsisType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..variables import attributes_of, home

# Values that are equal only if they act alike, and that a graph may therefore be made for.
PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size)

# These are not looked into, nor are descriptors and the objects of these packages.
_WHOLE = (*PLAIN, type, ModuleType, enum.Enum, slice, EllipsisType, logging.Logger, torch.memory_format, torch.layout)
_WHOLE_PACKAGES = ("typing", "pathlib", "loguru")
# These change where Python cannot see it.
_OPAQUE = (random.Random, contextvars.ContextVar)
# A longer reading, or a larger array, would take too long at each call.
_MAX_LENGTH, _MAX_ARRAY_BYTES = 2000, 2**16


class _Unwatchable(Exception):
    """A change of the value would go unnoticed."""


def _is_whole(value: object) -> bool:
    kind = type(value)
    is_code = inspect.isroutine(value) or hasattr(kind, "__set__")
    return issubclass(kind, _WHOLE) or kind is object or is_code or home(kind).partition(".")[0] in _WHOLE_PACKAGES


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _parts(value: Any) -> list[object]:
    """Return the objects inside one that is neither a tensor nor an array."""
    attributes, slots = attributes_of(value), _slots(type(value))  # type: ignore[arg-type]
    parts = [*([] if attributes is None else [attributes]), *(getattr(value, name, None) for name in slots)]
    if isinstance(value, dict | MappingProxyType):
        return [*value, *value.values(), *([] if attributes is value else parts)]
    if isinstance(value, tuple | list | set | frozenset | deque):
        return [*value, *parts]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    # Only a value that cannot change has a hash of its own.
    has_known_state = parts or "__slots__" in vars(type(value)) or type(value).__hash__ not in (None, object.__hash__)
    if isinstance(value, _OPAQUE) or not has_known_state:
        raise _Unwatchable
    return parts


def _read(value: object, modules: Collection[int], met: dict[int, object]) -> list[object]:
    found, waiting, seen = list[object](), list[Any]([value]), set[int]()
    while waiting:
        if len(found) + len(waiting) > _MAX_LENGTH:
            raise _Unwatchable
        if type(each := waiting.pop()) in PLAIN:
            found.append(each)
        elif isinstance(each, MethodType):
            waiting += each.__func__, each.__self__
        elif isinstance(each, BuiltinMethodType):
            found.append(each)
            waiting.append(each.__self__ if isinstance(each.__self__, (*_OPAQUE, dict, list, set, deque)) else None)
        elif _is_whole(each):
            found.append(each)
        else:
            found += id(each), type(each)
            if id(each) in seen or id(each) in modules:
                continue
            seen.add(id(each))
            met[id(each)] = each
            if isinstance(each, Tensor):
                if each.layout != torch.strided or type(each) not in (Tensor, nn.Parameter):
                    raise _Unwatchable
                found.append((each.data_ptr(), each.shape, each.stride(), each.dtype))
            elif hasattr(type(each), "__array_interface__"):
                if getattr(each, "nbytes", _MAX_ARRAY_BYTES) >= _MAX_ARRAY_BYTES:
                    raise _Unwatchable
                found.append((each.shape, each.tobytes()))
            elif parts := _parts(each):
                waiting += parts
            elif not isinstance(each, Collection):
                found.append(each)
    return found


def contents(value: object, modules: Collection[int], met: dict[int, object]) -> list[object] | None:
    """Return what is equal for as long as nothing in a value changes, or None if that cannot be told.

    Args:
        value: What an attribute or a variable holds.
        modules: The ``id`` of each of the network's own modules, which are not entered.
        met: Gets each object that is entered, by its ``id``. The elements of tensors are not read.
    """
    try:
        return _read(value, modules, met)
    except Exception:  # A proxy, or a class with its own __getattr__, may raise anything when it is looked at.
        return None
