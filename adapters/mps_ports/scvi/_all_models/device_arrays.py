"""A stand-in for a NumPy matrix, with which upstream's NumPy code runs on the device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor
from torch.utils._pytree import tree_map_only

_ELEMENTWISE: dict[np.ufunc, Callable[..., Tensor]] = {
    np.add: torch.add,
    np.subtract: torch.sub,
    np.log2: torch.log2,
    np.absolute: torch.abs,
    np.greater: torch.gt,
    np.greater_equal: torch.ge,
    np.less: torch.lt,
}


def _host(values: Tensor) -> np.ndarray:
    return values.cpu().numpy()


def _mean(values: Tensor) -> np.ndarray:
    # Dividing on the host keeps a share of True values exact.
    return _host(values.float().sum(0)).astype(float) / len(values)


def _median(values: Tensor) -> np.ndarray:
    # mps sorts correctly only along the last axis of a contiguous tensor.
    ordered, rows = values.T.contiguous().sort().values, len(values)
    middle = _host(ordered[:, (rows - 1) // 2 : rows // 2 + 1].contiguous()).mean(1)
    return np.where(_host(values.isnan().any(0)), np.nan, middle)


_COLUMN_REDUCTIONS: dict[Callable[..., Any], Callable[[Tensor], np.ndarray]] = {
    np.mean: _mean,
    np.median: _median,
    np.std: lambda values: _host(values.std(0, correction=0)),
    np.min: lambda values: _host(values.amin(0)),
    np.max: lambda values: _host(values.amax(0)),
}


class DeviceArray(NDArrayOperatorsMixin):
    """A read-only matrix on the device, in float32 or bool.

    Sums, differences, logarithms and comparisons give another such matrix. The mean, median, standard deviation and
    extremes of its columns give NumPy arrays, with NumPy's dtypes. Anything else gets a copy on the host.

    Args:
        values: The matrix, of shape (rows, columns).
        dtype: The dtype that it would have in NumPy.
    """

    def __init__(self, values: Tensor, dtype: np.dtype) -> None:
        self._values, self.dtype, self.shape, self.ndim = values, dtype, tuple(values.shape), 2

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return _host(self._values).astype(dtype or self.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if getattr(np, name, None) in _COLUMN_REDUCTIONS:
            return lambda *args, **kwargs: getattr(np, name)(self, *args, **kwargs)
        return getattr(np.asarray(self), name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        are_plain = all(each.dtype != bool if isinstance(each, DeviceArray) else np.ndim(each) == 0 for each in inputs)
        if ufunc in _ELEMENTWISE and method == "__call__" and inputs[0] is self and are_plain and not kwargs:
            dtype = ufunc(*tree_map_only(DeviceArray, lambda each: np.ones(1, each.dtype), inputs)).dtype
            operands = [each._values if isinstance(each, DeviceArray) else float(each) for each in inputs]
            return DeviceArray(_ELEMENTWISE[ufunc](*operands), dtype)
        return _with_numpy(getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        options = [*args[1:], *kwargs.values()]
        is_along_rows = set(kwargs) <= {"axis"} and [type(each) for each in options] == [int] and options[0] == 0
        if function in _COLUMN_REDUCTIONS and is_along_rows and (self.dtype != bool or function is np.mean):
            return _COLUMN_REDUCTIONS[function](self._values).astype(function(np.ones(1, self.dtype)).dtype)
        if function is np.concatenate and is_along_rows and all(isinstance(each, DeviceArray) for each in args[0]):
            dtype = np.result_type(*(each.dtype for each in args[0]))
            return DeviceArray(torch.cat([each._values for each in args[0]]), dtype)
        return _with_numpy(function, args, kwargs)


def _with_numpy(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(DeviceArray, np.asarray, (args, kwargs))
    return function(*args, **kwargs)
