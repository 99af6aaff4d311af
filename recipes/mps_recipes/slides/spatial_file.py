"""Write ``spatial.h5ad``: the slides with their new posterior, and with all else that their files held.

Training needs only the counts. So layers, graphs and ``raw`` stay on disk until now, and are read a second time.
"""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData

from mps_ports.scvi import unused_name

from .._shared.run import Run
from .._shared.text import file_names
from . import formats, results
from .formats import Request

NAME = "spatial.h5ad"
# How the names of the tables in obsm end, in which cell2location exports the abundances.
_ABUNDANCE = "_cell_abundance_w_sf"


class Source(NamedTuple):
    """An input that holds more than training reads.

    Attributes:
        path: The h5ad file or Zarr store.
        request: What chose its counts.
        rows: The position there of each location, by its name in the result.
        genes: The same for each gene.
    """

    path: Path
    request: Request
    rows: pd.Series
    genes: pd.Series


def forget_earlier_mapping(adata: AnnData) -> bool:
    """Remove the posterior of an earlier mapping, which a new one outdates, and return whether there was one."""
    export = adata.uns.get("mod")
    if not isinstance(export, dict) or "factor_names" not in export:
        return False
    del adata.uns["mod"]
    tables = [np.asarray(adata.obsm.pop(key)) for key in list(adata.obsm) if key.endswith(_ABUNDANCE)]
    for place, cell_type in enumerate(map(str, export["factor_names"])):
        # A user's own column can have a cell type's name, and the copy of the abundances then has a longer one.
        for name, column in adata.obs.select_dtypes("floating").items():
            is_copy = str(name).startswith(cell_type.replace("/", "_")) and any(
                np.allclose(column, table[:, place]) for table in tables if place < table.shape[1]
            )
            if is_copy or (name == cell_type and not tables):
                del adata.obs[name]
    return True


def _read_again(source: Source, spatial: AnnData) -> AnnData:
    """Return all that an input holds of the mapped locations and genes, under their names in the result."""
    places = source.rows.index.get_indexer(spatial.obs_names)
    is_ours = places >= 0
    names = spatial.obs_names[is_ours]
    rows, genes = source.rows.to_numpy()[places[is_ours]], source.genes[spatial.var_names].to_numpy()
    whole = formats.read(source.path, source.request._replace(keeps_all=True, is_quiet=True))
    forget_earlier_mapping(whole)
    part = whole[rows, genes].copy() if rows.max() < whole.n_obs and genes.max() < whole.n_vars else None
    if part is None or ((spatial.X if is_ours.all() else spatial.X[is_ours]) != part.X).nnz:
        raise ValueError(
            f"{source.path} has changed during the run. Put it back, and repeat the command with --resume."
        )
    part.X, part.uns = None, whole.uns
    part.obs_names, part.var_names = names, spatial.var_names
    for table in (*part.obsm.values(), *part.varm.values()):
        if isinstance(table, pd.DataFrame):
            table.index.name = None
    return part


def _add_all(result: AnnData, part: AnnData) -> None:
    """Add what the only input holds, unless the result has something of that name."""
    for slot in ("layers", "obsm", "obsp", "varm", "varp", "uns"):
        ours = getattr(result, slot)
        ours.update({key: value for key, value in getattr(part, slot).items() if key is not None and key not in ours})
    if part.raw is not None:
        result.raw = AnnData(part.raw.X, var=part.raw.var)


def _add_joined(result: AnnData, parts: dict[str, AnnData]) -> None:
    """Join the layers and graphs of several inputs. Whatever cannot be joined goes to ``uns["inputs"]``."""
    rests: dict[str, dict[str, Any]] = {}
    for name, part in parts.items():
        rest = {
            "uns": {key: value for key, value in part.uns.items() if key != "spatial"},
            "obsm": {key: value for key, value in part.obsm.items() if key not in result.obsm},
            "varm": dict(part.varm),
            "varp": dict(part.varp),
            "raw": {} if part.raw is None else {"X": part.raw.X, "var": part.raw.var},
        }
        if rest := {key: value for key, value in rest.items() if value}:
            rests[name] = rest | {"obs_names": part.obs_names.to_numpy(object)}
    if rests:
        result.uns["inputs"] = rests
    matrices = [
        AnnData(obs=part.obs[[]], var=part.var[[]], layers=dict(part.layers), obsp=dict(part.obsp))
        for part in parts.values()
    ]
    # An input of another format has no layers, but its rows are needed.
    others = result.obs_names.difference(np.concatenate([part.obs_names for part in parts.values()]), sort=False)
    matrices += [AnnData(obs=pd.DataFrame(index=others), var=result.var[[]])] * bool(len(others))
    joined = anndata.concat(matrices, join="outer", pairwise=True)
    _add_all(result, joined if joined.obs_names.equals(result.obs_names) else joined[result.obs_names].copy())


def write(run: Run, spatial: AnnData, confident: pd.DataFrame, sources: list[Source]) -> None:
    """Write the slides with their posterior.

    Args:
        run: The run.
        spatial: The mapped locations and genes, to which the posterior has been exported. It stays as it is.
        confident: The 5% quantiles of the abundances, which the model is sure of. They go to ``obs``.
        sources: The inputs that hold more, as ``data.load`` returns them.

    Raises:
        ValueError: If one of those has changed since.
    """
    taken = [*spatial.obs, *confident]
    clashes = {name: unused_name(f"{name}_abundance", taken) for name in confident if name in spatial.obs}
    obs = pd.concat([spatial.obs, confident.rename(columns=clashes)], axis=1)
    result = AnnData(spatial.X, obs, spatial.var.copy(), dict(spatial.uns), obsm=dict(spatial.obsm))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* names are not unique")
        parts = [_read_again(source, spatial) for source in sources]
        if len(parts) == 1 and parts[0].n_obs == result.n_obs:
            _add_all(result, parts[0])
        elif parts:
            _add_joined(result, dict(zip(file_names(source.path.stem for source in sources), parts, strict=True)))
    results.write_h5ad(run, NAME, result)
