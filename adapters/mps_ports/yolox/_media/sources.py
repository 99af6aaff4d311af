"""Turn what a user gives a ``Detector`` into frames, which any thread can then decode."""

import collections
import contextlib
import functools
import glob
import io
import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeGuard

import cv2
import numpy as np
from PIL import Image
from torch import Tensor

from mps_ops.runtime import iterate_ahead

from ..._core.fallback import PortWarning
from ..._core.folders import first_few, is_system_file, walk
from ..._core.images.pictures import is_named_like_image, open_pages
from .images import FilePath, ImageSource, read_page, read_rgb, require_one_page
from .video import Video, is_named_like_video

# The frames that are being read have at most about this many pixels together: four photos of 12 megapixels, or one
# of 48.
MAX_PIXELS_AHEAD = 50_000_000
# A file of up to this size is taken into memory, and decoded later by a thread.
_MAX_BYTES_AHEAD = 2**26
# A video's decoder runs this far ahead, so that it does not stop while the caller waits for the GPU.
_VIDEO_FRAMES_AHEAD = 16


class Frame(NamedTuple):
    """An image, a page or a video's frame that is yet to be decoded.

    Attributes:
        read: Returns RGB pixels of shape ``(height, width, 3)``. It is called once, in any thread.
        area: The number of those pixels.
        path: The file, if there is one.
        number: The number of the page or the video's frame, if the file has several.
        image: The user's own object, if the result is to refer to it.
        keeps_pixels: Whether the result is to hold the decoded pixels.
        may_skip: Whether the work goes on if the frame cannot be read.
        full_size: The image's own height and width, if ``read`` gives it already scaled by ``scaled_to_fit``.
    """

    read: Callable[[], np.ndarray]
    area: int
    path: Path | None = None
    number: int | None = None
    image: ImageSource | None = None
    keeps_pixels: bool = False
    may_skip: bool = False
    full_size: tuple[int, int] | None = None

    def share(self) -> float:
        """Return the part of the budget for reading that the frame takes."""
        return self.area / MAX_PIXELS_AHEAD


def is_one_image(source: object) -> TypeGuard[ImageSource]:
    """Return whether ``source`` stands for one image or path, and not for a batch or an iterable of them."""
    if isinstance(source, np.ndarray | Tensor):
        return source.ndim != 4
    return isinstance(source, str | os.PathLike | Image.Image | bytes | io.IOBase) or not isinstance(source, Iterable)


def is_live(source: object) -> bool:
    """Return whether ``source`` is or holds an iterator, such as a camera's, whose next image may not exist yet."""
    if isinstance(source, list | tuple):
        return any(map(is_live, source))
    return not (isinstance(source, np.ndarray | Tensor) or is_one_image(source))


def names_many_files(path: FilePath) -> bool:
    """Return whether a path is a folder or a glob. A file that exists is no glob, whatever its name."""
    return Path(path).is_dir() or (not Path(path).exists() and any(sign in os.fspath(path) for sign in "*?["))


def is_video(path: Path) -> bool:
    """Return whether a file is to be read as a video: by its extension or, if that says nothing, as it is no image."""
    if is_named_like_image(path) or not path.is_file():
        return False
    if is_named_like_video(path):
        return True
    try:
        with open_pages(path):
            return False
    except ValueError:
        return True


def _matches(pattern: FilePath) -> list[Path]:
    """Return the sorted files that match a glob, without system files."""
    # Unlike pathlib's, this glob takes absolute patterns, and leaves out hidden files.
    found = sorted(map(Path, glob.iglob(os.fspath(pattern), recursive=True)))  # noqa: PTH207
    if not found:
        raise FileNotFoundError(f"Cannot read {pattern}: there is no such file or folder, and no file matches it.")
    return [file for file in found if not file.is_dir() and not is_system_file(file.name)]


def _files(path: FilePath) -> list[Path]:
    """Return the sorted images and videos that are under a folder or match a glob, and warn about all else."""
    by_reason = collections.defaultdict(list)
    for file, reason in walk(Path(path)) if Path(path).is_dir() else ((file, None) for file in _matches(path)):
        is_wanted = is_named_like_image(file) or is_named_like_video(file)
        by_reason[reason or (None if is_wanted else "not named like an image or a video")].append(file)
    files = by_reason.pop(None, [])
    for reason, skipped in by_reason.items():
        warnings.warn(f"Skipped ({reason}): {first_few(skipped)}", PortWarning, stacklevel=2)
    return files


def _raise(error: Exception) -> np.ndarray:
    raise error


def ending_in_fault(frames: Iterable[Frame], path: Path | None = None) -> Generator[Frame, None, None]:
    """Yield the frames. An error among them becomes a last frame that raises it, so that it comes in its turn."""
    try:
        yield from frames
    except Exception as error:
        yield Frame(functools.partial(_raise, error), 0, path)


def _decoded(rgb: np.ndarray) -> Frame:
    return Frame(lambda: rgb, rgb.size // 3)


def _pages(path: Path, only_one: bool) -> Iterator[Frame]:
    """Yield the pages of an image file. Those of a file with several share its decoder, so they are decoded here."""
    in_memory = path.is_file() and path.stat().st_size <= _MAX_BYTES_AHEAD
    with contextlib.ExitStack() as opened:
        pages = opened.enter_context(open_pages(path, in_memory=in_memory))
        if only_one:
            require_one_page(pages)
        if len(pages) > 1 or not in_memory:
            for number, page in enumerate(pages):
                yield _decoded(read_page(page))._replace(path=path, number=number if len(pages) > 1 else None)
            return
        file, area = opened.pop_all(), pages[0].area

    def read() -> np.ndarray:
        # Popping the page lets go of the decoder's own copy of the pixels.
        with file:
            return read_page(pages.pop())

    yield Frame(read, area, path)


def _video_frames(path: Path) -> Iterator[Frame]:
    """Yield the frames of a video, which a thread decodes ahead."""
    video = Video(path)
    ahead = min(_VIDEO_FRAMES_AHEAD, MAX_PIXELS_AHEAD // 2 // video.area)
    with contextlib.closing(iterate_ahead(video.bgr_frames(), ahead)) as decoded:
        for number, bgr in enumerate(decoded):
            yield Frame(functools.partial(cv2.cvtColor, bgr, cv2.COLOR_BGR2RGB), video.area, path, number)


def _frames_of_file(path: Path, only_one: bool) -> Iterator[Frame]:
    if only_one and is_named_like_video(path) and path.is_file():
        raise ValueError(f"{path} is a video, not an image. Detector.stream gives a result for each of its frames.")
    yield from _video_frames(path) if not only_one and is_video(path) else _pages(path, only_one)


def file_frames(paths: Iterable[Path], *, only_one: bool = False, may_skip: bool = False) -> Iterator[Frame]:
    """Yield the frames of some files. Only a file of one image is cheap to read again, so the others keep their pixels.

    Args:
        paths: The files.
        only_one: Whether to refuse a file of several pages, and a video.
        may_skip: Whether the work goes on after a file that cannot be read.
    """

    def marked(frame: Frame) -> Frame:
        return frame._replace(keeps_pixels=frame.number is not None, may_skip=may_skip)

    for path in paths:
        # Unlike a loop's variable, map lets go of a page before it asks for the next.
        yield from map(marked, ending_in_fault(_frames_of_file(path, only_one), path))


def _in_memory(source: ImageSource, may_change: bool) -> Frame:
    """Convert an image at once, since it may be on ``mps``, and a camera's loop may soon fill the same array again."""
    rgb = read_rgb(source)
    return _decoded(rgb.copy() if may_change and isinstance(source, np.ndarray | Tensor) else rgb)


def frame_of_each(images: Iterable[ImageSource | Frame]) -> Iterator[Frame]:
    """Yield one frame for each image or path. The results refer to images in memory, unless those are an iterator's."""
    is_kept = isinstance(images, Sequence | np.ndarray | Tensor)
    may_change = not isinstance(images, list | tuple | np.ndarray | Tensor)
    for image in images:
        if isinstance(image, Frame):
            yield image
        elif isinstance(image, str | os.PathLike):
            yield from file_frames([Path(image)], only_one=True)
        else:
            yield _in_memory(image, may_change)._replace(image=image if is_kept else None)
        del image


def frame_of_each_file(path: FilePath) -> Iterator[Frame]:
    """Yield one frame for each image file in a folder or a glob."""
    yield from file_frames(_files(path), only_one=True, may_skip=True)


def all_frames(source: ImageSource | Iterable[ImageSource]) -> Iterator[Frame]:
    """Yield every image, page and video frame of anything that ``Detector.stream`` takes."""
    if isinstance(source, str | os.PathLike) and names_many_files(source):
        yield from file_frames(_files(source), may_skip=True)
    elif isinstance(source, str | os.PathLike):
        yield from file_frames([Path(source)])
    elif is_one_image(source):
        yield _in_memory(source, may_change=True)._replace(keeps_pixels=True)
    else:
        for item in source:  # type: ignore[union-attr]
            yield from all_frames(item)
