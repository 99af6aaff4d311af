"""Tell each location's slide and coordinates, and join all slides into one table."""

import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData

from mps_ports.scvi import row_totals, unused_name

from .._shared.limits import MAX_BATCHES, require_at_most
from .._shared.text import distinct, require_names
from .subsets import subset

# The columns of obs that the recipe adds, with each location's slide and its name in the user's file.
SLIDE, BARCODE = "_slide", "source_barcode"
# The column with each location's position in its input, until all inputs are joined.
ROW = "_row_in_input"
# Programs that join slides put a slide's name before or after a barcode, so this may be any part of a name.
_BIN_BARCODE = r"s_(\d+)um_(\d+)_(\d+)"
# Only cells have these columns. Xenium writes the first two, and bin2cell the last.
_CELL_COLUMNS = ("nucleus_area", "cell_area", "bin_count")
# What scanpy, Seurat, SpatialExperiment and their users call the column of slides.
_SLIDE_COLUMN = re.compile(r"(sample|library|slide)([_. ]?(id|name))?|orig\.ident|batch", re.IGNORECASE)
# Slides that were joined into one table overlap in at least this share of their spots.
_OVERLAP = 0.1
_MAX_SLIDES_TO_GUESS = 200
# Classic Visium's spots lie 100 µm apart, on a hexagonal grid in which neighbours in a row are two columns apart.
_GRID_MICRONS = {"array_col": 50, "array_row": 50 * 3**0.5}
# The spots are 55 µm wide, but Space Ranger's spot_diameter_fullres is that of a theoretical spot of this width.
_NOMINAL_SPOT_MICRONS = 65
# Where coordinates come from: the file's own, the names of Visium HD's bins, the user's columns, or nowhere.
Origin = Literal["file", "barcodes", "columns", "none"]


@dataclasses.dataclass
class Slide:
    """What is known of a slide beside its counts.

    Attributes:
        library: Its images and scale factors, as in scanpy's ``uns["spatial"][name]``.
        bin_size: The side of its bins in µm, if it is a Visium HD slide.
        has_cells: Whether its locations are single cells.
        microns_per_unit: The length in µm of one unit of its coordinates, or None if its files do not say.
    """

    library: dict[str, Any]
    bin_size: float | None
    has_cells: bool
    microns_per_unit: float | None = None

    @property
    def is_visium(self) -> bool:
        """Whether it has the spots of classic Visium."""
        return "spot_diameter_fullres" in self.library.get("scalefactors", {}) and not (self.bin_size or self.has_cells)


def check_column(adata: AnnData, column: str | None, option: str) -> pd.Series:
    """Return a column of ``obs``, which must have no gaps. An error names the command's ``option``."""
    if column not in adata.obs:
        problem = f"{option} is needed" if column is None else f"{option}: there is no column {column!r}"
        columns = ", ".join(str(name) for name in adata.obs if name not in (SLIDE, ROW))
        raise ValueError(f"{problem}. The columns are: {columns or 'none'}.")
    if missing := adata.obs[column].isna().sum():
        raise ValueError(f"{option}: {column!r} is empty in {missing} rows. Fill those in or drop them.")
    return adata.obs[column]


def check_categories(adata: AnnData, column: str | None, option: str) -> pd.Series:
    """Return a column of batches, or of another technical effect, as categories with names."""
    values = check_column(adata, column, option)
    if pd.api.types.is_float_dtype(values) and (values % 1).any():
        raise ValueError(f"{option}: {column!r} holds fractions, but it must hold categories, such as donors.")
    values = values.astype(str).astype("category")
    require_at_most(f"The number of categories in the column {column!r}", len(values.cat.categories), MAX_BATCHES)
    if len(values.cat.categories) > max(1, adata.n_obs / 2):
        raise ValueError(f"{option}: most cells have a value of their own in {column!r}, so it names no groups.")
    return values


def _libraries(adata: AnnData) -> dict[str, dict[str, Any]]:
    """Return the slides in ``uns["spatial"]``, where CELLxGENE also keeps a flag."""
    found = adata.uns.get("spatial")
    return {name: item for name, item in found.items() if isinstance(item, dict)} if isinstance(found, dict) else {}


def _axes(names: Iterable[object]) -> list[tuple[object, object]]:
    """Return each pair of names for an x and a y, such as ``cx`` and ``cy``, or ``imagecol`` and ``imagerow``."""
    by_text = {str(name).lower(): name for name in names}
    return [
        (name, by_text[other])
        for text, name in by_text.items()
        for x, y in (("x", "y"), ("column", "row"), ("col", "row"))
        for match in re.finditer(x, text)
        if (other := text[: match.start()] + y + text[match.end() :]) in by_text
    ]


def _from_table(table: pd.DataFrame, source: Path) -> np.ndarray:
    """Return the x and y in a table of ``obsm``, by name, and any z. Columns whose names tell nothing go by order."""
    pairs = _axes(table)
    # Seurat and Space Ranger give the place in the grid beside that in the image.
    pairs = [pair for pair in pairs if str(pair[0]).lower() not in ("col", "array_col")] or pairs
    numbers = table.select_dtypes("number")
    if len(pairs) == 1:
        return table[[*pairs[0], *(name for name in numbers if name in ("z", "Z"))]].to_numpy()
    if not pairs and numbers.shape[1] <= 3:
        return numbers.to_numpy()
    raise ValueError(
        f"--spatial: it is unclear which columns of obsm['spatial'] in {source} are x and y. Name two of them with "
        f"--coordinates X Y: {', '.join(map(str, table))}."
    )


def set_coordinates(adata: AnnData, columns: tuple[str, str] | None, source: Path) -> Origin:
    """Put the coordinates in ``obsm["spatial"]``, and return where they are from. An input with none gets NaN."""
    stored = next((adata.obsm[key] for key in ("spatial", "X_spatial") if key in adata.obsm), None)
    origin: Origin = "file"
    if isinstance(stored, pd.DataFrame):
        # The table gives way to an array, so its columns move to obs.
        for name, values in stored.items():
            adata.obs[unused_name(str(name), adata.obs)] = values.array
    if columns and isinstance(stored, pd.DataFrame) and set(columns) <= set(stored):
        found, origin = stored[list(columns)].to_numpy(), "columns"
    elif columns and (set(columns) & set(adata.obs) or stored is None):
        found = np.stack([pd.to_numeric(check_column(adata, axis, "--coordinates"), "coerce") for axis in columns], 1)
        origin = "columns"
    elif stored is not None:
        found = _from_table(stored, source) if isinstance(stored, pd.DataFrame) else np.asarray(stored)
    elif (bins := adata.obs_names.str.extract(_BIN_BARCODE)).notna().all(axis=None):
        size, row, column = bins.to_numpy(float).T
        found, origin = np.stack([column * size, row * size], 1), "barcodes"
    elif _axes(adata.obs.select_dtypes("number")):
        # These may be the coordinates, or an embedding. The error below lists them.
        found = np.empty(0)
    else:
        found = np.full((adata.n_obs, 2), np.nan)
    # An earlier run has stored NaN for an input without coordinates.
    if origin == "file" and found.ndim == 2 and pd.isna(found).all():
        print(f"{source} has no coordinates, in it or beside it, so it gets tables but no maps.")
        adata.obsm["spatial"] = np.full((adata.n_obs, 2), np.nan)
        return "none"
    found = found if found.dtype.kind in "iuf" else found.astype(float)
    if found.ndim == 2 and (gaps := ~np.isfinite(found).all(1)).any() and not gaps.all():
        raise ValueError(
            f"--spatial: {gaps.sum():,} locations of {source} have no coordinates, such as "
            f"{adata.obs_names[gaps][0]}. Fill those in or drop them."
        )
    if found.ndim != 2 or found.shape[1] < 2 or not np.isfinite(found).all():
        numeric = ", ".join(str(name) for name in adata.obs.select_dtypes("number") if name != ROW) or "none"
        raise ValueError(
            f"--spatial: obsm['spatial'] of {source} must hold the x and y of every location, or --coordinates X Y "
            f"must name two columns of obs that do. The columns of numbers are: {numeric}."
        )
    if origin == "columns" and isinstance(adata.obsm.get("spatial"), np.ndarray):
        adata.obsm[unused_name("spatial_input", adata.obsm)] = adata.obsm["spatial"]
    adata.obsm["spatial"] = found
    return origin


def _text_columns(adata: AnnData) -> list[str]:
    """Return the columns of ``obs`` that could name slides."""
    columns = adata.obs.select_dtypes(exclude=["floating", "bool"])
    return [name for name, values in columns.items() if name != ROW and values.nunique() <= _MAX_SLIDES_TO_GUESS]


def _guess_slide_column(adata: AnnData, source: Path, is_resumed: bool) -> str | None:
    """Return the column that tells most slides apart, among those that are known to name slides."""
    libraries, columns = _libraries(adata), _text_columns(adata)
    usual, region = ["sample", "library_id"], adata.uns.get("spatialdata_attrs", {}).get("region_key")
    others = [name for name in adata.obs if name == region or (name in columns and _SLIDE_COLUMN.fullmatch(name))]
    # A single value is a name such as cell_labels or SeuratProject, which says less than the file's does.
    usual += [name for name in others if adata.obs[name].nunique() > 1 and adata.obs[name].notna().all()]
    naming_libraries = [name for name in columns if set(map(str, adata.obs[name].unique())) <= set(libraries)]
    candidates = [name for name in (*usual, *naming_libraries) if name in adata.obs]
    best = max(candidates, key=lambda name: adata.obs[name].nunique(), default=None)
    if best is None and len(libraries) > 1:
        raise ValueError(
            f"{source} has the images of {len(libraries)} slides ({', '.join(libraries)}). Name the column of slides "
            f"with --sample-key. The columns are: {', '.join(columns) or 'none'}."
        )

    has_grid = {"array_row", "array_col"} <= set(adata.obs)
    spots = pd.DataFrame(adata.obs[["array_row", "array_col"]].to_numpy() if has_grid else adata.obsm["spatial"])

    def overlap(column: str | None) -> float:
        return spots.assign(slide=adata.obs[column].to_numpy() if column else 0).dropna().duplicated().mean()

    if overlap(best) > _OVERLAP:
        problem = f"locations of {source} lie on top of each other, so it seems to hold several slides"
        if separating := ", ".join(name for name in columns if overlap(name) == 0):
            raise ValueError(f"Many {problem}. Name their column with --sample-key. These would do: {separating}.")
        if not is_resumed:
            raise ValueError(
                f"Many {problem}. No column tells them apart, so repeat --spatial for each slide, or add a column for "
                "--sample-key. If it is one slide, give that column one value."
            )
    return best


def find_slides(adata: AnnData, sample_key: str | None, source: Path, *, is_resumed: bool = False) -> dict[str, Slide]:
    """Put each location's slide in ``obs[SLIDE]``, and return the slides by name.

    Slides that lie on top of each other are refused, unless a mapping of them ``is_resumed``.
    """
    libraries = _libraries(adata)
    column = sample_key if sample_key in adata.obs else _guess_slide_column(adata, source, is_resumed)
    names = check_column(adata, column, "--sample-key") if column else next(iter(libraries), source.resolve().stem)
    adata.obs[SLIDE] = pd.Series(names, adata.obs_names).astype(str).astype("category")
    require_names(adata.obs[SLIDE].cat.categories, f"slide in {source}")
    slides = {}
    groups = adata.obs.groupby(SLIDE, observed=True).indices
    for name in adata.obs[SLIDE].cat.categories:
        # Another column may name the slide's images.
        row = adata.obs.iloc[groups[name][0]]
        keys = [name, *map(str, row), *(libraries if len(libraries) == len(groups) == 1 else ())]
        library = next((libraries[key] for key in keys if key in libraries), {})
        in_barcode = re.search(_BIN_BARCODE, row.name)
        bin_size = library.get("scalefactors", {}).get("bin_size_um") or (in_barcode and int(in_barcode[1]))
        has_cells = "cellid_" in row.name or any(pd.notna(row.get(column)) for column in _CELL_COLUMNS)
        slides[name] = Slide(library, None if has_cells else bin_size, has_cells)
    return slides


def _microns_per_unit(slide: Slide, obs: pd.DataFrame, xy: np.ndarray) -> float | None:
    """Return the scale of the coordinates that a slide's own files gave it, if they tell it."""
    scales = slide.library.get("scalefactors", {})
    if size := scales.get("microns_per_pixel") or slide.library.get("metadata", {}).get("microns_per_unit"):
        return float(size)
    if slide.has_cells or not (diameter := scales.get("spot_diameter_fullres")):
        return None
    if slide.bin_size:
        return float(slide.bin_size / diameter)
    if set(_GRID_MICRONS) <= set(obs.select_dtypes("number")) and (spread := xy[:, :2].var(0).sum()) > 0:
        # The grid is the more exact measure, and the spread of the spots does not depend on how it is turned.
        return float(np.sqrt(sum(obs[name].var(ddof=0) * step**2 for name, step in _GRID_MICRONS.items()) / spread))
    return float(_NOMINAL_SPOT_MICRONS / diameter)


def set_scales(adata: AnnData, slides: dict[str, Slide], origin: Origin) -> None:
    """Give each slide its ``microns_per_unit``. ``origin`` is what ``set_coordinates`` returned."""
    for name, rows in adata.obs.groupby(SLIDE, observed=True).indices.items():
        if origin == "file":
            slides[name].microns_per_unit = _microns_per_unit(
                slides[name], adata.obs.iloc[rows], adata.obsm["spatial"][rows]
            )
        elif origin == "barcodes":
            slides[name].microns_per_unit = 1.0


def on_tissue(adata: AnnData, source: Path) -> AnnData:
    """Leave out the spots that Space Ranger found beside the tissue."""
    if "in_tissue" not in adata.obs:
        return adata
    # A join with another table makes the flags floating-point, and R writes them as words.
    if not (is_off := adata.obs["in_tissue"].astype(str).str.lower().isin(["0", "0.0", "false"])).any():
        return adata
    if is_off.all():
        raise ValueError(f"--spatial: no location of {source} is on the tissue, by its column in_tissue.")
    print(f"Left out: {is_off.sum():,} locations that are not on the tissue.")
    return subset(adata, rows=np.flatnonzero(~is_off))


def join(parts: list[AnnData], slides: list[dict[str, Slide]]) -> tuple[AnnData, dict[str, Slide]]:
    """Join the inputs, which have the same genes. Slides of different inputs stay apart even if they share a name."""
    names = distinct(name for found in slides for name in found)
    remaining = iter(names)
    for part, found in zip(parts, slides, strict=True):
        part.obs[SLIDE] = part.obs[SLIDE].cat.rename_categories({name: next(remaining) for name in found})
        # An earlier result has the original names already.
        part.obs[BARCODE] = part.obs[BARCODE].astype(str) if BARCODE in part.obs else part.obs_names
        if len(parts) > 1:
            part.obs_names = (part.obs[SLIDE].astype(str) + "_" + part.obs[BARCODE]).to_numpy()
            part.obsm["spatial"] = part.obsm["spatial"][:, :2]
    spatial = parts[0]
    if len(parts) > 1:
        obs = pd.concat([part.obs for part in parts])
        # A column that some inputs lack, or that they fill with different kinds of value, can only be stored as text.
        for name in obs.select_dtypes(["object", "string"]):
            obs[name] = obs[name].map(str, na_action="ignore").astype("category")
        spatial = anndata.concat(parts, merge="first")
        spatial.obs = obs
    spatial.obs[SLIDE] = pd.Categorical(spatial.obs[SLIDE], names)
    spatial.obs_names_make_unique()
    by_name = dict(zip(names, (slide for found in slides for slide in found.values()), strict=True))
    keys = distinct(name.replace("/", "_") for name in names)
    spatial.uns["spatial"] = {key: slide.library for key, slide in zip(keys, by_name.values(), strict=True)}
    return spatial, by_name


def name_slide_column(spatial: AnnData) -> str:
    """Move the slides to the column ``sample`` or, if the user's column of that name differs, to one of their own."""
    slides = spatial.obs.pop(SLIDE)
    is_free = "sample" not in spatial.obs or (spatial.obs["sample"].astype(str) == slides.astype(str)).all()
    column = "sample" if is_free else unused_name("slide", spatial.obs)
    spatial.obs[column] = slides
    return column


def with_enough_counts(spatial: AnnData, column: str, fewest: int) -> AnnData:
    """Leave out the locations with fewer counts than this. With none, the model would only repeat its prior."""
    is_kept = row_totals(spatial.X) >= fewest
    if empty := sorted(set(spatial.obs[column].cat.categories) - set(spatial.obs[column][is_kept])):
        raise ValueError(f"No location of the slide {empty[0]} has {fewest} or more counts of the selected genes.")
    if not is_kept.all():
        few = "no counts" if fewest == 1 else f"fewer than {fewest} counts"
        print(f"Left out: {(~is_kept).sum():,} of {spatial.n_obs:,} locations, with {few} of the selected genes.")
    return subset(spatial, rows=np.flatnonzero(is_kept))
