"""Operators that are safe on every release of torch's ``mps`` backend, with Metal kernels where those are faster."""

import importlib.util

from . import _batch_norm3d, _conv3d, _detection_loss, _detections  # noqa: F401  (so that status() lists them)
from ._runtime.first_use import KernelFallbackWarning
from .fps import fps
from .gamma import digamma, lgamma, sample_gamma
from .matmul import matmul
from .max_pool3d import max_pool3d
from .negative_binomial import negative_binomial_log_prob
from .neighbors import knn, nearest, radius
from .nms import nms
from .segment_max import segment_max
from .softplus import softplus
from .upsample_trilinear3d import upsample_trilinear3d

if importlib.util.find_spec("numpy"):
    from . import _svi  # noqa: F401  (likewise; the base install is torch alone)

__all__ = [
    "KernelFallbackWarning",
    "digamma",
    "fps",
    "knn",
    "lgamma",
    "matmul",
    "max_pool3d",
    "nearest",
    "negative_binomial_log_prob",
    "nms",
    "radius",
    "sample_gamma",
    "segment_max",
    "softplus",
    "upsample_trilinear3d",
]
