"""cell2location's model of the expression signatures of labelled single cells."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from .._broadcast import slices
from ..runtime import KernelGate, Library, commit
from ..svi import check
from ..svi.counts import COUNTS_PER_LAUNCH, WIDE_COUNT, Counts, DenseCounts
from ..svi.minibatches import Minibatch
from ..svi.model import CountModel, Draw, Gamma, Gradient, Values, gamma_site, one_hot, require_codes
from ..svi.plain_likelihood import FactorGradients, TalliedSums, block_rows, dense_likelihood
from ..svi.sparse_counts import SparseCounts
from .genes import BACKGROUND, INVERSE_ROOT, TRIAL_PRIORS, GenePriors, dispersion

_LIBRARY = Library.from_files(
    "special/functions.metal", "cell2location/count_term.metal", "cell2location/regression.metal"
)
# A launch's cells are cut into spans, each with sums of its own. There are enough spans to fill a large GPU, unless
# their sums would take too many elements.
_MAX_SPANS, _SHORTEST_SPAN, _MAX_SUMS = 16, 32, 2**25
# Upstream's names for the sites.
SIGNATURES, EFFECTS, DETECTION = "per_cluster_mu_fg", "detection_tech_gene_tg", "detection_mean_y_e"


class RegressionPriors(NamedTuple):
    """The numbers that upstream's model takes as its priors."""

    detection: Gamma
    effect: Gamma
    genes: GenePriors


class RegressionModel(CountModel):
    """The mean of a count is ``(signature + background) * detection * sum(technical effects)``.

    A cell's key stands for its combination of categories, so cells with one key have the same means.

    Args:
        genes: The number of genes.
        categories: Of shape (cells, 2 + covariates): each cell's label, its batch and each of its covariates.
        levels: The number of categories in each of those columns.
        priors: The priors.
        device: Where training runs.
        dtype: float32, or float64 for a reference on the CPU.
    """

    def __init__(
        self,
        genes: int,
        categories: np.ndarray,
        levels: Sequence[int],
        priors: RegressionPriors,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        if categories.shape[1:] != (len(levels),):
            raise ValueError(f"The categories must have {len(levels)} columns, but have shape {categories.shape}.")
        require_codes(categories, np.array(levels), "categories")
        labels, batches, *covariates = map(int, levels)
        # The kernel reads the sites that have a column for each gene as one matrix. They come first, in this order.
        sites = {
            SIGNATURES: gamma_site(labels, genes, Gamma(1.0, 1.0)),
            **({EFFECTS: gamma_site(sum(covariates), genes, priors.effect)} if covariates else {}),
            **priors.genes.sites(batches, 1, genes),
            DETECTION: gamma_site(batches, 1, priors.detection),
        }
        combinations, keys = np.unique(categories, axis=0, return_inverse=True)
        super().__init__(sites, keys.reshape(-1), genes, device, dtype)
        self.labels, self.batch_count, self.covariate_count = labels, batches, len(covariates)
        self.first_background = labels + sum(covariates)
        # For each key, the rows of that matrix which hold its signature, its background and each of its effects.
        first_rows = [0, self.first_background, *np.cumsum([labels, *covariates])[:-1]]
        self.design = self.tensor(combinations + first_rows, torch.int32)
        self.device_keys = self.tensor(self.keys, torch.int32)
        # The shape of one span's sums, which regression.metal describes, and the number of spans.
        self.sum_rows = self.first_background + 2 * batches + 2
        self.spans = min(_MAX_SPANS, -(-len(keys) // _SHORTEST_SPAN), max(1, _MAX_SUMS // (self.sum_rows * genes)))

    def mean_factors(self, values: Values, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
        design = self.design.index_select(0, self.device_keys.index_select(0, rows).long())
        chosen = one_hot(design, self.first_background + self.batch_count, self.dtype)
        labels, effects, batches = chosen.tensor_split([self.labels, self.first_background], 1)
        return regression_factors(values, labels, batches, effects if self.covariate_count else None)

    def dispersions(self, values: Values) -> Tensor:
        return dispersion(values[INVERSE_ROOT])

    def dispersion_rows(self, rows: np.ndarray) -> np.ndarray:
        return np.zeros_like(rows)

    def plain_likelihood(self, values: Values, counts: Counts, minibatch: Minibatch, step: int) -> Tensor:
        if isinstance(counts, SparseCounts) and self.device.type == "cpu":
            return self._likelihood_by_key(values, counts, minibatch)
        return dense_likelihood(self, values, counts, minibatch)

    def _likelihood_by_key(self, values: Values, counts: Counts, minibatch: Minibatch) -> Tensor:
        """The exact likelihood from each key's summed counts, so that no zero is visited on its own."""
        rows, dispersions = minibatch.rows, self.dispersions(values)
        _, firsts, cells = np.unique(self.keys[rows], return_index=True, return_counts=True)
        factors = FactorGradients(self.mean_factors(values, minibatch.device_rows[firsts]))
        with torch.no_grad():
            membership = sparse.csr_array((np.ones(len(rows)), np.arange(len(rows)), [*firsts, len(rows)]))
            totals = membership @ counts.sparse_rows(rows)
            sums = TalliedSums(dispersions[0], counts, minibatch, slice(0, len(rows)))
            for block in slices(len(firsts), block_rows(self.genes, self.device)):
                x, repeats = self.tensor(totals[block].toarray()), self.tensor(cells[block, None])
                factors.add(sums.add(x, factors.mean(block), repeats))
        return factors.attach(sums.value, dispersions, sums.grad_dispersion.unsqueeze(0))

    def has_kernels(self, storage: type[Counts]) -> bool:
        return (_SPARSE_GATE if issubclass(storage, SparseCounts) else _DENSE_GATE).is_open(self.device)

    def kernels(self, draw: Draw, gradient: Gradient, counts: Counts) -> "_Kernels":
        return _Kernels(self, draw, gradient, counts)

    def scratch_bytes(self, rows: int) -> int:
        return 4 * (self.spans + 1) * self.sum_rows * self.genes


def regression_factors(
    values: Values, labels: Tensor, batches: Tensor, effects: Tensor | None
) -> list[tuple[Tensor, Tensor]]:
    """Return the pairs that ``CountModel.mean_factors`` describes.

    Args:
        values: The sites, by upstream's names.
        labels: One-hot, of shape (rows, labels).
        batches: One-hot, of shape (rows, batches).
        effects: The covariates' one-hot matrices side by side, if there are covariates.
    """
    cell_factors = torch.cat([labels, batches], 1) * (batches @ values[DETECTION])
    factors = [(cell_factors, torch.cat([values[SIGNATURES], values[BACKGROUND]]))]
    return factors if effects is None else [*factors, (effects, values[EFFECTS])]


class _Kernels:
    """See ``ModelKernels``."""

    def __init__(self, model: RegressionModel, draw: Draw, gradient: Gradient, counts: Counts) -> None:
        self._model, self._values, self._counts = model, draw.values, counts
        self._sums = draw.values.new_empty(model.spans, model.sum_rows * model.genes)
        self._total = draw.values.new_empty(model.sum_rows * model.genes)
        gene_sites_size = (model.first_background + model.batch_count + 1) * model.genes
        parts = self._total.tensor_split([gene_sites_size, len(self._total) - model.genes])
        self._gene_sums, self._detection_sums, self._terms = parts[0], parts[1].view(model.batch_count, -1), parts[2]
        self._grad_genes = gradient.of_logs[:gene_sites_size]
        self._grad_detection = model.split(gradient.of_logs)[DETECTION]

    def __call__(self, minibatch: Minibatch, step: int) -> Tensor:
        model, counts = self._model, self._counts
        self._sums.zero_()
        for piece in slices(len(minibatch.slots), COUNTS_PER_LAUNCH // model.genes):
            slots, slot_count = minibatch.device_slots[piece], piece.stop - piece.start
            words, index = counts.packed(minibatch.slots[piece], slots)
            _LIBRARY.launch(
                "regression_likelihood",
                *(words, index, slots, model.device_keys, model.design, self._values, self._sums),
                *(model.genes, model.covariate_count, model.first_background, model.batch_count),
                *(model.offsets[DETECTION], slot_count, -(-slot_count // model.spans)),
                *(words.shape[1], int(counts.is_wide)),
                threads=(model.genes, model.spans),
                group=(128, 1),
            )
            commit(counts.device)
        torch.sum(self._sums, 0, out=self._total).mul_(minibatch.weight)
        self._grad_genes += self._gene_sums
        self._grad_detection += self._detection_sums.sum(1, keepdim=True)
        return self._terms


def _probe(storage: type[Counts], device: torch.device, kernel: bool) -> list[Tensor]:
    """Train on a few cells with two covariates, first with two bytes a count and then with four."""
    random, cells, genes, levels = np.random.default_rng(0), 47, 37, [3, 2, 2, 2]
    priors = RegressionPriors(Gamma(1.0, 1.0), Gamma(20.0, 20.0), TRIAL_PRIORS)
    categories = random.integers(levels, size=(cells, len(levels)))
    model = RegressionModel(genes, categories, levels, priors, device, torch.float32 if kernel else torch.float64)
    matrix = random.negative_binomial(1, 0.3, (cells, genes))
    return [
        result for largest in (1, WIDE_COUNT) for result in check.trial_steps(model, storage, matrix, largest, kernel)
    ]


_NAME = "cell2location regression step"
_DENSE_GATE = KernelGate(_NAME, functools.partial(_probe, DenseCounts), check.TOLERANCE)
_SPARSE_GATE = KernelGate(f"{_NAME} on sparse counts", functools.partial(_probe, SparseCounts), check.TOLERANCE)
