"""Turn the integers in an ImageJ file into the values that ImageJ shows. It stores signed 16 bits with an offset."""

from typing import Any

import numpy as np

# ImageJ's numbers for a straight line and for the polynomials of degree 2 to 4, whose degree is one more.
_POLYNOMIALS = range(4)


def calibrated(voxels: np.ndarray, metadata: dict[str, Any]) -> np.ndarray:
    """Apply the calibration in ImageJ's ``metadata``, if it has one. A result, being of floats, cannot carry it.

    Raises:
        ValueError: If the calibration is not a polynomial.
    """
    if "cf" not in metadata or voxels.dtype.kind != "u":
        return voxels
    if metadata["cf"] not in _POLYNOMIALS:
        raise ValueError("its values are calibrated by a curve that is no polynomial. In ImageJ, convert it to 32 bits")
    values = np.zeros(voxels.shape, np.float32)
    for power in reversed(range(metadata["cf"] + 2)):
        values *= voxels
        values += metadata.get(f"c{power}", 0)
    return values
