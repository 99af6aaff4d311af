"""Read and write video."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np

from .containers import is_cut_short

_SUFFIXES = (".3gp", ".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".webm", ".wmv")
_MPEG_SUFFIXES = (".m2ts", ".mpeg", ".mpg", ".mts", ".ts")
# How often to read on after a frame has failed, to find out whether the video had ended.
_FURTHER_ATTEMPTS = 100


def is_named_like_video(path: Path) -> bool:
    """Return whether the path's extension is that of a common video format."""
    return path.suffix.lower() in _SUFFIXES + _MPEG_SUFFIXES


class Video:
    """A video file that is open for reading.

    Args:
        path: A file in any format that OpenCV can decode.

    Attributes:
        frame_rate: Frames per second, or 30 if the file gives no sensible rate.
        length: The number of frames that the file declares. It can be an estimate, and is 0 if unknown.
        area: The number of pixels in a frame.

    Raises:
        ValueError: If the first frame cannot be read.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._capture = cv2.VideoCapture(str(path.resolve()))
        readable, self._first_frame = self._capture.read()
        if not readable:
            raise ValueError(f"Cannot read {path}: it is neither an image nor a video that OpenCV can decode.")
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.frame_rate = rate if 0 < rate < 1000 else 30.0
        self.length = max(int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)
        self.area = self._first_frame.size // 3

    def bgr_frames(self) -> Iterator[np.ndarray]:
        """Yield each frame as a BGR array of shape ``(height, width, 3)``, and then close the file.

        Raises:
            ValueError: After the last frame that can be read, if the file is cut short or damaged.
        """
        readable, frame, count = True, self._first_frame, 0
        try:
            while readable:
                yield frame
                count += 1
                readable, frame = self._capture.read()
            if count < self.length and any(self._capture.grab() for _ in range(_FURTHER_ATTEMPTS)):
                raise ValueError(f"{self._path} is damaged after the first {count} of its {self.length} frames.")
        finally:
            self._capture.release()
        # A whole video declares more frames than it shows if it was trimmed, its rate varies or its sound lasts longer.
        if count != self.length and is_cut_short(self._path):
            declared = f"of the {self.length} frames that it declares" if count < self.length else "frames"
            raise ValueError(f"{self._path} is cut short. Only {count} {declared} could be read.")

    @contextlib.contextmanager
    def writer(self, path: Path) -> Iterator[Callable[[np.ndarray], object]]:
        """Yield a function that appends an RGB frame to a new MP4 file, which has this video's size and frame rate.

        Raises:
            OSError: If the file cannot be written.
        """
        height, width = self._first_frame.shape[:2]
        writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), self.frame_rate, (width, height))
        if not writer.isOpened():
            raise OSError(f"OpenCV cannot write an MP4 video of {width} × {height} pixels.")
        try:
            yield lambda rgb: writer.write(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))
        finally:
            writer.release()
        # OpenCV ignores failed writes, but an MP4 file that was cut short cannot be opened.
        if not cv2.VideoCapture(str(path)).isOpened():
            raise OSError(f"Could not write {path.name}. The disk may be full.")
