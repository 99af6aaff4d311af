"""Operators that are safe on every release of torch's ``mps`` backend, with Metal kernels where those are faster."""

import importlib.util

from . import _detection_loss, _detections  # noqa: F401  (so that status() lists them)
from ._runtime.first_use import KernelFallbackWarning
from .fps import fps
from .gamma import digamma, lgamma, sample_gamma
from .matmul import matmul
from .negative_binomial import negative_binomial_log_prob
from .neighbors import knn, nearest, radius
from .nms import nms
from .segment_max import segment_max
from .softplus import softplus

if importlib.util.find_spec("numpy"):
    from . import _svi  # noqa: F401  (likewise; the base install is torch alone)

__all__ = [
    "KernelFallbackWarning",
    "digamma",
    "fps",
    "knn",
    "lgamma",
    "matmul",
    "nearest",
    "negative_binomial_log_prob",
    "nms",
    "radius",
    "sample_gamma",
    "segment_max",
    "softplus",
]
