"""What graph networks need beside a search: reductions, sorting, sparse products, clustering, walks and splines.

Only the reductions have kernels. All serve the adapters, and are not part of the manual.
"""

from .clusters import graclus, grid_cluster
from .random_walk import random_walk
from .reductions import (
    REDUCTIONS,
    index_of_pointers,
    pointers_of_index,
    reduce_rows,
    reduce_segments,
    scatter_integer_extremes,
    winning_rows,
)
from .sorting import from_halves, halves, stable_sort, unique
from .sparse import Entries, coalesce, sparse_dense_product, sparse_sparse_product
from .splines import spline_basis, spline_weighting

__all__ = [
    "REDUCTIONS",
    "Entries",
    "coalesce",
    "from_halves",
    "graclus",
    "grid_cluster",
    "halves",
    "index_of_pointers",
    "pointers_of_index",
    "random_walk",
    "reduce_rows",
    "reduce_segments",
    "scatter_integer_extremes",
    "sparse_dense_product",
    "sparse_sparse_product",
    "spline_basis",
    "spline_weighting",
    "stable_sort",
    "unique",
    "winning_rows",
]
