"""Tensors that count as the host's, but reach it only if something needs them there.

Upstream's inference loads dense minibatches on the host and calls ``.cpu()`` on each result. With these tensors the
same code keeps its data on the device. Whatever it does with one, the outcome is that for an ordinary CPU tensor.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_GETTERS = ("shape", "ndim", "dtype", "device", "is_cpu", "is_cuda", "is_mps", "layout", "requires_grad", "nbytes")
# These read nothing but a tensor's description.
_DESCRIBING = {
    *(getattr(Tensor, name).__get__ for name in _GETTERS),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
}
# These join or average the results of minibatches. They write to no argument and return no view, so they can run early.
_JOINING = {torch.cat, torch.concat, torch.stack, torch.mean, Tensor.mean}
# mps compiles a graph with an input for each part, so more than this many are joined on the host.
_MOST_PARTS = 256


class LazyTensor(Tensor):
    """A CPU tensor whose values are made by their first use.

    Args:
        shape: Its shape.
        dtype: Its dtype.
        make: Returns the values on the device that it is given, in memory that nothing else uses.
    """

    _make: Callable[[torch.device], Tensor] | None
    _on_host: Tensor
    # The values, while they wait on the device.
    waiting: Tensor | None = None

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, make: Callable[[torch.device], Tensor]) -> "LazyTensor":
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        self._make = make
        return self

    def on_host(self) -> Tensor:
        """Return the ordinary tensor that holds the values from now on."""
        if self._make:
            with torch.inference_mode(self.is_inference_tensor):
                self._on_host = self._make(torch.device("cpu"))
            self._make = self.waiting = None
        return self._on_host

    @property
    def is_inference_tensor(self) -> bool:
        with torch._C.DisableTorchFunctionSubclass():
            return self.is_inference()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _DESCRIBING:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        is_move = function is Tensor.to and len(args) == 2 and set(kwargs) <= {"non_blocking"}
        if is_move and isinstance(args[1], torch.device) and args[1].type != "cpu" and args[0]._make:
            return args[0]._make(args[1])
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = on_host((args, kwargs or {}))
        return function(*args, **kwargs)


def on_host(values: Any) -> Any:
    """Return any nesting of tuples, lists and dictionaries with ordinary tensors in place of the lazy ones."""
    is_lazy = any(isinstance(leaf, LazyTensor) for leaf in tree_leaves(values))
    return tree_map_only(LazyTensor, LazyTensor.on_host, values) if is_lazy else values


def _dense(rows: sparse.csr_matrix, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.from_numpy(rows.toarray())
    height, width = rows.shape
    starts = np.arange(0, height * width, width, dtype=np.int32 if height * width < 2**31 else np.int64)
    positions = torch.from_numpy(
        np.repeat(starts, np.diff(rows.indptr)) + rows.indices.astype(starts.dtype, copy=False)
    )
    positions, values = positions.to(device), torch.from_numpy(rows.data).to(device)
    flat = values.new_zeros(height * width)
    # Entries are added, since SciPy lets a position repeat. On mps, index_add_ would compile a graph for each number of
    # entries, and on CUDA, index_put_ would sort them.
    flat = flat.index_put_((positions,), values, True) if flat.is_mps else flat.index_add_(0, positions, values)
    return flat.view(height, width)


def lazily_dense(rows: sparse.csr_matrix) -> LazyTensor:
    """Return sparse float32 rows as a dense tensor, of which only the stored entries are uploaded."""
    return LazyTensor(rows.shape, torch.float32, functools.partial(_dense, rows))


def _copy(values: Tensor, device: torch.device) -> Tensor:
    if device.type != "cpu" or values.dtype != torch.float32:
        return values.to(device, copy=True)
    # NumPy asks for huge pages and torch does not, so a large download into NumPy's memory meets far fewer page faults.
    return torch.from_numpy(np.empty(values.shape, np.float32)).copy_(values)


class LateReads(TorchFunctionMode):
    """Within this context, ``.cpu()`` leaves the values on the device, where they can still be joined and averaged.

    Args:
        limit: The bytes that may wait on the device at once. Beyond it, reads happen at once.

    Attributes:
        bytes_made: The size of all tensors that torch's functions have returned, which bounds the memory they took.
    """

    def __init__(self, limit: float) -> None:
        super().__init__()
        self._room, self.bytes_made = limit, 0

    def _free(self, size: int) -> None:
        self._room += size

    def _lazy(self, values: Tensor) -> LazyTensor:
        lazy = LazyTensor(values.shape, values.dtype, functools.partial(_copy, values))
        lazy.waiting = values
        self._room -= values.nbytes
        weakref.finalize(values, self._free, values.nbytes)
        return lazy

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is Tensor.cpu and type(source := args[0]) is Tensor and not kwargs:
            is_plain = not source.is_cpu and not source.requires_grad and source.layout == torch.strided
            if is_plain and source.nbytes <= self._room:
                # The copy keeps the present values, whatever happens to the source.
                return self._lazy(source.clone(memory_format=torch.contiguous_format))
        elif function in _JOINING and not {"out", "dtype"} & kwargs.keys():
            parts = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            all_wait = all(getattr(part, "waiting", None) is not None for part in parts)
            if all_wait and 0 < len(parts) <= _MOST_PARTS and sum(part.nbytes for part in parts) <= self._room:
                args, kwargs = tree_map_only(LazyTensor, lambda lazy: lazy.waiting, (args, kwargs))
                return self._lazy(function(*args, **kwargs))
        return function(*args, **kwargs)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._call(function, args, kwargs or {})
        for part in result if isinstance(result, tuple | list) else [result]:
            if isinstance(part, Tensor) and part.layout == torch.strided:
                self.bytes_made += part.nbytes
        return result
