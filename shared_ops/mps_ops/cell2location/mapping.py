"""cell2location's model of the cell types' abundances at the spots of a slide."""

import functools
import warnings
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._broadcast import slices
from ..runtime import KernelFallbackWarning, KernelGate
from ..special import matmul
from ..svi import check
from ..svi.counts import WIDE_COUNT, Counts, DenseCounts
from ..svi.minibatches import Minibatch
from ..svi.model import (
    CountModel,
    Draw,
    Gamma,
    Gradient,
    LogNormal,
    Numbers,
    Sampler,
    Site,
    Term,
    Values,
    gamma_site,
    hierarchical_site,
    one_hot,
    require_codes,
)
from ..svi.plain_likelihood import dense_likelihood
from ..svi.sparse_counts import SparseCounts
from .genes import BACKGROUND, INVERSE_ROOT, TRIAL_PRIORS, GenePriors, dispersion
from .mapping_kernels import MappingKernels
from .mapping_tiles import MAX_KERNEL_TYPES, ROWS_PER_GROUP, MappingTensors, Tiling
from .sparse_plain import sparse_likelihood

# Upstream's names for the sites.
CELLS, GROUPS_PER_SPOT, LOADINGS = "n_s_cells_per_location", "b_s_groups_per_location", "z_sr_groups_factors"
ABUNDANCE, DETECTION, DETECTION_MEAN = "w_sf", "detection_y_s", "detection_mean_y_e"
SENSITIVITY, COMPOSITION = "m_g", "x_fr_group2fact"
_EXPRESSION, _DETECTION_CONCENTRATION = "u_sf_mRNA_factors", "detection_hyp_prior_alpha"
# A gene of a Visium slide has about half this many distinct counts, on average.
_USUAL_DISTINCT_COUNTS = 32


class MappingPriors(NamedTuple):
    """The numbers that upstream's model takes as its priors. The concentration of ``cells`` may differ by spot."""

    sensitivity_mean: Gamma
    sensitivity_spread_rate: float
    cells: Gamma
    groups_per_spot: float
    groups: int
    types_per_group: float
    abundance_rate: float
    detection_mean: Gamma
    detection_concentration: Numbers
    genes: GenePriors


class MappingModel(CountModel):
    """The mean of a count is ``detection * (sensitivity * (abundance @ signatures) + background)``.

    Args:
        signatures: Each cell type's mean counts, of shape (types, genes).
        batches: Each spot's batch, of shape (spots,), as numbers below ``batch_count``.
        batch_count: The number of batches, which are usually slides.
        priors: The priors.
        device: Where training runs.
        dtype: float32, or float64 for a reference on the CPU.
    """

    rows_per_group = ROWS_PER_GROUP

    def __init__(
        self,
        signatures: np.ndarray,
        batches: np.ndarray,
        batch_count: int,
        priors: MappingPriors,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        require_codes(batches, batch_count, "batches")
        (types, genes), spots, groups = signatures.shape, len(batches), priors.groups
        sites = {
            CELLS: Site((spots, 1)),
            GROUPS_PER_SPOT: Site((spots, 1)),
            LOADINGS: Site((spots, groups)),
            ABUNDANCE: Site((spots, types)),
            DETECTION: Site((spots, 1)),
            "m_g_mean": gamma_site(1, 1, priors.sensitivity_mean),
            "m_g_alpha_e_inv": gamma_site(1, 1, Gamma(1.0, priors.sensitivity_spread_rate)),
            SENSITIVITY: hierarchical_site(1, genes, "m_g_mean", "m_g_alpha_e_inv"),
            "k_r_factors_per_groups": gamma_site(groups, 1, Gamma(priors.types_per_group, 1.0)),
            COMPOSITION: Site((groups, types), (Term(1 / types, "k_r_factors_per_groups"), Term(1 / types))),
            DETECTION_MEAN: gamma_site(batch_count, 1, priors.detection_mean),
            **priors.genes.sites(batch_count, batch_count, genes),
        }
        super().__init__(sites, batches, genes, device, dtype)
        self.derived_sites = {_EXPRESSION: sites[ABUNDANCE], _DETECTION_CONCENTRATION: sites[DETECTION_MEAN]}
        self.spots, self.types, self.groups, self.batch_count = spots, types, groups, batch_count
        self.signatures, self.batches = self.tensor(signatures), self.tensor(batches, torch.int32)
        self.detection_concentration = self.column(priors.detection_concentration, batch_count)
        cells, rate = priors.cells
        self.expected_cells = self.column(cells / rate, spots)
        # mapping_priors.metal names these three.
        self.local_priors = self.tensor(np.array([rate, priors.groups_per_spot, priors.abundance_rate]))

    def _batch_one_hot(self, rows: Tensor) -> Tensor:
        return one_hot(self.batches.index_select(0, rows).unsqueeze(1), self.batch_count, self.dtype)

    def priors(self, values: Values, rows: Tensor) -> dict[str, tuple[Tensor, ...]]:
        cells_rate, groups_mean, abundance_rate = self.local_priors
        cells_mean = self.expected_cells.index_select(0, rows)
        abundance_mean, in_batch = matmul(values[LOADINGS], values[COMPOSITION]), self._batch_one_hot(rows)
        return super().priors(values, rows) | {
            CELLS: (cells_rate * cells_mean, cells_mean),
            GROUPS_PER_SPOT: (groups_mean, groups_mean),
            LOADINGS: (values[GROUPS_PER_SPOT] / self.groups, values[CELLS] / self.groups),
            ABUNDANCE: (abundance_mean * abundance_rate, abundance_mean),
            DETECTION: (in_batch @ self.detection_concentration, in_batch @ values[DETECTION_MEAN]),
        }

    def mean_factors(self, values: Values, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [mapping_factors(values, self.signatures, self._batch_one_hot(rows))]

    def dispersions(self, values: Values) -> Tensor:
        return dispersion(values[INVERSE_ROOT])

    def dispersion_rows(self, rows: np.ndarray) -> np.ndarray:
        return self.keys[rows]

    def plain_likelihood(self, values: Values, counts: Counts, minibatch: Minibatch, step: int) -> Tensor:
        if not (isinstance(counts, SparseCounts) and self.device.type == "cpu"):
            return dense_likelihood(self, values, counts, minibatch)
        spot_factors = torch.cat([values[ABUNDANCE] * values[DETECTION], values[DETECTION]], 1)
        type_factors = self.signatures * values[SENSITIVITY]
        parts = spot_factors, type_factors, values[BACKGROUND], self.dispersions(values)
        return sparse_likelihood(*parts, self.keys, counts, minibatch, step)

    def derived(self, values: Values) -> Values:
        return {
            _EXPRESSION: values[ABUNDANCE] * matmul(values[SENSITIVITY], self.signatures.T),
            _DETECTION_CONCENTRATION: self.detection_concentration,
        }

    def derived_posterior(self, posterior: dict[str, LogNormal]) -> dict[str, LogNormal]:
        # A cell's total expression is a sum over the genes. That varies so little that a log-normal describes it well.
        sensitivity, abundance = posterior[SENSITIVITY], posterior[ABUNDANCE]
        terms = (self.signatures * sensitivity.mean).clamp(min=torch.finfo(self.dtype).tiny)
        per_cell = terms.sum(1)
        variance = ((terms / per_cell[:, None]).square() * sensitivity.variance.expm1()).sum(1).log1p()
        constant = self.detection_concentration
        return {
            _EXPRESSION: LogNormal(abundance.location + (per_cell.log() - variance / 2), abundance.variance + variance),
            _DETECTION_CONCENTRATION: LogNormal(constant.log(), torch.zeros_like(constant)),
        }

    def posterior_draws(self, names: Collection[str], sampler: Sampler) -> Iterator[tuple[str, slice, Tensor]]:
        special = {_DETECTION_CONCENTRATION}
        if _DETECTION_CONCENTRATION in names:
            yield _DETECTION_CONCENTRATION, slice(None), self.detection_concentration
        if _EXPRESSION in names:
            special |= {SENSITIVITY, ABUNDANCE, _EXPRESSION}
            yield from (block for block in self._expression_draws(sampler) if block[0] in names)
        yield from super().posterior_draws([name for name in names if name not in special], sampler)

    def _expression_draws(self, sampler: Sampler) -> Iterator[tuple[str, slice, Tensor]]:
        """Yield the sensitivities, the abundances, and each cell type's total expression, from the same draws."""
        expression_per_cell = self.signatures.new_zeros(self.types, sampler.samples)
        for block in slices(self.genes, sampler.elements_per_block):
            sensitivity = sampler.draw(SENSITIVITY, block)
            expression_per_cell += matmul(self.signatures[:, block].contiguous(), sensitivity)
            yield SENSITIVITY, block, sensitivity
        whole_spots = max(1, sampler.elements_per_block // self.types) * self.types
        for block in slices(self.spots * self.types, whole_spots):
            abundance = sampler.draw(ABUNDANCE, block)
            yield ABUNDANCE, block, abundance
            expression = abundance.view(-1, *expression_per_cell.shape) * expression_per_cell
            yield _EXPRESSION, block, expression.flatten(0, 1)

    def has_kernels(self, storage: type[Counts]) -> bool:
        if self.types > MAX_KERNEL_TYPES:
            if self.device.type != "cpu":
                message = f"The mapping kernels take up to {MAX_KERNEL_TYPES} cell types, so plain torch runs instead."
                warnings.warn(message, KernelFallbackWarning, stacklevel=1)
            return False
        return _gate(Tiling.for_types(self.types), issubclass(storage, SparseCounts)).is_open(self.device)

    def kernels(self, draw: Draw, gradient: Gradient, counts: Counts) -> MappingKernels:
        # mapping_layout.metal reads these in this order.
        sizes = [self.spots, self.genes, self.types, self.groups]
        sites = [CELLS, GROUPS_PER_SPOT, LOADINGS, ABUNDANCE, DETECTION]
        sites += [SENSITIVITY, BACKGROUND, INVERSE_ROOT, DETECTION_MEAN]
        layout = self.tensor(np.array([*sizes, *(self.offsets[name] for name in sites)]), torch.int32)
        tiling = Tiling.for_types(self.types)
        signatures = torch.nn.functional.pad(self.signatures.T, (0, tiling.columns - self.types)).contiguous()
        values, grads = self.split(draw.values), self.split(gradient.of_logs)
        tensors = MappingTensors(layout, signatures, self.batches, self.keys, self.batch_count, draw, gradient)
        return MappingKernels(
            tiling,
            tensors,
            counts,
            priors=torch.cat([self.local_priors, self.detection_concentration.flatten()]),
            expected_cells=self.expected_cells,
            loadings=values[LOADINGS],
            composition=(values[COMPOSITION], grads[COMPOSITION]),
        )

    def scratch_bytes(self, rows: int) -> int:
        slots = (rows // ROWS_PER_GROUP + min(rows, self.batch_count)) * ROWS_PER_GROUP
        likelihood = Tiling.for_types(self.types).scratch_floats(slots, self.genes)
        # Each gene of each batch has a term of the ELBO, and a tally of two numbers for each of its distinct counts.
        by_gene = self.batch_count * self.genes * (2 + 2 * min(_USUAL_DISTINCT_COUNTS, rows // self.batch_count))
        return 4 * (likelihood + by_gene + self.spots * (self.types + self.groups + 2))


def mapping_factors(values: Values, signatures: Tensor, batch_one_hot: Tensor) -> tuple[Tensor, Tensor]:
    """Return two matrices whose product is the counts' mean, so that no other matrix of that size is built.

    Args:
        values: The sites, by upstream's names.
        signatures: Of shape (types, genes).
        batch_one_hot: Of shape (rows, batches).

    Returns:
        Matrices of shapes (rows, types + batches) and (types + batches, genes).
    """
    spot_factors = torch.cat([values[ABUNDANCE], batch_one_hot], 1) * values[DETECTION]
    return spot_factors, torch.cat([signatures * values[SENSITIVITY], values[BACKGROUND]])


def _probe(types: int, is_sparse: bool, device: torch.device, kernel: bool) -> list[Tensor]:
    """Train on two batches of a small slide, first with two bytes a count and then with four."""
    random, spots, genes = np.random.default_rng(0), 47, 37
    # Faint genes take the series for sparse counts, and bright ones the exact terms.
    signatures = random.gamma(1, 4 / types, (types, genes)) * np.geomspace(1e-3, 1, genes)
    cells = Gamma(np.linspace(6.0, 20.0, spots), 1.5)
    priors = MappingPriors(
        Gamma(1.0, 1.0), 3.0, cells, 7.0, 5, 1.0, 5.0, Gamma(10.0, 8.0), np.array([20.0, 9.0]), TRIAL_PRIORS
    )
    batches = (np.arange(spots) % 9 == 0).astype(np.int64)
    model = MappingModel(signatures, batches, 2, priors, device, torch.float32 if kernel else torch.float64)
    matrix, storage = random.negative_binomial(1, 0.3, (spots, genes)), SparseCounts if is_sparse else DenseCounts
    return [
        result for largest in (1, WIDE_COUNT) for result in check.trial_steps(model, storage, matrix, largest, kernel)
    ]


@functools.cache
def _gate(tiling: Tiling, is_sparse: bool) -> KernelGate:
    """Each variant of the kernels is compiled apart, and so is checked apart. The tutorial's has the plain name."""
    name = "cell2location mapping step"
    if is_sparse:
        name += " on sparse counts"
    if tiling != Tiling.for_types(34):
        name += f" for up to {tiling.max_types} cell types"
    return KernelGate(name, functools.partial(_probe, tiling.max_types - 1, is_sparse), check.TOLERANCE)


# The doctor checks the gates that exist, so the tutorial's two are made now.
_gate(Tiling.for_types(34), False)
_gate(Tiling.for_types(34), True)
