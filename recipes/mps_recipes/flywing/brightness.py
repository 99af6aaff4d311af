"""Keep the denoised stack as bright as the input.

In training, BatchNorm takes its statistics from two patches, and in prediction from their running mean. In a stack
with both empty and bright patches, these differ so much that the result's contrast can be off by half.
"""

import functools
import itertools
from typing import Any

import numpy as np

# These come through CAREamics, whose releases differ in the Lightning package that they use.
from careamics.careamist import Callback, Trainer
from torch import nn

_SAMPLED_VOXELS = 10**6
_CONTRAST_TOLERANCE = 0.15
# The usual values lie between these percentiles. A hot pixel is this many times their range above them.
_USUAL_PERCENTILES, _HOT_RANGES = (0.1, 99.9), 10


class FreezeBatchNorm(Callback):
    """Train the last third of the epochs with BatchNorm's running statistics, at a tenth of the learning rate.

    A run that is resumed with more epochs trains as usual again, until its new last third.
    """

    _is_frozen = False

    def on_train_batch_start(self, trainer: Trainer, module: nn.Module, _batch: object, batch_number: int) -> None:
        # The hook for the start of an epoch would not do, since Lightning may skip it when it resumes.
        if batch_number > 0:
            return
        freeze = trainer.current_epoch >= trainer.max_epochs - trainer.max_epochs // 3
        if freeze != self._is_frozen:
            for group in trainer.optimizers[0].param_groups:
                group["lr"] = group["lr"] / 10 if freeze else group["lr"] * 10
        self._is_frozen = freeze
        for layer in module.modules():
            if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d):
                layer.train(not freeze)

    def on_save_checkpoint(self, _trainer: Trainer, _module: nn.Module, checkpoint: dict[str, Any]) -> None:
        checkpoint["batch_norm_is_frozen"] = self._is_frozen

    def on_load_checkpoint(self, _trainer: Trainer, _module: nn.Module, checkpoint: dict[str, Any]) -> None:
        # A checkpoint without this entry was written at the end of its run.
        self._is_frozen = checkpoint.get("batch_norm_is_frozen", checkpoint["epoch"] >= 3)


@functools.lru_cache(maxsize=2)
def _places(size: int) -> np.ndarray:
    """Return random flat indices. They are sorted, because memory is read fastest in order."""
    return np.sort(np.random.default_rng(0).integers(size, size=_SAMPLED_VOXELS))


def sample(voxels: np.ndarray) -> np.ndarray:
    """Return a random sample of the values, from the same places in all arrays of one shape."""
    places = _places(voxels.size)
    values = voxels.take(places) if voxels.flags.c_contiguous else voxels[np.unravel_index(places, voxels.shape)]
    return values.astype(float)


def replace_hot_pixels(voxels: np.ndarray, channels: list[int]) -> None:
    """Give each hot pixel in these channels of TCZYX voxels the median of its neighbours, and say how many there were.

    One such pixel would set the deviation by which CAREamics scales the stack, and spread to hundreds in the result.
    Unlike the middle of a bright spot, it has only ordinary neighbours.
    """
    count = 0
    for channel in channels:
        low, high = np.percentile(sample(voxels[:, channel]), _USUAL_PERCENTILES)
        # With hardly any photons, the usual values are all one, and each photon would count as hot.
        if low == high:
            continue
        for plane in itertools.chain.from_iterable(voxels[:, channel]):
            for y, x in np.argwhere(plane > high + _HOT_RANGES * (high - low)):
                neighbours = np.sort(plane[max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2], axis=None)[:-1]
                if neighbours[-1] <= high + (high - low):
                    plane[y, x] = np.median(neighbours)
                    count += 1
    if count:
        print(f"Hot pixels that are replaced by the median of their neighbours: {count:,}")


def _contrast(noisy: np.ndarray, denoised: np.ndarray) -> float:
    """Return the result's contrast relative to the input's, from a sample of the voxels.

    Where a good denoiser gives some value, the input has that value on average. So the regression of the input on
    the result has a slope of 1, and this is the inverse of that slope.
    """
    (variance, covariance), _ = np.cov(sample(denoised), sample(noisy))
    return round(float(variance / covariance), 2) if covariance > 0 else 0.0


def contrasts(noisy: np.ndarray, denoised: np.ndarray, channels: list[int]) -> list[float]:
    """Measure how well the result keeps the input's intensities.

    Args:
        noisy: The input, of shape ``(T, C, Z, Y, X)``.
        denoised: The result, of the same shape.
        channels: The channels that were denoised.

    Returns:
        The contrast of each of those relative to the input's, which should be near 1.
    """
    return [_contrast(noisy[:, channel], denoised[:, channel]) for channel in channels]


def fault(contrasts: list[float], channels: list[int]) -> str | None:
    """Return a sentence about the channel whose contrast is furthest from the input's, or None if all are near it."""
    contrast, channel = max(zip(contrasts, channels, strict=True), key=lambda pair: abs(pair[0] - 1))
    if abs(contrast - 1) <= _CONTRAST_TOLERANCE:
        return None
    where = f" in channel {channel + 1}" if channels != [0] else ""
    return f"The result has {contrast:.0%} of the input's contrast{where}, so do not measure intensities in it."
