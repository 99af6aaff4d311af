"""Build a k-d tree over a batch of clouds, on the GPU.

The tree has no pointers. Its points are ordered so that each aligned run of 32, 128, 512 and so on is a cell: sorting a
run along its widest axis makes its quarters the next cells. So the tree is balanced, however the points are spread.
Each cloud keeps its range of places, and a run that holds several clouds sorts each by itself.

A search looks at 32 children at once, so the nodes, which hold bounding boxes, are the runs of 32, 1,024 and so on.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import with_commits
from .clouds import Clouds, cloud_libraries

_ANY_DIM_LIBRARY, _THREE_D_LIBRARY = cloud_libraries("tree.metal")
# The points in a leaf, and the children of any other node.
CHILDREN = 32
# The levels of nodes below the root. `walk_tree` in tree_search.metal has a loop for each.
_LEVELS = 5
MAX_POINTS = CHILDREN ** (_LEVELS + 1) - 1
# One sort cuts a cell into four. Halves would be rounder, but would not repay twice the sorts.
_LEVELS_PER_SORT = 2


class Tree(NamedTuple):
    """A k-d tree. The leaves are the first nodes, and each level is followed by the one above it.

    Attributes:
        points: The points in the tree's order, of shape (count, dim).
        order: The index that each of them had, int32 of shape (count,).
        boxes: Each node's bounding box, of shape (2 × dim, nodes), as ``box_key`` in clouds.metal reads it.
        lowest: The lowest index in each node, int32 of shape (nodes,).
    """

    points: Tensor
    order: Tensor
    boxes: Tensor
    lowest: Tensor


def sort_into_cells(clouds: Clouds, cell_size: int, largest_cloud: int | None = None) -> tuple[Tensor, Tensor]:
    """Return a tree's ``points`` and ``order``.

    Args:
        clouds: Checked float32 clouds.
        cell_size: The points in the smallest cells, a power of two.
        largest_cloud: If this size is given, the runs start anew at each cloud's first point.
    """
    points, count, dim = clouds.points, clouds.count, clouds.dim
    library = _THREE_D_LIBRARY if dim == 3 else _ANY_DIM_LIBRARY
    batch, has_batch = clouds.batch_for_kernel()
    order = torch.arange(count, dtype=torch.int32, device=points.device)
    # Older releases of torch sort int64 wrongly on mps, so a key has 31 bits.
    keys, spare_bits = torch.empty_like(order), 31 - count.bit_length()
    levels = range(cell_size.bit_length() - 1, ((largest_cloud or count) - 1).bit_length(), _LEVELS_PER_SORT)
    runs = [2 ** (level + _LEVELS_PER_SORT) for level in reversed(levels)]
    for run in with_commits(runs, points.device):
        scalars = count, dim, has_batch, int(largest_cloud is not None), run, spare_bits
        library.launch("split_keys", points, batch, keys, *scalars, threads=count)
        moved = torch.empty_like(points), torch.empty_like(order)
        library.launch("move_points", keys.argsort(), points, order, *moved, count, dim, threads=count)
        points, order = moved
    return points, order


def build_tree(clouds: Clouds) -> Tree:
    """Return the tree of checked float32 clouds. The host does not wait."""
    points, order = sort_into_cells(clouds, CHILDREN)
    sizes = [-(-clouds.count // CHILDREN**level) for level in range(_LEVELS + 1)]
    *first_nodes, nodes = itertools.accumulate(sizes[1:], initial=0)
    tree = Tree(points, order, points.new_empty(2 * clouds.dim, nodes), order.new_empty(nodes))
    library = _THREE_D_LIBRARY if clouds.dim == 3 else _ANY_DIM_LIBRARY
    for first_node, children in zip(first_nodes, sizes[:-1], strict=True):
        library.launch("bound_nodes", *tree, clouds.dim, nodes, first_node, children, threads=children)
    return tree
