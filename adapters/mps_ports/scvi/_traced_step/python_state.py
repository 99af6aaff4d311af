"""What a plan and its modules keep in Python. A trace takes all of it as fixed, and a replay changes none of it."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import math
import operator
import pickle
import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Iterator
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from lightning.pytorch import LightningModule
from pyro.nn import PyroModule
from torch import Tensor, nn
from torchmetrics import Metric

from ..._core.fallback import require_covered

_PLAIN_TYPES = (bool, int, float, str, type(None), np.number)
# The values of an array on the CPU are compared up to this many.
_MAX_VALUES = 1024
# Classes from any other package count as the user's own.
_LIBRARIES = {
    "torch",
    "torchmetrics",
    "lightning",
    "pyro",
    "scvi",
    "cell2location",
    "mps_ports",
    *sys.stdlib_module_names,
}
# The guard's snapshot follows torch's own attributes, and Lightning's change all the time.
_TORCHS = vars(nn.Module()).keys() - {"_buffers"}
_LIGHTNINGS = {*vars(LightningModule()), "_run"} - {"_buffers"}


def _is_same(one: object, other: object) -> bool:
    return one is other or (isinstance(one, _PLAIN_TYPES) and isinstance(other, _PLAIN_TYPES) and one == other)


def _package(value: object) -> str:
    """Return the package in which a function, a class or an object's class was written."""
    if isinstance(value, FunctionType):
        return value.__globals__.get("__name__", "").partition(".")[0]
    return (value if isinstance(value, type) else type(value)).__module__.partition(".")[0]


def _is_upstreams(module: nn.Module) -> bool:
    return isinstance(module, PyroModule) or _package(module) == "scvi"


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


class _Variable(NamedTuple):
    """A global variable, one of a closure, or the values in an array."""

    name: str
    read: Callable[[], object]
    saved: object
    restore: Callable[[], object]

    def has_changed(self) -> bool:
        return not _is_same(self.read(), self.saved)


class _Container:
    """A dictionary, list or set, with a shallow copy from which it can be restored."""

    def __init__(self, name: str, live: Any, ignored: Collection[str] = ()) -> None:
        self.name, self.live, self.ignored = name, live, set(ignored)
        self.saved = self._read()

    def _read(self) -> dict[Any, Any]:
        if isinstance(self.live, dict):
            return {key: value for key, value in self.live.items() if key not in self.ignored}
        return dict(enumerate(self.live))

    def changed_keys(self) -> list[Any]:
        now, saved = self._read(), self.saved
        if now.keys() == saved.keys() and all(map(operator.is_, now.values(), saved.values())):
            return []
        return [key for key in now | saved if not (key in now and key in saved and _is_same(now[key], saved[key]))]

    def restore(self) -> None:
        if isinstance(self.live, dict):
            for key in self._read().keys() - self.saved.keys():
                del self.live[key]
            self.live.update(self.saved)
        else:
            self.live.clear()
            (self.live.update if isinstance(self.live, set) else self.live.extend)(self.saved.values())


class PythonState:
    """The attributes of a plan and its modules, and the variables that the user's own methods name.

    It looks inside containers, namespaces, small CPU arrays and the user's own objects and functions.

    Attributes:
        scratch: The attributes in which upstream's modules leave objects for later in the same step, such as plates.
    """

    def __init__(self, plan: nn.Module) -> None:
        self.scratch: set[str] = set()
        self._containers: dict[int, _Container] = {}
        self._variables: list[_Variable] = []
        self._functions: set[FunctionType] = set()
        classes = {base for module in plan.modules() for base in type(module).__mro__}
        self._users = {"__main__", *map(_package, classes)} - _LIBRARIES
        self._of_upstream = {id(vars(module)) for module in plan.modules() if _is_upstreams(module)}
        # The KL weight is an input of the trace.
        self._add("loss_kwargs", getattr(plan, "loss_kwargs", None), ["kl_weight"])
        for module in plan.modules():
            if isinstance(module, Metric):
                self._add("", vars(module), vars(module).keys() - module.metric_state.keys())
            else:
                self._add("", vars(module), _LIGHTNINGS if module is plan else _TORCHS)
        for member in (member for kind in classes for member in vars(kind).values()):
            if isinstance(function := member.fget if isinstance(member, property) else member, FunctionType):
                self._add("", inspect.unwrap(function))
                self._add("", function)

    def _add_variables(self, function: FunctionType) -> None:
        self._functions.add(function)
        code, namespace = function.__code__, function.__globals__
        readers = {name: functools.partial(namespace.get, name) for name in code.co_names if name in namespace}
        writers = {name: functools.partial(namespace.__setitem__, name) for name in readers}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            readers[name] = functools.partial(_contents, cell)
            writers[name] = functools.partial(setattr, cell, "cell_contents")
        for name, read in readers.items():
            self._variables.append(_Variable(name, read, read(), functools.partial(writers[name], read())))
            self._add(name, read())

    def _add(self, name: str, value: Any, ignored: Collection[str] = ()) -> None:
        is_users = _package(value) in self._users and not isinstance(value, type | nn.Module)
        if isinstance(value, FunctionType):
            if is_users and value not in self._functions:
                self._add_variables(value)
            return
        if is_users or isinstance(value, SimpleNamespace | Namespace) or dataclasses.is_dataclass(type(value)):
            value = value if isinstance(value, dict | list) else getattr(value, "__dict__", None)
        if isinstance(value, np.ndarray) or (isinstance(value, Tensor) and value.is_cpu):
            if math.prod(value.shape) <= _MAX_VALUES and not getattr(value, "is_sparse", False):
                array: Any = value.detach() if isinstance(value, Tensor) else value
                restore = functools.partial(array.__setitem__, ..., copy.deepcopy(array))
                self._variables.append(_Variable(name, lambda: repr(value.tolist()), repr(value.tolist()), restore))
        elif isinstance(value, dict | list | set | deque) and id(value) not in self._containers:
            container = self._containers[id(value)] = _Container(name, value, ignored)
            for key, inner in container.saved.items():
                self._add(name or key, inner)

    def changed_names(self) -> list[str]:
        """Return the attributes that are no longer as they were."""
        names = [each.name or key for each in self._containers.values() for key in each.changed_keys()]
        names += [variable.name for variable in self._variables if variable.has_changed()]
        return list(dict.fromkeys(names))

    def _ignore_scratch(self) -> None:
        for container in (self._containers[key] for key in self._of_upstream):
            for name in container.changed_keys():
                values = container.saved.get(name), container.live.get(name)
                if not any(isinstance(value, (Tensor, *_PLAIN_TYPES)) for value in values):
                    self.scratch.add(name)
                    container.ignored.add(name)
                    container.saved.pop(name, None)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raise ``NotCovered`` if the block counts, collects or draws anything in Python, and undo that."""
        random_states = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            has_drawn = pickle.dumps((random.getstate(), np.random.get_state())) != pickle.dumps(random_states)
            random.setstate(random_states[0])
            np.random.set_state(random_states[1])
            self._ignore_scratch()
            names = self.changed_names()
            for container in self._containers.values():
                if container.changed_keys():
                    container.restore()
            for variable in filter(_Variable.has_changed, self._variables):
                variable.restore()
        require_covered(not names, f"its step changes {', '.join(names)} in Python")
        require_covered(not has_drawn, "its step draws random numbers outside torch")
