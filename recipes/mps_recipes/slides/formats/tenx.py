"""The outputs of 10x Genomics' software: Space Ranger, Xenium, and their matrices alone.

Only the counts, the positions and the small images are read. A file's name may have a prefix, as downloads have.
"""

import gzip
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import pandas as pd
import shapely.geometry
from anndata import AnnData
from anndata.io import read_mtx
from PIL import Image
from scipy import sparse

from mps_ports.scvi import check_counts

from ..._shared.folders import is_system_file
from ..._shared.limits import require_memory
from ..subsets import subset
from .positions import SPOT_AXES, XENIUM_AXES, read_spots, read_xenium_cells
from .request import Request

# The names of the matrices, best first. Each is an HDF5 file, with ".h5" added, or a folder.
_MATRICES = (
    *("filtered_feature_bc_matrix", "cell_feature_matrix", "filtered_feature_cell_matrix"),
    *("raw_feature_bc_matrix", "raw_feature_cell_matrix"),
)
_MATRIX_NAME = re.compile(rf"(.*?)({'|'.join(_MATRICES)}|matrix\.mtx)(\.h5|\.gz)?")
# Where an HDF5 matrix describes its genes. The last two are those of Cell Ranger before release 3.
_GENE_FIELDS = {
    "features/id": "gene_ids",
    "features/name": "symbol",
    "features/feature_type": "feature_types",
    "features/genome": "genome",
    "genes": "gene_ids",
    "gene_names": "symbol",
}
_SPOT_FILES = (
    *("tissue_positions.parquet", "tissue_positions.csv", "tissue_positions_list.csv"),
    *("aggr_tissue_positions.csv", "aggr_tissue_positions_list.csv"),
)
_XENIUM_FILES = ("cells.parquet", "cells.csv")
# If a larger share of the segmented cells lacks an outline, the outlines are those of another slide.
_MAX_WITHOUT_OUTLINE = 0.01
# The folders whose names say nothing about the slide.
_GENERIC_FOLDER = re.compile(rf"outs|(binned|segmented)_outputs|square_\d+um|{'|'.join(_MATRICES)}")
_FORMATS = (
    "It must be an h5ad file, a Zarr store, a 10x .h5 file, or a folder of Space Ranger or Xenium with a matrix such "
    "as filtered_feature_bc_matrix.h5. Unpack any archive first."
)


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_system_file(path.name)) if folder.is_dir() else []


def _prefix(matrix: Path) -> str:
    match = _MATRIX_NAME.fullmatch(matrix.name)
    return match[1] if match else f"{matrix.stem}_"


def _matrices(folder: Path) -> list[Path]:
    """Return a folder's matrices, best first. An HDF5 file is quicker to read than the folder of the same name."""
    matches = {path: match for path in _entries(folder) if (match := _MATRIX_NAME.fullmatch(path.name))}
    kinds = [*_MATRICES, "matrix.mtx"]
    return sorted(matches, key=lambda path: (kinds.index(matches[path][2]), path.is_dir()))


def _choose_bins(folder: Path, request: Request) -> Path:
    """Return the folder of the wanted bins if ``folder`` has Visium HD's, or else of its cells, or else itself."""
    bins = {
        path.name: path
        for path in (*_entries(folder), *_entries(folder / "binned_outputs"))
        if re.fullmatch(r"square_\d+um", path.name) and path.is_dir()
    }
    if not bins:
        return folder / "segmented_outputs" if (folder / "segmented_outputs").is_dir() else folder
    name = next(iter(bins)) if len(bins) == 1 and request.bin_size is None else request.bin_name
    if name not in bins:
        sizes = ", ".join(str(int(re.sub(r"\D", "", found))) for found in bins)
        raise ValueError(f"It has no {name}. Give --bin-size one of: {sizes}.")
    return bins[name]


def _find_matrix(path: Path, request: Request) -> Path:
    """Return an HDF5 file, a Matrix Market file, or a folder that holds one of the latter."""
    if path.is_file():
        if not (h5py.is_hdf5(path) or _MATRIX_NAME.fullmatch(path.name)):
            raise ValueError(_FORMATS)
        return path
    matrices = _matrices(_choose_bins(path / "outs" if (path / "outs").is_dir() else path, request))
    if not matrices:
        raise ValueError(_FORMATS)
    if len(set(map(_prefix, matrices))) > 1:
        names = ", ".join(matrix.name for matrix in matrices)
        raise ValueError(f"It holds the matrices of several samples ({names}). Give each file to {request.option}.")
    is_matrix_folder = ".mtx" in matrices[0].name and _MATRIX_NAME.fullmatch(path.resolve().name)
    return path.resolve() if is_matrix_folder else matrices[0]


class _Place(NamedTuple):
    """A folder, and the prefix of a sample's files in it."""

    folder: Path
    prefix: str = ""


def _find(places: list[_Place], *names: str) -> Path | None:
    """Return the first file with one of these names, compressed or not."""
    paths = (folder / f"{prefix}{name}{end}" for folder, prefix in places for name in names for end in ("", ".gz"))
    return next((path for path in paths if path.is_file()), None)


def _places(matrix: Path) -> list[_Place]:
    """Return where the positions and images of a matrix may be."""
    folder, prefix = matrix.parent, _prefix(matrix)
    places = [_Place(folder / "spatial", prefix), _Place(folder / f"{prefix}spatial"), _Place(folder, prefix)]
    # All Visium slides have the same barcodes, so another sample's positions would fit without an error.
    others = [path for path in _entries(folder) if path.suffix == ".h5" and "matrix" in path.name]
    if {_prefix(path) for path in (*others, *_matrices(folder)) if "probe" not in path.name} <= {prefix}:
        places += [_Place(folder / "spatial"), _Place(folder)]
    # The images in a folder of bins or of cells are links to those of the whole run, which a copy may have lost.
    for outputs in (folder, folder.parent):
        if outputs.name in ("binned_outputs", "segmented_outputs"):
            places.append(_Place(outputs.parent / "spatial"))
    return places


def _open(path: Path) -> Any:
    return gzip.open(path) if path.suffix == ".gz" else path.open("rb")


def _read_matrix_market(matrix: Path) -> AnnData:
    """Read the three files of a matrix. scanpy's reader takes only those that are compressed as 10x does it."""
    place = [_Place(matrix) if matrix.is_dir() else _Place(matrix.parent, _prefix(matrix))]
    files = _find(place, "matrix.mtx"), _find(place, "features.tsv", "genes.tsv"), _find(place, "barcodes.tsv")
    if None in files:
        raise ValueError("A matrix folder needs matrix.mtx, features.tsv and barcodes.tsv, compressed or not.")
    features, barcodes = (pd.read_csv(file, sep="\t", header=None, dtype=str, na_filter=False) for file in files[1:])
    counts = read_mtx(files[0]).X.T.tocsr()
    for file, rows, needed in zip(files[1:], (len(features), len(barcodes)), counts.shape[::-1], strict=True):
        if rows != needed:
            raise ValueError(f"{file} has {rows:,} lines, but the matrix needs {needed:,}, with no header above them.")
    var = features.iloc[:, :3].rename(columns=dict(enumerate(["gene_ids", "symbol", "feature_types"])))
    var.index = var.pop("symbol" if "symbol" in var else "gene_ids").rename(None)
    return AnnData(counts, pd.DataFrame(index=barcodes[0].rename(None)), var)


def _read_hdf5(matrix: Path) -> tuple[AnnData, list[str]]:
    """Return the counts, and any names of their slides. scanpy's reader fails on a file that R has saved."""
    with h5py.File(matrix) as file:
        groups = [item for item in file.values() if isinstance(item, h5py.Group) and "barcodes" in item]
        if len(groups) != 1:
            raise ValueError("It holds several genomes. Save one as an h5ad file." if groups else _FORMATS)
        (group,) = groups
        require_memory(f"Reading {matrix}", 8 * len(group["data"]), "Choose larger bins.")
        genes, barcodes = map(int, group["shape"])
        arrays = (group[key].astype(kind)[:] for key, kind in (("data", "f4"), ("indices", "i4"), ("indptr", "i8")))
        counts = sparse.csr_matrix(tuple(arrays), (barcodes, genes))
        var = pd.DataFrame({name: group[key].asstr("utf-8")[:] for key, name in _GENE_FIELDS.items() if key in group})
        obs = pd.DataFrame(index=group["barcodes"].asstr()[:])
        names = np.ravel(file.attrs.get("library_ids", [])).tolist()
    adata = AnnData(counts, obs, var.set_index("symbol").rename_axis(None))
    return adata, [name.decode() if isinstance(name, bytes) else name for name in names]


def _read_outlines(path: Path) -> pd.DataFrame:
    """Return the centre of each cell that Space Ranger has segmented."""
    with _open(path) as file:
        cells = json.load(file)["features"]
    centres = shapely.centroid([shapely.geometry.shape(cell["geometry"]) for cell in cells])
    barcodes = [f"cellid_{cell['properties']['cell_id']:09}-1" for cell in cells]
    return pd.DataFrame({"x": shapely.get_x(centres), "y": shapely.get_y(centres)}, barcodes)


def _with_positions(adata: AnnData, places: list[_Place]) -> AnnData:
    """Add the coordinates, and the other columns of their file, if there is one."""
    if path := _find(places, *_SPOT_FILES):
        table, axes = read_spots(path), SPOT_AXES
    elif path := _find(places, *_XENIUM_FILES):
        table, axes = read_xenium_cells(path), XENIUM_AXES
    elif path := _find(places, "cell_segmentations.geojson"):
        table, axes = _read_outlines(path), ["x", "y"]
        has_outline = table.index.get_indexer(adata.obs_names) >= 0
        if 1 - _MAX_WITHOUT_OUTLINE <= has_outline.mean() < 1:
            print(f"Left out: {(~has_outline).sum():,} cells that have no outline in {path.name}.")
            adata = subset(adata, rows=np.flatnonzero(has_outline))
    else:
        return adata
    rows = table.index.get_indexer(adata.obs_names)
    if (rows < 0).any():
        missing = adata.obs_names[rows < 0]
        raise ValueError(f"{path} lacks {len(missing):,} barcodes of the matrix, such as {missing[0]}.")
    table = table.iloc[rows].set_axis(adata.obs_names)
    adata.obsm["spatial"] = table[axes].to_numpy()
    adata.obs = table.drop(columns=axes)
    return adata


def _read_library(places: list[_Place]) -> dict[str, Any]:
    """Return the scale factors and the small images."""
    if not (path := _find(places, "scalefactors_json.json")):
        return {}
    with _open(path) as file:
        scales = json.load(file)
    images: dict[str, np.ndarray] = {}
    for size in ("lowres", "hires"):
        # The larger image of Visium HD has 6,000 pixels a side, which no map here could show.
        is_needed = not (images and "microns_per_pixel" in scales)
        if is_needed and (path := _find(places, f"tissue_{size}_image.png")):
            with _open(path) as file:
                images[size] = np.asarray(Image.open(file).convert("RGB"))
    return {"images": images, "scalefactors": scales}


def _slide_name(matrix: Path) -> str:
    folders = (folder.name for folder in matrix.parent.resolve().joinpath(matrix.name).parents)
    return _prefix(matrix).strip("_-. ") or next(name for name in folders if not _GENERIC_FOLDER.fullmatch(name))


def _aggregated_slides(barcodes: pd.Index, names: list[str], places: list[_Place]) -> pd.Series | None:
    """Return each spot's slide if ``spaceranger aggr`` has joined several. It numbers them in the barcodes' endings."""
    numbers = barcodes.to_series().str.extract(r"^[ACGT]+-(\d+)$", expand=False)
    if numbers.isna().any() or numbers.nunique() < 2:
        return None
    if path := _find(places, "aggregation.csv"):
        # Users edit this table in a spreadsheet. It has no numbers, by which read_table would find its rows.
        table = pd.read_csv(path, sep=None, engine="python", dtype=str, na_filter=False, encoding="utf-8-sig")
        if "library_id" not in table:
            raise ValueError(f"{path} must have the column library_id, with the slides' names.")
        names = [name for name in table["library_id"] if name]
    by_number = {str(number): name for number, name in enumerate(names, 1)}
    return numbers.map(lambda number: by_number.get(number, f"slide {number}"))


def read(path: Path, request: Request) -> AnnData:
    """Read a matrix, or a folder that holds one, with the positions and images that lie beside it."""
    matrix = _find_matrix(path, request)
    is_hdf5 = matrix.is_file() and ".mtx" not in matrix.suffixes
    adata, names = _read_hdf5(matrix) if is_hdf5 else (_read_matrix_market(matrix), [])
    if "feature_types" in adata.var:
        # The others are antibodies, and Xenium's negative controls.
        adata = subset(adata, genes=np.flatnonzero(adata.var["feature_types"] == "Gene Expression"))
    print(f"{path}: the counts are those of {matrix.relative_to(path) if path in matrix.parents else matrix.name}.")
    check_counts(adata.X, "Its counts", advice="Give the matrix as the instrument's software wrote it.")
    places = _places(matrix.absolute())
    adata = _with_positions(adata, places)
    if (slides := _aggregated_slides(adata.obs_names, names, places)) is None:
        name = names[0] if len(names) == 1 else None
        library = _read_library(places)
        if _find(places, *_XENIUM_FILES) and not _find(places, *_SPOT_FILES):
            library["metadata"] = {"microns_per_unit": 1.0}
        adata.uns["spatial"] = {name or _slide_name(matrix) or "slide": library}
    else:
        adata.obs["library_id"] = slides
        adata.uns["spatial"] = {
            name: _read_library([_Place(matrix.parent / "spatial" / name)]) for name in slides.unique()
        }
    return adata
