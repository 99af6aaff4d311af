"""Checks of genes, priors and signatures, made before any training."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd
from scvi.data import AnnDataManager

# A prior must be above zero, and a location without a nucleus can still hold a part of a cell.
_CELLS_WITHOUT_NUCLEUS = 0.1


def _first_few(names: Iterable[object]) -> str:
    """Quote the first three names, for a message."""
    quoted = [repr(str(name)) for name in names]
    return ", ".join(quoted[:3]) + (", ..." if len(quoted) > 3 else "")


def checked_cells(cells: npt.ArrayLike, locations: pd.Index, name: str) -> np.ndarray:
    """Return the number of cells at each location as float32 of shape (locations, 1), with zeros raised a little.

    Args:
        cells: One number for each location, in their order or with their names as its index.
        locations: The names of the locations.
        name: What an error calls the numbers.

    Raises:
        ValueError: If there is not one number of 0 or more for each location, or all are zero.
    """
    if isinstance(cells, pd.Series | pd.DataFrame) and not (
        isinstance(cells.index, pd.RangeIndex) or cells.index.equals(locations)
    ):
        if cells.index.has_duplicates or len(locations.difference(cells.index, sort=False)):
            raise ValueError(f"The index of {name} must name each location once, or be dropped with to_numpy().")
        cells = cells.loc[locations]
    values = np.asarray(cells)
    if values.shape not in ((len(locations),), (len(locations), 1)):
        raise ValueError(f"{name} needs a number for each of {len(locations)} locations, but is {values.shape}.")
    numbers = pd.to_numeric(pd.Series(values.ravel()), errors="coerce").to_numpy("float32", na_value=np.nan)
    if not (np.isfinite(numbers).all() and (numbers >= 0).all() and numbers.any()):
        raise ValueError(f"{name} must hold numbers of cells, which are 0 or more and not all 0.")
    return np.where(numbers > 0, numbers, _CELLS_WITHOUT_NUCLEUS).astype("float32").reshape(-1, 1)


def check_genes(genes: pd.Index, name: str = "adata.var_names") -> None:
    """Raise a ValueError if a gene's name occurs twice. The error calls the index ``name``."""
    if genes.has_duplicates:
        raise ValueError(
            f"{name} has duplicate gene names: {_first_few(genes[genes.duplicated()].unique())}. "
            "Name the genes by ENSEMBL ID, or drop the duplicates."
        )


def check_categories_used(manager: AnnDataManager, key: str) -> None:
    """Raise a ValueError if a category of the registered field ``key`` has no row."""
    field = manager.get_state_registry(key)
    if len(empty := np.delete(field.categorical_mapping, np.unique(manager.get_from_registry(key)))):
        column = f"adata.obs[{field.original_key!r}]"
        raise ValueError(
            f"No row of {column} has the category {_first_few(empty)}. "
            f"Set {column} = {column}.cat.remove_unused_categories(), and call setup_anndata again."
        )


def check_priors(arguments: dict[str, Any]) -> None:
    """Raise a ValueError unless every number among the default model's arguments is positive and finite.

    Each of them is a count, a parameter of a gamma distribution or a starting value.
    """
    for name, value in arguments.items():
        if isinstance(value, dict) and (name.endswith("_prior") or name in ("init_vals", "detection_alpha")):
            check_priors({f"{name}[{key!r}]": item for key, item in value.items()})
        elif name not in ("dropout_p", "data_transform") and not isinstance(value, bool):
            is_number = isinstance(value, int | float | np.number | np.ndarray)
            if is_number and not np.all(np.isfinite(value) & (value > 0)):
                raise ValueError(f"{name} must be positive and finite, but holds {np.min(value)}.")


def check_signatures(signatures: object, genes: pd.Index) -> None:
    """Raise unless ``signatures`` is a DataFrame of mean counts with a row for each of ``genes``, in their order."""
    if not isinstance(signatures, pd.DataFrame):
        raise TypeError(f"cell_state_df must be a DataFrame of genes by cell types, not {type(signatures).__name__}.")
    check_genes(signatures.index, "cell_state_df.index")
    if not genes.equals(signatures.index):
        raise ValueError(
            f"The genes of cell_state_df do not line up with adata.var_names. {_remedy(signatures, genes)}"
        )
    if text := [name for name, dtype in signatures.dtypes.items() if not pd.api.types.is_numeric_dtype(dtype)]:
        raise ValueError(f"cell_state_df has columns that are not numbers: {_first_few(text)}. Keep only cell types.")
    values = signatures.to_numpy(dtype="float64", na_value=np.nan)
    if (bad := ~(np.isfinite(values) & (values >= 0)).all(0)).any():
        raise ValueError(
            f"cell_state_df has negative, NaN or infinite values for {_first_few(signatures.columns[bad])}. "
            "Signatures are mean counts on a linear scale, as RegressionModelMPS exports them."
        )
    if not values.any():
        raise ValueError("cell_state_df holds no expression. Give each cell type's mean count of each gene.")


def _remedy(signatures: pd.DataFrame, genes: pd.Index) -> str:
    """Say how the two lists of genes differ, and how to line them up."""
    shared = genes.intersection(signatures.index)
    if len(shared) == len(genes) == len(signatures):
        return "Their order differs: pass cell_state_df.loc[adata.var_names] or, to load a model, adata in its order."
    if len(shared):
        return (
            f"They share {len(shared)} of {len(signatures)} and {len(genes)} genes. With "
            "shared = adata.var_names.intersection(cell_state_df.index), set up adata[:, shared].copy() "
            "and pass cell_state_df.loc[shared]."
        )
    if genes.isin(signatures.columns).any():
        return "Its genes are in the columns: pass cell_state_df.T."
    examples = f"{_first_few(signatures.index)} against {_first_few(genes)}"
    return f"They share no name ({examples}). Use one kind of gene ID in both."
