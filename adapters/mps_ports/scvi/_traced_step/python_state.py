"""What a plan and its modules keep in Python. A trace takes all of it as fixed, and a replay changes none of it."""

import contextlib
import dataclasses
import math
import pickle
import random
from argparse import Namespace
from collections import deque
from collections.abc import Collection, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule
from pyro.nn import PyroModule
from torch import Tensor, nn
from torchmetrics import Metric

from ..._core.fallback import require_covered
from ..._core.variables import Container, Variable, VariableFinder, home, is_plain, values_of

# The values of an array on the CPU are compared up to this many.
_MAX_VALUES = 1024
# The guard's snapshot follows torch's own attributes, and Lightning's change all the time.
_TORCHS = vars(nn.Module()).keys() - {"_buffers"}
_LIGHTNINGS = {*vars(LightningModule()), "_run"} - {"_buffers"}


def _is_upstreams(module: nn.Module) -> bool:
    return isinstance(module, PyroModule) or home(module).partition(".")[0] == "scvi"


class PythonState:
    """The attributes of a plan and its modules, and the variables that the user's own methods name.

    It looks inside containers, namespaces, small CPU arrays and the user's own objects and functions.

    Attributes:
        scratch: The attributes in which upstream's modules leave objects for later in the same step, such as plates.
    """

    def __init__(self, plan: nn.Module) -> None:
        self.scratch: set[str] = set()
        self._containers: dict[int, Container] = {}
        self._variables: list[Variable] = []
        classes = {base for module in plan.modules() for base in type(module).__mro__}
        self._finder = VariableFinder(classes)
        self._of_upstream = {id(vars(module)) for module in plan.modules() if _is_upstreams(module)}
        # The KL weight is an input of the trace.
        self._add("loss_kwargs", getattr(plan, "loss_kwargs", None), ["kl_weight"])
        for module in plan.modules():
            if isinstance(module, Metric):
                self._add("", vars(module), vars(module).keys() - module.metric_state.keys())
            else:
                self._add("", vars(module), _LIGHTNINGS if module is plan else _TORCHS)
        for kind in classes:
            for value in (kind, *vars(kind).values()):
                self._follow(value)

    def _follow(self, value: object) -> None:
        for variable in self._finder.follow(value):
            self._variables.append(variable)
            self._add(variable.name, variable.saved)

    def _add(self, name: str, value: Any, ignored: Collection[str] = ()) -> None:
        self._follow(value)
        is_users = self._finder.is_followed(type(value)) and not isinstance(value, type | nn.Module)
        if is_users or isinstance(value, SimpleNamespace | Namespace) or dataclasses.is_dataclass(type(value)):
            value = value if isinstance(value, dict | list) else getattr(value, "__dict__", None)
        if isinstance(value, np.ndarray) or (isinstance(value, Tensor) and value.is_cpu):
            if math.prod(value.shape) <= _MAX_VALUES and not getattr(value, "is_sparse", False):
                self._variables.append(values_of(name, value.detach() if isinstance(value, Tensor) else value))
        elif isinstance(value, dict | list | set | deque) and id(value) not in self._containers:
            container = self._containers[id(value)] = Container(name, value, ignored)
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
                if not any(isinstance(value, Tensor) or is_plain(value) for value in values):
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
                container.restore()
            for variable in filter(Variable.has_changed, self._variables):
                variable.restore()
        require_covered(not names, f"its step changes {', '.join(names)} in Python")
        require_covered(not has_drawn, "its step draws random numbers outside torch")
