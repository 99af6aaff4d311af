"""Find the variables outside a model that its code names. A trace takes their values as fixed, so they are watched."""

import copy
import dis
import functools
import inspect
import numbers
import operator
import sys
from collections.abc import Callable, Collection, Iterable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

# The code of these packages is not followed, even where a model inherits from one of their classes.
_FRAMEWORKS = {"torch", "torchmetrics", "lightning", "pytorch_lightning", "pyro", "scvi", "cell2location"}
_NOT_FOLLOWED = {*_FRAMEWORKS, "mps_ops", "mps_ports", *sys.stdlib_module_names} - {"__main__"}
# The attributes in which decorators, methods and properties keep their function.
_INNER_FUNCTIONS = ("__wrapped__", "__func__", "fget", "func")
# What a variable holds before it is made.
_UNSET = object()


def is_plain(value: object) -> bool:
    """Return whether a value is a number, text or None."""
    return value is None or isinstance(value, str | numbers.Number)


def is_same(one: object, other: object) -> bool:
    """Return whether two values are one object, or are plain, of one type and equal."""
    return one is other or (is_plain(one) and type(one) is type(other) and one == other)


class Variable(NamedTuple):
    """A place that holds a value, and the value that it held when it was found."""

    name: str
    read: Callable[[], object]
    saved: object
    restore: Callable[[], object]

    def has_changed(self) -> bool:
        return not is_same(self.read(), self.saved)


class Container:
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
        return [key for key in now | saved if not (key in now and key in saved and is_same(now[key], saved[key]))]

    def restore(self) -> None:
        if not self.changed_keys() and list(self._read()) == list(self.saved):
            return
        if isinstance(self.live, dict):
            for key in self._read():
                del self.live[key]
            for key, value in self.saved.items():
                self.live[key] = value  # A Counter's update would add.
        else:
            self.live.clear()
            (self.live.update if isinstance(self.live, set) else self.live.extend)(self.saved.values())


def _entry(table: Any, name: str, write: Callable[[str, object], None], delete: Callable[[str], None]) -> Variable:
    read = functools.partial(table.get, name, _UNSET)
    return Variable(name, read, saved := read(), lambda: delete(name) if saved is _UNSET else write(name, saved))


def values_of(name: str, array: Any) -> Variable:
    """Return the values in a small NumPy array, or in a tensor on the CPU that needs no gradient, as a variable."""
    saved = copy.deepcopy(array)
    return Variable(
        name, lambda: repr(array.tolist()), repr(array.tolist()), lambda: operator.setitem(array, ..., saved)
    )


def attributes_of(value: object) -> Any:
    """Return an object's ``__dict__`` or None, without running its ``__getattr__``."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def _cell(name: str, cell: CellType) -> Variable:
    def read() -> object:
        try:
            return cell.cell_contents
        except ValueError:  # The variable has no value yet.
            return None

    return Variable(name, read, read(), functools.partial(setattr, cell, "cell_contents", read()))


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType) -> frozenset[tuple[str, str]]:
    """Return each name that some code uses, also in its inner functions, with the instruction that uses it."""
    own = {(each.opname, each.argval) for each in dis.get_instructions(code) if each.opcode in dis.hasname}
    # A text may be an argument of getattr.
    own |= {("LOAD_CONST", text) for text in code.co_consts if isinstance(text, str) and text.isidentifier()}
    return frozenset(own.union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType))))


def _instructions(code: object) -> object:
    """Describe some code, or one of its constants, without addresses and in an order that no hash decides."""
    if isinstance(code, CodeType):
        return code.co_qualname, code.co_code, code.co_names, list(map(_instructions, code.co_consts))
    return sorted(map(repr, code)) if isinstance(code, frozenset) else code


def assigned_attributes(function: object) -> set[str]:
    """Return the names of the attributes to which a function's own code assigns."""
    code = getattr(inspect.unwrap(function) if callable(function) else None, "__code__", None)
    return {name for instruction, name in _names(code) if instruction == "STORE_ATTR"} if code else set()


def home(value: object) -> str:
    """Return the name of the module in which a function, a class or an object's class was written."""
    if isinstance(value, FunctionType):
        # functools.wraps copies __module__, but not this.
        return str(value.__globals__.get("__name__", ""))
    if isinstance(value, ModuleType):
        return value.__name__
    return str((value if isinstance(value, type) else type(value)).__module__)


class VariableFinder:
    """Follows code by the names in it, without running it.

    It finds globals, the variables of closures, default arguments, and the attributes of classes and Python modules.
    It follows the model's package, and any code that does not lie among the installed packages.

    Args:
        classes: The classes of the model's parts.
        names: The methods with which the code starts, in any class that it meets.

    Attributes:
        code: The instructions of each function that has been followed, in a form that is the same in any process.
    """

    def __init__(self, classes: Iterable[type], names: Iterable[str] = ()) -> None:
        self._model_classes = {base for kind in classes for base in kind.__mro__}
        self._authors = {home(kind).partition(".")[0] for kind in self._model_classes}
        self._names, self._owners = set(names), list[Any]()
        # What has been followed, by its ``id``, and the globals that have been found, by their table's ``id``.
        self._seen: dict[int, object] = {}
        self._globals: set[tuple[int, str]] = set()
        self.code: list[object] = []

    def is_followed(self, value: object) -> bool:
        """Return whether a function, a class, an object's class or a Python module is among the code to follow."""
        package = (name := home(value)).partition(".")[0]
        if package in _NOT_FOLLOWED:
            return False
        file = str(getattr(sys.modules.get(name), "__dict__", {}).get("__file__"))
        return package in self._authors or not ("site-packages" in file or "dist-packages" in file)

    def _attributes(self, owners: Iterable[Any], names: Collection[str]) -> list[Variable]:
        return [
            _entry(vars(owner), name, functools.partial(setattr, owner), functools.partial(delattr, owner))
            for owner in owners
            for name in sorted(vars(owner).keys() & names)
        ]

    def _of_function(self, function: FunctionType) -> list[Variable]:
        self.code.append(_instructions(function.__code__))
        found = list(map(_cell, function.__code__.co_freevars, function.__closure__ or ()))
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            if not is_plain(default):
                found.append(_cell(f"a default argument of {function.__name__}", CellType(default)))
        table, attributes = function.__globals__, set[str]()
        for instruction, name in sorted(_names(function.__code__)):
            if instruction == "IMPORT_NAME":
                found += self.follow(sys.modules.get(name)) + self.follow(sys.modules.get(name.partition(".")[0]))
            elif not instruction.endswith("_GLOBAL"):
                attributes.add(name)
            elif (name in table or instruction == "STORE_GLOBAL") and (id(table), name) not in self._globals:
                self._globals.add((id(table), name))
                found.append(_entry(table, name, table.__setitem__, table.__delitem__))
        attributes -= self._names
        self._names |= attributes
        return found + self._attributes(self._owners, attributes)

    def _of_owner(self, owner: Any) -> list[Variable]:
        """Return the named attributes of a class, a Python module or a function, and whether it has gained one."""
        table, names, known = vars(owner), self._names, set(vars(owner))
        self._owners.append(owner)

        def gained() -> set[str]:
            return set() if len(table) == len(known) else (table.keys() - known) & names

        def remove() -> None:
            for name in gained():
                delattr(owner, name)

        # Python calls a class's special methods without their names. A model's own, such as __init__, have run by now.
        is_helper = isinstance(owner, type) and owner not in self._model_classes
        special = {name for name in known if is_helper and name.startswith("__") and inspect.isfunction(table[name])}
        further = Variable(owner.__name__, lambda: len(gained()), 0, remove)
        return [further, *self._attributes([owner], names | special)]

    def follow(self, value: Any) -> list[Variable]:
        """Return the new variables that a function, a class or a Python module leads to.

        The caller looks inside their values, and passes on what it meets there.
        """
        is_owner = issubclass(type(value), type | ModuleType)
        if not (is_owner or callable(value) or hasattr(type(value), "__get__")) or id(value) in self._seen:
            return []
        self._seen[id(value)] = value
        if is_owner:
            inner = [*value.__bases__, type(value)] if isinstance(value, type) else []
        else:
            own = attributes_of(value) or {}
            inner = [getattr(value, name) for name in _INNER_FUNCTIONS if name in own or hasattr(type(value), name)]
            inner += own["registry"].values() if "dispatch" in own and "registry" in own else []  # singledispatch
        found = [variable for each in inner for variable in self.follow(each)]
        if (is_owner or type(value) is FunctionType) and self.is_followed(value):
            found += self._of_owner(value)
            found += [] if is_owner else self._of_function(value)
        return found
