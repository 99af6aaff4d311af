"""Watch what a ``Snapshot`` does not: the inside of a network's attributes, and the variables that its code names."""

import enum
import functools
import inspect
import logging
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..parity import is_hook_table
from ..variables import Container, Variable, VariableFinder, home

# Values that are equal only if they act alike, and that a graph may therefore be made for.
PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size)
# An attribute of a module: the module's number in ``modules()``, and the name.
Place = tuple[int, str]

_TORCHS_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
_ENTRY_POINTS = ("forward", "__call__", "__getattr__", "__getitem__")
# These are not looked into.
_WHOLE = (*PLAIN, type, ModuleType, enum.Enum, slice, property, logging.Logger, torch.memory_format, torch.layout)
# An attribute that holds more objects, or a larger array, would take too long to read at each call.
_MAX_OBJECTS, _MAX_ARRAY_BYTES = 1000, 2**16


def _is_flat(value: object) -> bool:
    """Return whether a ``Snapshot`` sees all of a value."""
    if isinstance(value, tuple | list | dict):
        return all(isinstance(each, PLAIN) for each in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, PLAIN)


def _contents(value: object, modules: Collection[int], met: dict[int, object]) -> list[object] | None:
    """Return what is equal for as long as nothing in a value changes, or None if that cannot be told.

    Args:
        value: What an attribute or a variable holds.
        modules: The ``id`` of each of the network's own modules, which are not entered.
        met: Gets each object that is entered, by its ``id``. The elements of tensors are not read.
    """
    found, waiting, seen = list[object](), list[Any]([value]), set[int]()
    while waiting:
        if len(found) + len(waiting) > _MAX_OBJECTS:
            return None
        each = waiting.pop()
        if isinstance(each, MethodType):
            waiting += each.__func__, each.__self__
            continue
        if isinstance(each, _WHOLE) or inspect.isroutine(each) or home(each).startswith("loguru."):
            found.append(each)
            continue
        found += id(each), type(each)
        if id(each) in seen or id(each) in modules:
            continue
        seen.add(id(each))
        met[id(each)] = each
        if isinstance(each, Tensor):
            if each.layout != torch.strided or type(each) not in (Tensor, nn.Parameter):
                return None
            found.append((each.data_ptr(), each.shape, each.stride(), each.dtype))
        elif hasattr(type(each), "__array_interface__"):
            if getattr(each, "nbytes", _MAX_ARRAY_BYTES) >= _MAX_ARRAY_BYTES:
                return None
            found.append((each.shape, each.tobytes()))
        elif isinstance(each, dict):
            waiting += [*each, *each.values()]
        elif isinstance(each, tuple | list | set | frozenset | deque):
            waiting += each
        elif isinstance(each, functools.partial):
            waiting += each.func, each.args, each.keywords
        elif hasattr(each, "__dict__"):
            waiting.append(vars(each))
        elif type(each).__hash__ not in (None, object.__hash__):
            found.append(each)  # Only a value that cannot change has a hash of its own.
        else:
            return None
    return found


def _is_lost_in_a_copy(module: nn.Module, name: str) -> bool:
    """A copy of a Lightning module has no trainer, for example, and would take each epoch for the first."""
    try:
        state = module.__getstate__()
    except RuntimeError:  # A parametrized module refuses to be pickled, and is copied whole.
        return False
    return isinstance(state, Mapping) and state.get(name, module) is None


class OuterState:
    """The variables outside a network that its ``forward`` may read, with their contents.

    Args:
        modules: The network's modules.
        held: The functions, classes and other values in their attributes.

    Attributes:
        unwatched: The names of the variables whose changes would go unnoticed.
    """

    def __init__(self, modules: Collection[nn.Module], held: Iterable[object]) -> None:
        classes, self._modules = dict.fromkeys(map(type, modules)), set(map(id, modules))
        self.unwatched, self._variables = list[str](), list[Variable]()
        self._watched: list[tuple[Variable, list[object]]] = []
        finder, waiting, met = VariableFinder(classes, _ENTRY_POINTS), [*classes, *held], dict[int, object]()
        while waiting:
            for variable in finder.follow(waiting.pop()):
                self._variables.append(variable)
                if (contents := _contents(variable.saved, self._modules, met)) is None:
                    self.unwatched.append(variable.name)
                    continue
                waiting += contents
                if len(contents) > 1:
                    self._watched.append((variable, contents))
        self._containers = [Container("", each) for each in met.values() if isinstance(each, dict | list | set | deque)]

    def changed_names(self) -> list[str]:
        """Return the variables that are no longer as they were."""
        edited = (each for each, contents in self._watched if _contents(each.saved, self._modules, {}) != contents)
        return [variable.name for variable in (*filter(Variable.has_changed, self._variables), *edited)]

    def restore(self) -> None:
        """Undo what a trace has changed, since the network's own code will do it again."""
        for container in self._containers:
            container.restore()
        for variable in filter(Variable.has_changed, self._variables):
            variable.restore()


class InnerState:
    """The contents of a network's attributes, apart from the values in its tensors.

    Args:
        model: The network, with all its submodules.
        ignored: The attributes that may change.
        own: The name of the attribute in which a module keeps its graphs.

    Attributes:
        unwatched: The attributes whose changes would go unnoticed, so that a graph must not depend on them.
        tensors: The tensors in the other attributes, by their ``id``.
        outer: The variables that its code names.
    """

    def __init__(self, model: nn.Module, ignored: Collection[Place] = (), own: str = "") -> None:
        modules, shared_names = list(model.modules()), {name for _, name in ignored}
        self._modules = set(map(id, modules))
        self.unwatched, met = dict[Place, object](), dict[int, object]()
        self._watched: list[tuple[dict[str, Any] | None, str, list[object]]] = []
        for number, module in enumerate(modules):
            for name, value in vars(module).items():
                if name == own or name in _TORCHS_TABLES or is_hook_table(name) or (number, name) in ignored:
                    continue
                # A ``Snapshot`` ignores a name in all modules alike.
                if _is_flat(value) and name not in shared_names:
                    continue
                is_lost = value is not None and _is_lost_in_a_copy(module, name)
                if is_lost or (contents := _contents(value, self._modules, met)) is None:
                    self.unwatched[number, name] = value
                else:
                    # The network holds this object, so holding the network's own attributes would make a cycle.
                    self._watched.append((vars(module) if number else None, name, contents))
        self.tensors = {key: each for key, each in met.items() if isinstance(each, Tensor)}
        self.outer = OuterState(modules, (each for *_, contents in self._watched for each in contents))

    def is_current(self, model: nn.Module) -> bool:
        """Return whether the watched attributes of the network are as they were."""
        return all(
            _contents((table or vars(model)).get(name), self._modules, {}) == contents
            for table, name, contents in self._watched
        )
