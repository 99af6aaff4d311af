"""The groups of a dense PointNet++ level as padded edges, and a BatchNorm over them.

A ball with too few points is filled up with its first. Those repeats give equal rows in every layer, so the kernels
keep only one. The repeats still count in a BatchNorm's statistics, by a correction that has a row for each group.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._batch_norm import BatchNormState
from ..runtime import Library
from .padded_edges import PaddedEdges, norm_coefficients, pad_edges, padded_length
from .rows import count_strips, launch_strips

# The kernels of the padded edges' norm, between two of which the correction is added.
_LIBRARY = Library.from_files("points/rows.metal", "points/edge_norms.metal", "points/padded_edges.metal")
# The layers over padded edges take any multiple of this many rows.
ROW_MULTIPLE = 1024
_SUM_STRIP_ROWS = 128


class Groups(NamedTuple):
    """The edges from each group's points to the group, group by group.

    Attributes:
        edges: The edges that get a row in the layers. Their ``num_listed`` includes the repeats.
        all_edges: The edges with their repeats, of which each group has equally many.
        starts: The first row of each group and then of the padding, int32 of shape (groups + 1,).
        repeats: How many more edges each group's first row stands for, of shape (groups, 1), or None if none does.
        rows: The row that stands for each of ``all_edges``, or None likewise.
    """

    edges: PaddedEdges
    all_edges: PaddedEdges
    starts: Tensor
    repeats: Tensor | None = None
    rows: Tensor | None = None

    @property
    def size(self) -> int:
        """The number of edges in a group, with its repeats."""
        return self.edges.num_listed // self.edges.num_targets


def group_edges(index: Tensor, cloud_size: int, dtype: torch.dtype) -> Groups:
    """Return groups in which every edge has its own row.

    Args:
        index: Indices within each cloud, of shape (clouds, groups, group size).
        cloud_size: The points of a cloud.
        dtype: As for ``pad_edges``, which also says what becomes of an index beyond the last cloud.
    """
    clouds, groups, size = index.shape
    numbers = torch.arange(clouds * groups, device=index.device).view(clouds, groups, 1)
    ends = torch.stack([index + numbers // groups * cloud_size, numbers.expand(-1, -1, size)])
    edges = pad_edges(ends.view(2, -1), 0, clouds * cloud_size, clouds * groups, dtype)
    # The number of these edges does not change from batch to batch, so the least padding will do.
    rows = slice(math.ceil(index.numel() / ROW_MULTIPLE) * ROW_MULTIPLE)
    edges = edges._replace(source=edges.source[rows], target=edges.target[rows], segments=edges.segments[rows])
    return Groups(edges, edges, torch.arange(0, index.numel() + 1, size, dtype=torch.int32, device=index.device))


def without_repeats(groups: Groups, is_repeat: Tensor) -> Groups:
    """Return groups whose repeats have no rows, or the same ones if that would save none. The host waits once.

    Args:
        groups: What ``group_edges`` returned.
        is_repeat: Which edges give the same row as the first of their group, of shape (groups, group size).
    """
    edges, is_kept = groups.edges, ~is_repeat
    is_kept[:, 0] = True
    kept_so_far = is_kept.flatten().cumsum(0).view_as(is_kept)
    starts = torch.cat([kept_so_far[:, 0] - 1, kept_so_far[-1, -1:]])
    length = padded_length(int(starts[-1]))
    if length >= len(edges.source):
        return groups
    rows = ((kept_so_far - 1) * is_kept + starts[:-1].unsqueeze(1) * ~is_kept).flatten()
    # A repeat writes over its group's first row, with a source that gives the same row.
    source = edges.source.new_zeros(length).scatter_(0, rows, edges.source[: len(rows)])
    segments = edges.segments.new_full((length,), -1).scatter_(0, rows, edges.segments[: len(rows)])
    kept = edges._replace(source=source, target=segments.clamp(min=0), segments=segments)
    return Groups(kept, edges, starts.int(), (groups.size - starts.diff()).float().unsqueeze(1), rows)


def group_norm_coefficients(x: Tensor, norm: BatchNormState, groups: Groups) -> Tensor:
    """Do as ``norm_coefficients`` does, with the repeats counted in the batch's statistics."""
    edges, channels = groups.edges, x.shape[1]
    if groups.repeats is None or not norm.use_batch_stats:
        return norm_coefficients(x, norm, edges)
    # This checks the norm's shapes, and gives room for the result.
    coefficients = norm_coefficients(x, norm._replace(use_batch_stats=False, momentum=0.0), edges)
    strip_sums = x.new_empty(count_strips(x, _SUM_STRIP_ROWS), 2, channels)
    launch_strips(
        _LIBRARY, "column_moments", x, edges.segments, strip_sums, strip_rows=_SUM_STRIP_ROWS, columns_per_thread=4
    )
    # The moments are taken about the first row.
    centred = x.index_select(0, groups.starts[:-1]).sub_(x[0])
    weighted = centred * groups.repeats
    moments = strip_sums.sum(0) + torch.stack([weighted.sum(0), weighted.mul_(centred).sum(0)])
    state = norm.weight, norm.bias, norm.num_batches, norm.running_mean, norm.running_var
    arguments = x, moments, edges.num_replaced, *state, coefficients, edges.num_listed, 1, channels
    _LIBRARY.launch("norm_coefficients", *arguments, norm.momentum, norm.eps, threads=channels)
    return coefficients


def add_gradient_of_repeats(
    grad_x: Tensor, grad_bias: Tensor, grad_weight: Tensor, x: Tensor, coefficients: Tensor, groups: Groups
) -> None:
    """Add to each group's first row of ``grad_x`` what its repeats get through the batch's mean and variance."""
    if groups.repeats is not None:
        (mean, scale, _, inverse_std), first_rows = coefficients, groups.starts[:-1]
        each = torch.addcmul(grad_bias, x.index_select(0, first_rows).sub_(mean), grad_weight * inverse_std)
        grad_x.index_add_(0, first_rows, each.mul_(scale / -groups.edges.num_listed).mul_(groups.repeats))
