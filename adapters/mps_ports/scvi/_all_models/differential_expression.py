"""The statistics of differential expression, which all models share."""

import contextvars
import inspect
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scvi import REGISTRY_KEYS
from scvi.data import AnnDataManager
from scvi.model.base import DifferentialComputation

from ..._core import memory
from ..._core.changes import Change
from ..._core.fallback import NotCovered, report_fallback
from ..._core.parity import require_parity
from ..._core.wrapping import Method, wrapping_changes
from .._upstream import scvi_tools
from .device_arrays import DeviceArray

# The fold changes and the sort for their median take about this many times the memory of one group's samples.
_COPIES = 12
_CELLS_TO_COMPARE = 8
# The GPU on which the running comparison computes its fold changes, if there is one.
_device: contextvars.ContextVar[torch.device | None] = contextvars.ContextVar("device", default=None)


def _get_bayes_factors(upstream: Method, computation: DifferentialComputation, *args: Any, **kwargs: Any) -> Any:
    """Note the model's device for the fold changes. The user's own functions get NumPy's arrays, as they expect."""
    given = inspect.signature(upstream).bind(computation, *args, **kwargs).arguments
    is_plain = given.get("mode") != "vanilla" and not any(map(callable, given.values()))
    model = getattr(getattr(computation.model_fn, "func", computation.model_fn), "__self__", None)
    device = torch.device(getattr(model, "device", "cpu"))
    token = _device.set(device if is_plain and device.type != "cpu" else None)
    try:
        return upstream(computation, *args, **kwargs)
    finally:
        _device.reset(token)


def _pairs_sampler(upstream: Method, *args: Any, **kwargs: Any) -> Any:
    """Upload the paired samples, each of shape (samples, genes), so that the code which compares them runs there."""
    pair, device = upstream(*args, **kwargs), _device.get()
    are_plain = all(type(each) is np.ndarray and each.dtype == np.float32 and each.ndim == 2 for each in pair)
    if device is None or not are_plain or not pair[0].size:
        return pair
    if _COPIES * pair[0].nbytes > min(memory.free(device), memory.capacity(device)) / 2:
        return pair
    return tuple(DeviceArray(torch.from_numpy(np.ascontiguousarray(each)).to(device), each.dtype) for each in pair)


def _count_statistics(manager: AnnDataManager, *groups: np.ndarray) -> dict[str, np.ndarray]:
    """Return each gene's mean count, share of cells with a count and mean normalised count, in both groups."""
    counts, found = manager.get_from_registry(REGISTRY_KEYS.X_KEY), {}
    scaling = manager.adata.obs["_scvi_raw_norm_scaling"].to_numpy()
    for number, cells in enumerate(groups, 1):
        rows = counts[cells]
        rows.sum_duplicates()
        weights = np.stack([np.ones_like(scaling[cells]), scaling[cells]]) / len(cells)
        found[f"raw_mean{number}"], found[f"raw_normalized_mean{number}"] = (rows.T @ each for each in weights)
        rows.data = (rows.data != 0).astype(np.int32)
        found[f"non_zeros_proportion{number}"] = rows.T @ np.ones(len(cells), np.int32) / len(cells)
    return found


def _raw_counts_properties(upstream: Method, manager: AnnDataManager, *args: Any, **kwargs: Any) -> Any:
    """Summarise sparse counts without upstream's copies. Its result for a few cells is the check and the template."""
    counts = manager.get_from_registry(REGISTRY_KEYS.X_KEY)
    groups = [np.arange(counts.shape[0])[cells] for cells in args[:2]]
    if not isinstance(counts, sparse.csr_matrix) or len(args) != 2 or kwargs or not all(map(len, groups)):
        return upstream(manager, *args, **kwargs)
    few = [cells[:_CELLS_TO_COMPARE] for cells in groups]
    template = upstream(manager, *few)
    try:
        require_parity(
            lambda: list(map(_count_statistics(manager, *few).get, template)),
            lambda: template,
            1e-5,
            torch.device("cpu"),
        )
    except NotCovered as reason:
        report_fallback("scvi", "Summarising the counts", reason)
        return upstream(manager, *args)
    found = _count_statistics(manager, *groups)
    return {name: found[name].astype(example.dtype) for name, example in template.items()}


def table() -> list[Change]:
    wrappers: dict[str, Method] = {
        scvi_tools.PAIRS_SAMPLER: _pairs_sampler,
        scvi_tools.RAW_COUNTS_PROPERTIES: _raw_counts_properties,
    }
    return [
        *scvi_tools.wrapping("Differential expression", wrappers),
        *wrapping_changes(DifferentialComputation, {"get_bayes_factors": _get_bayes_factors}),
    ]
