"""PyG's reductions on ``mps``, where torch's can hang on NaN, refuse int64, or do not exist.

The public functions compute them on any device, and the wrappers below them choose the calls that they serve.
"""

import importlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch_geometric.typing as pyg_flags
from torch import Tensor
from torch_geometric import utils

from mps_ops.graphs import REDUCTIONS, winning_rows

from .._core.changes import Change, replace
from .._core.fallback import report_fallback
from .._core.private import is_missing
from .._core.wrapping import Method
from ._rows import Rows, checked_size, plain, reduce_along, reduce_runs
from ._scriptable import around, wrap_function
from ._upstream import scatter_argmax

_OTHER_NAMES = {"add": "sum", "amax": "max", "amin": "min"}


def _is_covered(src: object, index: Tensor, dim: int, reduce: str) -> bool:
    """Return whether our ops cover a call. Under torch.fx, ``src`` is no tensor. PyG names bad arguments itself."""
    if not (isinstance(src, Tensor) and src.is_mps and reduce in REDUCTIONS and -src.dim() <= dim < src.dim()):
        return False
    # torch's own sums are safe, and only their order is not fixed.
    is_plain_sum = reduce in ("sum", "mean") and not torch.are_deterministic_algorithms_enabled()
    return index.dim() == 1 and index.shape[0] == src.shape[dim] and not is_plain_sum


def safe_scatter(src: Tensor, index: Tensor, dim: int, dim_size: int | None, reduce: str) -> Tensor:
    """Compute ``scatter``. With ``dim_size``, a bad index makes floats NaN, since an error needs a host wait."""
    if dim_size is None or not src.is_floating_point() or dim_size == 0:
        return checked_scatter(src, index, dim, dim_size, reduce)
    in_range = index.clamp(0, dim_size - 1)
    return reduce_along(src, in_range, dim, dim_size, reduce).masked_fill((in_range != index).any(), math.nan)


def checked_scatter(src: Tensor, index: Tensor, dim: int, dim_size: int | None, reduce: str) -> Tensor:
    """Compute ``scatter``, with one host wait to raise ``IndexError`` for a bad index."""
    return reduce_along(src, index, dim, checked_size(index, dim_size), reduce)


def safe_scatter_argmax(src: Tensor, index: Tensor, dim: int, dim_size: int | None) -> Tensor:
    """As in PyG's ``scatter_argmax``, the last of equal values wins, and an empty segment gets ``dim_size - 1``."""
    rows = Rows(src, index, dim, size := checked_size(index, dim_size))
    winners = rows.shaped(winning_rows(rows.values, rows.index, size, smallest=False, last=True))
    return winners.masked_fill_(winners < 0, size - 1)


def safe_segment(src: Tensor, ptr: Tensor, reduce: str) -> Tensor:
    """Compute ``segment`` for a vector of pointers."""
    result = reduce_runs(src, ptr, reduce)
    if reduce not in ("max", "min"):
        return result
    # PyG takes an infinite extreme for the mark of an empty segment. nan_to_num would stop a NaN's gradient.
    return torch.where(result.isinf(), 0, result) if result.requires_grad else result.nan_to_num(math.nan, 0, 0)


def _scatter_on_mps(
    stock: Method, src: Tensor, index: Tensor, dim: int = 0, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    if not _is_covered(src, index, dim, name := _OTHER_NAMES.get(reduce, reduce)):
        return stock(src, index, dim, dim_size, reduce)
    return safe_scatter(plain(src), plain(index), dim, dim_size, name)


def _scatter_for_pooling(
    stock: Method, src: Tensor, index: Tensor, dim: int = 0, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    """Pooling is rare enough to wait for the host, so there a bad index raises ``IndexError``."""
    if _is_covered(src, index, dim, reduce) and not torch.compiler.is_compiling():
        return checked_scatter(plain(src), plain(index), dim, dim_size, reduce)
    return _scatter_on_mps(stock, src, index, dim, dim_size, reduce)


def _scatter_argmax(stock: Method, src: Tensor, index: Tensor, dim: int = 0, dim_size: int | None = None) -> Tensor:
    """If torch-scatter is installed, PyG calls that, for which we serve ``mps`` too."""
    if pyg_flags.WITH_TORCH_SCATTER or not _is_covered(src, index, dim, "max"):
        return stock(src, index, dim, dim_size)
    return safe_scatter_argmax(src, plain(index), dim, dim_size)


def _segment_on_mps(stock: Method, src: Tensor, ptr: Tensor, reduce: str = "sum") -> Tensor:
    """PyG leaves pointers of several axes to torch-scatter, on every device."""
    name = _OTHER_NAMES.get(reduce, reduce)
    if not (isinstance(src, Tensor) and src.is_mps and name in REDUCTIONS and ptr.dim() == 1):
        return stock(src, ptr, reduce)
    return safe_segment(src, plain(ptr), name)


def _index_sort(stock: Method, inputs: Tensor, max_value: int | None = None, stable: bool = False) -> Any:
    """pyg-lib, if it is installed, sorts only on the CPU. PyG never asks it for a stable sort."""
    return stock(inputs, max_value, stable or (isinstance(inputs, Tensor) and inputs.is_mps))


def reduction_changes() -> Iterator[Change]:
    """Yield the rows for PyG's reductions. ``softmax`` and the aggregations call these."""
    for name in ("glob", "max_pool"):
        pooling = importlib.import_module(f"torch_geometric.nn.pool.{name}")
        yield replace(pooling, "scatter", around(utils.scatter, _scatter_for_pooling))
    yield wrap_function(utils.scatter, _scatter_on_mps)
    yield wrap_function(utils.segment, _segment_on_mps)
    if pyg_flags.WITH_INDEX_SORT:
        yield wrap_function(utils.index_sort, _index_sort)
    if is_missing(scatter_argmax):
        report_fallback("pyg", "scatter_argmax", scatter_argmax.reason)
    else:
        yield wrap_function(scatter_argmax, _scatter_argmax)
