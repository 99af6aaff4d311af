"""Sampling, neighbour search, segment reductions and the PointNet convolution, for point clouds."""

from .clouds import check_sorted
from .edge_max import GATE as _EDGE_MAX_GATE
from .edge_max import edge_max
from .edge_terms import GATE as _EDGE_TERMS_GATE
from .edge_terms import edge_terms
from .fps import GATE as _FPS_GATE
from .fps import fps
from .neighbor_max import GATE as _NEIGHBOR_MAX_GATE
from .neighbor_max import neighbor_max
from .neighbors import GATE as _NEIGHBORS_GATE
from .neighbors import knn, nearest, radius
from .padded_edges import GATE as _PADDED_EDGES_GATE
from .padded_edges import BatchNormState, PaddedEdges, edge_layer, pad_edges, padded_length
from .rows import count_strips, fits_one_launch, launch_strips
from .segment_max import GATE as _SEGMENT_MAX_GATE
from .segment_max import segment_extreme, segment_keys, segment_max

# What mps_ops.runtime.registry lists for this folder.
GATES = (
    _FPS_GATE,
    _NEIGHBORS_GATE,
    _NEIGHBOR_MAX_GATE,
    _PADDED_EDGES_GATE,
    _SEGMENT_MAX_GATE,
    _EDGE_MAX_GATE,
    _EDGE_TERMS_GATE,
)

# The names that mps_ops itself exports are public. The others serve the graph ops and the PyG adapter.
__all__ = [
    "BatchNormState",
    "PaddedEdges",
    "check_sorted",
    "count_strips",
    "edge_layer",
    "edge_max",
    "edge_terms",
    "fits_one_launch",
    "fps",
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
]
