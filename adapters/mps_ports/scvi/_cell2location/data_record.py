"""Refuse data that has changed since the model was built. Its parameters would belong to other rows or genes."""

from typing import Any

import numpy as np
import pandas as pd
from scvi import REGISTRY_KEYS
from scvi.data import AnnDataManager

_CATEGORIES = {
    REGISTRY_KEYS.BATCH_KEY: "batches",
    REGISTRY_KEYS.LABELS_KEY: "labels",
    REGISTRY_KEYS.CAT_COVS_KEY: "covariates",
}
_REMEDY = "Build a new model for this data, or give this one its original data back with model.adata = original."


def record_data(model: Any) -> dict[str, Any]:
    """Return what identifies the model's data. It holds no class of ours, so that any release can unpickle it."""
    manager = model.adata_manager
    # The mapping models register labels and covariates too, but never read them.
    read = [REGISTRY_KEYS.BATCH_KEY] if model.module.list_obs_plate_vars["sites"] else _CATEGORIES
    keys = [key for key in (*read, REGISTRY_KEYS.INDICES_KEY) if key in manager.data_registry]
    return {
        "manager": manager.id,
        "genes": model.adata.var_names.copy(deep=True),
        "rows": model.adata.obs_names.copy(deep=True),
        "codes": {key: np.array(manager.get_from_registry(key)) for key in keys},
    }


def _require_same(what: str, then: pd.Index, now: pd.Index) -> None:
    """Names may be replaced, as gene IDs are by symbols, but none may have moved."""
    if len(now) != len(then):
        raise ValueError(
            f"The AnnData has {len(now):,} {what} now, but the model was built for {len(then):,}. {_REMEDY}"
        )
    if not now.equals(then) and len(now[np.asarray(now) != np.asarray(then)].intersection(then)):
        raise ValueError(f"The AnnData's {what} have been reordered since the model was built. {_REMEDY}")


def require_as_registered(manager: AnnDataManager) -> None:
    """Raise a ValueError if genes or rows have been filtered or reordered since ``setup_anndata``."""
    genes = manager.get_state_registry(REGISTRY_KEYS.X_KEY)["column_names"]
    _require_same("genes", pd.Index(genes), manager.adata.var_names)
    rows = np.ravel(manager.get_from_registry(REGISTRY_KEYS.INDICES_KEY))
    _require_same("rows", pd.RangeIndex(manager.summary_stats["n_cells"]), pd.Index(rows))


def require_same_genes(model: Any) -> None:
    """Raise a ValueError if genes have been filtered or reordered."""
    if not hasattr(model, "_data_record"):
        # A pickle from an earlier release has no record.
        require_as_registered(model.adata_manager)
        model._data_record = record_data(model)
    _require_same("genes", model._data_record["genes"], model.adata.var_names)


def require_same_data(model: Any) -> None:
    """Raise a ValueError if genes or rows have been filtered or reordered, or the registered categories differ."""
    require_same_genes(model)
    record, manager = model._data_record, model.adata_manager
    if record["manager"] != manager.id and not model.module.list_obs_plate_vars["sites"]:
        # A model with no parameters for single rows has been given other cells, through ``model.adata = ...``.
        model._data_record = record_data(model)
        return
    _require_same("rows", record["rows"], model.adata.obs_names)
    for key, codes in record["codes"].items():
        try:
            is_same = np.array_equal(manager.get_from_registry(key), codes)
        except KeyError:
            is_same = False
        if not is_same:
            raise ValueError(
                f"The AnnData has other {_CATEGORIES.get(key, 'row numbers')} now than the model was built for. A "
                "later call of setup_anndata can do that. Repeat this model's call, or give each model its own copy."
            )
