"""The tables and maps of the abundances, and the tutorial's optional last steps."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.decomposition import NMF

from .._shared.run import Run
from .._shared.text import file_names
from . import plots, results
from .data import EXPECTED_CELLS
from .locations import BARCODE, Slide

# The characters of a slide's name that go into a file's name. Each can take four of its 255 bytes.
_MAX_SLIDE_NAME = 55
# Regions and groups are learnt from this many locations at most, and then applied to all.
_LOCATIONS_TO_FIT = 20_000

# What the tables and plots call each summary of the posterior.
SUMMARY_NAMES = {"q05": "5% quantile", "means": "mean"}


class _Map(NamedTuple):
    slide: str
    suffix: str
    rows: np.ndarray
    drawing: plots.SlideMap


def shares(table: pd.DataFrame) -> pd.DataFrame:
    """Divide each row by its sum."""
    return table.div(table.sum(axis=1).clip(lower=np.finfo("float32").tiny), axis=0)


class Report:
    """Writes values that belong to the locations, as tables and as a map for each slide.

    Args:
        run: The run.
        spatial: The locations.
        sample: The column of its ``obs`` with each location's slide.
        slides: The slides, by name.
        summary: The summary of the posterior that the abundances are, as a key of ``SUMMARY_NAMES``.

    Attributes:
        summary: What the tables and maps call that summary.
        pictures: For each slide, the file of each map that has been drawn, by the map's name.
    """

    def __init__(self, run: Run, spatial: AnnData, sample: str, slides: dict[str, Slide], summary: str) -> None:
        self._run, self._spatial, self.summary = run, spatial, SUMMARY_NAMES[summary]
        xy = np.asarray(spatial.obsm["spatial"])[:, :2]
        labels = {"location": spatial.obs_names, "slide": spatial.obs[sample], "barcode": spatial.obs[BARCODE]}
        self._labels = pd.DataFrame(labels | {"x": xy[:, 0], "y": xy[:, 1]}, spatial.obs_names)
        self._maps = []
        self.pictures: dict[str, dict[str, Path]] = {name: {} for name in slides}
        for number, (name, slide) in enumerate(slides.items(), 1):
            # The number keeps the files of two slides apart, even if their shortened names are the same.
            short_name = re.sub(r"(?:[^\w-]|_)+", "_", name)[:_MAX_SLIDE_NAME]
            suffix = f"_{number}_{short_name}" if len(slides) > 1 else ""
            rows = np.flatnonzero(spatial.obs[sample] == name)
            if np.isfinite(xy[rows]).all():
                drawing = plots.SlideMap(name, xy[rows], slide.library, slide.microns_per_unit)
                self._maps.append(_Map(name, suffix, rows, drawing))

    def _each_map(self, name: str, draw: Callable[[plots.SlideMap, np.ndarray], None]) -> None:
        for slide, suffix, rows, drawing in self._maps:
            with self._run.figures(name + suffix):
                draw(drawing, rows)
            self.pictures[slide][name] = self._run.out / f"{name}{suffix}.png"

    def table(self, name: str, values: pd.DataFrame) -> None:
        """Write a row for each location, with its slide and coordinates."""
        self._write(name, self._labels, values)

    def _write(self, name: str, labels: pd.DataFrame, values: pd.DataFrame) -> None:
        results.write_table(self._run, f"{name}.csv", labels.assign(summary=self.summary), values)

    def panels(self, name: str, values: pd.DataFrame, units: Sequence[str]) -> None:
        """Draw a map of each column, with its entry of ``units`` at the colour bar."""
        self._each_map(name, lambda drawing, rows: drawing.panels(values.iloc[rows], units))

    def cell_panels(self, name: str, cells: pd.DataFrame) -> None:
        """Draw a map of each column of cells, under the slide's fitted total and its prior."""
        units, prior = [f"Cells ({self.summary})"] * cells.shape[1], self._spatial.obs[EXPECTED_CELLS]

        def draw(drawing: plots.SlideMap, rows: np.ndarray) -> None:
            values = cells.iloc[rows]
            total = values.sum(axis=1).mean()
            drawing.panels(values, units, f"Cells a location: {total:.3g} shown, prior {prior.iloc[rows].mean():.3g}")

        self._each_map(name, draw)

    def dominant_types(self, abundance: pd.DataFrame) -> None:
        """Draw the most abundant cell type of each location. A type has one colour on all slides."""
        values, names = abundance.to_numpy(), abundance.columns.tolist()
        order = np.argsort(-np.bincount(values.argmax(1), minlength=len(names)), kind="stable").tolist()
        title = f"the most abundant cell type ({self.summary})"
        self._each_map("dominant_type", lambda drawing, rows: drawing.largest(title, values[rows], names, order))

    def _by_cell_type(self, name: str, table: pd.DataFrame, title: str) -> None:
        """Write a table with a row for each cell type, and its heat map."""
        self._write(name, table.index.to_frame(name="cell_type"), table)
        with self._run.figures(name):
            plots.heat_map(table, f"{title}\n({self.summary})")

    def _sample_of(self, abundance: pd.DataFrame) -> np.ndarray:
        return abundance.sample(min(len(abundance), _LOCATIONS_TO_FIT), random_state=self._run.seed).to_numpy()

    def regions(self, abundance: pd.DataFrame, count: int) -> None:
        """Cluster the locations by their abundances, and number the regions from the largest down."""
        # Without this scale, slides with smaller locations than the others' would be one region as a whole.
        expected = self._spatial.obs[EXPECTED_CELLS].groupby(self._labels["slide"], observed=True).transform("mean")
        scaled = abundance.div(expected.to_numpy("float32"), axis=0)
        model = KMeans(count, n_init=4, random_state=self._run.seed).fit(self._sample_of(scaled))
        clusters = model.predict(np.ascontiguousarray(scaled))
        region = np.argsort(np.argsort(-np.bincount(clusters, minlength=count), kind="stable"))[clusters]
        names = [f"Region {number}" for number in range(1, count + 1)]
        self.table("regions", pd.DataFrame({"region": region + 1}))
        composition = shares(abundance.groupby(region).sum().rename(index=names.__getitem__)).T
        self._by_cell_type("region_cell_types", composition, "Share of the region's cells")
        members = sparse.csr_array((np.ones(len(region), "float32"), (np.arange(len(region)), region)))
        title = f"regions ({self.summary})"
        self._each_map("regions", lambda drawing, rows: drawing.largest(title, members[rows], names, range(count)))

    def colocation(self, abundance: pd.DataFrame, count: int) -> None:
        """Factorise the abundances into groups of cell types that occur together, with the tutorial's kind of NMF."""
        model = NMF(count, solver="mu", beta_loss="kullback-leibler", max_iter=1000, random_state=self._run.seed)
        model.fit(self._sample_of(abundance))
        # With this scale, a location's value is its number of cells that belong to the group.
        cells_per_unit = model.components_.sum(1)
        weights = model.transform(np.ascontiguousarray(abundance))
        order = np.argsort(-weights.sum(0) * cells_per_unit, kind="stable")
        names = [f"Group {number}" for number in range(1, count + 1)]
        groups = pd.DataFrame((weights * cells_per_unit)[:, order], columns=names)
        self.table("colocation", groups)
        self.cell_panels("colocation", groups)
        cells = pd.DataFrame((model.components_.T * weights.sum(0))[:, order], abundance.columns, names)
        self._by_cell_type("colocation_cell_types", shares(cells), "Share of the type's cells")

    def expression(self, cell_types: Iterable[str], matrices: Iterator[sparse.csr_matrix]) -> None:
        """Write the counts that each cell type is expected to have given, one matrix at a time."""
        obs, var = self._labels.iloc[:, 1:3], self._spatial.var
        for name, matrix in zip(file_names(cell_types), matrices, strict=True):
            part = AnnData(matrix, obs.copy(), var.copy(), obsm={"spatial": self._spatial.obsm["spatial"]})
            part.uns["summary"] = self.summary
            results.write_h5ad(self._run, f"expression_by_cell_type/{name}.h5ad", part)
