"""Watch what a ``Snapshot`` does not: the inside of a network's attributes, and the variables that its code names."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from ..parity import is_hook_table
from ..variables import Container, Variable, VariableFinder, values_of
from .contents import PLAIN, contents

# An attribute of a module: the module's number in ``modules()``, and the name.
Place = tuple[int, str]

_TORCHS_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
_ENTRY_POINTS = ("forward", "__call__", "__getattr__", "__getitem__", "__iter__", "__len__")


def _is_flat(value: object) -> bool:
    """Return whether a ``Snapshot`` sees all of a value."""
    if isinstance(value, tuple | list | dict):
        return all(isinstance(each, PLAIN) for each in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, PLAIN)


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
        code: The instructions of the functions that it may run, apart from those of frameworks and libraries.
    """

    def __init__(self, modules: Collection[nn.Module], held: Iterable[object]) -> None:
        classes, self._modules = dict.fromkeys(map(type, modules)), set(map(id, modules))
        self.unwatched, self._variables = list[str](), list[Variable]()
        self._watched: list[tuple[Variable, list[object]]] = []
        finder, waiting, met = VariableFinder(classes, _ENTRY_POINTS), [*classes, *held], dict[int, object]()
        while waiting:
            for variable in finder.follow(waiting.pop()):
                self._variables.append(variable)
                if (reading := contents(variable.saved, self._modules, met)) is None:
                    self.unwatched.append(variable.name)
                    continue
                waiting += reading
                if len(reading) > 1:
                    self._watched.append((variable, reading))
        self.code = finder.code
        self._arrays = [values_of("", each) for each in met.values() if hasattr(type(each), "__array_finalize__")]
        self._containers = [Container("", each) for each in met.values() if isinstance(each, dict | list | set | deque)]

    def changed_names(self) -> list[str]:
        """Return the variables that are no longer as they were."""
        edited = (each for each, reading in self._watched if contents(each.saved, self._modules, {}) != reading)
        return [variable.name for variable in (*filter(Variable.has_changed, self._variables), *edited)]

    def restore(self) -> None:
        """Undo what a trace has changed, since the network's own code will do it again."""
        for container in self._containers:
            container.restore()
        for variable in filter(Variable.has_changed, self._variables + self._arrays):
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
                if is_lost or (reading := contents(value, self._modules, met)) is None:
                    self.unwatched[number, name] = value
                else:
                    # The network holds this object, so holding the network's own attributes would make a cycle.
                    self._watched.append((vars(module) if number else None, name, reading))
        self.tensors = {key: each for key, each in met.items() if isinstance(each, Tensor)}
        self.outer = OuterState(modules, (each for *_, reading in self._watched for each in reading))

    def is_current(self, model: nn.Module) -> bool:
        """Return whether the watched attributes of the network are as they were."""
        return all(
            contents((table or vars(model)).get(name), self._modules, {}) == reading
            for table, name, reading in self._watched
        )
