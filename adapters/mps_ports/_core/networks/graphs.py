"""Trace a module for one kind of call, on a copy of it, and check the fused graph against the module's own code."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from mps_ops.compiler import FusedNetwork, NotTraceable, fuse_network

from ..fallback import NotCovered, require_covered
from ..guard import Snapshot
from ..parity import check_once, isolated, require_parity, stock_copy

# Values that are equal only if they act alike, and that a graph may therefore be made for.
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size)
# The parity check tries images or volumes whose sides are at most this, by their number of axes.
_SMALL_SIDE = {4: 64, 5: 32}
_CPU = torch.device("cpu")

# Prepares a copy of a module for a device on which upstream's own code does not run.
Prepare = Callable[[nn.Module], object]


class Values(NamedTuple):
    """Nested arguments or results, as their structure and its leaves."""

    leaves: list[Any]
    structure: TreeSpec

    @classmethod
    def of(cls, nested: object, kind: str) -> "Values":
        leaves, structure = tree_flatten(nested, lambda each: isinstance(each, torch.Size))
        for leaf in leaves:
            require_covered(isinstance(leaf, (Tensor, *_PLAIN)), f"its {kind} hold a {type(leaf).__name__}")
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


def _trace(
    twin: nn.Module, arguments: Values, tensors: Sequence[Tensor], forgotten: Collection[tuple[int, str]]
) -> Graph:
    """Trace a copy of a module without the ``forgotten`` attributes, and leave it as it was."""
    tables = list(map(vars, twin.modules()))
    for number, name in forgotten:
        tables[number].pop(name, None)
    snapshot, before, results = Snapshot(twin, backward=False), list(map(dict, tables)), list[Values]()

    def function(*fakes: Tensor) -> list[Tensor]:
        results.append(Values.of(_forward(twin, arguments, fakes), "results"))
        return results[0].tensors

    try:
        network = fuse_network(function, tensors)
    except NotTraceable as reason:
        raise NotCovered(str(reason)) from reason
    attributes = [
        (number, name, value)
        for number, (table, old) in enumerate(zip(tables, before, strict=True))
        for name, value in table.items()
        if name not in old or value is not old[name]
    ]
    is_plain = all(isinstance(leaf, _PLAIN) for leaf in tree_leaves([value for *_, value in attributes]))
    require_covered(is_plain, "it keeps a tensor or another object from its forward pass")
    replaced = [(number, name) for number, name, _ in attributes if name in before[number]]
    for table, old in zip(tables, before, strict=True):
        table.clear()
        table.update(old)
    require_covered(snapshot.is_current(), "its forward pass changes it")
    if replaced:
        # If it reads what an earlier call has left, as a counter does, it now fails.
        return _trace(twin, arguments, tensors, replaced)
    leaves = [torch.empty(0, device=_CPU) if isinstance(leaf, Tensor) else leaf for leaf in results[0].leaves]
    return Graph(network, results[0]._replace(leaves=leaves), attributes)


def _smaller(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return a corner of the first sample, in the hope that the network takes that too."""
    samples = tensors[0].shape[:1]
    firsts = (each[:1] if each.dim() and each.shape[:1] == samples else each for each in tensors)
    return [each[..., *[slice(_SMALL_SIDE.get(each.dim()))] * (each.dim() - 2)] for each in firsts]


def _require_parity(model: nn.Module, arguments: Values, prepare: Prepare, dtype: torch.dtype) -> None:
    """Compare fused layers with the module's own code on the CPU, on a part of the inputs or else on all of them."""

    def on_cpu(tensors: Sequence[Tensor]) -> list[Tensor]:
        copies = [each.detach().contiguous().cpu() for each in tensors]
        return [each.to(dtype) if each.is_floating_point() else each for each in copies]

    def by_column(results: Any) -> Any:
        # A detector's boxes in pixels would hide an error in its scores.
        return tree_map_only(Tensor, lambda each: each.unbind(2) if each.dim() == 3 else each, results)

    with isolated(_CPU):
        prepare(twin := stock_copy(model, dtype))
        try:
            graph = _trace(twin, arguments, tensors := on_cpu(_smaller(arguments.tensors)), ())
        except NotCovered:
            graph = _trace(twin, arguments, tensors := on_cpu(arguments.tensors), ())

    @torch.no_grad()
    def upstream() -> list[Tensor]:
        return Values.of(_forward(twin, arguments, tensors), "results").tensors

    require_parity(lambda: by_column(graph.network(tensors)), lambda: by_column(upstream()), 1e-5, _CPU)


def _check(model: nn.Module, arguments: Values, prepare: Prepare) -> None:
    try:
        _require_parity(model, arguments, prepare, torch.float32)
    except NotCovered:
        # A deep network can magnify rounding errors. float64 rules those out, but takes twice the memory.
        _require_parity(model, arguments, prepare, torch.float64)


def checked_graph(
    model: nn.Module, arguments: Values, prepare: Prepare, forgotten: Collection[tuple[int, str]]
) -> Graph:
    """Return a module's graph for calls like this one, or raise ``NotCovered``. The module is not changed.

    Args:
        model: The module, whose parts are stock.
        arguments: The positional and the named arguments of the call.
        prepare: What each copy of the module goes through.
        forgotten: The attributes that its forward pass is known to set.
    """
    try:
        prepare(twin := stock_copy(model))
    except Exception as error:  # An attribute may be of any kind.
        raise NotCovered(f"it cannot be copied ({type(error).__name__}: {error})") from error
    graph = _trace(twin, arguments, arguments.tensors, forgotten)
    # The check is of the tracing and the rewrites, so it holds for each module of a class that has these operators.
    check_once(type(twin), graph.network.operators, functools.partial(_check, model, arguments, prepare))
    return graph
