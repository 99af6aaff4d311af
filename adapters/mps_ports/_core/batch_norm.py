"""Hand one of torch's BatchNorm layers to the ops on points."""

from typing import cast

from torch import Tensor, nn

from mps_ops.points import CUMULATIVE_AVERAGE, BatchNormState


def begin_batch_norm(module: nn.BatchNorm1d | nn.BatchNorm2d, x: Tensor) -> BatchNormState:
    """Count one more batch, as ``module(x)`` would, and return what the fused layer needs from ``module``."""
    momentum = 0.0
    if module.training and module.track_running_stats:
        cast(Tensor, module.num_batches_tracked).add_(1)
        momentum = CUMULATIVE_AVERAGE if module.momentum is None else module.momentum
    tensors = {name: getattr(module, name) for name in ("weight", "bias", "running_mean", "running_var")}
    use_batch_stats = module.training or module.running_mean is None
    return BatchNormState.with_defaults(
        x, use_batch_stats, momentum, module.eps, num_batches=module.num_batches_tracked, **tensors
    )
