"""Bring 16-bit pixels down to 8 bits, by the depth that their camera seems to have."""

import functools

import cv2
import numpy as np

# The bit depths that cameras store in a 16-bit pixel.
_BIT_DEPTHS = (8, 10, 12, 14, 16)
# A sensor may have one hot row or column, and one more hot pixel among every so many.
_PIXELS_PER_HOT_PIXEL = 10_000
# A picture that would keep no more than this many bits of contrast loses its offset first.
_TOO_FEW_BITS = 4


def _depth(pixels: np.ndarray) -> int:
    """Return the fewest bits that hold all pixels, of shape (height, width, channels), but a few isolated ones."""
    brightness = np.ascontiguousarray(functools.reduce(np.maximum, np.moveaxis(pixels, 2, 0)), np.uint16)
    # A median filter removes a hot pixel, and keeps the middle of even a small object.
    brightest_object = int(cv2.medianBlur(brightness, 3).max())
    most_hot_pixels = max(brightness.shape) + brightness.size // _PIXELS_PER_HOT_PIXEL
    return next(
        depth
        for depth in _BIT_DEPTHS
        if brightest_object < 2**depth and np.count_nonzero(brightness > 2**depth - 1) <= most_hot_pixels
    )


def to_eight_bits(pixels: np.ndarray, *, white_is_zero: bool = False) -> np.ndarray:
    """Convert uint16 pixels of shape (height, width, channels) to uint8, in which 0 is black. Hot pixels clip."""
    depth = _depth(pixels)
    if white_is_zero and (depth_if_inverted := _depth(~pixels)) < depth:
        # The picture was inverted within all 16 bits, and not within its camera's.
        pixels, depth, white_is_zero = ~pixels, depth_if_inverted, False
    # A thermal camera, for one, uses a narrow band far above 0.
    offset = cv2.medianBlur(np.ascontiguousarray(pixels, np.uint16), 3).min()
    if offset and (narrower := _depth(shifted := np.maximum(pixels, offset) - offset)) <= depth - 8 + _TOO_FEW_BITS:
        pixels, depth = shifted, narrower
    scaled = np.minimum(pixels >> (depth - 8), 255).astype(np.uint8)
    return ~scaled if white_is_zero else scaled
