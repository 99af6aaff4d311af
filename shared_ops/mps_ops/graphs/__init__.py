"""What graph networks need beside a search: reductions by index, sorting, clustering, random walks and splines.

Only the reductions have kernels. All serve the PyG adapter, and are not part of the manual.
"""

from .clusters import graclus, grid_cluster
from .random_walk import random_walk
from .reductions import REDUCTIONS, index_of_pointers, reduce_rows, reduce_segments, winning_rows
from .sorting import stable_sort, unique
from .splines import spline_basis, spline_weighting

__all__ = [
    "REDUCTIONS",
    "graclus",
    "grid_cluster",
    "index_of_pointers",
    "random_walk",
    "reduce_rows",
    "reduce_segments",
    "spline_basis",
    "spline_weighting",
    "stable_sort",
    "unique",
    "winning_rows",
]
