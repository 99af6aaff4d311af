"""Record the launches of a function once, and repeat them without the Python code that led to them.

A small network spends most of its time on the host, in checks and allocations that come out the same in each call.
A recording keeps the tensors that our kernels write, and only queues the same launches again. An operator of torch's
makes a new result in each replay, and the launches that read it are given that one, so nothing is copied.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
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


class _Fresh:
    """Stands for a tensor whose memory is new in each replay: an input, a result of torch's, or a view of either."""

    def __init__(self, slot: int, tensor: Tensor, base: Tensor) -> None:
        self._slot, self._offset = slot, tensor.storage_offset() - base.storage_offset()
        self._layout = None if tensor is base else (tensor.shape, tensor.stride())

    def among(self, bases: list[Tensor]) -> Tensor:
        base = bases[self._slot]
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

    Attributes:
        is_complete: Whether it can be replayed. It cannot if it grew too large, or an operator gave a number.
    """

    def __init__(self, max_bytes: int) -> None:
        super().__init__()
        self.is_complete, self._bytes_left = True, max_bytes
        # Each step takes the list of a replay's fresh tensors, and adds those that it makes.
        self._steps: list[Callable[[list[Tensor]], object]] = []
        self._results: list[Any] = []
        # While recording: the slot and the tensor of each fresh memory, and how many slots there are.
        self._bases: dict[int, tuple[int, Tensor]] = {}
        self._slots = 0

    def _add_base(self, tensor: Tensor) -> None:
        self._bases.setdefault(_memory(tensor), (self._slots, tensor))
        self._slots += 1

    def _marked(self, value: Any) -> Any:
        """Return an argument with a ``_Fresh`` in place of each fresh tensor."""
        if isinstance(value, list | tuple) and _tensors_in(value):
            return list(map(self._marked, value))
        if not (isinstance(value, Tensor) and (found := self._bases.get(_memory(value)))):
            return value
        self.is_complete &= value.dtype == found[1].dtype
        return _Fresh(found[0], value, found[1])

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
        self._bytes_left -= sum(results[place].nbytes for place in made)
        is_mutable = operator._schema.is_mutable
        self.is_complete &= self._bytes_left >= 0 and bool(results or is_mutable)
        if operator.overloadpacket in _ALLOCATIONS or not (made or is_mutable):
            return
        positional, names, values = (
            list(map(self._marked, args)),
            list(kwargs),
            list(map(self._marked, kwargs.values())),
        )

        def step(bases: list[Tensor]) -> None:
            new = operator(*_resolved(positional, bases), **dict(zip(names, _resolved(values, bases), strict=True)))
            bases += map(_tensors_in(new).__getitem__, made)

        self._steps.append(step)
        for place in made:
            self._add_base(results[place])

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
            self._results = list(map(self._marked, results)) if self.is_complete else []
            bases, self._bases = dict(self._bases.values()) | dict(enumerate(inputs)), {}
            return self._own_results(bases) if self.is_complete else list(results)

    def _own_results(self, bases: Any) -> list[Tensor]:
        """Return results that the next replay does not overwrite."""
        return [each.among(bases) if type(each) is _Fresh else each.clone() for each in self._results]

    def replay(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Queue the launches again, for contiguous inputs like the recorded ones, and return the new results.

        Raises:
            RuntimeError: If the recording is not complete.
        """
        if not self.is_complete:
            raise RuntimeError("This recording is not complete, so it cannot be replayed.")
        bases = list(inputs)
        for step in self._steps:
            step(bases)
        return self._own_results(bases)
