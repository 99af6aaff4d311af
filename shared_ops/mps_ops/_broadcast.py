"""See broadcast operands as matrices, and cut them into blocks, without expanding them in memory."""

import itertools
import math
from collections.abc import Iterator, Sequence

from torch import Tensor

Block = tuple[slice, slice]
_WHOLE = slice(None), slice(None)


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def as_matrix(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """``tensor`` broadcast to ``shape``, with all but the last axis joined and a shared axis kept at size 1."""
    if tensor.dim() == len(shape) == 2:
        return tensor
    tensor = tensor.reshape((1,) * (len(shape) - tensor.dim()) + tuple(tensor.shape))
    if math.prod(tensor.shape[:-1]) > 1:
        tensor = tensor.expand(*shape[:-1], -1)
    return tensor.reshape(matrix_shape(tensor.shape))


def unexpanded(matrix: Tensor) -> Tensor:
    """Undo ``expand``. Not for autograd, which would send all gradients to the first row."""
    strides = matrix.stride()
    if all(strides):
        return matrix
    return matrix.as_strided(
        [size if step else min(size, 1) for size, step in zip(matrix.shape, strides, strict=True)], strides
    )


def slices(length: int, most: int) -> Iterator[slice]:
    """Cover ``range(length)`` by slices of at most ``most`` elements, and at least one."""
    step = max(1, most)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def blocks(rows: int, columns: int, most: int) -> Iterator[Block]:
    """Cover a matrix by blocks of at most ``most`` elements, each of which is contiguous in it."""
    if 0 < rows * columns <= most:
        yield _WHOLE
        return
    yield from itertools.product(slices(rows, most // max(1, columns)), slices(columns, most))


def part(matrix: Tensor, block: Block) -> Tensor:
    """The view of ``matrix`` that broadcasts to ``block``."""
    if block is _WHOLE:
        return matrix
    return matrix[tuple(cut if size > 1 else slice(None) for cut, size in zip(block, matrix.shape, strict=True))]


def with_steps(matrix: Tensor) -> tuple[Tensor, int, int]:
    """A kernel's arguments for a matrix: itself and, once it is contiguous, its steps along both axes."""
    rows, columns = matrix.shape
    return matrix, columns if rows > 1 else 0, int(columns > 1)
