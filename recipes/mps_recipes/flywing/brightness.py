"""Keep the denoised stack as bright as the input.

In training, BatchNorm takes its statistics from two patches, and in prediction from their running mean. In a stack
with both empty and bright patches these differ so much that the result's contrast can be off by half.
"""

from typing import Any

import numpy as np
from careamics.careamist import Callback
from torch import nn

_MOST_VOXELS, _TOLERANCE = 10**6, 0.15


class Settle(Callback):
    """Train for the last third of the epochs with the statistics of prediction, at a tenth of the learning rate."""

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if trainer.current_epoch != trainer.max_epochs - trainer.max_epochs // 3:
            return
        for group in trainer.optimizers[0].param_groups:
            group["lr"] /= 10
        for layer in module.modules():
            if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d):
                layer.eval()


def _contrast(noisy: np.ndarray, denoised: np.ndarray) -> float:
    """Among the voxels that a good denoiser gives one value, the input has that value on average. Then this is 1."""
    places = np.unravel_index(np.random.default_rng(0).integers(noisy.size, size=_MOST_VOXELS), noisy.shape)
    (variance, shared), _ = np.cov(denoised[places], noisy[places])
    return round(float(variance / shared), 2) if shared > 0 else 0.0


def check(noisy: np.ndarray, denoised: np.ndarray) -> list[float]:
    """The contrast of each channel of a TCZYX result, relative to the input's. One far from 1 gets a warning."""
    contrasts = [_contrast(noisy[:, channel], denoised[:, channel]) for channel in range(noisy.shape[1])]
    for channel, contrast in enumerate(contrasts, 1):
        if abs(contrast - 1) > _TOLERANCE:
            print(
                f"Warning: the result has {contrast:.0%} of the input's contrast"
                f"{f' in channel {channel}' if len(contrasts) > 1 else ''}, so do not measure intensities in it. "
                "Train for more --epochs, with a larger --batch-size, or without --quick."
            )
    return contrasts
