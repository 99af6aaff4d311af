"""Sparse adjacency matrices on ``mps``, which has no CSR or CSC tensors, and COO only in part.

Where torch would make a sparse matrix on ``mps``, the patch makes a ``SparseMatrix``. That passes for one of torch's,
so PyG's own code for sparse matrices runs as it is.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mps_ops import graphs
from mps_ops.graphs import Entries

from .._core.changes import Change
from .._core.fallback import report_fallback, report_fast_path
from .._core.stand_ins import wrap_function
from .._core.wrapping import Method
from ._rows import plain

COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
_WORK = "A sparse matrix"
_REDUCTIONS = {"sum": "sum", "mean": "mean", "amax": "max", "max": "max", "amin": "min", "min": "min"}
# torch answers these from the shape, the dtype and the device alone.
_QUESTIONS = frozenset(
    {"__get__", "__len__", "size", "dim", "numel", "element_size", "is_floating_point", "is_complex"}
)


class SparseMatrix(Tensor):
    """A sparse matrix whose parts are dense tensors on ``mps``. Its values may have axes of their own.

    Its methods are those that graph networks need. Any other function runs on a copy on the CPU, with a warning.

    Attributes:
        entries: The rows, the columns and the values. CSR has them in the order of the rows, and CSC of the columns.
    """

    entries: Entries
    _layout: torch.layout
    _is_coalesced: bool

    def __new__(cls, entries: Entries, size: Sequence[int], layout: torch.layout, is_coalesced: bool) -> "SparseMatrix":
        values = entries[2]
        shape = (*size[:2], *values.shape[1:])
        matrix = Tensor._make_wrapper_subclass(cls, shape, dtype=values.dtype, device=values.device)
        matrix.entries, matrix._layout, matrix._is_coalesced = entries, layout, is_coalesced
        return matrix

    @classmethod
    def __torch_dispatch__(cls, func: Method, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_the_cpu(func, args, kwargs or {})

    @classmethod
    def __torch_function__(cls, func: Method, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _QUESTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        name = "matmul" if name in ("mm", "spmm", "_sparse_mm", "__matmul__") else name
        if name in vars(cls) and args and isinstance(args[0], cls):
            options = {"other" if key == "mat2" else key: value for key, value in (kwargs or {}).items()}
            return getattr(args[0], name)(*args[1:], **options)
        return _on_the_cpu(func, args, kwargs or {})

    # What torch keeps in a tensor's own fields.

    layout = property(lambda self: self._layout)
    is_sparse = property(lambda self: self._layout == COO)
    is_sparse_csr = property(lambda self: self._layout == CSR)
    requires_grad = property(lambda self: self.entries[2].requires_grad, lambda self, flag: self.requires_grad_(flag))
    grad = property(lambda self: None if (grad := self.entries[2].grad) is None else self._with_values(grad))
    data = property(lambda self: self.detach())
    T = mT = property(lambda self: self.t())

    def is_coalesced(self) -> bool:
        return self._is_coalesced

    def _coalesced_(self, coalesced: bool) -> Tensor:
        self._is_coalesced = coalesced
        return self

    def _nnz(self) -> int:
        return len(self.entries[2])

    def sparse_dim(self) -> int:
        return 2

    def dense_dim(self) -> int:
        return self.dim() - 2

    # Its parts.

    def _require(self, layout: torch.layout) -> None:
        if self._layout != layout:
            raise RuntimeError(f"This needs a matrix with the layout {layout}, not {self._layout}.")

    def _require_coalesced(self) -> None:
        if self._layout == COO and not self._is_coalesced:
            raise RuntimeError("This needs a coalesced matrix. Call coalesce() first.")

    def _indices(self) -> Tensor:
        self._require(COO)
        # As in torch, writing to the result changes the matrix.
        with torch.inference_mode(False):
            indices = torch.stack(self.entries[:2])
            self.entries = indices[0], indices[1], self.entries[2]
        return indices

    def _values(self) -> Tensor:
        return self.entries[2].detach()

    def indices(self) -> Tensor:
        self._require_coalesced()
        return self._indices()

    def values(self) -> Tensor:
        self._require_coalesced()
        return self.entries[2]

    def _pointers(self, layout: torch.layout, axis: int) -> Tensor:
        self._require(layout)
        index = self.entries[axis]
        return graphs.pointers_of_index(index, self.shape[axis], out_int32=index.dtype == torch.int32)

    def crow_indices(self) -> Tensor:
        return self._pointers(CSR, 0)

    def ccol_indices(self) -> Tensor:
        return self._pointers(CSC, 1)

    def col_indices(self) -> Tensor:
        self._require(CSR)
        return self.entries[1]

    def row_indices(self) -> Tensor:
        self._require(CSC)
        return self.entries[0]

    # Other layouts, dtypes and devices.

    def _with_values(self, values: Tensor) -> "SparseMatrix":
        return SparseMatrix((*self.entries[:2], values), self.shape, self._layout, self._is_coalesced)

    def _sorted(self, layout: torch.layout) -> "SparseMatrix":
        if layout == CSC:
            return self.t()._sorted(CSR).t()
        is_sorted = self._is_coalesced and self._layout != CSC
        entries = self.entries if is_sorted else graphs.coalesce(*self.entries, self.shape[1])
        return SparseMatrix(entries, self.shape, layout, True)

    def coalesce(self) -> Tensor:
        self._require(COO)
        return self._sorted(COO)

    def to_sparse(self, sparse_dim: int = 2, *, layout: torch.layout | None = None) -> Tensor:  # type: ignore[override]
        return self if (layout or COO) == self._layout else self._sorted(layout or COO)

    def to_sparse_coo(self) -> Tensor:
        return self.to_sparse(layout=COO)

    def to_sparse_csr(self) -> Tensor:  # type: ignore[override]
        return self.to_sparse(layout=CSR)

    def to_sparse_csc(self) -> Tensor:  # type: ignore[override]
        return self.to_sparse(layout=CSC)

    def to_dense(self) -> Tensor:  # type: ignore[override]
        (rows, columns, values), (height, width) = self.entries, self.shape[:2]
        flat = values.new_zeros(height * width, *values.shape[1:])
        return flat.index_add(0, rows.long() * width + columns, values).view(self.shape)

    def t(self) -> "SparseMatrix":
        (rows, columns, values), layout = self.entries, {CSR: CSC, CSC: CSR, COO: COO}[self._layout]
        return SparseMatrix((columns, rows, values), self.shape[1::-1], layout, self._is_coalesced and layout != COO)

    def transpose(self, dim0: int, dim1: int) -> Tensor:  # type: ignore[override]
        if {dim0 % self.dim(), dim1 % self.dim()} == {0, 1}:
            return self.t()
        return _on_the_cpu(torch.transpose, (self, dim0, dim1), {})

    def cpu(self) -> Tensor:  # type: ignore[override]
        values = self.entries[2].cpu()
        if self._layout == COO:
            return torch.sparse_coo_tensor(
                self._indices().cpu(), values, self.shape, device="cpu", is_coalesced=self._is_coalesced
            )
        axis = int(self._layout == CSC)
        pointers, index = self._pointers(self._layout, axis).cpu(), self.entries[1 - axis].cpu()
        return torch.sparse_compressed_tensor(pointers, index, values, self.shape, layout=self._layout, device="cpu")

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        values = self.entries[2].to(*args, **kwargs)
        if not values.is_mps:
            return self.cpu().to(values.device, values.dtype)
        return self if values is self.entries[2] else self._with_values(values)

    def float(self) -> Tensor:
        return self.to(torch.float32)

    def half(self) -> Tensor:
        return self.to(torch.float16)

    def detach(self) -> Tensor:
        return self._with_values(self._values())

    def clone(self) -> Tensor:  # type: ignore[override]
        rows, columns, values = (part.clone() for part in self.entries)
        return SparseMatrix((rows, columns, values), self.shape, self._layout, self._is_coalesced)

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        """Take another matrix's entries, as ``load_state_dict`` does for a buffer."""
        if (other.layout, other.shape) != (self._layout, self.shape):
            raise RuntimeError(f"Cannot copy a {other.layout} tensor of {tuple(other.shape)} into {self}.")
        source: Any = other.to(self.device, self.dtype).clone()
        self.entries, self._is_coalesced = source.entries, source._is_coalesced
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        values = self.entries[2]
        self.entries = *self.entries[:2], (values.detach() if values.is_leaf else values).requires_grad_(requires_grad)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file holds torch's own sparse tensor on the CPU, so that it loads without mps-ports."""
        return self.detach().cpu().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SparseMatrix(size={tuple(self.shape)}, nnz={self._nnz()}, layout={self._layout}, device='mps:0')"

    # Products.

    def matmul(self, other: Tensor, reduce: str = "sum") -> Tensor:
        """Compute ``self @ other`` or ``torch.sparse.mm(self, other, reduce)``."""
        if self.dim() != 2 or other.dim() not in (1, 2) or other.shape[0] != self.shape[1]:
            raise RuntimeError(f"Cannot multiply a sparse {tuple(self.shape)} by a tensor of {tuple(other.shape)}.")
        if not other.is_mps or reduce not in _REDUCTIONS:
            raise RuntimeError(f"A sparse matrix on mps cannot take the {reduce} of a tensor on {other.device}.")
        report_fast_path("pyg", _WORK, "products by gathering and scattering on the GPU")
        if isinstance(other, SparseMatrix):
            shape = other.shape[0], other.shape[1]
            entries = graphs.sparse_sparse_product(self.entries, other._sorted(CSR).entries, shape)
            return SparseMatrix(entries, (self.shape[0], shape[1]), COO, True).to_sparse(layout=self._layout)
        matrix = other if other.dim() == 2 else other[:, None]
        out = graphs.sparse_dense_product(self.entries, matrix, self.shape[0], _REDUCTIONS[reduce])
        return out if other.dim() == 2 else out[:, 0]


def _is_matrix(tensor: Tensor) -> bool:
    """Return whether a tensor is a sparse matrix, and not a batch of them."""
    return tensor.layout in (COO, CSR, CSC) and tensor.sparse_dim() == tensor.dim() - tensor.dense_dim() == 2


def _compressed(pointers: Tensor, index: Tensor, values: Tensor, size: Sequence[int], layout: torch.layout) -> Tensor:
    expanded = graphs.index_of_pointers(pointers, len(index)).to(index.dtype)
    return SparseMatrix((expanded, index, values) if layout == CSR else (index, expanded, values), size, layout, True)


def _uploaded(tensor: Tensor) -> Tensor:
    """Move a tensor from the CPU to ``mps``."""
    if not _is_matrix(tensor):
        return tensor.to("mps")
    if tensor.layout == COO:
        # Only a coalesced tensor passes a gradient from its values.
        tensor = tensor.coalesce() if tensor.requires_grad else tensor
        (rows, columns), values = (
            tensor._indices().to("mps"),
            tensor.values() if tensor.requires_grad else tensor._values(),
        )
        return SparseMatrix((rows, columns, values.to("mps")), tensor.shape, COO, tensor.is_coalesced())
    by_rows = tensor if tensor.layout == CSR else tensor.detach().transpose(0, 1)
    pointers, index = by_rows.crow_indices().to("mps"), by_rows.col_indices().to("mps")
    return _compressed(pointers, index, tensor.values().to("mps"), tensor.shape, tensor.layout)


def _on_the_cpu(func: Method, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", str(func))
    if "out" in kwargs or name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__")):
        raise NotImplementedError(
            f"{name} would change a tensor in place, which mps-ports cannot do with a sparse matrix."
        )
    report_fallback("pyg", _WORK, f"{name} has no version for mps, and so runs on the CPU")
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.cpu(), (args, kwargs))
    return tree_map_only(Tensor, _uploaded, func(*args, **kwargs))


def _to(stock: Method, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    if tensor.layout is torch.strided or not (tensor.is_cpu and _is_matrix(tensor)):
        return stock(tensor, *args, **kwargs)
    like = torch.empty(0, dtype=tensor.dtype, device="cpu").to(*args, **kwargs)
    return _uploaded(stock(tensor, like.dtype)) if like.is_mps else stock(tensor, *args, **kwargs)


def _building(layout: torch.layout, *names: str) -> Method:
    """Return the wrapper of torch's function that builds this layout from indices with these names, and values."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind, default=None) for name in (*names, "values", "size")])

    def build(stock: Method, /, *args: Any, **kwargs: Any) -> Tensor:
        options = {name: value for name, value in kwargs.items() if name not in signature.parameters}
        given = signature.bind(*args, **{name: kwargs[name] for name in kwargs.keys() - options.keys()}).arguments
        device = options.get("device") or getattr(given.get("values"), "device", None)
        if "values" not in given or not torch.empty(0, device=device).is_mps:
            return stock(*args, **kwargs)
        *indices, values = (plain(torch.as_tensor(given[name])) for name in (*names, "values"))
        size = given.get("size")
        is_plain = indices[0].shape[:-1] == ((2,) if layout == COO else ()) and len(values) == indices[-1].shape[-1]
        if size is None or not is_plain or options.get("check_invariants"):
            # torch works out the size, or names what is wrong.
            on_cpu = [tensor.cpu() for tensor in (*indices, values)]
            return _uploaded(stock(*on_cpu, *([] if size is None else [size]), **options | {"device": "cpu"}))
        values, indices = values.to("mps", options.get("dtype")), [index.to("mps") for index in indices]
        if layout == COO:
            rows, columns = indices[0].long()
            matrix: Tensor = SparseMatrix((rows, columns, values), size, COO, bool(options.get("is_coalesced")))
        else:
            matrix = _compressed(indices[0], indices[1], values, size, layout)
        return matrix.requires_grad_() if options.get("requires_grad") else matrix

    return build


def _from_dense(default: torch.layout) -> Callable[..., Tensor]:
    def convert(stock: Method, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        layout = kwargs.get("layout") or default
        if (
            not (tensor.is_mps and tensor.dim() == 2 and layout in (COO, CSR, CSC))
            or args
            or kwargs.keys() - {"layout"}
        ):
            return stock(tensor, *args, **kwargs)
        rows, columns = tensor.nonzero().T.contiguous()
        return SparseMatrix((rows, columns, tensor[rows, columns]), tensor.shape, COO, True).to_sparse(layout=layout)

    return convert


def sparse_changes() -> Iterator[Change]:
    """Yield a row for each way to get a sparse matrix on ``mps``: to move one, to build one, and to convert one."""
    if not torch.backends.mps.is_available():
        return
    yield wrap_function(Tensor, "to", _to)
    yield wrap_function(torch, "sparse_coo_tensor", _building(COO, "indices"))
    yield wrap_function(torch, "sparse_csr_tensor", _building(CSR, "crow_indices", "col_indices"))
    yield wrap_function(torch, "sparse_csc_tensor", _building(CSC, "ccol_indices", "row_indices"))
    for name, layout in {"to_sparse": COO, "to_sparse_csr": CSR, "to_sparse_csc": CSC}.items():
        yield wrap_function(Tensor, name, _from_dense(layout))
