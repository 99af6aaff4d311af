"""PyTorch Geometric's point-cloud functions and PointNetConv, on ``mps`` and with no compiled extension."""

from .._core.extras import import_framework, require
from .._core.releases import warn_if_untested

require("pyg", "torch_geometric")
warn_if_untested("pyg")
import_framework("torch_geometric")

from ._conv import PointNetConvMPS  # noqa: E402
from ._functions import fps, knn, knn_graph, knn_interpolate, nearest, radius, radius_graph  # noqa: E402
from ._reductions import checked_scatter, safe_scatter, safe_scatter_argmax, safe_segment  # noqa: E402

__all__ = ["PointNetConvMPS", "fps", "knn", "knn_graph", "knn_interpolate", "nearest", "radius", "radius_graph"]
# These are not public. They serve the benchmarks, which time on any GPU what the patch does on mps.
__all__ += ["checked_scatter", "safe_scatter", "safe_scatter_argmax", "safe_segment"]
