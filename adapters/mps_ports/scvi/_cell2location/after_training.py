"""Let upstream's export and plots work with any names, and after an export of quantiles."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
from anndata import AnnData
from anndata.utils import make_index_unique
from scvi import REGISTRY_KEYS

from ..._core.fallback import PortWarning
from ..._core.wrapping import Method
from .data_record import require_same_data
from .names import storable_names


@contextlib.contextmanager
def _storable_cell_types(model: Any) -> Iterator[None]:
    """Rename the cell types for the export, so that its columns and its ``factor_names`` still match."""
    names = list(model.factor_names_)
    storable = storable_names(names)
    if renamed := [f"{old!r} is {new!r}" for old, new in zip(names, storable, strict=True) if old is not new]:
        warnings.warn(
            f"In the export, {', '.join(renamed)}, so that it can be written to a file.", PortWarning, stacklevel=1
        )
    with mock.patch.object(model, "factor_names_", np.array(storable, object)) if renamed else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def _unique_rows(adata: AnnData) -> Iterator[None]:
    names = adata.obs_names
    adata.obs_names = make_index_unique(names)
    try:
        yield
    finally:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* names are not unique")
            adata.obs_names = names


def epochs_trained(model: Any) -> int:
    """Return the number of epochs in the model's history."""
    return len((model.history_ or {}).get("elbo_train", ()))


def on_own_device(model: Any) -> dict[str, Any]:
    """Return the arguments with which a method of the model leaves it on its device."""
    device = model.device
    return {"accelerator": device.type, "device": [device.index] if device.index else "auto"}


def export_posterior(upstream: Method, model: Any, /, *args: Any, **kwargs: Any) -> AnnData:
    """Check the names by which upstream matches the posterior with ``adata``, before any sampling."""
    require_same_data(model)
    call = inspect.signature(upstream).bind(model, *args, **kwargs)
    call.apply_defaults()
    adata = call.arguments["adata"]
    is_mapping = bool(model.module.list_obs_plate_vars["sites"])
    axis, what = ("obs_names", "locations") if is_mapping else ("var_names", "genes")
    known, wanted = getattr(model.adata, axis), getattr(adata, axis)
    if len(unknown := wanted.difference(known, sort=False)):
        raise ValueError(f"adata has {what} that the model lacks, such as {unknown[0]!r}. Export to model.adata.")
    with contextlib.ExitStack() as stack:
        if is_mapping and wanted.isin(known[known.duplicated()]).any():
            if not wanted.equals(known):
                raise ValueError("The model's obs_names repeat, so they cannot be matched. Export to model.adata.")
            for data in [adata] if adata is model.adata else [adata, model.adata]:
                stack.enter_context(_unique_rows(data))
        stack.enter_context(_storable_cell_types(model))
        result = upstream(model, *args, **kwargs)
    model._exported_at_epoch = epochs_trained(model)
    result.uns[call.arguments["export_slot"]]["obs_names"] = model.adata.obs_names.tolist()
    return result


def _quantile(model: Any, level: float) -> dict[str, np.ndarray]:
    """Return a quantile of the posterior, and leave the model on its device."""
    return model.posterior_quantile(q=level, **on_own_device(model))


def plot_qc(upstream: Method, model: Any, /, summary_name: str = "means", *args: Any, **kwargs: Any) -> Any:
    """Plot the medians if the export has no means."""
    require_same_data(model)
    samples, key = getattr(model, "samples", None), f"post_sample_{summary_name}"
    if samples is None or key in samples:
        return upstream(model, summary_name, *args, **kwargs)
    if summary_name != "means":
        exported = ", ".join(name.removeprefix("post_sample_") for name in samples)
        raise ValueError(f"The export has no summary {summary_name!r}, only: {exported}.")
    with mock.patch.dict(samples, {key: _quantile(model, 0.5)}):
        return upstream(model, summary_name, *args, **kwargs)


def plot_spatial_qc(upstream: Method, model: Any, /) -> Any:
    """Plot the medians if the export has no means, and take numbers as the slides' names."""
    require_same_data(model)
    adata = model.adata
    if "mod" not in adata.uns:
        raise RuntimeError('This plot reads model.adata.uns["mod"]. Call model.export_posterior(model.adata) first.')
    levels = {"post_sample_means": 0.5, "post_sample_q05": 0.05}
    missing = {key: _quantile(model, level) for key, level in levels.items() if adata.uns["mod"].get(key) is None}
    column = model.adata_manager.get_state_registry(REGISTRY_KEYS.BATCH_KEY).original_key
    slides = adata.obs[column]
    adata.obs[column] = slides.astype(str)
    try:
        with mock.patch.dict(adata.uns["mod"], missing):
            return upstream(model)
    finally:
        adata.obs[column] = slides


def plot_history(upstream: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not epochs_trained(model):
        raise RuntimeError("The model has no history to plot. Call train first.")
    return upstream(model, *args, **kwargs)
