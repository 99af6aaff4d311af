"""PyG's ``scatter``, with ``segment_max`` for maxima: on ``mps``, torch's scattered maximum can hang on NaN.

TorchScript compiles only the branch that it takes, so to it both functions are PyG's own.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch_geometric.utils import scatter

from mps_ops import segment_max


def _is_row_maximum_on_mps(src: Any, index: Tensor, dim: int, reduce: str) -> bool:
    if not (isinstance(src, Tensor) and src.is_mps and src.is_floating_point() and reduce in ("max", "amax")):
        return False
    return index.dim() == 1 and dim in (0, -src.dim()) and index.numel() > 0


def _checked_maximum(src: Tensor, index: Tensor, size: int | None) -> Tensor:
    """The host waits once. The bounds are found in int32, since some releases get those of int64 wrong."""
    low, high = torch.stack(index.clamp(-1, 2**31 - 1).int().aminmax()).tolist()
    size = high + 1 if size is None else size
    if low < 0 or high >= size:
        found = "a negative index" if low < 0 else f"the index {high}"
        raise IndexError(f"Max pooling got {found}, but its size is {size}.")
    return segment_max(src, index, size)


def scatter_for_pooling(
    src: Tensor, index: Tensor, dim: int = 0, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102
        if _is_row_maximum_on_mps(src, index, dim, reduce):
            return _checked_maximum(src, index, dim_size)
    return scatter(src, index, dim, dim_size, reduce)


def scatter_for_aggregation(
    src: Tensor, index: Tensor, dim: int = 0, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    """An error would make the host wait in every layer, so an index out of range makes the result NaN."""
    if not torch.jit.is_scripting():  # noqa: SIM102
        if dim_size is not None and _is_row_maximum_on_mps(src, index, dim, reduce):
            return segment_max(src, index, dim_size).masked_fill(((index < 0) | (index >= dim_size)).any(), math.nan)
    return scatter_for_pooling(src, index, dim, dim_size, reduce)
