"""The ``torch.ops.pyg`` operators, through which PyG 2.8 calls pyg-lib.

They describe a batch by ``ptr``: the index of each cloud's first point, followed by the number of points. Our ops take
``batch`` instead, which is the cloud of each point.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch_geometric.typing
from torch import Tensor
from torch_geometric.index import index2ptr

import mps_ops
from mps_ops import graphs
from mps_ops.graphs import index_of_pointers, pointers_of_index
from mps_ops.points import check_sorted
from mps_ops.runtime import is_traced, never_traced

from .._core.changes import change
from ._scriptable import around


def ptr_to_batch(ptr: Tensor | None, points: Tensor) -> Tensor | None:
    """Return the cloud of each point, after checking that ``ptr`` covers all of them."""
    if ptr is None:
        return None
    covered = int(ptr[-1])
    if covered != len(points):
        raise ValueError(f"There are {len(points)} points, but the batch has {covered} entries.")
    return index_of_pointers(ptr, len(points))


# The dispatcher leaves out arguments that equal their defaults, so each function repeats its schema's defaults.
def _fps(src: Tensor, ptr: Tensor, ratio: float = 0.5, random_start: bool = True) -> Tensor:
    return mps_ops.fps(src, ptr_to_batch(ptr, src), ratio, random_start)


def _knn(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    k: int = 1,
    cosine: bool = False,
    num_workers: int = 1,
) -> Tensor:
    return mps_ops.knn(x, y, k, ptr_to_batch(ptr_x, x), ptr_to_batch(ptr_y, y), cosine)


def _radius(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    r: float = 1.0,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    ignore_same_index: bool = False,
) -> Tensor:
    if ignore_same_index and not x.is_set_to(y):
        raise ValueError("radius: ignore_same_index needs x and y to be the same tensor.")
    queries = None if ignore_same_index else y
    return mps_ops.radius(x, queries, r, ptr_to_batch(ptr_x, x), ptr_to_batch(ptr_y, y), max_num_neighbors)


def _nearest(x: Tensor, y: Tensor, ptr_x: Tensor | None = None, ptr_y: Tensor | None = None) -> Tensor:
    return mps_ops.nearest(x, y, ptr_to_batch(ptr_x, x), ptr_to_batch(ptr_y, y))


def _graclus_cluster(rowptr: Tensor, col: Tensor, weight: Tensor | None = None) -> Tensor:
    return graphs.graclus(index_of_pointers(rowptr, len(col)), col, weight, len(rowptr) - 1)


def _random_walk(rowptr: Tensor, col: Tensor, seed: Tensor, walk_length: int, p: float = 1.0, q: float = 1.0) -> Tensor:
    return graphs.random_walk(rowptr, col, seed, walk_length, p, q)[0]


class Operator(NamedTuple):
    """One of pyg-lib's operators.

    Attributes:
        implementation: Ours.
        arguments: Those of its schema in pyg-lib.
        flag: The name in ``torch_geometric.typing`` that says whether pyg-lib has it.
        shape: Given the arguments, the shape of its result, with None for a length that depends on their values.
    """

    implementation: Callable[..., Tensor]
    arguments: str
    flag: str
    shape: Callable[..., tuple[int | None, ...]]

    def empty_result(self, first: Tensor, *others: Any) -> Tensor:
        """Return what stands for the result while ``torch.compile`` traces."""
        context, shape = torch.library.get_ctx(), self.shape(first, *others)
        return first.new_empty([context.new_dynamic_size() if n is None else n for n in shape], dtype=torch.int64)


_TWO_BATCHES = "Tensor x, Tensor y, Tensor? ptr_x=None, Tensor? ptr_y=None"
OPERATORS = {
    "fps": Operator(
        _fps, "Tensor src, Tensor ptr, float ratio=0.5, bool random_start=True", "WITH_FPS", lambda *_: (None,)
    ),
    "knn": Operator(
        _knn, f"{_TWO_BATCHES}, int k=1, bool cosine=False, int num_workers=1", "WITH_KNN", lambda *_: (2, None)
    ),
    "radius": Operator(
        _radius,
        f"{_TWO_BATCHES}, float r=1.0, int max_num_neighbors=32, int num_workers=1, bool ignore_same_index=False",
        "WITH_RADIUS",
        lambda *_: (2, None),
    ),
    "nearest": Operator(_nearest, _TWO_BATCHES, "WITH_NEAREST", lambda x, *_: x.shape[:1]),
    "grid_cluster": Operator(
        graphs.grid_cluster,
        "Tensor pos, Tensor size, Tensor? start=None, Tensor? end=None",
        "WITH_GRID_CLUSTER",
        lambda pos, *_: pos.shape[:1],
    ),
    "graclus_cluster": Operator(
        _graclus_cluster,
        "Tensor rowptr, Tensor col, Tensor? weight=None",
        "WITH_GRACLUS",
        lambda rowptr, *_: (rowptr.shape[0] - 1,),
    ),
    "random_walk": Operator(
        _random_walk,
        "Tensor rowptr, Tensor col, Tensor seed, int walk_length, float p=1.0, float q=1.0",
        "WITH_PYG_LIB",
        lambda rowptr, col, seed, walk_length, *_: (seed.shape[0], walk_length + 1),
    ),
}


def _checked_index2ptr(stock: Callable[..., Tensor], batch: Tensor, size: int | None = None) -> Tensor:
    """Stand in for PyG's ``index2ptr`` before a search, and check that ``batch`` is sorted, which ``ptr`` hides."""
    if is_traced():
        return stock(batch, size)
    on_host = batch.cpu().long()
    check_sorted("PyG's search", "batch", on_host)
    if not size:
        size = int(on_host[-1]) + 1 if len(on_host) else 1
    return pointers_of_index(on_host, size).to(batch.device)


checked_index2ptr = around(index2ptr, _checked_index2ptr)


def _has_mps_kernel(operator: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator, "MPS")


@change
def register_operators(undo: ExitStack) -> None:
    """Give torch's dispatcher our operators.

    An operator that pyg-lib has only gains a kernel for ``mps``. The others are defined here, for every device.
    """
    pyg = torch.library.Library("pyg", "FRAGMENT")
    undo.callback(pyg._destroy)
    for name, operator in OPERATORS.items():
        # Releases before 2.8 have only the flag of the random walk, and call none of the other operators.
        if not hasattr(torch_geometric.typing, operator.flag):
            continue
        # PyG has already imported pyg-lib if that is installed. Loading it after our definitions would abort Python.
        in_pyg_lib = hasattr(torch.ops.pyg, name)
        if not in_pyg_lib:
            pyg.define(f"{name}({operator.arguments}) -> Tensor")
            torch.library.register_fake(f"pyg::{name}", operator.empty_result, lib=pyg)
        if not _has_mps_kernel(f"pyg::{name}"):
            pyg.impl(name, never_traced(operator.implementation), "MPS" if in_pyg_lib else "CompositeExplicitAutograd")
