"""Record a network's operators as a ``torch.fx`` graph, on fake tensors, which have shapes but no values.

So tracing costs no arithmetic or memory, and the network may branch on shapes. In inference mode torch hands over whole
operators, such as ``conv2d`` and ``instance_norm``. ``make_fx`` would split those, and take ten times as long.

Each node's ``meta`` has its fake result as "value". "has_effect" marks one that writes into a tensor or draws random
numbers, and "is_overwritten" one whose memory is written to at some point. "is_constant" marks one that is computed
from neither the inputs nor the network's tensors.
"""

import contextlib
import functools
import logging
import operator
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..graph import NotTraceable
from ..tracing import HIDDEN_READS, READS
from .fakes import Layout, new_fake
from .kept import fill_kept_tensors

aten = torch.ops.aten
CONVOLUTIONS = (aten.conv2d, aten.conv3d, aten.conv_transpose2d, aten.conv_transpose3d)
_LAYERS: tuple[Any, ...] = (*CONVOLUTIONS, aten.batch_norm, aten.group_norm, aten.instance_norm)
_LAYERS += (aten.relu, aten.leaky_relu, aten.silu, aten.sigmoid)
_DROPOUTS: tuple[Any, ...] = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
_DROPOUTS += (aten.dropout_, aten.feature_dropout_, aten.alpha_dropout_, aten.feature_alpha_dropout_)
# A layer of ours may lay its result out in another way than torch's does, which these would show.
_READS_LAYOUT = (aten.as_strided, aten._reshape_alias)


def arguments_of(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all arguments of a call of one of torch's operators, by name."""
    schema = target._schema.arguments
    defaults = {each.name: each.default_value for each in schema if each.has_default_value()}
    return defaults | dict(zip((each.name for each in schema), args, strict=False)) | kwargs


class Trace:
    """A graph whose function takes the list ``outside`` and then the inputs, and returns a list of tensors.

    Attributes:
        graph: The graph.
        outside: The network's tensors, and other objects that exist before a call.
    """

    def __init__(self) -> None:
        self.graph, self.outside = fx.Graph(), list[Any]()
        self._outside = self.graph.placeholder("outside")

    def node_for(self, value: object, is_constant: bool = False) -> fx.Node:
        """Add a node that stands for an object from outside."""
        self.outside.append(value)
        node = self.graph.call_function(operator.getitem, (self._outside, len(self.outside) - 1))
        node.meta |= {"value": value, "is_constant": is_constant, "is_outside": True}
        return node


def _memory(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _place(tensor: Tensor) -> Hashable:
    """Return what is equal for tensors that are the same elements of one memory."""
    strides = tuple(stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size != 1)
    return tensor.shape, strides, tensor.storage_offset(), tensor.dtype


def _described(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return Layout.of(value)
    return tuple(value) if isinstance(value, list) else value


@functools.lru_cache(maxsize=4096)
def _layout_of_result(layer: Any, *arguments: Any) -> Any:
    """Describe what a layer returns. Faking its weights would take most of a trace's time."""
    fakes = (
        torch.empty_strided(*each[:2], dtype=each.dtype, device=each.device) if isinstance(each, Layout) else each
        for each in arguments
    )
    result = layer(*fakes)
    # Each convolution is rewritten to give a contiguous result.
    return _described(result.contiguous() if layer.overloadpacket in CONVOLUTIONS else result)


class _Recorder(TorchDispatchMode):
    """Adds a node for each operator. One that works in place is recorded without that, where nothing could tell."""

    def __init__(self, fake_class: type[Tensor], mode: object) -> None:
        super().__init__()
        self.trace, self._fake_class, self._mode = Trace(), fake_class, mode
        # The latest node of each place in each memory. The nodes keep their tensors alive, so no key is used twice.
        self._nodes: dict[int, dict[Hashable, fx.Node]] = defaultdict(dict)
        self._real: dict[int, fx.Node] = {}
        # Each tensor that the network has been given, by its ``id``.
        self._seen = weakref.WeakValueDictionary[int, Tensor]()
        # The memories that must not be written to, and those that have been.
        self._given: set[int] = set()
        self._overwritten: set[int] = set()
        # The first reason why the trace cannot serve. It is kept in case the network catches the exception.
        self.fault: NotTraceable | None = None

    def refuse(self, reason: str) -> NotTraceable:
        self.fault = self.fault or NotTraceable(reason)
        return self.fault

    def add_input(self, tensor: Tensor) -> None:
        self._note(tensor, self.trace.graph.placeholder(f"input_{len(self._given)}"))
        self._given.add(_memory(tensor))

    def _note(self, tensor: Tensor, node: fx.Node) -> None:
        node.meta["value"] = tensor
        self._nodes[_memory(tensor)][_place(tensor)] = node
        self._seen[id(tensor)] = tensor

    def alive(self) -> list[tuple[Tensor, fx.Node]]:
        """Return the fake tensors that the network has been given and that still exist, each with its node."""
        return [(each, self.node_of(each)) for each in self._seen.values() if isinstance(each, self._fake_class)]

    def node_of(self, value: Any, is_constant: bool = False) -> Any:
        """Return the node of a tensor, or any other value as it is."""
        if not isinstance(value, Tensor):
            return value
        if isinstance(value, self._fake_class):
            if node := self._nodes[_memory(value)].get(_place(value)):
                return node
            raise self.refuse("it makes a tensor without torch's operators")
        if id(value) not in self._real:
            self._real[id(value)] = self.trace.node_for(value, is_constant)
        return self._real[id(value)]

    def _is_own(self, tensor: Tensor) -> bool:
        return isinstance(tensor, self._fake_class) and _memory(tensor) not in self._given

    def _out_of_place(self, target: Any, args: Any, kwargs: Any) -> Any:
        """Return the operator that gives what an in-place one leaves in its first argument, if that has no views."""
        name, first = target.overloadpacket.__name__, args[0]
        other = getattr(getattr(aten, name[:-1], None), target._overloadname, None) if name.endswith("_") else None
        if other is None or len(self._nodes[_memory(first)]) > 1 or _memory(first) in self._overwritten:
            return None
        if target.namespace != "aten" or name == "copy_" or torch.Tag.nondeterministic_seeded in target.tags:
            return None
        return other if _place(self._result(other, args, kwargs)) == _place(first) else None

    def __torch_dispatch__(self, target: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, packet = kwargs or {}, target.overloadpacket
        if target.namespace in ("prim", "profiler"):
            return target(*args, **kwargs)
        named = arguments_of(target, args, kwargs)
        if packet in _DROPOUTS and not (named["train"] and named["p"]):
            return args[0]
        if named.get("running_mean") is not None and (named.get("training") or named.get("use_input_stats")):
            raise self.refuse("it updates a norm's running statistics")
        if named.get("generator") is not None:
            raise self.refuse("it draws random numbers from a generator of its own")
        if packet in _READS_LAYOUT or (torch.Tag.inplace_view in target.tags and packet is not aten.detach_):
            raise self.refuse(f"it calls {packet.__name__}")
        if packet is aten.lift_fresh:
            # torch.tensor has just made this one from Python's numbers.
            self.node_of(args[0], is_constant=True)
            with torch._C.DisableTorchFunction():
                return self._record(aten.clone.default, args, {}, aten.clone.default(args[0]))
        is_written = (each.name for each in target._schema.arguments if each.alias_info and each.alias_info.is_write)
        written = [each for name in is_written for each in tree_leaves(named.get(name)) if each is not None]
        if not all(map(self._is_own, written)):
            raise self.refuse("it changes its input or one of its own tensors")
        if len(written) == 1 and written[0] is args[0] and (other := self._out_of_place(target, args, kwargs)):
            self._note(args[0], self._add(other, args, kwargs))
            return args[0]
        return self._record(target, args, kwargs, self._result(target, args, kwargs), written)

    def _result(self, target: Any, args: Any, kwargs: Any) -> Any:
        """Return an operator's fake result. That of a usual layer needs no call of it."""
        if (packet := target.overloadpacket) not in _LAYERS or kwargs:
            return target(*args, **kwargs)
        keeps_layout = packet not in CONVOLUTIONS and args[0].is_contiguous() and args[0].is_floating_point()
        layout = Layout.of(args[0]) if keeps_layout else _layout_of_result(target, *map(_described, args))
        return new_fake(self._fake_class, self._mode, layout)

    def _add(self, target: Any, args: Any, kwargs: Any, has_effect: bool = False) -> fx.Node:
        node = self.trace.graph.call_function(target, *map_aggregate((args, kwargs), self.node_of))
        node.meta["has_effect"] = has_effect or torch.Tag.nondeterministic_seeded in target.tags
        return node

    def _record(self, target: Any, args: Any, kwargs: Any, result: Any, written: Sequence[Tensor] = ()) -> Any:
        results = list(result) if isinstance(result, list | tuple) else [result]
        if not (written or any(isinstance(each, Tensor) for each in results)):
            return result  # It has asked about a shape or a dtype.
        if any(isinstance(each, Tensor) and (each.is_conj() or each.is_neg()) for each in results):
            # Such a view has its argument's place in memory, but other values.
            raise self.refuse("it takes a complex conjugate")
        if not written and isinstance(result, Tensor) and _place(result) in self._nodes[_memory(result)]:
            self._seen[id(result)] = result
            return result  # It has given its argument back, as `to` and `detach` do.
        node = self._add(target, args, kwargs, has_effect=bool(written))
        node.meta["value"] = result
        self._overwritten.update(map(_memory, written))
        is_of_real = any(each.meta.get("is_outside") for each in node.all_input_nodes)
        for position, each in enumerate(() if written else results):
            if isinstance(each, Tensor):
                self._note(
                    each, node if each is result else self.trace.graph.call_function(operator.getitem, (node, position))
                )
                if is_of_real and target.is_view and target is not aten.clone.default:
                    self._given.add(_memory(each))
        return result

    def finish(self, results: Sequence[Tensor]) -> None:
        """End the graph with these results, and complete the nodes' ``meta``."""
        self.trace.graph.output(list(map(self.node_of, results)))
        returned = {_memory(each) for each in results if isinstance(each, self._fake_class)}
        for node in self.trace.graph.nodes:
            values = [each for each in tree_leaves(node.meta.get("value")) if isinstance(each, self._fake_class)]
            node.meta["is_overwritten"] = any(_memory(each) in self._overwritten for each in values)
            node.meta["is_returned"] = any(_memory(each) in returned for each in values)
            if node.op == "call_function" and not node.meta.get("is_outside"):
                is_fresh = node.meta.get("has_effect") or node.meta["is_overwritten"] or node.meta["is_returned"]
                node.meta["is_constant"] = not is_fresh and all(map(_is_constant, node.all_input_nodes))


def _is_constant(node: fx.Node) -> bool:
    return bool(node.meta.get("is_constant"))


class _NoReads(TorchFunctionMode):
    """Refuses the reads of values that pass no operator."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (*HIDDEN_READS, Tensor.data_ptr):
            raise self._recorder.refuse(READS)
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def _without_error_logs(module_name: str) -> Iterator[None]:
    """torch logs a traceback for shapes that do not fit. The network's own call will raise the error instead."""
    logger, reject = logging.getLogger(module_name), lambda _: False
    logger.addFilter(reject)
    try:
        yield
    finally:
        logger.removeFilter(reject)


def trace(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], clean_up: Callable[[], object]) -> Trace:
    """Record what a function does with contiguous tensors of the shapes, dtypes and devices of ``inputs``.

    The arguments and the errors are those of ``fuse_network``.
    """
    try:
        from torch._subclasses import fake_tensor  # Its first use imports torch's compiler, which takes a second.

        modes = _without_error_logs(fake_tensor.__name__), fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
        recorder = _Recorder(fake_tensor.FakeTensor, modes[1])
    except (ImportError, AttributeError) as error:
        raise NotTraceable("this release lacks torch._subclasses.fake_tensor's classes") from error

    def record() -> None:
        fakes = [torch.empty(each.shape, dtype=each.dtype, device=each.device) for each in inputs]
        for fake in fakes:
            recorder.add_input(fake)
        with _NoReads(recorder), recorder:
            results = function(*fakes)
        recorder.finish(results)

    try:
        with modes[0], torch.inference_mode(), modes[1]:
            record()
    except Exception as error:  # A network may raise anything when it meets a fake tensor.
        reads = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
        cause = f"{type(error).__name__}: {str(error).partition('. ')[0][:200]}"
        fault = recorder.refuse(
            READS if isinstance(error, reads) else f"its forward pass could not be traced ({cause})"
        )
        fault.__cause__ = None if fault is error else error
        traceback.clear_frames(error.__traceback__)
    clean_up()
    if fill_kept_tensors(recorder.trace.graph, inputs, recorder.alive):
        recorder.refuse("it keeps a tensor from its forward pass")
    if recorder.fault:
        raise recorder.fault
    return recorder.trace
