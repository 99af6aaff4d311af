"""Record the launches of a function once, and repeat them without the Python code that led to them.

A small network spends most of its time on the host, in checks and allocations that come out the same in each call.
A recording keeps the tensors that our kernels write, and only queues the same launches again. An operator of torch's
makes a new result in each replay, and the launches that read it are given that one, so nothing is copied. Beyond a
limit on the memory that is kept, our kernels' tensors are made anew in the same way, which takes a little more time.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from .cuda import CudaProgram
from .metal import MetalProgram
from .source import Signature

_ATEN = torch.ops.aten
# These only allocate memory.
_ALLOCATIONS = (_ATEN.empty, _ATEN.empty_like, _ATEN.new_empty)


class Launch(NamedTuple):
    """A launch of one of our kernels, whose arguments have been checked."""

    program: MetalProgram | CudaProgram
    signature: Signature
    arguments: Sequence[Any]
    groups: Sequence[int]
    group: Sequence[int]

    def bind(self) -> Callable[[], None]:
        """Return a function that queues the launch, with no checks. Its tensors must keep their memory."""
        return self.program.bind(self.signature.name, self.arguments, self.groups, self.group)

    def written(self) -> list[Tensor]:
        """Return the tensors that the kernel may write to."""
        return [value for each, value in zip(self.signature.buffers, self.arguments, strict=True) if each.writable]


class LaunchMode(TorchDispatchMode):
    """A mode that sees our kernels as well as torch's operators."""

    def launch(self, launch: Launch) -> None:
        """Queue a kernel."""
        raise NotImplementedError


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


class _Base(NamedTuple):
    """A tensor whose memory is new in each replay. The weak reference keeps its address from being used again."""

    slot: int
    layout: tuple[Any, ...]
    dtype: torch.dtype
    memory: StorageWeakRef


class _Fresh:
    """Stands for a ``_Base``, or for a view of one."""

    def __init__(self, tensor: Tensor, base: _Base) -> None:
        self.slot, self._offset = base.slot, tensor.storage_offset() - base.layout[2]
        self._layout = None if _layout(tensor) == base.layout else (tensor.shape, tensor.stride())

    def among(self, bases: Sequence[Tensor]) -> Tensor:
        base = bases[self.slot]
        return base if self._layout is None else base.as_strided(*self._layout, base.storage_offset() + self._offset)


def _resolved(arguments: Sequence[Any], bases: list[Tensor]) -> list[Any]:
    return [
        each.among(bases) if type(each) is _Fresh else _resolved(each, bases) if type(each) is list else each
        for each in arguments
    ]


def _tensors_in(values: Any) -> list[Tensor]:
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors_in(value)]
    return [values] if isinstance(values, Tensor) else []


def _memory(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class Recording(LaunchMode):
    """Records each of our kernels and of torch's operators that a function runs.

    The function must need no gradients, and what it launches must not depend on the values in its tensors.

    Args:
        max_bytes: The recording gives up when the tensors that the function has made have more bytes than this.
        kept_bytes: It keeps at most this much memory between replays.

    Attributes:
        is_complete: Whether it can be replayed. It cannot if it grew too large, or an operator gave a number.
    """

    def __init__(self, max_bytes: int, kept_bytes: int) -> None:
        super().__init__()
        self.is_complete, self._bytes_left, self._room = True, max_bytes, kept_bytes
        # Each step takes the list of a replay's fresh tensors, and adds those that it makes.
        self._steps: list[Callable[[list[Tensor]], object]] = []
        self._results: list[Any] = []
        # The slots that are free after each step.
        self._freed: list[list[int]] = []
        # While recording: each fresh memory's tensor, and for each slot the last step that needs it.
        self._bases: dict[int, _Base] = {}
        self._last_steps: list[int] = []

    def _add_base(self, tensor: Tensor) -> None:
        base = _Base(len(self._last_steps), _layout(tensor), tensor.dtype, StorageWeakRef(tensor.untyped_storage()))
        self._bases.setdefault(_memory(tensor), base)
        self._last_steps.append(len(self._steps))

    def _marked(self, value: Any) -> Any:
        """Return an argument with a ``_Fresh`` in place of each fresh tensor."""
        if isinstance(value, list | tuple) and _tensors_in(value):
            return list(map(self._marked, value))
        if not (isinstance(value, Tensor) and (found := self._bases.get(_memory(value)))):
            return value
        self.is_complete &= value.dtype == found.dtype
        self._last_steps[found.slot] = len(self._steps)
        return _Fresh(value, found)

    def launch(self, launch: Launch) -> None:
        queue = functools.partial(launch.program.launch, launch.signature.name)
        queue(launch.arguments, launch.groups, launch.group)
        if not self.is_complete:
            return
        arguments, grid = self._marked(launch.arguments), (launch.groups, launch.group)
        if any(type(each) is _Fresh for each in arguments):
            self._steps.append(lambda bases: queue(_resolved(arguments, bases), *grid))
        else:
            bound = launch.bind()
            self._steps.append(lambda _: bound())

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        if self.is_complete:
            self._add_operator(operator, args, kwargs, result)
        if not self.is_complete:
            self._steps, self._bases = [], {}
        return result

    def _add_operator(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        # Schemas do not tell views from copies: `contiguous` and `reshape` may be either.
        given = set(map(_memory, _tensors_in([*args, *kwargs.values()])))
        results = _tensors_in(result)
        made = [place for place, tensor in enumerate(results) if _memory(tensor) not in given]
        self._bytes_left -= (size := sum(results[place].nbytes for place in made))
        is_mutable = operator._schema.is_mutable
        self.is_complete &= self._bytes_left >= 0 and bool(results or is_mutable)
        if operator.overloadpacket in _ALLOCATIONS and size <= self._room:
            self._room -= size
            return
        if not (made or is_mutable):
            return
        positional, values = list(map(self._marked, args)), list(map(self._marked, kwargs.values()))
        names = list(kwargs)

        def step(bases: list[Tensor]) -> None:
            new = operator(*_resolved(positional, bases), **dict(zip(names, _resolved(values, bases), strict=True)))
            bases += map(_tensors_in(new).__getitem__, made)

        for place in made:
            self._add_base(results[place])
        self._steps.append(step)

    def record(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the tensors that a function gives for contiguous inputs, and record its launches."""
        # Tensors that were made in inference mode could not be overwritten outside it.
        with torch.inference_mode(False), torch.no_grad():
            # With memory of their own, the inputs cannot be taken for each other or for a weight.
            copies = [each.clone() for each in inputs]
            for tensor in copies:
                self._add_base(tensor)
            with self:
                results = function(*copies)
            self._results, self._bases = list(map(self._marked, results)), {}
            if not self.is_complete:
                self._steps, self._results = [], []
                return list(results)
            self._freed = [[] for _ in range(len(self._steps) + 1)]
            for slot, step in enumerate(self._last_steps):
                self._freed[step].append(slot)
            return [
                each.clone() if type(each) is not _Fresh else each.among(inputs) if each.slot < len(inputs) else result
                for each, result in zip(self._results, results, strict=True)
            ]

    def replay(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Queue the launches again, for contiguous inputs like the recorded ones, and return the new results.

        Raises:
            RuntimeError: If the recording is not complete.
        """
        if not self.is_complete:
            raise RuntimeError("This recording is not complete, so it cannot be replayed.")
        bases: list[Any] = list(inputs)
        for step, freed in zip(self._steps, self._freed, strict=False):
            step(bases)
            for slot in freed:
                bases[slot] = None
        # The next replay would overwrite a result that lies in the memory that is kept.
        return [each.among(bases) if type(each) is _Fresh else each.clone() for each in self._results]
