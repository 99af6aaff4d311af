"""Upstream's Pyro models, with safe distributions and the fused likelihood. The priors stay upstream's code."""

import contextlib
import functools
import logging
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyro
import torch
from cell2location.models import (
    LocationModelLinearDependentWMultiExperimentLocationBackgroundNormLevelGeneAlphaPyroModel as StockLocationModel,
)
from pyro.poutine.messenger import Messenger
from scipy import sparse
from scvi import REGISTRY_KEYS
from scvi.data import AnnDataManager
from torch import Tensor

import mps_ops
from mps_ops.cell2location import dispersion, mapping_factors, regression_factors
from mps_ops.special import UNSAFE_LENGTH
from mps_ops.svi import one_hot

from ..._core.private import is_missing
from ..._core.products import SplitProducts
from .._upstream.cell2location import StockReferenceModel, StockWTAModel
from .data_record import require_as_registered
from .distributions import NegativeBinomial, SafeDistributions, use_accurate_softplus
from .expression import Samples, counts_by_cell_type

# This undoes a registration that importing cell2location has just made.
use_accurate_softplus()

logger = logging.getLogger(__name__)

Sites = dict[str, Tensor]


def safe_products(counts: object) -> contextlib.AbstractContextManager[Any]:
    """Return a context that splits matrix products, if these counts are large enough to meet the M1 and M2 bug."""
    # The margin is for the encoder, whose input has columns for batches and gene clusters too.
    exposed = isinstance(counts, Tensor) and counts.is_mps and max(counts.shape) + 4096 >= UNSAFE_LENGTH
    return SplitProducts() if exposed else contextlib.nullcontext()


class _SafeModel(torch.nn.Module):
    """A mixin that runs any model with our distributions. It goes before the model's class among the bases."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with SafeDistributions(), safe_products(args[0] if args else None):
            return super().forward(*args, **kwargs)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Name the original class in a pickle, since pickle cannot find one that was made at run time."""
        return _blank, (type(self).__bases__[1],), self.__getstate__()


def _blank(model_class: type) -> object:
    """Return an empty instance of the ported class, for pickle to fill."""
    return object.__new__(ported(model_class))


class _PriorsByRow(torch.nn.Module):
    """A mixin for priors that differ from row to row, of which a minibatch needs only its own.

    Attributes:
        priors_by_row: An array with a row for each row of the counts, by the name of the buffer that it overrules.
    """

    priors_by_row: Mapping[str, np.ndarray] = types.MappingProxyType({})

    @contextlib.contextmanager
    def priors_of(self, rows: Tensor) -> Iterator[None]:
        """Let upstream's code find the priors of these rows in its buffers."""
        originals = {name: self.get_buffer(name) for name in self.priors_by_row}
        for name, original in originals.items():
            values = torch.from_numpy(self.priors_by_row[name]).to(original)
            self._buffers[name] = values.index_select(0, rows.reshape(-1).to(values.device))
        try:
            yield
        finally:
            self._buffers.update(originals)


class _FusedModel(_PriorsByRow):
    """A mixin for a default model whose likelihood the subclass replaces. It goes first among the bases."""

    n_batch: int
    n_factors: int

    def create_plates(self, x_data: Tensor, idx: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Upstream squeezes the indices, which leaves none of their axes for a last batch of one row.
        self._plate = super().create_plates(x_data, idx.reshape(-1), *args, **kwargs)  # type: ignore[misc]
        return self._plate

    def _observe(self, counts: Tensor, parameters: Callable[[], tuple[Tensor, Tensor]]) -> None:
        """Observe the counts inside the plate that the priors used, since a run may create a plate only once."""
        with self._plate:
            pyro.sample("data_target", NegativeBinomial(parameters, counts.shape), obs=counts)


def _with_levels_in_use(samples: Samples, codes: np.ndarray, *sites: str) -> Samples:
    """Keep these sites' rows for the categories that occur, since upstream's ``compute_expected`` encodes no others."""
    return {**samples, **{site: samples[site][np.unique(codes)] for site in sites}}


class _SparseExpression:
    """A mixin that splits the counts among the cell types, in memory that follows the counts above zero."""

    cell_state_mat: np.ndarray

    def expression_of_cell_types(
        self, samples: Samples, manager: AnnDataManager, cell_types: Iterable[int], rows: np.ndarray | None = None
    ) -> Iterator[sparse.csr_matrix]:
        """Yield the matrices of ``compute_expected_per_cell_type`` for some cell types, one at a time."""
        require_as_registered(manager)
        return counts_by_cell_type(samples, self.cell_state_mat, manager, cell_types, rows)

    def compute_expected_per_cell_type(
        self, samples: Samples, adata_manager: AnnDataManager, ind_x: np.ndarray | None = None
    ) -> dict[str, Any]:
        """Return each cell type's share of the counts, as upstream does.

        Args:
            samples: One summary of the posterior, such as ``model.samples["post_sample_q05"]``.
            adata_manager: The model's ``adata_manager``.
            ind_x: The locations to use. None means all.

        Returns:
            Under "mu" a sparse matrix of shape (locations, genes) for each cell type, and under "ind_x" the locations.
        """
        rows = None if ind_x is None else ind_x.astype(int)
        matrices = self.expression_of_cell_types(samples, adata_manager, range(self.cell_state_mat.shape[1]), rows)
        return {"mu": list(matrices), "ind_x": np.arange(adata_manager.adata.n_obs) if rows is None else rows}


class LocationModel(_FusedModel, _SparseExpression, StockLocationModel):
    """The mapping model: upstream's priors, and then our likelihood."""

    cell_state: Tensor
    dropout: torch.nn.Dropout
    training_wo_observed: bool
    training_wo_initial: bool

    def forward(self, x_data: Tensor, idx: Tensor, batch_index: Tensor) -> None:
        without_counts, without_initial = self.training_wo_observed, self.training_wo_initial
        # With both flags set, upstream's model is its priors alone.
        if not without_counts:
            self.training_wo_observed = self.training_wo_initial = True
        try:
            with SafeDistributions() as sites, safe_products(x_data), self.priors_of(idx):
                super().forward(x_data, idx, batch_index)
        finally:
            self.training_wo_observed, self.training_wo_initial = without_counts, without_initial
        if not without_counts:
            counts = self.dropout(x_data) if self.dropout_p != 0 else x_data
            self._observe(counts, functools.partial(self._likelihood, sites.values, batch_index))

    def compute_expected(self, samples: Samples, adata_manager: AnnDataManager, *args: Any, **kwargs: Any) -> Any:
        batches = adata_manager.get_from_registry(REGISTRY_KEYS.BATCH_KEY)
        samples = _with_levels_in_use(samples, batches, "s_g_gene_add", "alpha_g_inverse")
        return super().compute_expected(samples, adata_manager, *args, **kwargs)

    def _likelihood(self, sites: Sites, batch_index: Tensor) -> tuple[Tensor, Tensor]:
        """Return the counts' mean, of shape (rows, genes), and the dispersions, which broadcast to it."""
        batches = one_hot(batch_index.reshape(-1, 1), self.n_batch, sites["w_sf"].dtype)
        dispersions = dispersion(sites["alpha_g_inverse"])
        if self.n_batch > 1:
            dispersions = mps_ops.matmul(batches, dispersions)
        return mps_ops.matmul(*mapping_factors(sites, self.cell_state, batches)), dispersions


class WTAModel(_PriorsByRow, _SparseExpression, StockWTAModel):
    """The model of GeoMx data: upstream's own, with our distributions and so with the fused likelihood."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Upstream uses this buffer whole, and so fails on a minibatch.
        self.priors_by_row = {"neg_probe_alpha": self.get_buffer("neg_probe_alpha").numpy().copy()}

    def forward(self, x_data: Tensor, neg_data: Tensor, n_nuclei: Tensor, idx: Tensor, batch_index: Tensor) -> None:
        with SafeDistributions(), safe_products(x_data), self.priors_of(idx):
            super().forward(x_data, neg_data, n_nuclei, idx, batch_index)

    def create_plates(
        self, x_data: Tensor, neg_data: Tensor, n_nuclei: Tensor, idx: Tensor, batch_index: Tensor
    ) -> Any:
        return super().create_plates(x_data, neg_data, n_nuclei, idx.reshape(-1), batch_index)


class _PriorsDone(Exception):
    """Ends upstream's model before it reaches its own likelihood."""


class _StopAfter(Messenger):
    """Raises ``_PriorsDone`` once the named site has been sampled."""

    def __init__(self, site: str) -> None:
        super().__init__()
        self._site = site

    def _pyro_post_sample(self, message: dict[str, Any]) -> None:
        if message["name"] == self._site:
            raise _PriorsDone


class ReferenceModel(_FusedModel, StockReferenceModel):
    """The regression model: upstream's priors, and then our likelihood."""

    n_extra_categoricals: list[int] | None

    def forward(
        self,
        x_data: Tensor,
        idx: Tensor,
        batch_index: Tensor,
        label_index: Tensor,
        extra_categoricals: Tensor,
    ) -> None:
        indices = batch_index, label_index, extra_categoricals
        # This model has no switch for its likelihood, which follows its last prior.
        with SafeDistributions() as sites, contextlib.suppress(_PriorsDone), _StopAfter("alpha_g_inverse"):
            super().forward(x_data, idx, *indices)
        self._observe(x_data, functools.partial(self._likelihood, sites.values, *indices))

    def compute_expected(self, samples: Samples, adata_manager: AnnDataManager, ind_x: np.ndarray | None = None) -> Any:
        read = adata_manager.get_from_registry
        samples = _with_levels_in_use(samples, read(REGISTRY_KEYS.BATCH_KEY), "s_g_gene_add", "detection_mean_y_e")
        samples = _with_levels_in_use(samples, read(REGISTRY_KEYS.LABELS_KEY), "per_cluster_mu_fg")
        if self.n_extra_categoricals is not None:
            # Upstream encodes the covariates of the chosen cells alone.
            codes = np.asarray(read(REGISTRY_KEYS.CAT_COVS_KEY), int)[
                slice(None) if ind_x is None else ind_x.astype(int)
            ]
            first_rows = np.cumsum([0, *self.n_extra_categoricals[:-1]])
            samples = _with_levels_in_use(samples, codes + first_rows, "detection_tech_gene_tg")
        return super().compute_expected(samples, adata_manager, ind_x)

    def _likelihood(
        self, sites: Sites, batch_index: Tensor, label_index: Tensor, covariates: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the counts' mean, of shape (rows, genes), and the dispersions, of shape (1, genes)."""

        def encode(index: Tensor, levels: int) -> Tensor:
            return one_hot(index.reshape(-1, 1), levels, sites["per_cluster_mu_fg"].dtype)

        effects = None
        if self.n_extra_categoricals is not None:
            effects = torch.cat([encode(covariates[:, i], n) for i, n in enumerate(self.n_extra_categoricals)], 1)
        labels, batches = encode(label_index, self.n_factors), encode(batch_index, self.n_batch)
        products = [mps_ops.matmul(*pair) for pair in regression_factors(sites, labels, batches, effects)]
        return functools.reduce(torch.mul, products), dispersion(sites["alpha_g_inverse"])


@functools.cache
def ported(model_class: type) -> type:
    """Return the class that takes the place of an upstream model class, or of a user's own."""
    ours = {StockLocationModel: LocationModel, StockReferenceModel: ReferenceModel, StockWTAModel: WTAModel}
    if model_class in ours:
        return ours[model_class]
    logger.info("%s is no default model, so it builds its own mean for the fused likelihood.", model_class.__name__)
    return type(model_class.__name__, (_SafeModel, model_class), {})


def class_to_build(model_class: type | None, default: type) -> type | None:
    """Return the ``model_class`` for upstream's constructor. None leaves it the choice, if its default has moved."""
    return None if model_class is None and is_missing(default) else ported(model_class or default)


def port_pyro_model(model: torch.nn.Module) -> None:
    """Give a model that upstream has chosen itself our distributions."""
    if not isinstance(model, _SafeModel | _PriorsByRow):
        model.__class__ = ported(type(model))  # type: ignore[arg-type]


def cast_buffers(module: torch.nn.Module) -> None:
    """Make the priors float32: ``mps`` has no float64, and has crashed on integers among floats."""
    for owner in module.modules():
        for name, buffer in owner.named_buffers(recurse=False):
            # In a user's own model, an array of integers may hold indices.
            number = buffer.dim() == 0 or isinstance(owner, _PriorsByRow) or name.startswith("init_val_")
            if buffer.is_floating_point() or (number and buffer.dtype != torch.bool):
                setattr(owner, name, buffer.float())
