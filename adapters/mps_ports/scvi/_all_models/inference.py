"""Run upstream's inference methods on large minibatches that stay on the device."""

import contextvars
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scvi import settings
from scvi.dataloaders import AnnDataLoader
from scvi.model.base import BaseModelClass, RNASeqMixin
from torch import Tensor, nn

from ..._core import memory
from ..._core.changes import Change
from ..._core.fallback import NotCovered, report_fallback, report_fast_path, require_covered
from ..._core.guard import require_stock
from ..._core.wrapping import Method, with_subclasses, wrapping_changes
from .lazy_tensors import LateReads, lazily_dense, on_host

WORK = "Inference"
# In these methods, neither a cell's result nor its noise depends on the other cells of its minibatch.
CELLWISE_METHODS = (
    "get_latent_representation",
    "get_latent_library_size",
    "get_library_size_factors",
    "get_normalized_expression",
    "get_normalized_accessibility",
    "get_normalized_methylation",
    "get_protein_foreground_probability",
    "get_likelihood_parameters",
    "posterior_predictive_sample",
    "predict",
)
# These models draw variables that all cells of a minibatch share. Only their encoders treat each cell alone.
_MODELS_WITH_SHARED_DRAWS = {"AUTOZI", "DIAGVI", "RESOLVI"}
_PACKAGES_OF_LAYERS = {"scvi", "torch", "pyro", "torch_geometric"}
_DEFAULT_ROWS = 128
# Larger minibatches than this save no more time.
_MOST_ROWS, _MOST_BYTES = 8192, 2**29


class _Call:
    """One call of an inference method.

    Attributes:
        reads: Delays the reads of results, and counts the memory that a minibatch takes.
        budget: The bytes that a minibatch may take, which is 0 if it must keep its size.
        has_loader: Whether the method has made its loader. Any further one belongs to other work.
    """

    def __init__(self, device: torch.device, may_grow: bool) -> None:
        room = min(memory.free(device), memory.capacity(device)) / 8
        self.reads, self.budget, self.has_loader = LateReads(room), min(room, _MOST_BYTES) * may_grow, False


_call: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("call", default=None)


class _GrowingLoader:
    """Gives the rows of upstream's loader in the same order.

    The first minibatch has upstream's size, and shows how much memory the model and the call's options take for each
    row. The others are as large as the budget allows. They double from upstream's size, so that ``mps`` compiles its
    graphs for only a few shapes.
    """

    def __init__(self, loader: AnnDataLoader, call: _Call) -> None:
        self._loader, self._call = loader, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        dataset, indices, least = self._loader.dataset.dataset, self._loader.indices, self._loader.sampler.batch_size
        dtypes = dataset.keys_and_dtypes
        matrices = {
            key: data for key, data in dataset.data.items() if sparse.issparse(data) and dtypes[key] == np.float32
        }
        others = dataset.adata_manager.create_torch_dataset(
            None, {key: dtypes[key] for key in dtypes if key not in matrices}
        )
        done, most, bytes_before = 0, least, self._call.reads.bytes_made
        while done < len(indices):
            size = least * 2 ** (max(1, min(most, len(indices) - done) // least).bit_length() - 1)
            rows = indices[done : done + size]
            batch = self._loader.collate_fn(others[rows])
            batch |= {
                key: lazily_dense(data[rows].tocsr().astype(np.float32, copy=False)) for key, data in matrices.items()
            }
            yield {key: batch[key] for key in dtypes if key in batch}
            if not done:
                most = min(
                    _MOST_ROWS, int(size * self._call.budget / max(1, self._call.reads.bytes_made - bytes_before))
                )
            done += size


def _make_data_loader(upstream: Method, model: BaseModelClass, *args: Any, **kwargs: Any) -> Any:
    loader, call = upstream(model, *args, **kwargs), _call.get()
    if call is None or call.has_loader:
        return loader
    call.has_loader = True
    sampler = getattr(loader, "sampler", None)
    is_plain = (
        type(loader) is AnnDataLoader
        and type(sampler) is torch.utils.data.BatchSampler
        and type(sampler.sampler) is torch.utils.data.SequentialSampler
        and not sampler.drop_last
        and loader.collate_fn is torch.utils.data.default_convert
        # Upstream sorts the rows of each minibatch that it reads from a file.
        and not loader.dataset.dataset.adata_manager.adata.isbacked
    )
    if not is_plain:
        return loader
    report_fast_path("scvi", WORK, "large minibatches that stay on the device")
    return _GrowingLoader(loader, call)


def _require_cellwise(module: nn.Module) -> None:
    """Raise ``NotCovered`` if anything but upstream's own layers, in evaluation mode, could see the minibatches."""
    for layer in module.modules():
        kind = type(layer)
        require_covered(kind.__module__.partition(".")[0] in _PACKAGES_OF_LAYERS, f"it holds a {kind.__name__}")
        require_covered(not layer.training, "its module is in training mode")
        require_covered(
            getattr(layer, "track_running_stats", True), "it normalises each minibatch by its own statistics"
        )
        methods = [name for name in ("forward", "inference", "generative") if hasattr(kind, name)]
        require_stock(layer, methods=methods[kind.forward is nn.Module.forward :], backward=False)


def _is_covered(model: BaseModelClass, given: dict[str, Any]) -> bool:
    """Return whether a call with these arguments runs on a GPU, and may group its cells in any way."""
    module = getattr(model, "module", None)
    if not isinstance(module, nn.Module) or all(parameter.is_cpu for parameter in module.parameters()):
        return False
    # A loader of the user's own is left alone, and importance weights compare all cells on the host.
    if given.get("dataloader") is not None or given.get("data_loader_kwargs") or given.get("weights") == "importance":
        return False
    try:
        _require_cellwise(module)
    except NotCovered as reason:
        report_fallback("scvi", WORK, reason)
        return False
    return True


def _on_device(upstream: Method, model: BaseModelClass, *args: Any, **kwargs: Any) -> Any:
    """Call an inference method with late reads and a growing loader."""
    given = inspect.signature(upstream).bind(model, *args, **kwargs).arguments
    if not _is_covered(model, given):
        return upstream(model, *args, **kwargs)
    shares_draws = any(kind.__name__ in _MODELS_WITH_SHARED_DRAWS for kind in type(model).__mro__)
    is_cellwise = upstream.__name__ == "get_latent_representation" or not shares_draws
    names_a_size = (given.get("batch_size") or kwargs.get("batch_size")) or settings.batch_size != _DEFAULT_ROWS
    call = _Call(next(model.module.parameters()).device, is_cellwise and not names_a_size)
    token = _call.set(call)
    try:
        with call.reads:
            return on_host(upstream(model, *args, **kwargs))
    finally:
        _call.reset(token)


def _normalized_expression(upstream: Method, model: BaseModelClass, *args: Any, **kwargs: Any) -> Any:
    """Spare the method that most models share from decoding cells that it drops, and from copying its result."""
    call = inspect.signature(upstream).bind(model, *args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    if not _is_covered(model, given) or (given["adata"] is None and model.adata is None):
        return upstream(model, *args, **kwargs)
    adata = given["adata"] = model._validate_anndata(given["adata"])
    indices = np.arange(adata.n_obs) if given["indices"] is None else np.asarray(given["indices"])

    if (wanted := given["n_samples_overall"]) is not None:
        if not (
            given["return_numpy"] and given["n_samples"] == 1 and indices.dtype != bool and 0 < wanted < len(indices)
        ):
            return _on_device(upstream, *call.args, **call.kwargs)
        # Differential expression asks for this. Upstream decodes each cell once, and then draws among the results.
        drawn, order = np.unique(np.random.choice(len(indices), wanted), return_inverse=True)
        given.update(indices=indices[drawn], n_samples_overall=None)
        return _on_device(upstream, *call.args, **call.kwargs)[order]

    if given["return_numpy"] or (given["n_samples"] > 1 and not given["return_mean"]):
        return _on_device(upstream, *call.args, **call.kwargs)
    given["return_numpy"] = True
    genes = adata.var_names if given["gene_list"] is None else adata.var_names[adata.var_names.isin(given["gene_list"])]
    # From its release 3 on, pandas would copy the array.
    return pd.DataFrame(_on_device(upstream, *call.args, **call.kwargs), adata.obs_names[indices], genes, copy=False)


def _method_owners() -> list[type]:
    """Return the models of scvi-tools, and the classes that they get their inference from."""
    owners = {owner for model in with_subclasses(BaseModelClass) for owner in model.__mro__} - {BaseModelClass}
    return [owner for owner in owners if owner.__module__.startswith("scvi.")]


def table() -> list[Change]:
    rows = wrapping_changes(BaseModelClass, {"_make_data_loader": _make_data_loader})
    for owner in _method_owners():
        names = [name for name in CELLWISE_METHODS if inspect.isfunction(vars(owner).get(name))]
        wrappers: dict[str, Method] = dict.fromkeys(names, _on_device)
        if owner is RNASeqMixin:
            wrappers["get_normalized_expression"] = _normalized_expression
        rows += wrapping_changes(owner, wrappers)
    return rows
