"""Sampling, neighbour search, segment reductions and the PointNet convolution, for point clouds."""

from .._batch_norm import CUMULATIVE_AVERAGE, BatchNormState
from .clouds import check_sorted
from .dense import check_clouds, dense_fps, dense_neighbors, take_points
from .edge_max import edge_max
from .edge_terms import edge_terms
from .fps import fps
from .group_layers import group_layer, has_group_kernels
from .groups import group_edges, without_repeats
from .neighbor_max import neighbor_max
from .neighbors import knn, nearest, radius
from .padded_edges import PaddedEdges, edge_layer, pad_edges, padded_length
from .rows import count_strips, fits_one_launch, launch_strips
from .segment_max import segment_extreme, segment_keys, segment_max

# The names that mps_ops itself exports are public. The others serve the graph ops and the adapters.
__all__ = [
    "CUMULATIVE_AVERAGE",
    "BatchNormState",
    "PaddedEdges",
    "check_clouds",
    "check_sorted",
    "count_strips",
    "dense_fps",
    "dense_neighbors",
    "edge_layer",
    "edge_max",
    "edge_terms",
    "fits_one_launch",
    "fps",
    "group_edges",
    "group_layer",
    "has_group_kernels",
    "knn",
    "launch_strips",
    "nearest",
    "neighbor_max",
    "pad_edges",
    "padded_length",
    "radius",
    "segment_extreme",
    "segment_keys",
    "segment_max",
    "take_points",
    "without_repeats",
]
