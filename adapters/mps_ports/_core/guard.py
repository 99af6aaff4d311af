"""The guard, which says whether an object is still stock, so that a fast path may stand in for its code.

``require_stock`` judges one object as it is now. A ``Snapshot`` notices any later edit of a model, for a fast path that
has prepared something from it. Both are cheap enough for every call. ``torch.compile`` cannot follow them, so ask
``is_traced`` first.
"""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from torch.nn.parameter import is_lazy

from .fallback import NotCovered
from .ported import Ported, upstream_class
from .variables import home

# Wrappers from these packages do not count as a replacement: torch's own decorators, and our patches.
_TRUSTED_PACKAGES = {"torch", "mps_ports"}
# The methods that do the work of torch's convolutions.
CONV_METHODS = ("forward", "_conv_forward")


def has_global_hooks(backward: bool = True) -> bool:
    """Return whether a forward hook or, with ``backward``, a backward hook is registered for all modules at once."""
    if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
        return True
    return backward and bool(torch_modules._global_backward_hooks or torch_modules._global_backward_pre_hooks)


def has_hooks(module: nn.Module, backward: bool = True) -> bool:
    """Return whether a call of the module itself runs a forward hook or, with ``backward``, a backward hook."""
    if module._forward_hooks or module._forward_pre_hooks:
        return True
    if backward and (module._backward_hooks or module._backward_pre_hooks):
        return True
    return has_global_hooks(backward)


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Return whether autograd calls a hook for this tensor, before or after it accumulates the gradient."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def _package(module_name: str) -> str:
    return module_name.partition(".")[0]


def _home(function: object) -> str:
    return _package(home(function)) if isinstance(function, FunctionType) else ""


def _is_original(kind: type, name: str, method: Any) -> bool:
    """Return whether ``method`` was written under this name in ``kind`` or a base, and only its authors wrapped it."""
    function, wrappers = getattr(method, "__func__", getattr(method, "fget", method)), set()
    while hasattr(function, "__wrapped__"):
        wrappers.add(_home(function))
        function = function.__wrapped__
    if not isinstance(function, FunctionType):
        return False
    # A container, such as a ModuleList, has no forward of its own.
    if _home(function) == "mps_ports" or function is nn.Module.forward:
        return wrappers <= _TRUSTED_PACKAGES
    for base in kind.__mro__:
        if (f"{base.__qualname__}.{name}", _package(base.__module__)) == (
            function.__code__.co_qualname,
            _home(function),
        ):
            authors = {_package(each.__module__) for each in base.__mro__} - {"__main__"}
            return wrappers <= authors | _TRUSTED_PACKAGES
    return False


is_original: Callable[[type, str, Any], bool] = functools.lru_cache(maxsize=1024)(_is_original)


def why_not_stock(
    target: object,
    kinds: Collection[type] = (),
    methods: Iterable[str] = ("forward",),
    backward: bool = True,
    hooks: bool = True,
    subclasses: bool = False,
) -> str | None:
    """Return words that follow "because" if an object is not stock, and otherwise None.

    Args:
        target: A module, whose children are not looked at, or any other object.
        kinds: Its class must be exactly one of these, if any are given. A ported object counts as upstream's class.
        methods: Those that the fast path stands in for. None may be replaced, on the object or on its class.
        backward: Whether the fast path would skip a module's backward hooks, as well as its forward hooks.
        hooks: Whether the fast path would skip the module's hooks at all.
        subclasses: Whether a subclass of ``kinds`` counts too, as long as it overrides none of ``methods``.
    """
    own = type(target)
    author = kind = upstream_class(target) if isinstance(target, Ported) else own
    if kinds and kind not in kinds:
        if not (subclasses and (bases := [base for base in kind.__mro__ if base in kinds])):
            return f"it holds a {kind.__name__}"
        author = bases[0]
    attributes = target.__dict__
    for name in methods:
        method = getattr(kind, name, None)
        if (
            not is_original(author, name, method)
            # A program that has put the object's own method back has left it among the attributes.
            or (name in attributes and attributes[name] != MethodType(getattr(own, name), target))
            or (own is not kind and name in vars(own) and _home(vars(own)[name]) != "mps_ports")
        ):
            return f"{kind.__name__}.{name} has been replaced"
    if hooks and isinstance(target, nn.Module) and has_hooks(target, backward):
        return "there is a hook for all modules" if has_global_hooks(backward) else f"its {kind.__name__} has hooks"
    return None


def require_stock(target: object, *arguments: Any, **options: Any) -> None:
    """Raise ``NotCovered`` unless an object is stock. The arguments are those of ``why_not_stock``."""
    if reason := why_not_stock(target, *arguments, **options):
        raise NotCovered(reason)


class _Matcher:
    """Equals only the object that it holds or, if it holds none, everything."""

    def __init__(self, *held: object) -> None:
        self._held = held

    def __eq__(self, other: object) -> bool:
        return not self._held or self._held[0] is other


def _comparable(value: object) -> object:
    """Return what equals ``value``. A tensor or an array would compare its elements, so it is matched by identity."""
    return _Matcher(value) if hasattr(type(value), "__array__") else value


def _values(containers: Iterable[Any]) -> list[Any]:
    return list(itertools.chain.from_iterable(containers))


_LAYOUT = operator.attrgetter("shape", "dtype")
_GRADIENT_HOOKS = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


class Snapshot:
    """All that a model's results depend on, apart from the values in its tensors.

    That is each module's class and methods, its attributes, children and hooks, and the memory, shape and dtype of each
    parameter and buffer. The model may keep its own snapshot in an ignored attribute, which makes no reference cycle.

    Args:
        model: The model, with all its submodules.
        ignored: Names of attributes that may change, such as those in which a model keeps its latest input.
        backward: Whether it also matters which parameters need gradients, and which have gradient hooks.
    """

    def __init__(self, model: nn.Module, ignored: Collection[str] = (), backward: bool = True) -> None:
        # Python stores the last two on a class when it first copies an instance, or is asked for the annotations.
        self._ignored = {*ignored, "__slotnames__", "__annotations__"}
        modules = list(model.modules())
        self._model, self._inner, self._types = weakref.ref(model), modules[1:], list(map(type, modules))
        self._class_tables = [vars(base) for base in {base for kind in self._types for base in kind.__mro__[:-1]}]
        self._copies = list(map(self._copy, self._tables(modules)))
        # These are the tables of children, tensors and hooks, and settings such as a list of dropout rates.
        attributes = (item for module in modules for item in vars(module).items() if item[0] not in self._ignored)
        containers = [value for _, value in attributes if isinstance(value, dict | list)]
        self._empty = [each for each in containers if not each]
        self._views = [each.values() if isinstance(each, dict) else each for each in containers if each]
        self._contents = _values(self._views)
        self._tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if not is_lazy(tensor)]
        self._parameters = list(model.parameters()) if backward else []
        self._state = self._read_state()

    def _tables(self, modules: list[nn.Module]) -> list[Mapping[str, object]]:
        return [*map(vars, modules), *self._class_tables]

    def _copy(self, table: Mapping[str, object]) -> dict[str, object]:
        return {name: _Matcher() if name in self._ignored else _comparable(value) for name, value in table.items()}

    def _read_state(self) -> list[object]:
        # A model may have a thousand tensors, so these loops are left to map.
        layouts = [list(map(read, self._tensors)) for read in (_LAYOUT, Tensor.data_ptr, Tensor.stride)]
        hooks = [tuple(table or ()) for table in _values(map(_GRADIENT_HOOKS, self._parameters))]
        needs_gradients = [parameter.requires_grad for parameter in self._parameters]
        return [has_global_hooks(False), has_global_hooks(), layouts, hooks, needs_gradients]

    def _has_same_attributes(self, tables: list[Mapping[str, object]], copies: list[dict[str, object]]) -> bool:
        if copies == tables:
            return True
        # An ignored attribute may have been added or removed.
        for saved, table in zip(copies, tables, strict=True):
            for name in self._ignored:
                saved.pop(name, None)
                if name in table:
                    saved[name] = _Matcher()
        return copies == tables

    def is_current(self) -> bool:
        """Return whether the model is as it was."""
        model = self._model()
        # Only its children can have changed if the model was a container that has been freed.
        first, modules = (1, self._inner) if model is None else (0, [model, *self._inner])
        contents = _values(self._views)
        if any(self._empty) or len(contents) != len(self._contents) or list(map(type, modules)) != self._types[first:]:
            return False
        try:
            is_same = self._has_same_attributes(self._tables(modules), self._copies[first:])
        except (RuntimeError, ValueError):  # A tensor or an array has taken the place of another value.
            return False
        return is_same and all(map(operator.is_, contents, self._contents)) and self._read_state() == self._state
