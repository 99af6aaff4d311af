"""View a reduction along any axis, with an index of any shape, as one over the rows of a matrix."""

import math

import torch
from torch import Tensor

from mps_ops.graphs import reduce_rows, reduce_segments


def plain(tensor: Tensor) -> Tensor:
    """Drop the metadata of PyG's ``Index``, such as its sort order, which results computed from it do not share."""
    return tensor.as_tensor() if hasattr(tensor, "as_tensor") else tensor


def checked_size(index: Tensor, size: int | None) -> int:
    """Return ``size`` or else the least that fits. An index out of range raises ``IndexError``. The host waits once."""
    if index.numel() == 0:
        return 0 if size is None else int(size)
    # Some releases of torch get the minimum and maximum of int64 wrong on mps.
    lowest, highest = torch.stack(index.long().clamp(-1, 2**31 - 1).int().aminmax()).tolist()
    size = highest + 1 if size is None else int(size)
    if lowest < 0 or highest >= size:
        found = "a negative index" if lowest < 0 else f"the index {highest}"
        raise IndexError(f"A reduction got {found}, but its size is {size}.")
    return size


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """Expand the index ``src`` to the shape of ``other``. A vector runs along ``dim``, and others gain last axes."""
    index = src.view(*[1] * (dim % other.dim()), len(src)) if src.dim() == 1 else src
    return index.view(*index.shape, *[1] * (other.dim() - index.dim())).expand(other.shape)


class Rows:
    """The arguments of ``reduce_rows`` for reducing ``values`` along ``dim`` to ``size`` entries.

    Attributes:
        values: Of shape (rows, columns).
        index: Each row's segment.
        size: The number of segments.
    """

    def __init__(self, values: Tensor, index: Tensor, dim: int, size: int) -> None:
        # With a vector as the index, all other axes are columns. Otherwise each element is a row of its own.
        self._dim, self._axis = dim, 0 if index.dim() == 1 else -1
        moved = values.movedim(dim, self._axis)
        if index.dim() == 1:
            self._shape, self.size = (size, *moved.shape[1:]), size
            self.values, self.index = moved.reshape(len(moved), math.prod(moved.shape[1:])), index.expand(len(moved))
        else:
            lines = math.prod(moved.shape[:-1])
            self._shape, self.size = (*moved.shape[:-1], size), lines * size
            index = broadcast(index, values, dim).movedim(dim, -1).reshape(lines, moved.shape[-1])
            self.values = moved.reshape(-1, 1)
            self.index = (index + size * torch.arange(lines, device=index.device).unsqueeze(1)).flatten()

    def shaped(self, result: Tensor) -> Tensor:
        """Give a matrix with a row for each segment the axes of the original values."""
        return result.reshape(self._shape).movedim(self._axis, self._dim).contiguous()


def reduce_along(values: Tensor, index: Tensor, dim: int, size: int, reduce: str) -> Tensor:
    """Reduce ``values`` along ``dim`` to ``size`` entries. The caller has checked the index."""
    if values.dim() == 2 and dim in (0, -2) and index.shape == values.shape[:1]:
        # The usual case needs none of the views below, which cost the host as much as a small reduction.
        return reduce_rows(values, index, size, reduce)
    rows = Rows(values, index, dim, size)
    return rows.shaped(reduce_rows(rows.values, rows.index, rows.size, reduce))


def reduce_runs(values: Tensor, pointers: Tensor, reduce: str) -> Tensor:
    """Reduce ``values`` along its first axis, between each two of a vector of pointers."""
    matrix = values.reshape(len(values), math.prod(values.shape[1:]))
    return reduce_segments(matrix, pointers, reduce).reshape(len(pointers) - 1, *values.shape[1:])
