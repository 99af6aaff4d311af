"""Read images as RGB pixels, and turn those into the network's input."""

import os

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..._core.images.faults import naming_faults
from ..._core.images.pictures import Page, check_size, from_pillow, open_pages
from .depth import to_eight_bits

FilePath = str | os.PathLike[str]
ImageSource = FilePath | Image.Image | np.ndarray | Tensor
# Bicubic resizing takes floats from 0 to 1 this far out of that range, at a sharp edge.
_OVERSHOOT = 0.25
# The grey with which upstream fills the part of the input that the image does not cover.
_PADDING = 114


def _contiguous(rgb: np.ndarray) -> np.ndarray:
    """Return RGB pixels row by row. OpenCV turns and mirrors a photo several times faster than NumPy copies it."""
    if rgb.flags.c_contiguous:
        return rgb
    row_step, column_step, _ = rgb.strides
    stored = rgb[:: -1 if row_step < 0 else 1, :: -1 if column_step < 0 else 1]
    is_turned = stored.swapaxes(0, 1).flags.c_contiguous
    stored = cv2.transpose(stored.swapaxes(0, 1)) if is_turned else np.ascontiguousarray(stored)
    if min(row_step, column_step) >= 0:
        return stored
    return cv2.flip(stored, 1 if row_step >= 0 else 0 if column_step >= 0 else -1)


def _from_array(pixels: np.ndarray, white_is_zero: bool = False) -> np.ndarray:
    """Convert grey or colour pixels, with or without alpha, to RGB of 8 bits. ``white_is_zero`` is for 16 bits."""
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or not 1 <= pixels.shape[2] <= 4:
        raise ValueError(f"its shape must be (height, width) or (height, width, 1 to 4 channels), not {pixels.shape}")
    if pixels.dtype.kind != "u" or pixels.itemsize > 2:
        raise ValueError(f"its pixels are {pixels.dtype}, whose range is unknown: convert them to uint8 or uint16")
    check_size(*pixels.shape[:2])
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]]
    if pixels.itemsize == 2:
        pixels = to_eight_bits(pixels, white_is_zero=white_is_zero)
    return _contiguous(pixels)


def _from_tensor(pixels: Tensor) -> np.ndarray:
    """Convert a tensor in torchvision's layout, which has the channels first and floats from 0 to 1, to RGB."""
    if pixels.dim() != 2 and not (pixels.dim() == 3 and 1 <= len(pixels) <= 4):
        shape = tuple(pixels.shape)
        raise ValueError(f"a tensor's shape must be (height, width) or (1 to 4 channels, height, width), not {shape}")
    pixels = pixels.detach().cpu()
    if pixels.is_floating_point():
        if not ((pixels >= -_OVERSHOOT) & (pixels <= 1 + _OVERSHOOT)).all():
            raise ValueError("a tensor of floats must be from 0 to 1: scale it, and do not normalise it")
        pixels = (255 * pixels.float().clamp(0, 1)).round().to(torch.uint8)
    return _from_array((pixels.permute(1, 2, 0) if pixels.dim() == 3 else pixels).numpy())


def read_page(page: Page) -> np.ndarray:
    """Return the pixels of an open file's page, as ``read_rgb`` gives them."""
    return _from_array(*page.read())


def require_one_page(pages: list[Page]) -> None:
    """Raise an error for ``open_pages`` to name, if the file has several pages."""
    if len(pages) > 1:
        raise ValueError(f"it has {len(pages)} pages, and not one. Detector.stream and yolox-demo take them all")


def read_rgb(source: ImageSource) -> np.ndarray:
    """Read an image as upright RGB pixels. Alpha is ignored, as in upstream's training.

    16-bit pixels are taken to have the fewest of 8, 10, 12, 14 and 16 bits that hold all but a few hot pixels.

    Args:
        source: A path, a PIL image, an array of uint8 or uint16 with the channels last, or a tensor with the channels
            first, of those types or of floats from 0 to 1.

    Returns:
        An array of uint8 and shape ``(height, width, 3)``.

    Raises:
        FileNotFoundError: If the path does not exist.
        TypeError: If ``source`` is of another type.
        ValueError: If the image is damaged, empty or too large, has several pages, or its pixels are of another shape
            or dtype.
    """
    if isinstance(source, str | os.PathLike):
        with open_pages(source) as pages:
            require_one_page(pages)
            return read_page(pages[0])
    with naming_faults("the image"):
        if isinstance(source, np.ndarray):
            return _from_array(source)
        if isinstance(source, Tensor):
            return _from_tensor(source)
        if isinstance(source, Image.Image):
            return _from_array(*from_pillow(source))
    raise TypeError(f"An image must be a path, a PIL image, a NumPy array or a tensor, not {type(source).__name__}.")


def scaled_to_fit(rgb: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Scale an image to fit a height and width, as upstream does. A side that would vanish keeps one pixel."""
    height, width = rgb.shape[:2]
    ratio = min(size[0] / height, size[1] / width)
    return cv2.resize(rgb, (max(int(width * ratio), 1), max(int(height * ratio), 1)), interpolation=cv2.INTER_LINEAR)


def letterbox(
    rgb: np.ndarray, size: tuple[int, int], full_size: tuple[int, int] | None = None
) -> tuple[np.ndarray, tuple[float, float]]:
    """Scale an image to fit the network's input, and pad it on the right and at the bottom, as upstream does.

    Args:
        rgb: An array of uint8 and shape ``(height, width, 3)``.
        size: The height and width of the network's input.
        full_size: The image's own height and width, if ``rgb`` comes from ``scaled_to_fit``.

    Returns:
        The BGR input, of uint8 and shape ``(3, *size)``, and the factors by which x and y were scaled. The two differ
        only for an image so thin that one side would shrink to nothing. That side keeps one pixel.
    """
    height, width = full_size or rgb.shape[:2]
    ratio = min(size[0] / height, size[1] / width)
    canvas = np.full((3, *size), _PADDING, np.uint8)
    for plane, values in zip(canvas[::-1], cv2.split(rgb if full_size else scaled_to_fit(rgb, size)), strict=True):
        plane[: values.shape[0], : values.shape[1]] = values
    return canvas, (max(ratio, 1 / width), max(ratio, 1 / height))
