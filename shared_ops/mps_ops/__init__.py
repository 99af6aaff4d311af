"""Operators that are safe on every release of torch's ``mps`` backend, with Metal kernels where those are faster."""

from . import _detection_loss, _detections  # noqa: F401  (so that status() lists them)
from ._runtime.first_use import KernelFallbackWarning
from .gamma import digamma, lgamma, sample_gamma
from .matmul import matmul
from .negative_binomial import negative_binomial_log_prob
from .nms import nms
from .softplus import softplus

__all__ = [
    "KernelFallbackWarning",
    "digamma",
    "lgamma",
    "matmul",
    "negative_binomial_log_prob",
    "nms",
    "sample_gamma",
    "softplus",
]
