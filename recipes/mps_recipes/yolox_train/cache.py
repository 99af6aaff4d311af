"""Keep images at the network's size, so that training does not decode each photo five times in an epoch."""

import os
import shutil
import tempfile
import weakref
from multiprocessing import reduction
from typing import Any

import numpy as np

_MAX_BYTES = 2**31
_MAX_SHARE_OF_FREE_SPACE = 0.25


class PixelCache:
    """Arrays of uint8 in a temporary file, which the loader's workers share. What does not fit is not kept.

    The file has no name, so even a run that is killed leaves nothing behind.
    """

    def __init__(self) -> None:
        with tempfile.TemporaryFile() as file:
            self._own(os.dup(file.fileno()))
        self._room = min(_MAX_BYTES, int(_MAX_SHARE_OF_FREE_SPACE * shutil.disk_usage(tempfile.gettempdir()).free))
        self._end = 0
        self._places: dict[int, tuple[int, tuple[int, ...]]] = {}

    def _own(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    def __getstate__(self) -> dict[str, Any]:
        """Hand the open file to a spawned worker, as macOS starts them."""
        return vars(self) | {"_descriptor": reduction.DupFd(self._descriptor)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._own(state["_descriptor"].detach())

    def offer(self, key: int, pixels: np.ndarray) -> None:
        """Keep a contiguous array, if there is room."""
        if self._end + pixels.nbytes > self._room:
            return
        try:
            is_whole = os.pwrite(self._descriptor, pixels.data, self._end) == pixels.nbytes
        except OSError:
            is_whole = False
        if is_whole:
            self._places[key] = self._end, pixels.shape
            self._end += pixels.nbytes
        else:
            self._room = 0

    def __contains__(self, key: int) -> bool:
        return key in self._places

    def __getitem__(self, key: int) -> np.ndarray:
        """Return a copy of an array. Any thread or worker may call this."""
        start, shape = self._places[key]
        pixels = np.empty(shape, np.uint8)
        os.preadv(self._descriptor, [pixels.data], start)
        return pixels
