"""Run a function once, backward passes included, and note each operator and kernel that it launches."""

import functools
import sys
from collections.abc import Callable, Collection, Sequence
from types import CodeType, FrameType
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..runtime import Launch, LaunchMode
from ..special import is_view
from .decompositions import rule_for
from .graph import METAL_TYPES, Buffer, Call, Graph, NotTraceable, Step, View
from .host import Host, tensors_in
from .lowering import has_lowering, lower
from .memory import Memory

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
READS = "it reads a tensor's values on the host"
HIDDEN_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__)
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# These only use the shape, dtype and device of their first argument.
_LIKE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "zero", "fill", "copy"}
# These fill their first argument with random numbers, without reading it.
_SAMPLERS = {"normal", "uniform", "bernoulli", "random", "exponential"}
# These run the same code whether they are given their result or allocate it, and take the least time to call.
# macOS 14 does not write a result that is a view.
_WITH_OUT = {aten.mm.default: torch.mm, aten.bmm.default: torch.bmm}


class _Operator:
    """What a trace needs to know of an operator's schema."""

    def __init__(self, operator: Any) -> None:
        arguments, name = operator._schema.arguments, operator.overloadpacket.__name__
        self.names = [argument.name for argument in arguments]
        self.defaults = {each.name: each.default_value for each in arguments if each.has_default_value()}
        self.written = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
        self.name = name if name.endswith("__") else name.removesuffix("_")
        self.is_lowered = operator.namespace == "aten" and has_lowering(self.name)
        self.is_random = torch.Tag.nondeterministic_seeded in operator.tags
        self.is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE)
        self.changes_no_values = torch.Tag.inplace_view in operator.tags or name == "record_stream"
        self.reads_values = bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*operator.tags})


_schema = functools.cache(_Operator)


def _bind_operator(operator: Any, arguments: Any, results: list[Tensor | None]) -> Callable[[], object]:
    args, kwargs = arguments
    if operator in _WITH_OUT and not is_view(cast(Tensor, results[0])):
        return functools.partial(_WITH_OUT[operator], *args, out=results[0])
    call = functools.partial(operator, *args, **kwargs)
    wanted = [(position, result) for position, result in enumerate(results) if result is not None]

    def run() -> None:
        new = call()
        for position, result in wanted:
            result.copy_(new if isinstance(new, Tensor) else new[position])

    return run if wanted else call


def _shares_memory(result: Tensor, operands: list[Tensor]) -> bool:
    return any(result.untyped_storage()._cdata == operand.untyped_storage()._cdata for operand in operands)


class _Tracer(LaunchMode):
    """Runs each operator, or the simpler ones that it consists of, and adds its steps to ``memory``."""

    def __init__(self, host: Host, device: torch.device, checks: Collection[CodeType]) -> None:
        super().__init__()
        self.memory, self.random_steps = Memory(), list[Step]()
        # The first reason why the trace cannot serve. It is kept in case the function catches the exception.
        self.fault: NotTraceable | None = None
        self._host, self._device, self._checks = host, device, checks
        self._expanding: set[Any] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._dispatch(operator, args, kwargs or {})
        except NotTraceable as fault:
            self.fault = self.fault or fault
            raise

    def _expand(self, operator: Any, rule: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Trace a rule in an operator's place. If the rule ends in that same operator, the operator stays."""
        self._expanding.add(operator)
        try:
            with self:
                return rule(*args, **kwargs)
        finally:
            self._expanding.remove(operator)

    def _dispatch(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        schema, operands = _schema(operator), tensors_in((args, kwargs))
        if schema.is_composite:
            with self:
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
        if operator.namespace == "profiler":
            return operator(*args, **kwargs)
        if any(tensor.layout != torch.strided for tensor in operands):
            raise NotTraceable("it uses a sparse tensor")
        named = schema.defaults | dict(zip(schema.names, args, strict=False)) | kwargs
        target = named.get("device")
        if all(tensor.is_cpu for tensor in operands) and (target is None or target.type == "cpu"):
            return self._host.run(operator, args, kwargs, tensors_in([named[name] for name in schema.written]))
        if operator is aten._is_all_true.default:
            # torch's distributions validate their arguments with this. What fails there gives a NaN later.
            return torch.tensor(True, device="cpu")
        if operator is aten._local_scalar_dense.default and args[0].dtype == torch.bool and self._is_in_a_check():
            return False
        if operator is aten.lift_fresh.default:
            return self._dispatch(aten.clone.default, (self.memory.keep(args[0]),), {})
        rule = None if schema.is_lowered or operator in self._expanding else rule_for(operator)
        if rule and (result := self._expand(operator, rule, args, kwargs)) is not NotImplemented:
            return result
        return self._record(operator, args, kwargs, named, operands)

    def _is_in_a_check(self) -> bool:
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code not in self._checks:
            frame = frame.f_back
        return frame is not None

    def _read(self, tensor: Tensor) -> View | float:
        """Return what stands for a tensor in a loop."""
        if not tensor.is_cpu:
            return self.memory.read(tensor)
        if not tensor.dim() and not self._host.is_variable(tensor):
            return tensor.item()
        return self.memory.read(self.memory.keep(self._host.upload(tensor, self._device)))

    def _record(self, operator: Any, args: Any, kwargs: Any, named: dict[str, Any], operands: list[Tensor]) -> Any:
        schema, memory = _schema(operator), self.memory
        by_position = operator is aten.index.Tensor and all(i is None or i.dtype != torch.bool for i in args[1])
        if schema.reads_values and not by_position and named.get("output_size") is None:
            raise NotTraceable(READS)
        written = [] if schema.changes_no_values else tensors_in([named[name] for name in schema.written])
        if any(tensor.is_cpu for tensor in written):
            raise NotTraceable(READS)
        for tensor in written:
            memory.save(tensor)
        result = operator(*args, **kwargs)
        results = [] if written else tensors_in(result)
        if schema.changes_no_values or (results and all(_shares_memory(each, operands) for each in results)):
            return result
        if not operands and not schema.is_random and not schema.is_lowered and schema.name not in _ALLOCATIONS:
            return self._dispatch(aten.lift_fresh.default, (result,), {})
        if schema.name in _ALLOCATIONS or all(not tensor.numel() for tensor in (*written, *results)):
            for tensor in results:
                memory.allocate(tensor)
            return result
        if any(tensor.is_cpu and tensor.numel() for tensor in results):
            raise NotTraceable(READS)
        if not (schema.is_lowered and self._add_loops(schema, named, result, is_in_place=bool(written))):
            self._add_call(operator, (args, kwargs), written, [] if written else tree_leaves(result))
        return result

    def _add_loops(self, schema: _Operator, named: dict[str, Any], result: Tensor, is_in_place: bool) -> bool:
        """Add the loops of an operator, and return whether it has any for these arguments."""
        inputs = {name: value for name, value in named.items() if name not in ("out", "grad_input")}
        if schema.name in _LIKE:
            del inputs["self"]
        arguments = tree_map_only(Tensor, self._read, inputs)
        buffers = [leaf.buffer for leaf in tree_leaves(arguments) if isinstance(leaf, View)]
        if result.dtype not in METAL_TYPES or any(each.dtype not in METAL_TYPES for each in buffers):
            return False
        out = self.memory.draft(result)
        if (loops := lower(schema.name, arguments, out)) is None:
            return False
        final, after = (
            self.memory.overwrite(result, reads_it=False) if is_in_place else (self.memory.allocate(result), ())
        )
        for loop in loops:
            if loop.out.buffer is out.buffer:
                loop.out, loop.after = loop.out.over(final.buffer), after
            self.memory.add(loop)
        return True

    def _views(self, arguments: Any, written: list[Tensor], reads_written: bool) -> tuple[Any, set[Buffer], list[Step]]:
        """Return a call's arguments with views in place of tensors, the buffers that it writes, and what it follows."""
        targets = {id(tensor) for tensor in written}
        # What is read comes first, because it may share its memory with what is written.
        read = [tensor for tensor in tensors_in(arguments) if id(tensor) not in targets]
        views = {id(each): self._host.use(each) if each.is_cpu else self.memory.read(each) for each in read}
        after: list[Step] = []
        for key, tensor in {id(tensor): tensor for tensor in written}.items():
            views[key], earlier = self.memory.overwrite(tensor, reads_written)
            after += earlier
        buffers = {view.buffer for key, view in views.items() if key in targets and isinstance(view, View)}
        return tree_map_only(Tensor, lambda tensor: views[id(tensor)], arguments), buffers, after

    def _add_call(self, operator: Any, arguments: Any, written: list[Tensor], results: list[Any]) -> None:
        schema = _schema(operator)
        arguments, buffers, after = self._views(arguments, written, reads_written=schema.name not in _SAMPLERS)
        outs = [
            self.memory.allocate(each) if isinstance(each, Tensor) and not each.is_cpu else None for each in results
        ]
        buffers |= {out.buffer for out in outs if out}
        if schema.is_random:
            after += self.random_steps[-1:]
        call = Call(functools.partial(_bind_operator, operator), arguments, outs, buffers, tuple(after))
        self.memory.add(call)
        if schema.is_random:
            self.random_steps.append(call)

    def launch(self, launch: Launch) -> None:
        written = launch.written()
        with torch._C._DisableTorchDispatch():
            for tensor in written:
                self.memory.save(tensor)
            launch.bind()()
            arguments, buffers, after = self._views(list(launch.arguments), written, reads_written=True)
        # Only the grid is kept, so that the tensors can be freed.
        empty = launch._replace(arguments=())
        self.memory.add(Call(lambda new, _: empty._replace(arguments=new).bind(), arguments, [], buffers, tuple(after)))


class _Conversions(TorchFunctionMode):
    """Sees the reads that pass no operator."""

    def __init__(self, tracer: _Tracer, host: Host, defers_items: bool) -> None:
        super().__init__()
        self._tracer, self._host, self._defers_items = tracer, host, defers_items

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.item and self._defers_items and not args[0].is_cpu:
            return args[0].detach().reshape(()).clone()
        if function in HIDDEN_READS and (not args[0].is_cpu or self._host.is_variable(args[0])):
            self._tracer.fault = self._tracer.fault or NotTraceable(READS)
            raise self._tracer.fault
        return function(*args, **(kwargs or {}))


def trace(
    function: Callable[..., Any],
    numbers: Sequence[float],
    device: torch.device,
    checks: Collection[CodeType],
    defers_items: bool,
) -> tuple[Graph, Host]:
    """Trace a function, and then put back the tensors and the random state that it changed. See ``compile``."""
    host = Host(numbers)
    tracer = _Tracer(host, device, checks)
    conversions = _Conversions(tracer, host, defers_items)
    same_random_state = torch.random.fork_rng([device.index or 0], device_type=device.type)
    try:
        # The fused kinds of attention hand a seed to their backward pass on the CPU, which a replay would freeze.
        with same_random_state, sdpa_kernel(SDPBackend.MATH), conversions, tracer:
            results = function(*host.inputs)
    except Exception as error:
        if tracer.fault:
            raise tracer.fault from error
        raise
    finally:
        tracer.memory.restore()
    if tracer.fault:
        raise tracer.fault
    results = tree_map_only(Tensor, lambda each: host.use(each) if each.is_cpu else tracer.memory.read(each), results)
    return Graph(tracer.memory.steps, tracer.memory.updates(), tracer.random_steps, results, tracer.memory.made()), host
