"""Read images as RGB pixels, and turn those into the network's input."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import tifffile
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from .depth import to_eight_bits

pillow_heif.register_heif_opener()

FilePath = str | os.PathLike[str]
ImageSource = FilePath | Image.Image | np.ndarray | Tensor
# Bicubic resizing takes floats from 0 to 1 this far out of that range, at a sharp edge.
_OVERSHOOT = 0.25
# In other formats the further frames are not pictures of their own, but previews, layers or depth maps.
_FORMATS_WITH_PAGES = ("AVIF", "GIF", "HEIF", "PNG", "TIFF", "WEBP")
# The grey with which upstream fills the part of the input that the image does not cover.
_PADDING = 114


def _check_size(width: int, height: int) -> None:
    if min(width, height) == 0:
        raise ValueError("it has no pixels")
    if Image.MAX_IMAGE_PIXELS and width * height > Image.MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError


def _from_array(pixels: np.ndarray, *, white_is_zero: bool = False) -> np.ndarray:
    """Convert grey or colour pixels, with or without alpha, to RGB of 8 bits. ``white_is_zero`` is for 16 bits."""
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or not 1 <= pixels.shape[2] <= 4:
        raise ValueError(f"its shape must be (height, width) or (height, width, 1 to 4 channels), not {pixels.shape}")
    if pixels.dtype.kind != "u" or pixels.itemsize > 2:
        raise ValueError(f"its pixels are {pixels.dtype}, whose range is unknown: convert them to uint8 or uint16")
    _check_size(*pixels.shape[:2])
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]]
    if pixels.itemsize == 2:
        pixels = to_eight_bits(pixels, white_is_zero=white_is_zero)
    return np.ascontiguousarray(pixels)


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


def _from_pillow(image: Image.Image) -> np.ndarray:
    """Turn a PIL image upright by its EXIF tag, and convert it to RGB."""
    _check_size(*image.size)
    tags = dict(image.getexif()) if image.format == "TIFF" else {}
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow's conversion would clip these at 255. It opens some 16-bit files as 32-bit integers.
        pixels = np.asarray(image)
        # ImageJ stores signed 16 bits as unsigned ones, with this offset in its description.
        if pixels.dtype.kind == "u" and "\nc0=-32768" in str(tags.get(ExifTags.Base.ImageDescription)):
            pixels = (pixels - np.int32(2**15)).astype(np.int16)
        sixteen_bits = pixels.dtype.kind == "i" and pixels.min() >= 0 and pixels.max() < 2**16
        # Pillow inverts such a file only up to 8 bits.
        white_is_zero = tags.get(ExifTags.Base.PhotometricInterpretation) == tifffile.PHOTOMETRIC.MINISWHITE
        return _from_array(pixels.astype(np.uint16) if sixteen_bits else pixels, white_is_zero=white_is_zero)
    if image.mode == "P":
        # Pillow warns if a palette with transparency goes straight to RGB.
        image = image.convert("RGBA")
    return np.asarray(image.convert("RGB"))


def _has_deep_colour(image: Image.Image) -> bool:
    """Return whether a newly opened page has 16 bits for each colour, of which Pillow would keep the upper 8."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        return bool(np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 8)) == 16)
    return image.format == "PNG" and ";16" in str(getattr(image, "tile", ""))


def _from_file(image: Image.Image, path: FilePath) -> np.ndarray:
    """Convert the current page of an open file to RGB."""
    has_deep_colour = _has_deep_colour(image)
    # Pillow decodes every page, because it names the faults of a damaged file.
    rgb = _from_pillow(image)
    if not has_deep_colour:
        return rgb
    # OpenCV scrambles a TIFF file that stores each colour as a plane, and tifffile alone lacks the common LZW codec.
    if image.getexif().get(ExifTags.Base.PlanarConfiguration) == tifffile.PLANARCONFIG.SEPARATE:
        return _from_array(np.moveaxis(tifffile.imread(path, key=image.tell()), 0, -1))
    readable, pages = cv2.imreadmulti(os.fspath(path), image.tell(), 1, flags=cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
    if not readable:
        raise ValueError("OpenCV cannot decode its 16-bit colours")
    return _from_array(pages[0][..., ::-1])


@contextlib.contextmanager
def _naming_faults(name: FilePath) -> Iterator[None]:
    """Turn the many errors of decoding into one that names the image and the cause."""
    try:
        yield
    except Image.DecompressionBombError:
        raise ValueError(
            f"Cannot read {name}: it is too large, with over {Image.MAX_IMAGE_PIXELS:,} pixels. "
            "Shrink it, cut it into tiles, or raise PIL.Image.MAX_IMAGE_PIXELS."
        ) from None
    except FileNotFoundError:
        raise FileNotFoundError(f"Cannot read {name}: there is no such file.") from None
    except Image.UnidentifiedImageError:
        raise ValueError(f"Cannot read {name}: it is not an image in a format that Pillow knows.") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise ValueError(f"Cannot read {name}: {getattr(error, 'strerror', None) or str(error).strip()}.") from error


def _open(path: FilePath) -> Image.Image:
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return Image.open(path)


def _is_thumbnail(image: Image.Image, page: int) -> bool:
    """Go to a page of a TIFF file, and return whether it is marked as a reduced copy of another."""
    image.seek(page)
    return bool(image.getexif().get(ExifTags.Base.NewSubfileType, 0) & tifffile.FILETYPE.REDUCEDIMAGE)


def _pages(image: Image.Image) -> list[int]:
    """Return the places of an open file's pages or frames, without its thumbnails unless it has nothing else."""
    try:
        # Pillow only warns if a TIFF file ends within its list of pages.
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Corrupt EXIF|Truncated File")
            pages = list(range(getattr(image, "n_frames", 1) if image.format in _FORMATS_WITH_PAGES else 1))
            return [page for page in pages if image.format != "TIFF" or not _is_thumbnail(image, page)] or pages
    except (TypeError, UserWarning) as error:
        raise ValueError("its list of pages is damaged or cut short") from error


def read_rgb(source: ImageSource) -> np.ndarray:
    """Read an image, or the first page of a file, as upright RGB pixels. Alpha is ignored, as in upstream's training.

    16-bit pixels are taken to have the fewest of 8, 10, 12, 14 and 16 bits that hold all but a few hot pixels.

    Args:
        source: A path, a PIL image, an array of uint8 or uint16 with the channels last, or a tensor with the channels
            first, of those types or of floats from 0 to 1.

    Returns:
        An array of uint8 and shape ``(height, width, 3)``.

    Raises:
        FileNotFoundError: If the path does not exist.
        TypeError: If ``source`` is of another type.
        ValueError: If the image is damaged, empty or too large, or its pixels are of another shape or dtype.
    """
    if isinstance(source, str | os.PathLike):
        with _naming_faults(source), _open(source) as image:
            if image.format == "TIFF" and _is_thumbnail(image, 0):
                image.seek(_pages(image)[0])
            return _from_file(image, source)
    with _naming_faults("the image"):
        if isinstance(source, np.ndarray):
            return _from_array(source)
        if isinstance(source, Tensor):
            return _from_tensor(source)
        if isinstance(source, Image.Image):
            return _from_pillow(source)
    raise TypeError(f"An image must be a path, a PIL image, a NumPy array or a tensor, not {type(source).__name__}.")


def count_pages(path: FilePath) -> int:
    """Return the number of pages or animation frames in an image file. It raises what ``read_rgb`` raises."""
    with _naming_faults(path), _open(path) as image:
        return len(_pages(image))


def read_pages(path: FilePath) -> Iterator[tuple[int | None, np.ndarray]]:
    """Yield each page's number, from 0, and its pixels as ``read_rgb`` gives them. An only page has the number None."""
    with _naming_faults(path), _open(path) as image:
        pages = _pages(image)
        for number, page in enumerate(pages):
            if len(pages) > 1 or image.format == "TIFF":
                image.seek(page)
            yield number if len(pages) > 1 else None, _from_file(image, path)


def is_named_like_image(path: Path) -> bool:
    """Return whether the path's extension is that of a format which Pillow can decode."""
    file_format = Image.registered_extensions().get(path.suffix.lower())
    # Pillow recognises HDF5 and MPEG files, but cannot decode them.
    return file_format in Image.OPEN and file_format not in ("HDF5", "MPEG")


def letterbox(rgb: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, tuple[float, float]]:
    """Scale an image to fit the network's input, and pad it on the right and at the bottom, as upstream does.

    Args:
        rgb: An array of uint8 and shape ``(height, width, 3)``.
        size: The height and width of the network's input.

    Returns:
        The BGR input, of uint8 and shape ``(3, *size)``, and the factors by which x and y were scaled. The two differ
        only for an image so thin that one side would shrink to nothing. That side keeps one pixel.
    """
    height, width = rgb.shape[:2]
    ratio = min(size[0] / height, size[1] / width)
    rows, columns = max(int(height * ratio), 1), max(int(width * ratio), 1)
    resized_bgr = cv2.resize(rgb, (columns, rows), interpolation=cv2.INTER_LINEAR)[..., ::-1]
    canvas = np.full((3, *size), _PADDING, np.uint8)
    canvas[:, :rows, :columns] = resized_bgr.transpose(2, 0, 1)
    return canvas, (max(ratio, 1 / width), max(ratio, 1 / height))
