"""Decide, call by call, whether a network runs as a fused graph, in fused parts, or as its own code."""

import contextlib
import copy
import functools
import threading
from collections.abc import Hashable, Iterator
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mps_ops.runtime import is_out_of_memory, is_traced, kernels_enabled

from ..fallback import NotCovered, report_fallback, report_fast_path, require_covered
from ..guard import CONV_METHODS, Snapshot, is_original, require_stock
from ..ported import upstream_class
from ..wrapping import Method
from .graphs import Graph, Prepare, Values, checked_graph
from .state import InnerState, Place

# The attribute in which a module keeps its ``_Graphs``.
_ATTRIBUTE = "_fused_inference"
# Tracing takes as long as several calls. With this many graphs, a new kind of call must come twice in a row to get one.
_MAX_GRAPHS = 16
# So must the first call after an edit, once a network has been edited after each of this many calls in a row.
_MAX_EDITS = 4
_CONVOLUTIONS = nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d
_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
# One thread at a time gives a network's parts another ``forward``.
_PARTS_LOCK = threading.RLock()


def is_on_gpu(x: object) -> bool:
    """Return whether this is a tensor on a GPU, and nothing is recording the single operators."""
    return not is_traced() and type(x) is Tensor and x.device.type in ("mps", "cuda") and kernels_enabled()


def _require_stock_parts(model: nn.Module) -> None:
    """Raise ``NotCovered`` if a part has a hook or a replaced method, whose other effects a graph would skip."""
    for module in list(model.modules())[1:]:
        methods, own = [name for name in CONV_METHODS if hasattr(type(module), name)], vars(module).get("forward")
        # A module may use another of its own methods, as a block of YOLOX does after fuse_model.
        if isinstance(own, MethodType) and own == getattr(module, own.__name__, None):
            methods[0] = own.__name__
        require_stock(module, methods=methods, backward=False)


class _Graphs:
    """A module's graphs, which serve until anything changes but the values of its tensors."""

    def __init__(self, model: nn.Module, outdated: object) -> None:
        self._edits: int = outdated._edits + 1 if isinstance(outdated, _Graphs) else 0
        # The attributes that its forward pass sets.
        self._volatile: set[Place] = set()
        self._take_snapshot(model)
        # Each kind of call has its graph, or the reason why it has none.
        self._by_call: dict[Hashable, Graph | str] = {}
        self._last_call: Hashable = None

    def _take_snapshot(self, model: nn.Module) -> None:
        self._snapshot = Snapshot(model, [_ATTRIBUTE, *(name for _, name in self._volatile)], backward=False)
        self._state = InnerState(model, self._volatile, _ATTRIBUTE)
        self._inner = list(model.modules())[1:]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the module holds an empty tuple instead, and needs nothing of ours."""
        return tuple, ()

    def is_current(self, model: nn.Module) -> bool:
        return self._snapshot.is_current() and self._state.is_current(model) and not self._state.outer.changed_names()

    def _make(self, model: nn.Module, arguments: Values, prepare: Prepare) -> Graph | str:
        try:
            _require_stock_parts(model)
            graph = checked_graph(model, arguments, prepare, self._state, self._volatile)
        except NotCovered as reason:
            return str(reason)
        if not self._volatile.issuperset(names := {attribute[:2] for attribute in graph.attributes}):
            self._volatile |= names
            self._start_again(model)  # An earlier graph may have read one of these.
        return graph

    def _start_again(self, model: nn.Module) -> None:
        self._by_call = {call: each for call, each in self._by_call.copy().items() if isinstance(each, str)}
        self._take_snapshot(model)

    def keep_refusals(self, model: nn.Module) -> None:
        """Call this after the module's own code has run. If that changes it, it must not be traced at each call."""
        if not self.is_current(model):
            self._start_again(model)

    def run(self, upstream: Method, model: nn.Module, arguments: Values, fuser: "Fuser") -> Any:
        """Return the result of a call, or raise ``NotCovered`` if the module's own code must run."""
        kinds = [
            (each.shape, each.dtype, each.device) if type(each) is Tensor else repr(each) for each in arguments.leaves
        ]
        call = *kinds, str(arguments.structure) if len(kinds) > 1 else arguments.structure.num_nodes
        if self._last_call is not None:
            self._edits = 0
        is_repeated, self._last_call = call == self._last_call, call
        if (graph := self._by_call.get(call)) is None:
            if not is_repeated and (len(self._by_call) >= _MAX_GRAPHS or self._edits >= _MAX_EDITS):
                positional, named = arguments.with_tensors(arguments.tensors)
                result = upstream(model, *positional, **named)
                self.keep_refusals(model)
                return result
            if len(self._by_call) >= _MAX_GRAPHS:
                self._by_call.pop(next(iter(self._by_call)), None)
            graph = self._by_call[call] = self._make(model, arguments, fuser.prepare)
            is_repeated = False
        if isinstance(graph, str):
            raise NotCovered(graph)
        try:
            tensors = graph.network(arguments.tensors, may_record=is_repeated and fuser.records)
        except (RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            reason = f"its fused layers failed ({type(error).__name__}: {error})"
            if isinstance(error, NotImplementedError):
                self._by_call[call] = reason  # The device lacks an operator, so each call would fail.
            raise NotCovered(reason) from error
        if is_repeated:
            # Only one recording is kept.
            for other in list(self._by_call.values()):
                if other is not graph and not isinstance(other, str):
                    other.network.forget_recording()
        for number, name, value in graph.attributes:
            vars(self._inner[number - 1] if number else model)[name] = copy.copy(value)
        return graph.results.with_tensors(tensors)


def _current_graphs(model: nn.Module) -> _Graphs | None:
    """Return a module's graphs, or None if its call would update BatchNorm's statistics."""
    graphs = vars(model).get(_ATTRIBUTE)
    if not (isinstance(graphs, _Graphs) and graphs.is_current(model)):
        if any(isinstance(each, _NORMS) and each.training for each in model.modules()):
            return None
        graphs = vars(model)[_ATTRIBUTE] = _Graphs(model, graphs)
    return graphs


def after_moving(upstream: Method, model: nn.Module, *arguments: Any, **options: Any) -> Any:
    """Wrap ``_apply``, which ``cpu``, ``to`` and ``half`` call. A model that leaves the GPU must keep nothing there."""
    result = upstream(model, *arguments, **options)
    for module in model.modules():
        if isinstance(graphs := vars(module).get(_ATTRIBUTE), _Graphs) and not graphs.is_current(module):
            del vars(module)[_ATTRIBUTE]
    return result


def _parts_with_convolutions(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost parts that are called, and that have a convolution inside."""
    for part in model.children():
        if isinstance(part, nn.ModuleList | nn.ModuleDict) or "forward" in vars(part):
            yield from _parts_with_convolutions(part)
        elif any(isinstance(each, _CONVOLUTIONS) for each in list(part.modules())[1:]):
            yield part


class Fuser(NamedTuple):
    """Fused inference, as one port reports it.

    Attributes:
        port: The name under which ``status()`` lists its work.
        prepare: What each traced copy of a network goes through, where upstream's own code does not run on ``mps``.
        records: Whether a small call that is repeated is replayed, which keeps its layers' results in memory.
    """

    port: str
    prepare: Prepare = id
    records: bool = True

    def forward(self, upstream: Method, model: nn.Module, /, *positional: Any, **named: Any) -> Any:
        """Wrap ``forward``. A call in eval mode, on a GPU and without gradients, runs fused where it can."""
        return self._predict(upstream, model, positional, named, is_whole=True)

    def _predict(self, upstream: Method, model: nn.Module, positional: Any, named: Any, is_whole: bool) -> Any:
        first: Any = positional[0] if positional else None
        first = first[0] if type(first) in (list, tuple) and first else first
        # DataParallel makes its replicas anew for each call, and they share the network's attributes.
        if torch.is_grad_enabled() or model.training or not is_on_gpu(first) or "_is_replica" in vars(model):
            return upstream(model, *positional, **named)
        if (graphs := _current_graphs(model)) is None:
            # A call that recomputes BatchNorm's statistics is no prediction, so it has no fallback to report.
            return upstream(model, *positional, **named)
        cls, work = upstream_class(model), f"Inference with {type(model).__name__}"
        is_autocast = torch.is_autocast_enabled(first.device.type)
        try:
            require_covered(not is_autocast, "it runs under autocast")
            require_covered(is_original(cls, "forward", upstream), f"{cls.__name__}.forward has been replaced")
            arguments = Values.of((positional, named), "arguments")
            require_covered(all(type(each) is Tensor for each in arguments.tensors), "an input is no plain tensor")
            result = graphs.run(upstream, model, arguments, self)
        except NotCovered as error:
            reason = str(error)
        else:
            report_fast_path(self.port, work, "one graph of fused layers")
            return result
        # If the input is wrong, this raises upstream's error, and there is no fallback to report.
        with contextlib.nullcontext() if is_autocast else self._fused_parts(model):
            result = upstream(model, *positional, **named)
        graphs.keep_refusals(model)
        if is_whole:
            report_fallback(self.port, work, reason)
        return result

    def _predict_part(self, part: nn.Module, thread: int, /, *positional: Any, **named: Any) -> Any:
        if threading.get_ident() != thread:
            return type(part).forward(part, *positional, **named)
        # The part must be as it always is while it is compared with its snapshot, or copied.
        ours = vars(part).pop("forward")
        try:
            # Recordings of all parts together would keep each layer's result, however large the network.
            return self._replace(records=False)._predict(type(part).forward, part, positional, named, False)
        finally:
            vars(part)["forward"] = ours

    @contextlib.contextmanager
    def _fused_parts(self, model: nn.Module) -> Iterator[None]:
        """Give our ``forward`` to a network's parts, each of which is then fused by itself."""
        with contextlib.ExitStack() as undo:
            if _PARTS_LOCK.acquire(blocking=False):
                undo.callback(_PARTS_LOCK.release)
                for part in dict.fromkeys(_parts_with_convolutions(model)):
                    vars(part)["forward"] = functools.partial(self._predict_part, part, threading.get_ident())
                    undo.callback(vars(part).pop, "forward", None)
            yield
