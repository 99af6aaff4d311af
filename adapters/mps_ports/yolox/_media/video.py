"""Read and write video as RGB frames."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np

from ..._core.fallback import PortWarning

_SUFFIXES = (".3gp", ".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv")
# A whole video may end before its declared length by the shorter of these.
_SPARE_SECONDS, _SPARE_SHARE = 1, 0.1


def is_named_like_video(path: Path) -> bool:
    """Return whether the path's extension is that of a common video format."""
    return path.suffix.lower() in _SUFFIXES


def _is_whole_mp4(path: Path) -> bool:
    """Return whether a file is an MP4 or QuickTime file whose parts, each headed by its length, end where it does."""
    end, size = 0, path.stat().st_size
    with path.open("rb") as file:
        while end < size:
            file.seek(end)
            header = file.read(16)
            # A length of 1 stands for a longer one, which follows the part's name.
            length = int.from_bytes(header[8:] if header[:4] == b"\0\0\0\1" else header[:4])
            if length < 8 or not header[4:8].isalnum():
                return False
            end += length
    return end == size


class Video:
    """A video file that is open for reading.

    Args:
        path: A file in any format that OpenCV can decode.

    Attributes:
        frame_rate: Frames per second, or 30 if the file gives no sensible rate.
        length: The number of frames that the file declares. It can be an estimate, and is 0 if unknown.
        fault: Once ``frames`` has ended, a sentence that says that the file is cut short, if it is.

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
        self.fault: str | None = None

    def frames(self) -> Iterator[np.ndarray]:
        """Yield each frame as an RGB array of shape ``(height, width, 3)``, and then close the file."""
        readable, frame, count, seconds = True, self._first_frame, 0, 0.0
        try:
            while readable:
                yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
                count, seconds = count + 1, max(seconds, self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)
                readable, frame = self._capture.read()
        finally:
            self._capture.release()
        # Some formats declare only a duration. Fewer frames fill it if the rate varies, and the sound may last longer.
        missing = self.length - max(count, seconds * self.frame_rate + 1)
        if missing > max(1, min(_SPARE_SECONDS * self.frame_rate, _SPARE_SHARE * self.length)):
            message = f"Only {count} of the {self.length} frames that {self._path} declares could be read."
            # A clip that was trimmed without encoding it anew still declares the frames that it hides.
            if _is_whole_mp4(self._path):
                warnings.warn(f"{message} It may have been trimmed.", PortWarning, stacklevel=2)
            else:
                self.fault = message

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
