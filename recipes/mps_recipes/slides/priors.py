"""Choose the number of cells that the model expects at each location."""

import math

import numpy as np
import pandas as pd
from anndata import AnnData

from mps_ports.scvi import checked_cells, row_totals

from .locations import Slide, check_column

# The tutorial's number of cells, in a Visium spot, which is a circle of 55 µm.
TUTORIAL_CELLS = 30.0
_CELLS_PER_SQUARE_MICRON = TUTORIAL_CELLS / (math.pi * (55 / 2) ** 2)
# The usual range of counts per expected cell. Outside it, the tutorial's prior is unlikely to suit a slide.
_USUAL_COUNTS_PER_CELL = (20, 5000)


def _require_usual_depth(name: str, slide: Slide, median_counts: float) -> None:
    """Refuse a slide of an unknown platform whose counts rule out the tutorial's prior."""
    fewest, most = _USUAL_COUNTS_PER_CELL
    if not (slide.has_cells or slide.bin_size or slide.is_visium or fewest <= median_counts / TUTORIAL_CELLS <= most):
        raise ValueError(
            f"The median location of {name} has {median_counts:,.0f} counts, which does not look like the default of "
            f"{TUTORIAL_CELLS:g} cells. Set --cells-per-location: about 1 for single cells, and 3 for bins of 16 µm."
        )


def _by_platform(name: str, slide: Slide) -> float:
    """Return the default for one slide, and say where it comes from."""
    if slide.has_cells:
        cells, reason = 1.0, "its locations are cells"
    elif slide.bin_size:
        cells = float(f"{_CELLS_PER_SQUARE_MICRON * slide.bin_size**2:.2g}")
        reason = f"its bins are {slide.bin_size:g} µm wide"
    else:
        cells, reason = TUTORIAL_CELLS, "the tutorial does so for Visium"
    print(f"{name}: the model expects {cells:g} {'cell' if cells == 1 else 'cells'} a location, because {reason}.")
    return cells


def expected_cells(
    adata: AnnData,
    names: pd.Series,
    slides: dict[str, Slide],
    given: float | None,
    nuclei_key: str | None,
    is_resumed: bool,
) -> np.ndarray:
    """Return the prior of each location, of shape (locations,).

    Args:
        adata: One input, with all its genes.
        names: Each location's slide.
        slides: What is known of those.
        given: The value of ``--cells-per-location``.
        nuclei_key: The column of ``obs`` with each location's nuclei.
        is_resumed: Whether the mapping has begun. Its checkpoint then checks the prior.

    Raises:
        ValueError: If no prior is given, and a slide's depth rules out the default.
    """
    if nuclei_key is not None:
        column = check_column(adata, nuclei_key, "--nuclei-key").to_numpy()
        cells = checked_cells(column, adata.obs_names, f"--nuclei-key: {nuclei_key!r}").ravel()
        print(f"The model expects as many cells as {nuclei_key} has nuclei, {cells.mean():.3g} on average.")
        return cells
    if given is not None:
        return np.full(adata.n_obs, given, float)
    if not is_resumed:
        medians = pd.Series(row_totals(adata.X), names.index).groupby(names.to_numpy()).median()
        for name, slide in slides.items():
            _require_usual_depth(name, slide, medians[name])
    defaults = {name: _by_platform(name, slide) for name, slide in slides.items()}
    return names.map(defaults).to_numpy(float)
