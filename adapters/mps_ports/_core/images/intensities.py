"""Turn the numbers in a TIFF file into intensities. ImageJ, for one, stores signed 16 bits with an offset."""

from typing import Any

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC

# ImageJ's numbers for a straight line and for the polynomials of degree 2 to 4, whose degree is one more.
_POLYNOMIALS = range(4)


def require_intensities(page: tifffile.TiffPage) -> None:
    """Raise ``ValueError`` if a page's numbers stand for colours in a way that a result of floats could not keep."""
    if page.photometric == PHOTOMETRIC.PALETTE and not page.parent.is_imagej:
        # A table whose colours only grow brighter, or only darker, is a way to show intensities. ImageJ's all are.
        steps = np.diff(page.colormap.astype(int))
        if steps.min() < 0 < steps.max():
            raise ValueError("its values are places in a palette of colours. Save it as RGB or as grey")
    elif page.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE):
        raise ValueError(f"its colours are stored as {PHOTOMETRIC(page.photometric).name}. Save it as RGB or as grey")


def calibrated(voxels: np.ndarray, metadata: dict[str, Any]) -> np.ndarray:
    """Apply the calibration in ImageJ's ``metadata``, if it has one. A result, being of floats, cannot carry it.

    Raises:
        ValueError: If the calibration is not a polynomial.
    """
    if "cf" not in metadata:
        return voxels
    if metadata["cf"] not in _POLYNOMIALS:
        raise ValueError("its values are calibrated by a curve that is no polynomial. In ImageJ, convert it to 32 bits")
    values = np.zeros(voxels.shape, np.float32)
    for power in reversed(range(metadata["cf"] + 2)):
        values *= voxels
        values += metadata.get(f"c{power}", 0)
    return values
