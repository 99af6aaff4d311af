"""Turn what a user gives a ``Detector`` into frames, one at a time."""

import collections
import contextlib
import glob
import io
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypedDict, TypeGuard

import numpy as np
from PIL import Image
from torch import Tensor

from ..._core.fallback import PortWarning
from ..._core.folders import first_few, is_system_file, walk
from ..._core.images.pictures import is_named_like_image, open_pages
from .images import FilePath, ImageSource, read_pages, read_rgb
from .video import Video, is_named_like_video


class Origin(TypedDict, total=False):
    """The attributes of ``Detections`` that say where an image came from."""

    path: Path
    frame: int | None
    image: ImageSource | None


# RGB pixels of shape (height, width, 3), and where they came from.
Frame = tuple[np.ndarray, Origin]


def is_one_image(source: object) -> TypeGuard[ImageSource]:
    """Return whether ``source`` stands for one image or path, and not for a batch or an iterable of them."""
    if isinstance(source, np.ndarray | Tensor):
        return source.ndim != 4
    return isinstance(source, str | os.PathLike | Image.Image | bytes | io.IOBase) or not isinstance(source, Iterable)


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


@contextlib.contextmanager
def _leaving_out_faults() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        warnings.warn(f"{error} The other files are still read.", PortWarning, stacklevel=3)


def one_frame(source: ImageSource, keep_pixels: bool) -> Frame:
    """Read one image. The origin refers to an image in memory only if asked."""
    if not isinstance(source, str | os.PathLike):
        return read_rgb(source), {"image": source if keep_pixels else None}
    path = Path(source)
    if is_named_like_video(path) and path.is_file():
        raise ValueError(f"{path} is a video, not an image. Detector.stream gives a result for each of its frames.")
    return read_rgb(path), {"path": path}


def frame_of_each_file(path: FilePath) -> Iterator[Frame]:
    """Yield one frame for each image file in a folder or a glob, and warn about those that cannot be read."""
    for file in _files(path):
        with _leaving_out_faults():
            yield one_frame(file, keep_pixels=False)


def _frames_of_file(path: Path) -> Iterator[Frame]:
    """Yield each frame or page. Only a file of one image is cheap to read again, so the others keep their pixels."""
    for number, rgb in enumerate(Video(path).frames()) if is_video(path) else read_pages(path):
        yield rgb, {"path": path, "frame": number, "image": None if number is None else rgb}


def all_frames(source: ImageSource | Iterable[ImageSource]) -> Iterator[Frame]:
    """Yield every image, page and video frame of anything that ``Detector.stream`` takes."""
    if isinstance(source, str | os.PathLike) and names_many_files(source):
        for file in _files(source):
            with _leaving_out_faults():
                yield from _frames_of_file(file)
    elif isinstance(source, str | os.PathLike):
        yield from _frames_of_file(Path(source))
    elif is_one_image(source):
        rgb = read_rgb(source)
        # A camera's loop may fill the same array again before this frame's result is used.
        yield rgb, {"image": rgb.copy() if isinstance(source, np.ndarray | Tensor) else rgb}
    else:
        for item in source:  # type: ignore[union-attr]
            yield from all_frames(item)
