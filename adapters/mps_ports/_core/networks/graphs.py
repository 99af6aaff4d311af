"""Trace a module for one kind of call, on a copy of it, and check the fused graph against the module's own code."""

import functools
import pickle
import random
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from mps_ops.compiler import FusedNetwork, NotTraceable, fuse_network

from ..fallback import NotCovered, require_covered
from ..guard import Snapshot
from ..parity import OtherResults, check_once, check_once_on_this_machine, isolated, require_parity, stock_copy
from ..variables import assigned_attributes
from .contents import PLAIN
from .state import InnerState, Place

# The parity check tries images or volumes whose sides are at most this, by their number of axes.
_SMALL_SIDE = {4: 64, 5: 32}
_CPU = torch.device("cpu")

# Prepares a copy of a module for a device on which upstream's own code does not run.
Prepare = Callable[[nn.Module], object]
# Returns a prepared copy of a module: on the CPU with this dtype, or for None one that shares its tensors.
_Copy = Callable[[torch.dtype | None], nn.Module]


class Values(NamedTuple):
    """Nested arguments or results, as their structure and its leaves."""

    leaves: list[Any]
    structure: TreeSpec

    @classmethod
    def of(cls, nested: object, kind: str) -> "Values":
        leaves, structure = tree_flatten(nested, lambda each: isinstance(each, torch.Size))
        for leaf in leaves:
            require_covered(isinstance(leaf, (Tensor, *PLAIN)), f"its {kind} hold a {type(leaf).__name__}")
        return cls(leaves, structure)

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    def with_tensors(self, tensors: Sequence[object]) -> Any:
        """Return the nested values, with these in place of the tensors."""
        remaining = iter(tensors)
        return tree_unflatten(
            [next(remaining) if isinstance(each, Tensor) else each for each in self.leaves], self.structure
        )


class Graph(NamedTuple):
    """A module's forward pass for one kind of call.

    Attributes:
        network: Its work on tensors.
        results: What it returns, with empty tensors.
        attributes: What it sets on modules, such as the size of its latest input: each module's number in
            ``modules()``, the name and the value.
    """

    network: FusedNetwork
    results: Values
    attributes: list[tuple[int, str, object]]


def _forward(twin: nn.Module, arguments: Values, tensors: Sequence[Tensor]) -> Any:
    positional, named = arguments.with_tensors(tensors)
    return type(twin).forward(twin, *positional, **named)


class _Unreadable:
    """Stands on a class for an attribute that a graph must not depend on. A value on the instance hides it."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, *_: object) -> None:
        raise NotCovered(f"it reads its attribute {self._name}, which may change from call to call")


@functools.lru_cache(maxsize=64)
def _without(cls: type, name: str) -> type:
    return type(cls.__name__, (cls,), {name: _Unreadable(), "__module__": cls.__module__})


def _random_state() -> bytes:
    """Return the state of Python's and NumPy's random numbers, which a graph would not draw anew."""
    numpy = sys.modules.get("numpy")
    return pickle.dumps((random.getstate(), numpy and numpy.random.get_state()))


class _Effects:
    """Finds what a forward pass does to a copy of a module, in which it may not read the ``hidden`` attributes."""

    def __init__(self, twin: nn.Module, hidden: Collection[Place]) -> None:
        self._modules = list(twin.modules())
        self._originals = [(type(module), dict(vars(module))) for module in self._modules]
        for number, name in hidden:
            vars(module := self._modules[number]).pop(name, None)
            module.__class__ = _without(type(module), name)  # type: ignore[arg-type]
        self._before = [dict(vars(module)) for module in self._modules]
        self._watchers = [(Snapshot(twin, backward=False), InnerState(twin))]
        self._random_state = _random_state()
        self.attributes: list[tuple[int, str, object]] = []
        self.fault: str | None = None

    def undo(self) -> None:
        """Note the effects, and leave the copy as it was or else empty. Either way it holds no traced tensor."""
        for number, (table, old) in enumerate(zip(map(vars, self._modules), self._before, strict=True)):
            self.attributes += [(number, *item) for item in table.items() if old.get(item[0], self) is not item[1]]
            table.clear()
            table.update(old)
        snapshot, state = self._watchers.pop()
        is_changed = not (snapshot.is_current() and state.is_current(self._modules[0]))
        if names := state.outer.changed_names():
            state.outer.restore()
            self.attributes, self.fault = [], f"its forward pass changes {names[0]}"
        elif not all(isinstance(leaf, PLAIN) for leaf in tree_leaves([value for *_, value in self.attributes])):
            self.attributes, self.fault = [], "it keeps a tensor or another object from its forward pass"
        elif is_changed:
            self.fault = "its forward pass changes it"
        elif _random_state() != self._random_state:
            self.fault = "it draws random numbers without torch"
        for module, (cls, table) in zip(self._modules, self._originals, strict=True):
            module.__class__ = cls
            vars(module).update(table)
            if is_changed:
                vars(module).clear()
        self._originals, self._before = [], []


def _trace(twin: nn.Module, arguments: Values, tensors: Sequence[Tensor], hidden: Collection[Place]) -> Graph:
    """Trace a copy of a module, which may set the ``hidden`` attributes but not read what they were."""
    effects, results = _Effects(twin, hidden), list[Values]()
    empty = torch.empty(0, device=_CPU)

    def function(*fakes: Tensor) -> list[Tensor]:
        found = Values.of(_forward(twin, arguments, fakes), "results")
        results.append(found._replace(leaves=[empty if isinstance(leaf, Tensor) else leaf for leaf in found.leaves]))
        return found.tensors

    try:
        network = fuse_network(function, tensors, effects.undo)
    except NotTraceable as reason:
        cause = reason.__cause__
        raise NotCovered(str(cause if isinstance(cause, NotCovered) else reason)) from reason
    if effects.fault:
        raise NotCovered(effects.fault)
    if places := {attribute[:2] for attribute in effects.attributes}.difference(hidden):
        # If it reads what an earlier call has left, as a counter does, it now fails.
        return _trace(twin, arguments, tensors, {*hidden, *places})
    return Graph(network, results[0], effects.attributes)


def _first_set_in_forward(model: nn.Module) -> Iterator[Place]:
    """Yield the attributes that a module lacks, and that its ``forward`` assigns. Hiding them now saves a trace."""
    kinds: set[Any] = set(map(type, model.modules()))
    assigned = {kind: assigned_attributes(kind.forward) for kind in kinds}
    for number, module in enumerate(model.modules()):
        yield from ((number, name) for name in assigned[type(module)] if not hasattr(module, name))


def _smaller(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return a corner of the first sample, in the hope that the network takes that too."""
    samples = tensors[0].shape[:1]
    firsts = (each[:1] if each.dim() and each.shape[:1] == samples else each for each in tensors)
    return [each[..., *[slice(_SMALL_SIDE.get(each.dim()))] * (each.dim() - 2)] for each in firsts]


@torch.no_grad()
def _fill_zeros(twin: nn.Module, inputs: Sequence[Tensor]) -> None:
    """Give random values to each tensor of zeros. A warm-up's input or an untrained gate would hide a difference."""
    attributes = (value for module in twin.modules() for value in vars(module).values())
    for each in (*inputs, *twin.parameters(), *twin.buffers(), *attributes):
        if isinstance(each, Tensor) and not is_lazy(each) and each.is_floating_point() and not each.any():
            each.uniform_()


def _require_parity(copy: _Copy, arguments: Values, hidden: Collection[Place], dtype: torch.dtype | None) -> None:
    """Compare fused layers with the module's own code, on a part of the inputs or else on all of them.

    Both run on the CPU with this dtype or, for None, where the inputs are.
    """
    device = arguments.tensors[0].device if dtype is None else _CPU

    def converted(tensors: Sequence[Tensor]) -> list[Tensor]:
        copies = [each.detach().contiguous() for each in tensors]
        if dtype is None:
            return copies
        return [each.cpu().to(dtype if each.is_floating_point() else each.dtype, copy=True) for each in copies]

    def by_column(results: Any) -> Any:
        # A detector's boxes in pixels would hide an error in its scores.
        return tree_map_only(Tensor, lambda each: each.unbind(2) if each.dim() == 3 else each, results)

    with isolated(device):
        twin = copy(dtype)
        try:
            graph = _trace(twin, arguments, tensors := converted(_smaller(arguments.tensors)), hidden)
        except NotCovered:
            graph = _trace(twin, arguments, tensors := converted(arguments.tensors), hidden)
        if dtype:
            _fill_zeros(twin, tensors)

    @torch.no_grad()
    def upstream() -> list[Tensor]:
        return Values.of(_forward(twin, arguments, tensors), "results").tensors

    require_parity(lambda: by_column(graph.network(tensors)), lambda: by_column(upstream()), 1e-5, device)


def _check(copy: _Copy, arguments: Values, hidden: Collection[Place]) -> bool:
    """Run the parity check. Return whether it ran on copies, in which no zeros can have hidden a difference."""
    dtype: torch.dtype | None = torch.float32
    try:
        _require_parity(copy, arguments, hidden, dtype)
    except NotCovered as reason:
        # A deep network can magnify rounding errors. float64 rules those out, but takes twice the memory.
        # A network whose code names the GPU, or a tensor there, does not run on the CPU at all.
        _require_parity(copy, arguments, hidden, dtype := torch.float64 if isinstance(reason, OtherResults) else None)
    return dtype is not None


def checked_graph(
    model: nn.Module, arguments: Values, prepare: Prepare, state: InnerState, volatile: Collection[Place]
) -> Graph:
    """Return a module's graph for calls like this one, or raise ``NotCovered``. The module is not changed.

    Args:
        model: The module, whose parts are stock.
        arguments: The positional and the named arguments of the call.
        prepare: What each copy of the module goes through.
        state: What its attributes hold.
        volatile: The attributes that its forward pass is known to set.
    """

    def copy(dtype: torch.dtype | None) -> nn.Module:
        unread = {id(value): value for value in state.unwatched.values()}
        prepare(twin := stock_copy(model, dtype, unread if dtype else unread | state.tensors))
        return twin

    if names := state.outer.unwatched:
        raise NotCovered(f"its code names {names[0]}, whose changes cannot be watched")
    try:
        twin = copy(None)
    except Exception as error:  # An attribute may be of any kind.
        raise NotCovered(f"it cannot be copied ({type(error).__name__}: {error})") from error
    graph = _trace(twin, arguments, arguments.tensors, {*state.unwatched, *volatile, *_first_set_in_forward(twin)})
    hidden = {*state.unwatched, *(attribute[:2] for attribute in graph.attributes)}
    # The check is of the tracing and the rewrites, so it holds for each module of a class that has these operators.
    # A later process need not repeat it for the same code and the same graph.
    key, check = (state.outer.code, graph.network.description), functools.partial(_check, copy, arguments, hidden)
    check_once(type(twin), graph.network.operators, functools.partial(check_once_on_this_machine, key, check))
    return graph
