"""Operators that are safe on every release of torch's ``mps`` backend, with Metal kernels where those are faster."""

from ._old_pickles import register_old_names as _register_old_names
from .detection import nms
from .points import fps, knn, nearest, radius, segment_max
from .runtime import KernelFallbackWarning
from .special import digamma, lgamma, matmul, negative_binomial_log_prob, sample_gamma, softplus
from .volumes import max_pool3d, upsample_trilinear3d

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

_register_old_names(globals())
