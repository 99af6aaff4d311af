"""Read the pages of an image file as a viewer shows them: upright, grey or RGB, and with all their bits."""

import contextlib
import functools
import io
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import imagecodecs
import numpy as np
import pillow_heif
import tifffile
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin
from tifffile import PHOTOMETRIC

from .completeness import require_all_pages, require_whole_page
from .faults import naming_faults

pillow_heif.register_heif_opener()

# In other formats the further frames are not pictures of their own, but previews, layers or depth maps.
_FORMATS_WITH_PAGES = ("AVIF", "GIF", "HEIF", "PNG", "WEBP")
_GREYS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_END_OF_JPEG = b"\xff\xd9"
_PRIMARY_COLOURS = [[255, 0, 0], [0, 255, 0], [0, 0, 255]]

# What opens a file anew each time that it is called.
_Opener = Callable[[], IO[bytes]]


class Picture(NamedTuple):
    """An upright picture.

    Attributes:
        pixels: Shape ``(height, width)``, or ``(height, width, channels)`` with grey or RGB and perhaps alpha.
        white_is_zero: Whether the values are yet to be inverted. Above 8 bits, that takes the camera's depth.
    """

    pixels: np.ndarray
    white_is_zero: bool = False


class Page(NamedTuple):
    """A page of an open file: its number of pixels, and the function that decodes it."""

    area: int
    read: Callable[[], Picture]


def check_size(width: int, height: int) -> None:
    """Raise an error for ``naming_faults`` if a picture is empty, or is past Pillow's limit."""
    if min(width, height) == 0:
        raise ValueError("it has no pixels")
    if Image.MAX_IMAGE_PIXELS and width * height > Image.MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Apply the value of TIFF's and EXIF's tag for the orientation, which goes from 1 to 8."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _deep_picture(pixels: np.ndarray, photometric: object, description: object) -> Picture:
    """Return a picture of more than 8 bits, as uint16 if that holds its values."""
    # ImageJ stores signed 16 bits as unsigned ones, with this offset. Its other calibrations do not change the view.
    if pixels.dtype.kind == "u" and "\nc0=-32768" in str(description):
        pixels = (pixels - np.int32(2**15)).astype(np.int16)
    if pixels.dtype.kind in "iu" and pixels.min() >= 0 and pixels.max() < 2**16:
        pixels = pixels.astype(np.uint16, copy=False)
    return Picture(pixels, photometric == PHOTOMETRIC.MINISWHITE)


def from_pillow(image: Image.Image) -> Picture:
    """Return the picture in a PIL image, which is left as it is."""
    check_size(*image.size)
    tags = dict(image.getexif())
    if tags.get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow's conversion would clip these at 255, and it inverts a file only up to 8 bits.
        photometric = tags.get(ExifTags.Base.PhotometricInterpretation)
        return _deep_picture(np.asarray(image), photometric, tags.get(ExifTags.Base.ImageDescription))
    # Pillow warns if a palette with transparency goes straight to RGB.
    mode = "RGBA" if image.mode == "P" else "RGB"
    return Picture(np.asarray(image if image.mode == mode else image.convert(mode)))


def _read_jpeg(image: Image.Image, header_bytes: int, reopen: _Opener) -> Picture:
    """Decode a whole RGB or grey JPEG file in one call, with Pillow's pixels.

    Pillow would decode it in pieces and then copy it twice, holding the GIL, which slows every other thread.
    """
    check_size(*image.size)
    with reopen() as stream:
        content = stream.read()
    # Only Pillow refuses a file that is cut short. It also explains any other fault, and has further colour spaces.
    if image.mode in ("L", "RGB") and content.rfind(_END_OF_JPEG) >= header_bytes:
        with contextlib.suppress(ImportError, RuntimeError, ValueError):
            pixels = imagecodecs.jpeg_decode(content, outcolorspace="RGB")
            return Picture(_upright(pixels, image.getexif().get(ExifTags.Base.Orientation, 1)))
    return from_pillow(image)


def _read_frame(image: Image.Image, reopen: _Opener, number: int | None) -> Picture:
    """Decode a frame of a file that Pillow has opened. None stands for its only one."""
    if number is not None:
        image.seek(number)
    elif image.format == "PNG" and image.mode in ("RGB", "RGBA") and ";16" in str(getattr(image, "tile", "")):
        # Pillow would keep only the upper 8 bits of each colour.
        check_size(*image.size)
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        with reopen() as stream:
            return Picture(_upright(imagecodecs.png_decode(stream.read()), orientation))
    return from_pillow(image)


def _read_tiff_page(file: tifffile.TiffFile, reopen: _Opener, number: int) -> Picture:
    page = file.pages[number]
    check_size(page.imagewidth, page.imagelength)
    require_whole_page(page)
    if page.photometric not in (*_GREYS, PHOTOMETRIC.RGB) or page.bitspersample in (1, 2, 4):
        # Pillow turns fewer than 8 bits, palettes, CMYK, YCbCr and Lab into RGB. Given a path, it would map an
        # uncompressed file into memory, and scramble one that is rotated.
        with reopen() as stream, Image.open(stream) as image:
            return _read_frame(image, reopen, number)
    if page.photometric in _GREYS and page.samplesperpixel > 2:
        raise ValueError(f"its {page.samplesperpixel} channels are not marked as colours. Save it as RGB or as grey")
    pixels = np.moveaxis(page.asarray(), 0, -1) if page.axes[0] == "S" else page.asarray()
    pixels = _upright(pixels, page.tags.valueof("Orientation", 1))
    if pixels.dtype != np.uint8:
        return _deep_picture(pixels, page.photometric, file.pages.first.description)
    return Picture(~pixels if page.photometric == PHOTOMETRIC.MINISWHITE else pixels)


def _colour_order(file: tifffile.TiffFile) -> list[int] | None:
    """Return the channels that are red, green and blue, if the file is a composite in which ImageJ shows just those."""
    metadata = file.imagej_metadata or {}
    if (metadata.get("mode"), metadata.get("channels")) != ("composite", 3) or file.pages.first.samplesperpixel > 1:
        return None
    # Each table ends in its channel's colour. Without tables, ImageJ takes red, green and blue in this order.
    colours = [table[:, -1].tolist() for table in metadata.get("LUTs", [])] or _PRIMARY_COLOURS
    return list(map(colours.index, _PRIMARY_COLOURS)) if sorted(colours, reverse=True) == _PRIMARY_COLOURS else None


def _read_channels(channels: list[Page]) -> Picture:
    return Picture(np.dstack([channel.read().pixels for channel in channels]))


def _tiff_pages(file: tifffile.TiffFile, reopen: _Opener) -> list[Page]:
    require_all_pages(file)
    stored = [page for page in file.pages if not page.is_reduced] or list(file.pages)
    read = functools.partial(_read_tiff_page, file, reopen)
    pages = [Page(page.imagewidth * page.imagelength, functools.partial(read, page.index)) for page in stored]
    if not (order := _colour_order(file)):
        return pages
    # ImageJ saves a colour picture of 16 bits with a page for each colour.
    pictures = [[pages[first + channel] for channel in order] for first in range(0, len(pages), 3)]
    return [Page(channels[0].area, functools.partial(_read_channels, channels)) for channels in pictures]


def _pillow_pages(image: Image.Image, header_bytes: int, reopen: _Opener) -> list[Page]:
    area = image.width * image.height
    if image.format in ("JPEG", "MPO"):
        return [Page(area, functools.partial(_read_jpeg, image, header_bytes, reopen))]
    count = getattr(image, "n_frames", 1) if image.format in _FORMATS_WITH_PAGES else 1
    numbers = range(count) if count > 1 else [None]
    return [Page(area, functools.partial(_read_frame, image, reopen, number)) for number in numbers]


@contextlib.contextmanager
def open_pages(path: str | os.PathLike[str], *, in_memory: bool = False) -> Iterator[list[Page]]:
    """Open an image file, and yield its pages or animation frames, without thumbnails unless it has nothing else.

    An error inside the block is taken for a fault of the file. Opening swaps the process's filters of warnings for a
    moment, so it belongs in the caller's thread. Any one thread may then read the pages and end the block.

    Args:
        path: The file.
        in_memory: Whether to take all its bytes at once, so that it may change or vanish before its pages are read.

    Raises:
        FileNotFoundError: If the file does not exist.
        ValueError: If it is damaged, cut short, too large or no image. The message names it.
    """
    with naming_faults(path), contextlib.ExitStack() as opened:
        content = Path(path).read_bytes() if in_memory else None

        def reopen() -> IO[bytes]:
            return Path(path).open("rb") if content is None else io.BytesIO(content)

        stream = opened.enter_context(reopen())
        is_tiff = stream.read(4) in TiffImagePlugin.PREFIXES
        stream.seek(0)
        if is_tiff:
            yield _tiff_pages(opened.enter_context(tifffile.TiffFile(stream, name=Path(path).name)), reopen)
        else:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = opened.enter_context(Image.open(stream))
            yield _pillow_pages(image, stream.tell(), reopen)


def is_named_like_image(path: Path) -> bool:
    """Return whether the path's extension is that of a format which can be decoded."""
    file_format = Image.registered_extensions().get(path.suffix.lower())
    # Pillow recognises HDF5 and MPEG files, but cannot decode them.
    return file_format in Image.OPEN and file_format not in ("HDF5", "MPEG")
