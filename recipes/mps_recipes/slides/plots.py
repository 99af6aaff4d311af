"""Maps of a slide, and heat maps."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import EllipseCollection
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.patches import Patch
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar
from scipy import sparse
from scipy.spatial import KDTree

from .._shared.text import plot_text

_COLUMNS = 4
# The number of characters that fit in a panel's title, and the title's font size in points.
_TITLE_WIDTH, _TITLE_SIZE = 36, 12
# More locations than this would be too small to see, so they are averaged within the pixels of an image.
_MAX_CIRCLES = 20_000
_MAX_PIXELS = 700
_LOCATIONS_FOR_SPACING = 2000
# The strong colours of Matplotlib's twenty come first. Its two greys are kept for all further categories.
_COLOURS = [plt.get_cmap("tab20")(index) for index in (*range(0, 20, 2), *range(1, 20, 2)) if index not in (14, 15)]
_OTHERS_COLOUR = (0.6, 0.6, 0.6, 1.0)


class SlideMap:
    """Draws values at the locations of one slide, over its picture if it has one.

    Args:
        name: The slide's name.
        xy: The coordinates, of shape (locations, 2). As in an image, y runs downwards.
        library: Space Ranger's images and scale factors.
        microns_per_unit: The length of one unit of the coordinates, if it is known. The maps then get a scale bar.
    """

    def __init__(
        self, name: str, xy: np.ndarray, library: dict[str, Any], microns_per_unit: float | None = None
    ) -> None:
        self._name, self._xy, self._picture = name, xy.astype(float), _picture(library)
        self._microns_per_unit = microns_per_unit
        # A spot is drawn as wide as the usual distance to its nearest neighbour, if there is such a distance.
        distances, _ = KDTree(self._xy, balanced_tree=False).query(xy[:: len(xy) // _LOCATIONS_FOR_SPACING + 1], 2)
        self._spacing = np.nan_to_num(np.median(distances[:, 1]), posinf=0) or 1.0
        self._low, self._high = self._xy.min(0) - self._spacing, self._xy.max(0) + self._spacing
        self._averages = None
        if len(xy) > _MAX_CIRCLES:
            # A pixel that is wider than a bin's diagonal holds a bin however the grid is turned, so no stripes appear.
            side = max(1.5 * self._spacing, (self._high - self._low).max() / _MAX_PIXELS)
            column, row = ((self._xy - self._low) // side).astype(int).T
            self._shape = row.max() + 1, column.max() + 1
            self._extent = *(self._low[0] + [0, side * self._shape[1]]), *(self._low[1] + [side * self._shape[0], 0])
            self._pixels, pixel_of, sizes = np.unique(
                row * self._shape[1] + column, return_inverse=True, return_counts=True
            )
            self._averages = sparse.csr_array((1 / sizes[pixel_of], (pixel_of, np.arange(len(xy)))), dtype="float32")

    def _shown(self, values: Any) -> Any:
        """Return a row for each mark, which is a location or a pixel, given a row for each location."""
        return values if self._averages is None else self._averages @ values

    def _draw(self, axis: Axes, shown: np.ndarray, colours: ScalarMappable) -> None:
        if self._picture is not None:
            pixels, width, height = self._picture
            axis.imshow(pixels, extent=(0, width, height, 0))
        if self._averages is None:
            size, place = self._spacing, {"offsets": self._xy, "offset_transform": axis.transData}
            axis.add_collection(
                EllipseCollection(size, size, 0, units="xy", color=colours.to_rgba(shown), lw=0, **place)
            )
        else:
            image = np.zeros((math.prod(self._shape), 4), np.uint8)
            image[self._pixels] = colours.to_rgba(shown, bytes=True)
            axis.imshow(image.reshape(*self._shape, 4), extent=self._extent)
        axis.set(aspect="equal", xlim=(self._low[0], self._high[0]), ylim=(self._high[1], self._low[1]))

    def _add_scale_bar(self, axis: Axes) -> None:
        """Draw a bar of a round length under the map, of at most a quarter of its width."""
        if not self._microns_per_unit:
            return
        longest = (self._high[0] - self._low[0]) * self._microns_per_unit / 4
        decade = 10.0 ** math.floor(math.log10(longest))
        microns = max(step * decade for step in (1, 2, 5) if step == 1 or step * decade <= longest)
        label = f"{microns / 1000:g} mm" if microns >= 1000 else f"{microns:g} µm"
        place = {"bbox_to_anchor": (0, 0), "bbox_transform": axis.transAxes, "borderpad": 0.2, "frameon": False}
        axis.add_artist(AnchoredSizeBar(axis.transData, microns / self._microns_per_unit, label, "upper left", **place))

    def panels(self, values: pd.DataFrame, units: Sequence[str], note: str = "") -> None:
        """Draw a panel for each column. As in the tutorial, each colour scale runs from 0 to the 99.2th percentile.

        Args:
            values: Of shape (locations, panels).
            units: The label of each panel's colour bar.
            note: A line under the slide's name.
        """
        columns = min(_COLUMNS, values.shape[1]) if values.shape[1] != 6 else 3
        rows = math.ceil(values.shape[1] / columns)
        width, height = 4 * columns + 0.9, 3.4 * rows + 0.75
        # Fixed margins spare Matplotlib from drawing all panels again to find them.
        margins = {"left": 0.02, "right": 1 - 1.1 / width, "bottom": 0.1 / height, "top": 1 - 1.05 / height}
        margins["wspace"] = 0.4
        figure, axes = plt.subplots(rows, columns, figsize=(width, height), squeeze=False, gridspec_kw=margins)
        figure.suptitle(plot_text(f"{self._name}\n{note}"), y=1 - 0.1 / height)
        for axis in axes.flat:
            axis.set_axis_off()
        for axis, (name, column), unit in zip(axes.flat, values.items(), units, strict=False):
            shown = self._shown(column.to_numpy())
            colours = ScalarMappable(Normalize(0, np.quantile(shown, 0.992) or shown.max() or 1), "magma")
            self._draw(axis, shown, colours)
            _set_panel_title(axis, name)
            figure.colorbar(colours, axis.inset_axes((1.03, 0.1, 0.04, 0.8)), label=unit)
        self._add_scale_bar(axes[-1, 0])

    def largest(self, title: str, values: Any, names: Sequence[str], order: Sequence[int]) -> None:
        """Colour each location by the column in which it has its largest value.

        Args:
            title: What the colours mean.
            values: A dense or sparse matrix of shape (locations, categories).
            names: The categories.
            order: The categories by importance. The first 18 get a colour each, and the others share grey.
        """
        named = list(order[: len(_COLOURS)])
        palette = [_OTHERS_COLOUR] * len(names)
        for category, colour in zip(named, _COLOURS, strict=False):
            palette[category] = colour
        shown = np.ravel(self._shown(values).argmax(1))
        _, axis = plt.subplots(figsize=(8, 8))
        self._draw(axis, shown, ScalarMappable(Normalize(-0.5, len(names) - 0.5), ListedColormap(palette)))
        axis.set_axis_off()
        self._add_scale_bar(axis)
        axis.set_title(plot_text(f"{self._name}: {title}"))
        present = set(np.unique(shown))
        entries = [Patch(color=palette[index], label=plot_text(names[index])) for index in named if index in present]
        if others := present - set(named):
            entries.append(Patch(color=_OTHERS_COLOUR, label=f"{len(others)} more"))
        axis.legend(handles=entries, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


def _set_panel_title(axis: Axes, name: str) -> None:
    """Wrap a long name, such as the Cell Ontology has. One that would need over two lines gets smaller letters."""
    shrink = max(1, math.sqrt(len(name) / (1.5 * _TITLE_WIDTH)))
    lines = (textwrap.fill(line, int(_TITLE_WIDTH * shrink)) for line in name.splitlines())
    axis.set_title(plot_text("\n".join(lines)), y=1, fontsize=_TITLE_SIZE / shrink)


def _picture(library: dict[str, Any]) -> tuple[np.ndarray, float, float] | None:
    """Return Space Ranger's picture of the slide, with its width and height in the units of the coordinates."""
    for size in ("lowres", "hires"):
        scale = library.get("scalefactors", {}).get(f"tissue_{size}_scalef")
        if scale and size in library.get("images", {}):
            pixels = np.asarray(library["images"][size])
            step = max(1, max(pixels.shape) // _MAX_PIXELS)
            return pixels[::step, ::step], pixels.shape[1] / scale, pixels.shape[0] / scale
    return None


def heat_map(table: pd.DataFrame, title: str) -> None:
    """Draw a table of shares, with its rows and columns named."""
    figure, axis = plt.subplots(figsize=(3 + 0.35 * table.shape[1], 1.5 + 0.25 * len(table)))
    figure.colorbar(axis.imshow(table.to_numpy(), cmap="RdPu", vmin=0, aspect="auto"), label=title)
    axis.set_yticks(range(len(table)), map(plot_text, table.index))
    axis.set_xticks(range(table.shape[1]), map(plot_text, table.columns), rotation=90)
