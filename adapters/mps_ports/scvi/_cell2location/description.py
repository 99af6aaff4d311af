"""Describe a default model to the op core."""

from typing import Any

import numpy as np
import torch
from scvi import REGISTRY_KEYS
from scvi.model.base import BaseModelClass
from torch import Tensor

from mps_ops import cell2location, svi

from ..._core.fallback import NotCovered, require_covered
from .parameter_store import require_stock_in_scope
from .pyro_models import LocationModel, ReferenceModel, StockLocationModel, StockReferenceModel


def _categories(model: BaseModelClass, key: str) -> np.ndarray:
    """Return the codes of a registered categorical field, of shape (rows, columns)."""
    return np.asarray(model.adata_manager.get_from_registry(key)).astype(np.int64)


class _Buffers:
    """Reads the priors that upstream's model keeps as buffers."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module

    def array(self, name: str) -> np.ndarray:
        return self._module.get_buffer(name).cpu().double().numpy()

    def number(self, name: str) -> float:
        require_covered((array := self.array(name)).size == 1, f"its prior {name} is not one number")
        return array.item()

    def gamma(self, stem: str) -> svi.Gamma:
        return svi.Gamma(self.array(f"{stem}_alpha"), self.array(f"{stem}_beta"))

    def gene_priors(self) -> cell2location.GenePriors:
        stems = ("gene_add_alpha_hyp_prior", "gene_add_mean_hyp_prior", "alpha_g_phi_hyp_prior")
        return cell2location.GenePriors(*map(self.gamma, stems))


def _mapping(model: BaseModelClass, rows: slice, device: torch.device, dtype: torch.dtype) -> svi.CountModel:
    source = model.module.model
    buffers = _Buffers(source)
    number = buffers.number
    sensitivity_rate, cells_rate = number("m_g_mu_mean_var_ratio_hyp"), number("N_cells_mean_var_ratio")
    by_spot = "N_cells_per_location" in source.priors_by_row
    cells = (
        source.priors_by_row["N_cells_per_location"][rows].astype(float) if by_spot else number("N_cells_per_location")
    )
    priors = cell2location.MappingPriors(
        sensitivity_mean=svi.Gamma(number("m_g_mu_hyp") * sensitivity_rate, sensitivity_rate),
        sensitivity_spread_rate=number("m_g_alpha_hyp_mean"),
        cells=svi.Gamma(cells * cells_rate, cells_rate),
        groups_per_spot=number("B_groups_per_location"),
        groups=source.n_groups,
        types_per_group=number("factors_per_groups"),
        abundance_rate=number("w_sf_mean_var_ratio_tensor"),
        detection_mean=buffers.gamma("detection_mean_hyp_prior"),
        detection_concentration=buffers.array("detection_hyp_prior_alpha"),
        genes=buffers.gene_priors(),
    )
    batches = _categories(model, REGISTRY_KEYS.BATCH_KEY).ravel()[rows]
    return cell2location.MappingModel(buffers.array("cell_state"), batches, source.n_batch, priors, device, dtype)


def _regression(model: BaseModelClass, rows: slice, device: torch.device, dtype: torch.dtype) -> svi.CountModel:
    source = model.module.model
    buffers = _Buffers(source)
    covariates = source.n_extra_categoricals or ()
    keys = [REGISTRY_KEYS.LABELS_KEY, REGISTRY_KEYS.BATCH_KEY]
    if covariates:
        keys.append(REGISTRY_KEYS.CAT_COVS_KEY)
    categories = np.hstack([_categories(model, key) for key in keys])[rows]
    priors = cell2location.RegressionPriors(
        buffers.gamma("detection_mean_hyp_prior"), buffers.gamma("gene_tech_prior"), buffers.gene_priors()
    )
    levels = [source.n_factors, source.n_batch, *covariates]
    return cell2location.RegressionModel(source.n_vars, categories, levels, priors, device, dtype)


def stock_class(source: torch.nn.Module) -> Any:
    """Return upstream's class of a default Pyro model."""
    return StockLocationModel if isinstance(source, StockLocationModel) else StockReferenceModel


def require_default_model(source: torch.nn.Module) -> None:
    """Raise ``NotCovered`` unless this Pyro model is a default one, used in the default way."""
    require_covered(type(source) in (LocationModel, ReferenceModel), f"{type(source).__name__} is not a default model")
    require_stock_in_scope(source, type(source), stock_class(source))
    require_covered(not getattr(source, "training_wo_observed", False), "it is set to train without the counts")
    require_covered(not getattr(source, "dropout_p", 0), "it drops counts out")


def describe(
    model: BaseModelClass, device: torch.device, dtype: torch.dtype = torch.float32, rows: slice = slice(None)
) -> svi.CountModel:
    """Return the op core's version of a model, with the priors that its buffers hold.

    Args:
        model: A ``Cell2locationMPS`` or a ``RegressionModelMPS``.
        device: Where the description keeps its tensors.
        dtype: float32, or float64 for a reference on the CPU.
        rows: The rows of the counts that it covers.

    Raises:
        NotCovered: If the model is not a default one.
    """
    require_default_model(source := model.module.model)
    try:
        description = (_mapping if type(source) is LocationModel else _regression)(model, rows, device, dtype)
    except (AttributeError, ValueError) as error:
        raise NotCovered(f"its priors are not the expected ones ({error})") from error
    require_covered(description.genes == model.adata.n_vars, "its signatures are not of the data's genes")
    return description


def batch_without_counts(model: BaseModelClass, rows: np.ndarray) -> dict[str, Tensor]:
    """Return what upstream's loader gives for these rows, with counts of zero that take no memory."""
    keys = [key for key in model.adata_manager.data_registry if key != REGISTRY_KEYS.X_KEY]
    arrays = model.adata_manager.create_torch_dataset(data_and_attributes=keys)[rows]
    counts = torch.zeros(1, 1, device=model.device).expand(len(rows), model.adata.n_vars)
    return {key: torch.tensor(array).to(model.device) for key, array in arrays.items()} | {REGISTRY_KEYS.X_KEY: counts}
