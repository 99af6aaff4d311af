"""What a trace consists of: steps that read and write strided views of buffers.

Views and operators that work in place need no nodes of their own. A view is only another way to address a buffer, and
a write to memory that has been read already starts a new buffer. So a buffer never changes once it has been read.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

# The Metal type of each dtype that generated kernels compute with.
METAL_TYPES = {
    torch.float32: "float",
    torch.int64: "long",
    torch.int32: "int",
    torch.uint8: "uchar",
    torch.bool: "bool",
}


class NotTraceable(Exception):
    """A replay could not do what the function does. The message completes a sentence that ends in "because"."""


@dataclass(eq=False)
class Buffer:
    """One state of a tensor's memory.

    Attributes:
        dtype: The type of its elements.
        size: Their number.
        tensor: The memory as a flat tensor, if it exists outside the function, as that of a parameter does.
        writers: The steps that fill it.
    """

    dtype: torch.dtype
    size: int
    tensor: Tensor | None = None
    writers: list["Step"] = field(default_factory=list)


@dataclass(frozen=True)
class View:
    """The elements of a buffer that a tensor addresses. Strides and the offset count elements."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def contiguous(buffer: Buffer, shape: tuple[int, ...]) -> "View":
        return View(buffer, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def over(self, buffer: Buffer) -> "View":
        """Return the same elements of another buffer."""
        return View(buffer, self.shape, self.strides, self.offset)

    def broadcast(self, shape: tuple[int, ...]) -> "View":
        """Return the view with this shape. Each axis along which it repeats, or has one element, gets a stride of 0."""
        strides = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return View(self.buffer, shape, (*[0] * (len(shape) - len(strides)), *strides), self.offset)

    @property
    def is_whole(self) -> bool:
        """Whether it addresses each element of its buffer exactly once, in any order."""
        covered = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size != 1 and stride != covered:
                return False
            covered *= size
        return covered == self.buffer.size


class Index(NamedTuple):
    """An axis of a buffer whose position is computed, as in ``gather``."""

    size: int
    stride: int


@dataclass(eq=False, slots=True)
class Value:
    """One element's expression: either Metal text over other values, or a load.

    Attributes:
        dtype: The type of the result.
        text: A format string, whose fields are the operands. It is empty for a load.
        operands: The values in the text or, for a load, the position along each of ``indices``.
        view: What a load reads, broadcast to the shape of its loop.
        indices: The axes of a load whose positions are computed.
    """

    dtype: torch.dtype
    text: str = ""
    operands: tuple["Value", ...] = ()
    view: View | None = None
    indices: tuple[Index, ...] = ()


def load(view: View, shape: tuple[int, ...]) -> Value:
    """Return the value that reads a view in a loop of this shape."""
    return Value(view.buffer.dtype, view=view.broadcast(shape))


def parts_of(values: Iterable[Value]) -> list[Value]:
    """Return these values and all that they are made of, each once and after its operands."""
    found: dict[Value, None] = {}

    def visit(value: Value) -> None:
        if value not in found:
            for operand in value.operands:
                visit(operand)
            found[value] = None

    for value in values:
        visit(value)
    return list(found)


class Fold(NamedTuple):
    """How a reduction combines values.

    Attributes:
        text: Metal text that combines the two fields.
        start: Metal text for the result of no values.
        axes: The axes of the loop that are reduced.
        pieces: The number of partial results that a long reduction leaves, each ``piece_stride`` after the last.
    """

    text: str
    start: str
    axes: tuple[int, ...]
    pieces: int = 1
    piece_stride: int = 0


@dataclass(eq=False)
class Loop:
    """A step that becomes Metal text. It computes a value at each position of ``out``, or reduces those values.

    Attributes:
        out: Where the results go, broadcast to the shape of the loop.
        value: The expression.
        fold: The reduction, if it is one.
        after: Steps that must come first, although it reads nothing of theirs.
    """

    out: View
    value: Value
    fold: Fold | None = None
    after: tuple["Step", ...] = ()

    def loads(self) -> list[View]:
        return [part.view for part in parts_of([self.value]) if part.view]

    def reads(self) -> set[Buffer]:
        return {view.buffer for view in self.loads()}

    def writes(self) -> set[Buffer]:
        return {self.out.buffer}


@dataclass(eq=False)
class Call:
    """A step that stays as it is: one of torch's operators, or one of our own kernels.

    Attributes:
        bind: Takes ``arguments`` and ``results`` with tensors in place of the views, and returns what runs the step.
        arguments: Any nesting of views and other objects.
        results: Where its results go, unless it writes them into its arguments.
        written: The buffers that it writes, as arguments or as results.
        after: Steps that must come first, although it reads nothing of theirs.
    """

    bind: Callable[[Any, list[Any]], Callable[[], object]]
    arguments: Any
    results: list[View | None]
    written: set[Buffer]
    after: tuple["Step", ...] = ()

    def reads(self) -> set[Buffer]:
        return {leaf.buffer for leaf in tree_leaves(self.arguments) if isinstance(leaf, View)} - self.written

    def writes(self) -> set[Buffer]:
        return self.written


Step = Loop | Call


def sources_of(step: Step) -> Iterator[Step]:
    """Yield the steps that must have run before this one."""
    yield from step.after
    for buffer in step.reads():
        if buffer.tensor is None:
            yield from buffer.writers


@dataclass
class Graph:
    """A traced function.

    Attributes:
        steps: Its steps, in the order in which they ran.
        updates: The loops that write the last state of each outside tensor back into it. They run last.
        kept: The steps that must run although nothing may read them, which are those that draw random numbers.
        results: What the function returned, with views in place of tensors.
        made: The memory of the tensors that it made while it was traced.
    """

    steps: list[Step]
    updates: list[Loop]
    kept: list[Step]
    results: Any
    made: list[StorageWeakRef]

    def result_buffers(self) -> set[Buffer]:
        return {leaf.buffer for leaf in tree_leaves(self.results) if isinstance(leaf, View)}
