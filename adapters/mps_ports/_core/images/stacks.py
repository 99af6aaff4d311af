"""Read the values of the one image in a TIFF file, with any number of axes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from .completeness import require_complete
from .faults import naming_faults
from .form import TiffForm
from .intensities import calibrated, require_intensities
from .series import main_image


class TiffImage:
    """The image in an open TIFF file, which is known to be whole. Only ``read`` decodes it.

    Attributes:
        shape: Its shape.
        dtype: The type of its stored values.
        axes: tifffile's letters for its axes. S is the colours of a pixel, and Q and I are axes without a name.
        form: How to write a result like it.
        files: The files that hold its planes, which are several for a set of OME files.
        is_first: Whether it is what ``tifffile.imread`` returns.
    """

    def __init__(self, file: tifffile.TiffFile) -> None:
        self._file, self._parts = file, main_image(file)
        require_complete(file, self._parts)
        first, count = self._parts[0], len(self._parts)
        self.shape: tuple[int, ...] = first.shape if count == 1 else (count, *first.shape)
        self.dtype: np.dtype = first.dtype
        self.axes: str = first.axes if count == 1 else "IYX"
        self.form = TiffForm.of(file, first)
        self.files = {Path(page.parent.filehandle.path).resolve() for page in first} if file.is_ome else set()
        self.is_first = count == 1 and first is file.series[0]

    def calibrated(self, voxels: np.ndarray) -> np.ndarray:
        """Turn values on the scale of the stored ones into those that ImageJ would show."""
        return calibrated(voxels, self._file.imagej_metadata or {}) if self.dtype.kind == "u" else voxels

    def read(self) -> np.ndarray:
        """Return the calibrated values, or raise ``ValueError`` if they are not intensities."""
        page = self._parts[0].keyframe
        # tifffile turns a JPEG's YCbCr into RGB.
        if (page.photometric, page.compression) != (PHOTOMETRIC.YCBCR, COMPRESSION.JPEG):
            require_intensities(page)
        parts = [part.asarray() for part in self._parts]
        return self.calibrated(parts[0] if len(parts) == 1 else np.stack(parts))


@contextlib.contextmanager
def open_stack(source: Path | IO[bytes], name: object) -> Iterator[TiffImage]:
    """Open a TIFF file, and yield its image. An error inside the block is taken for a fault of the file.

    Args:
        source: The file's path or its content.
        name: What messages call the file.

    Raises:
        ValueError: If the file is unreadable, cut short, only a part of an image, or holds several images.
    """
    with naming_faults(name), tifffile.TiffFile(source) as file:
        yield TiffImage(file)
