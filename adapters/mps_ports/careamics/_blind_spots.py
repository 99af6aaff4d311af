"""Noise2Void's masks in NumPy, for a fraction of the host time that upstream's torch code takes.

The random numbers are drawn in upstream's order, so a seed gives upstream's masks on the CPU, voxel for voxel.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

# careamics 0.2 numbers the first two.
_DIRECTIONS = {0: "horizontal", 1: "vertical"}


class Settings(NamedTuple):
    median: bool
    percentage: float
    roi: int
    line: tuple[str, int] | None  # structN2V's direction and span

    @classmethod
    def of(cls, masker: Any) -> "Settings":
        line = masker.struct_mask
        if line is not None:
            line = line.axes if hasattr(line, "axes") else _DIRECTIONS[line.axis], line.span
        return cls(masker.strategy == "median", masker.masked_pixel_percentage, masker.roi_size, line)


@functools.lru_cache(maxsize=8)
def _cells(shape: tuple[int, ...], percentage: float) -> tuple[np.ndarray, np.ndarray, np.float32]:
    """The sample and the corner of each cell of a grid with one spot to a cell, and the cells' side."""
    side = np.float32((1 / (percentage / 100)) ** (1 / (len(shape) - 1)))
    counts = np.ceil(np.array(shape[1:], np.float32) / side).astype(int)
    cells = np.indices((shape[0], *counts)).reshape(len(shape), -1)
    return cells[0], cells[1:].T.astype(np.float32) * side, side


@functools.cache
def _line(direction: str, span: int) -> np.ndarray:
    """The offsets in Y and X of the voxels that structN2V hides around a spot."""
    y, x = np.indices((span, span)).reshape(2, -1) - span // 2
    hidden = {"horizontal": y == 0, "vertical": x == 0, "cross": x * y == 0, "square": True}[direction]
    return np.stack([y, x])[:, hidden & ((y != 0) | (x != 0))]


def _neighbours(images: np.ndarray, samples: np.ndarray, spots: np.ndarray, roi: int, rng: torch.Generator) -> Any:
    """Upstream looks an offset up by a signed draw, which makes +1 twice as likely as each other one."""
    half = roi // 2
    draws = torch.randint(-half, half + 1, spots.shape, generator=rng, device="cpu").numpy()
    sources = spots + np.delete(np.arange(-half, half + 1), half)[draws]
    return images[samples, *np.minimum(np.maximum(sources, 0), np.subtract(images.shape[1:], 1)).T]


def _medians(images: np.ndarray, samples: np.ndarray, spots: np.ndarray, settings: Settings) -> Any:
    """The lower median of the cube around each spot, without the voxels that are being hidden."""
    half, dimensions = settings.roi // 2, spots.shape[1]
    padded = np.pad(images, [(0, 0), *[(half, half)] * dimensions], "edge")
    cubes = np.lib.stride_tricks.sliding_window_view(padded, (1, *[settings.roi] * dimensions))[samples, *spots.T]
    hidden = np.zeros(cubes.shape[2:], bool)
    hidden[(half,) * dimensions] = True
    if settings.line:
        hidden[*(half,) * (dimensions - 2), *(_line(*settings.line) + half)] = True
    values = cubes.reshape(len(spots), hidden.size)
    values[:, np.flatnonzero(hidden)] = np.inf
    middle = (hidden.size - hidden.sum() - 1) // 2
    values.partition(middle)
    return values[:, middle]


def _hide_lines(images: np.ndarray, samples: np.ndarray, spots: np.ndarray, line: Any, rng: torch.Generator) -> None:
    for sample, image in enumerate(images):
        places = np.repeat(spots[None, samples == sample], line.shape[1], 0)
        places[..., -2:] += line.T[:, None]
        places = places[((places >= 0) & (places < image.shape)).all(2)]
        noise = torch.empty(len(places), device="cpu").uniform_(image.min(), image.max(), generator=rng)
        image[*places.T] = noise.numpy()


def with_blind_spots(batch: np.ndarray, settings: Settings, rng: torch.Generator, changed_only: bool) -> np.ndarray:
    """The masked batch, the batch and the mask, stacked. With ``changed_only``, spots that kept their value are 0."""
    out = np.empty((3, *batch.shape), batch.dtype)
    out[:2], out[2] = batch, 0
    for masked, images, mask in np.moveaxis(out, 2, 0):
        samples, corners, side = _cells(images.shape, settings.percentage)
        spots = (corners + torch.rand(corners.shape, generator=rng, device="cpu").numpy() * side).astype(int)
        inside = (spots < images.shape[1:]).all(1)
        samples, spots = samples[inside], spots[inside]
        at = (samples, *spots.T)
        if settings.median:
            masked[at] = _medians(images, samples, spots, settings)
        else:
            masked[at] = _neighbours(images, samples, spots, settings.roi, rng)
        mask[at] = masked[at] != images[at] if changed_only else 1
        if settings.line:
            _hide_lines(masked, samples, spots, _line(*settings.line), rng)
    return out
