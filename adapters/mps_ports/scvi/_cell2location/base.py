"""What cell2location's classes share. A method prepares the device and the parameter store, then runs upstream's."""

import contextlib
import functools
import inspect
import os
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import numpy as np
import torch
from anndata import AnnData
from pyro.infer.autoguide import AutoNormal
from scvi import REGISTRY_KEYS
from scvi.data import AnnDataManager
from scvi.dataloaders import DataSplitter

from ..._core.fallback import NotCovered, report_fallback, report_fast_path
from ..._core.files import staged
from ..._core.private import is_missing
from ..._core.wrapping import Method, wrapped
from .._all_models.accelerator import with_accelerator, with_torchruns_processes, without_mps_warning
from .._all_models.counts import check_counts, row_totals
from .._upstream.scvi_tools import get_max_epochs_heuristic, share_setups, torch_device
from . import after_training
from .data_record import record_data, require_same_data, require_same_genes
from .description import batch_without_counts
from .distributions import Softplus
from .export import posterior_summaries
from .guide import create_parameters, rows_to_start_from
from .parameter_store import ParameterScope, StoreState
from .pyro_models import cast_buffers, port_pyro_model
from .training.checkpoints import ATTRIBUTE as CHECKPOINT_ATTRIBUTE
from .training.checkpoints import Checkpoints
from .training.divergence import DivergenceGuard
from .training.fast import fast_refusal
from .training.runner import RunOptions, runner_class
from .validation import check_categories_used, check_genes, check_priors


def _by_name(method: Method, owner: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all the arguments of a call by name, whether or not ``method`` knows each name."""
    names = list(inspect.signature(method).bind_partial(owner, *args).arguments)[1:]
    return dict(**dict(zip(names, args, strict=True)), **kwargs)


def _sample_posterior(upstream: Method, model: "Cell2locationBase", /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Summarise the posterior in the op core if it covers the call, and otherwise through Pyro, which draws."""
    require_same_data(model)
    options = with_accelerator(_by_name(upstream, model, args, kwargs))
    if (exact := options.pop("exact", False)) and options.get("return_samples"):
        raise ValueError("exact=True draws no samples, so it cannot be given with return_samples=True.")
    with model._scope, torch.no_grad(), without_mps_warning():
        try:
            if model._has_fused_step:
                summaries = posterior_summaries(model, exact, **options)
                report_fast_path("scvi", "Sampling the posterior", "reads the guide alone")
                return summaries
        except NotCovered as reason:
            report_fallback("scvi", "Sampling the posterior", reason)
        return upstream(model, **options)


def _posterior_quantile(
    upstream: Method, model: "Cell2locationBase", /, *args: Any, **kwargs: Any
) -> dict[str, np.ndarray]:
    require_same_data(model)
    options = with_accelerator(_by_name(upstream, model, args, kwargs))
    # The tutorial's export passes this, and quantiles need no samples.
    options.pop("num_samples", None)
    if type(model.module.guide) is AutoNormal:
        if model.module.guide.prototype_trace is None:
            raise RuntimeError("The model has no posterior yet. Call train first.")
        # This guide reads no counts, so one row will do. Upstream would make a dense copy of them all.
        options["data_loader_indices"] = np.arange(1)
    with model._scope, torch.no_grad(), without_mps_warning():
        return upstream(model, **options)


def _save(upstream: Method, model: "Cell2locationBase", /, *args: Any, **kwargs: Any) -> None:
    """Save into a scratch folder first, so that a failure leaves an earlier file whole."""
    # The file names the genes, but not the rows.
    require_same_genes(model)
    options = _by_name(upstream, model, args, kwargs)
    folder = inspect.signature(upstream).bind(model, **options).arguments["dir_path"]
    if Path(folder).exists() and not options.get("overwrite"):
        raise ValueError(f"{folder} already exists. Choose another folder, or pass overwrite=True.")
    with model._scope, staged(folder) as scratch:
        upstream(model, **options | {"dir_path": str(scratch), "overwrite": True})
        # Writing a backed AnnData points it at the new file, which is about to move.
        is_moving = model.adata.isbacked and model.adata.filename.parent.samefile(scratch)
    if is_moving:
        model.adata.file.open(Path(folder) / model.adata.filename.name, "r+")


class _WhileLoading:
    """A mixin that lets ``load`` create the guide's parameters without reading any counts.

    To create them, scvi-tools runs the guide on a batch or, before 1.5, trains for a step.
    """

    _is_loading = True
    module: Any

    @contextlib.contextmanager
    def _construction(self, *args: Any) -> Iterator[None]:
        """Put the module's ``on_load`` off until its saved state shows whether the guide had parameters."""
        with super()._construction(*args):  # type: ignore[misc]
            yield
        module, stores = self.module, list[StoreState | None]()

        def load_state_dict(state: dict[str, Any]) -> object:
            del module.on_load, module.load_state_dict
            # A model that was saved before training has no more than a new one.
            if state.keys() - module.state_dict().keys():
                # Before 1.3, scvi-tools saved no store. The state has the guide's parameters too.
                module.on_load(self, pyro_param_store=stores[0] or {"params": {}, "constraints": {}})
            return module.load_state_dict(state)

        module.on_load = lambda _, pyro_param_store=None: stores.append(pyro_param_store)
        module.load_state_dict = load_state_dict

    def _make_data_loader(self, *_: object, **__: object) -> list[dict[str, torch.Tensor]]:
        return [batch_without_counts(self, rows_to_start_from(self))]

    def train(self, **_: object) -> None:
        create_parameters(self, rows_to_start_from(self))


def _load(upstream: Method, cls: type["Cell2locationBase"], /, *args: Any, **kwargs: Any) -> "Cell2locationBase":
    """Load a file of ours or of stock's into a parameter store of its own."""
    options = with_accelerator(_by_name(upstream, cls, args, kwargs))
    if "allowed_classes_names_list" in inspect.signature(upstream).parameters:
        # scvi-tools 1.4.1 fails on its own default.
        options["allowed_classes_names_list"] = options.get("allowed_classes_names_list") or []
    # scvi-tools loads a file only into a class with the name under which it was saved.
    namesake = types.new_class(cls._upstream.__name__, (_WhileLoading, cls))
    share_setups(namesake, cls)
    try:
        with without_mps_warning():
            target = torch_device(options["accelerator"], options.get("device", "auto"))
    except NotCovered as reason:
        report_fallback("scvi", "Moving a loaded model off the CPU", reason)
        target = "cpu"
    # The model goes to the CPU first, because stock's files can hold float64.
    with (scope := ParameterScope()):
        model = upstream(namesake, **options | {"accelerator": "cpu", "device": "auto"})
    model.__class__ = cls
    model._adopt(scope.state)
    model._use_cells_by_location()
    model.to_device(target)
    return model


def _on_same_data(upstream: Method, model: "Cell2locationBase", /, *args: Any, **kwargs: Any) -> Any:
    require_same_data(model)
    return upstream(model, *args, **kwargs)


def _train_aggressive(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError(
        "train_aggressive fails in cell2location itself with scvi-tools 1.0 and later. Call train, with fast=True "
        "for a fit in fewer epochs."
    )


def finish_class(port: type["Cell2locationBase"]) -> None:
    """Give a model class the methods that keep upstream's signatures, which differ between releases of scvi-tools."""
    wrappers: dict[str, Method] = {
        "sample_posterior": _sample_posterior,
        "posterior_quantile": _posterior_quantile,
        "save": _save,
        "export_posterior": after_training.export_posterior,
        "plot_history": after_training.plot_history,
        "plot_QC": after_training.plot_qc,
        "plot_spatial_QC_across_batches": after_training.plot_spatial_qc,
        # These label the posterior with the data's names.
        "sample2df_obs": _on_same_data,
        "sample2df_vars": _on_same_data,
        "train_aggressive": _train_aggressive,
    }
    present = {name: wrapper for name, wrapper in wrappers.items() if hasattr(port, name)}
    for name, method in wrapped(port._upstream, present).items():
        setattr(port, name, method)
    # A class method is wrapped as the plain function that it holds, so that it binds to our class.
    holder = type("Unbound", (), {"load": port._upstream.load.__func__})
    port.load = classmethod(wrapped(holder, {"load": _load})["load"])
    share_setups(port, port._upstream)


def _totals_for_counts(manager: AnnDataManager) -> contextlib.AbstractContextManager[object]:
    """Let a constructor find each row's total in place of counts on disk, which cannot be summed as it tries."""
    read = manager.get_from_registry

    def get_from_registry(key: str) -> object:
        return row_totals(read(key))[:, None] if key == REGISTRY_KEYS.X_KEY else read(key)

    return mock.patch.object(manager, "get_from_registry", get_from_registry)


class Cell2locationBase:
    """What each model adds to upstream's."""

    _has_fused_step = True
    _is_loading = False
    _train_runner_cls: Any
    _data_splitter_cls: type
    _upstream: Any
    load: Any
    _scope: ParameterScope
    adata: AnnData
    module: Any
    init_params_: dict[str, Any]

    @classmethod
    def _get_setup_method_args(cls, /, **arguments: Any) -> dict[str, Any]:
        """Record upstream's class name, so that stock cell2location loads what is saved."""
        return cls._upstream._get_setup_method_args(**arguments | {"cls": cls._upstream})

    @contextlib.contextmanager
    def _construction(
        self, adata: AnnData, model_class: type | None, priors: dict[str, Any], averaged_by: str | None
    ) -> Iterator[None]:
        """Check the input before upstream's constructor runs, and port the module that it has built afterwards.

        ``averaged_by`` is the registry's key of the categories within which that constructor averages the counts.
        """
        manager = self._get_most_recent_anndata_manager(adata, required=True)  # type: ignore[attr-defined]
        check_genes(adata.var_names)
        check_counts(counts := manager.get_from_registry(REGISTRY_KEYS.X_KEY))
        # A model may be loaded with a part of its data, since the saved state replaces the averages.
        if averaged_by and not self._is_loading:
            check_categories_used(manager, averaged_by)
        if model_class is None:
            check_priors(priors)
        self._scope = ParameterScope()
        with self._scope, contextlib.nullcontext() if hasattr(counts, "sum") else _totals_for_counts(manager):
            yield
        # The saved arguments must not name a class of ours.
        if "model_class" in self.init_params_["non_kwargs"]:
            self.init_params_["non_kwargs"]["model_class"] = model_class
        self._data_record = record_data(self)
        port_pyro_model(self.module.model)
        cast_buffers(self.module)
        self._scope.cover(self.module.model)
        self._scope.cover(self.module.guide)
        if hasattr(self.module.guide, "softplus"):
            self.module.guide.softplus = Softplus()

    def _use_cells_by_location(self) -> None:
        """Give the Pyro model each location's own prior, if this model has those."""
        if (cells := getattr(self, "cells_by_location_", None)) is not None:
            self.module.model.priors_by_row = {"N_cells_per_location": cells}

    def _adopt(self, loaded: StoreState) -> None:
        """Take from a loaded store the parameters that the module does not hold itself."""
        held = {id(parameter) for parameter in self.module.parameters()}
        for name, value in loaded["params"].items():
            if id(self._scope.state["params"].get(name)) not in held:
                self._scope.state["params"][name] = value
                self._scope.state["constraints"][name] = loaded["constraints"][name]

    def _would_scramble_spots(self, options: dict[str, Any]) -> bool:
        """Return whether one minibatch holds all spots, which upstream would shuffle without their parameters."""
        takes_all = (options["batch_size"] or 0) >= self.adata.n_obs and options["train_size"] == 1
        return takes_all and self._data_splitter_cls is DataSplitter and bool(self.module.list_obs_plate_vars["sites"])

    def _train(
        self, options: dict[str, Any], fused: bool, fast: bool, folder: str | os.PathLike[str] | None, seconds: float
    ) -> None:
        """Run upstream's ``train`` with these ``options`` and with our runner."""
        require_same_data(self)
        options, guard = with_torchruns_processes(with_accelerator(options)), DivergenceGuard()
        if options.get("early_stopping") and "validation" in options.get("early_stopping_monitor", "validation"):
            raise ValueError(
                "early_stopping needs a validation loss, which cell2location does not compute. Use fast=True, which "
                'stops once the loss has levelled off, or add early_stopping_monitor="elbo_train".'
            )
        has_own_plan = options.get("training_plan") is not None
        has_own_optimiser = "optim" in (options.get("plan_kwargs") or {}) or options.get("plan_config") is not None
        defaults = inspect.signature(self._upstream.train).parameters
        if fast and (has_own_optimiser or options["lr"] != defaults["lr"].default):
            raise fast_refusal("it was given a learning rate or an optimiser, and has its own")
        fast_max_epochs = None if options["max_epochs"] == defaults["max_epochs"].default else options["max_epochs"]
        vars(self).pop(CHECKPOINT_ATTRIBUTE, None)
        checkpoints = None if folder is None else Checkpoints(self, folder, seconds, guard, fast)
        if checkpoints and checkpoints.epochs_done:
            if not options["max_epochs"] and is_missing(get_max_epochs_heuristic):
                raise ValueError("With this release of scvi-tools, a run that resumes needs max_epochs.")
            total = options["max_epochs"] or get_max_epochs_heuristic(self.adata.n_obs, 1000)
            options["max_epochs"] = max(0, total - checkpoints.epochs_done) if total > 0 else total
        if self._would_scramble_spots(options):
            options["batch_size"] = None
        # Upstream appends to this list.
        options["callbacks"] = list(options.get("callbacks") or ())
        run_options = RunOptions(guard, checkpoints, fused, fast, fast_max_epochs, has_own_plan, has_own_optimiser)
        self._train_runner_cls = functools.partial(runner_class(type(self)._train_runner_cls), run_options)
        try:
            with self._scope, guard.cleanup, without_mps_warning():
                self._upstream.train(self, **options)
        finally:
            del self._train_runner_cls
        guard.raise_if_failed()

    @property
    def device(self) -> torch.device:
        """The device that holds the model."""
        return next(self.module.buffers()).device
