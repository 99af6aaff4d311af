"""Keep PyG's code clear of the silent bugs in ``sort`` and ``unique`` on ``mps``."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from mps_ops.graphs import stable_sort, unique

from .._core.changes import Change
from .._core.fallback import report_fallback
from .._core.private import find_private, is_missing
from .._core.wrapping import Method
from ._scriptable import wrap_function, wrap_method
from ._upstream import SORTING_METHOD

# Where PyG sorts indices or a strided tensor. Some of these exist only in newer releases.
_FUNCTIONS = (
    *("utils:index_sort", "utils:lexsort", "utils:group_cat", "utils:k_hop_subgraph", "utils.map:map_index"),
    *("nn.pool.consecutive:consecutive_cluster", "nn.pool.select.topk:topk"),
)
_METHODS = (
    *("nn:QuantileAggregation.forward", "nn:SortAggregation.forward", "edge_index:EdgeIndex.validate"),
    *("nn.models:SGFormer.forward", "nn.models:Polynormer.forward"),
    *(SORTING_METHOD, "nn.models.tgn:LastNeighborLoader.insert"),
)
# torch sorts this many int64 values correctly.
_SAFE_LENGTH = 256


def _sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = False) -> Any:
    if input.numel() <= _SAFE_LENGTH:
        return input.contiguous().sort(dim=dim, descending=descending, stable=bool(stable))
    return torch.return_types.sort(stable_sort(input, dim, descending))


class _SafeSorting(TorchFunctionMode):
    """While this mode is entered, sorting on ``mps`` goes through the op core."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.sort, Tensor.sort, torch.argsort, Tensor.argsort) and args[0].is_mps:
            result = _sort(*args, **kwargs)
            return result if func in (torch.sort, Tensor.sort) else result[1]
        if func in (torch.unique, Tensor.unique) and args[0].is_mps and kwargs.get("return_inverse"):  # noqa: SIM102
            if kwargs.get("dim") is None and not kwargs.get("return_counts"):
                return unique(args[0])
        return func(*args, **kwargs)


def _with_safe_sorting(stock: Method, /, *args: Any, **kwargs: Any) -> Any:
    on_mps = any(isinstance(value, Tensor) and value.is_mps for value in tree_leaves((args, kwargs)))
    if not on_mps or torch.compiler.is_compiling():
        return stock(*args, **kwargs)
    with _SafeSorting():
        return stock(*args, **kwargs)


def _find(name: str) -> Any:
    found = find_private(f"torch_geometric.{name}")
    return None if is_missing(found) else found


def _index_sort(stock: Method, inputs: Tensor, max_value: int | None = None, stable: bool = False) -> Any:
    """pyg-lib, if it is installed, sorts only on the CPU. PyG never asks it for a stable sort."""
    on_mps = isinstance(inputs, Tensor) and inputs.is_mps
    return _with_safe_sorting(stock, inputs, max_value, stable or on_mps)


def sorting_changes() -> Iterator[Change]:
    """Yield a row for each place that sorts."""
    for name in _FUNCTIONS:
        if function := _find(name):
            yield wrap_function(function, _index_sort if name.endswith("index_sort") else _with_safe_sorting)
    for owner, _, name in (method.rpartition(".") for method in _METHODS):
        if hasattr(cls := _find(owner), name):
            yield wrap_method(cls, name, _with_safe_sorting)
        elif cls:
            report_fallback("pyg", f"Sorting in {cls.__name__}", f"this release lacks its {name}")
