"""AnnData in an h5ad file or a Zarr store, and the tables of a SpatialData store.

They are read a part at a time, so that a layer, a graph or a full-resolution image that is not needed stays on disk.
"""

import contextlib
import io
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
import shapely
import zarr
from anndata import AnnData
from anndata.io import read_elem, write_elem
from scipy import sparse

from mps_ports.scvi import check_counts, unused_name

from ..._shared.limits import require_memory
from .request import Request

# A group of h5py's or of Zarr's.
Group = Any
# A matrix with a fraction among its first this many values is passed over without being read.
_VALUES_TO_PEEK = 100_000
_OTHERS = ("layers", "raw", "obsp", "varm", "varp")


def is_store(path: Path) -> bool:
    """Return whether this module reads the path."""
    if path.is_dir():
        return (path / ".zgroup").exists() or (path / "zarr.json").exists()
    if path.suffix == ".h5ad" or not h5py.is_hdf5(path):
        return path.suffix == ".h5ad"
    with h5py.File(path) as file:
        return "obs" in file


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Group]:
    if path.is_dir():
        yield zarr.open_group(path, mode="r", use_consolidated=False)
        return
    with h5py.File(path) as file, h5py.File(io.BytesIO(), "w") as converted:
        # Only anndata's reader of whole files knows the layout from before its release 0.7.
        is_older = isinstance(file.get("obs"), h5py.Dataset)
        if is_older:
            write_elem(converted, "/", anndata.read_h5ad(path))
        yield converted if is_older else file


def _table(group: Group, request: Request) -> tuple[Group, str]:
    """Return the AnnData in a store, and the words for it if it is one of SpatialData's tables."""
    if "obs" in group or "tables" not in group:
        return group, ""
    tables = group["tables"]
    names = sorted(tables.keys())
    usual = names if len(names) == 1 else [name for name in (request.bin_name, "table") if name in names]
    name = request.table or next(iter(usual), "")
    if name not in names:
        advice = "Name one with --table" if request.option == "--spatial" else "Give the folder of one"
        raise ValueError(f"Its tables are: {', '.join(names) or 'none'}. {advice}.")
    return tables[name], f" of the table {name}"


def _matrices(group: Group) -> dict[str, tuple[str, str]]:
    """Return where each matrix and its genes are stored, by the name that the user gives it."""
    layers = sorted(group["layers"].keys()) if "layers" in group else []
    found = {"X": ("X", "var")} | {name: (f"layers/{name}", "var") for name in layers}
    # A layer may be called raw too.
    found[".raw" if "raw" in layers else "raw"] = ("raw/X", "raw/var")
    if not hasattr(group.get("raw"), "keys"):
        found.popitem()
    return {
        name: keys
        for name, keys in found.items()
        if keys[0] in group and group[keys[0]].attrs.get("encoding-type") != "null"
    }


def _read_counts(element: Any, name: str) -> sparse.csr_matrix:
    """Read one matrix, or raise a ValueError if it does not hold raw counts."""
    arrays = [element["data"], element["indices"]] if hasattr(element, "keys") else [element]
    size = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
    require_memory(f"Reading {name}", size, "Drop the rows that you do not need, or store the matrix sparse.")
    first = np.asarray(arrays[0][: max(1, _VALUES_TO_PEEK // math.prod(arrays[0].shape[1:]))]).reshape(1, -1)
    if first.size:
        check_counts(first, f"The values in {name}", may_be_zero=True, advice="")
    matrix = read_elem(element)
    matrix = sparse.csr_matrix(matrix.astype("float32") if matrix.dtype.itemsize < 4 else matrix)
    check_counts(matrix, f"The values in {name}", advice="")
    return matrix


def _agree(first: AnnData, second: AnnData) -> bool:
    """Return whether two matrices have the same counts of the genes that they share."""
    if first.var_names.equals(second.var_names):
        return not (first.X != second.X).nnz
    once = [np.flatnonzero(~adata.var_names.duplicated(keep=False)) for adata in (first, second)]
    _, ours, theirs = np.intersect1d(first.var_names[once[0]], second.var_names[once[1]], return_indices=True)
    return len(ours) > 0 and not (first.X[:, once[0][ours]] != second.X[:, once[1][theirs]]).nnz


def _choose_counts(group: Group, request: Request) -> tuple[str, AnnData]:
    """Return the name of the matrix with the raw counts, and that matrix with its genes."""
    matrices, option = _matrices(group), f"{request.option}-counts"
    if request.counts is not None:
        wanted = request.counts if request.counts in matrices else request.counts.removeprefix(".")
        if wanted not in matrices:
            raise ValueError(f"It has no {request.counts!r}. Give {option} one of: {', '.join(matrices)}.")
        matrices = {wanted: matrices[wanted]}
    faults, best = [], None
    for name, (counts_key, genes_key) in matrices.items():
        try:
            counts = _read_counts(group[counts_key], name)
        except ValueError as fault:
            faults.append(str(fault).strip())
            continue
        found = AnnData(counts, var=read_elem(group[genes_key]))
        if name == "X" and request.prefers_x:
            return name, found
        if best and not _agree(best[1], found):
            raise ValueError(f"{best[0]} and {name} both hold whole numbers, which differ. Choose one with {option}.")
        # A file is often cut down to its variable genes, with all of them kept in raw.
        if not best or found.n_vars > best[1].n_vars:
            best = name, found
    if not best:
        raise ValueError(" ".join([*faults, "Save the file with raw counts in X, a layer or raw."]))
    return best


def _read_without_large_images(group: Group) -> dict[str, Any]:
    """Read a mapping such as ``uns``, except for the full-resolution images that CELLxGENE stores in it."""

    def is_mapping(item: Any) -> bool:
        return hasattr(item, "keys") and item.attrs.get("encoding-type", "dict") == "dict"

    items = {name: group[name] for name in group.keys() if name != "fullres"}  # noqa: SIM118
    return {name: (_read_without_large_images if is_mapping(item) else read_elem)(item) for name, item in items.items()}


def _stored_bytes(item: Any) -> int:
    if hasattr(item, "keys"):
        return sum(_stored_bytes(item[name]) for name in item)
    return math.prod(item.shape or ()) * item.dtype.itemsize


def _require_room_for_others(group: Group) -> bool:
    """Return whether a table holds any matrix beside ``X``, or raise ``MemoryError`` if those cannot fit in memory."""
    size = sum(_stored_bytes(group[key]) for key in _OTHERS if hasattr(group.get(key), "keys"))
    require_memory("Keeping the file's layers, raw and graphs", size, "Save a copy without those that you do not need.")
    return size > 0


def has_other_matrices(path: Path, request: Request) -> bool:
    """Return whether ``keeps_all`` would read more of a store, or raise ``MemoryError`` if that cannot fit."""
    with _open(path) as group:
        return _require_room_for_others(_table(group, request)[0])


def _add_other_matrices(adata: AnnData, group: Group, counts: str) -> None:
    """Read what is stored beside the matrix ``counts``. An ``X`` that is not that one is kept as ``X_input``."""
    _require_room_for_others(group)
    matrices = [path for path, _ in _matrices(group).values()]
    chosen, var = _matrices(group)[counts][0], read_elem(group["var"])
    # If raw has other genes than X, then X and its layers fit only in obsm, and what describes their genes in uns.
    has_same_genes = var.index.equals(adata.var_names)
    for path in (path for path in matrices if path != "raw/X" and (path, chosen) != ("X", "X")):
        slot = adata.layers if has_same_genes else adata.obsm
        name = unused_name("X_input", _matrices(group)) if path == "X" else path.removeprefix("layers/")
        slot[unused_name(name, slot)] = adata.X if path == chosen else read_elem(group[path])
    for key in (key for key in ("obsp", "varm", "varp") if key in group):
        if key == "obsp" or has_same_genes:
            setattr(adata, key, read_elem(group[key]))
        else:
            adata.uns[f"{key}_input"] = read_elem(group[key])
    if not has_same_genes:
        adata.uns["var_input"] = var
    elif chosen == "raw/X":
        adata.var = adata.var.assign(**{name: column.array for name, column in var.items()})
    elif "raw/X" in matrices:
        adata.raw = AnnData(read_elem(group["raw/X"]), var=read_elem(group["raw/var"]))


def _shape_centres(store: Path, adata: AnnData) -> np.ndarray | None:
    """Return the centres of the shapes that a SpatialData table annotates, or None if it annotates none."""
    link = adata.uns.get("spatialdata_attrs")
    if not link:
        return None
    centres = np.empty((adata.n_obs, 2))
    for region, rows in adata.obs.groupby(link["region_key"], observed=True).indices.items():
        if not (path := store / "shapes" / str(region) / "shapes.parquet").exists():
            return None
        shapes = pd.read_parquet(path, columns=["geometry"])["geometry"]
        outlines = shapely.from_wkb(shapes.loc[adata.obs[link["instance_key"]].iloc[rows]].to_numpy())
        centres[rows] = shapely.get_coordinates(shapely.centroid(outlines))
    return centres


def read(path: Path, request: Request) -> AnnData:
    """Read the raw counts with their ``var``, and ``obs``, ``obsm`` and ``uns``."""
    with _open(path) as group, warnings.catch_warnings():
        warnings.simplefilter("ignore", anndata.OldFormatWarning)
        group, where = _table(group, request)
        name, counts = _choose_counts(group, request)
        parts = {key: _read_without_large_images(group[key]) for key in ("obsm", "uns") if key in group}
        adata = AnnData(counts.X, read_elem(group["obs"]), counts.var, **parts)
        if request.keeps_all:
            _add_other_matrices(adata, group, name)
    if not request.is_quiet:
        matrix = name if name in ("X", "raw", ".raw") else f"the layer {name}"
        print(f"{path}: the counts are those in {matrix}{where}.")
    if where and "spatial" not in adata.obsm and (centres := _shape_centres(path, adata)) is not None:
        adata.obsm["spatial"] = centres
    return adata
