"""What the checks measure on a sample of the locations. ``checks.py`` has the limits, and the words for the user."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .poisson import DISPERSION, Fit, Panel

_UPDATES, _FREE_UPDATES = 30, 20
# With fewer genes, a shuffle is more often lucky. So this many genes are shuffled in all, in 2 to 20 shuffles.
_SHUFFLED_GENES = 3000
# A free type starts from each end of this many of the residuals' principal axes.
_RESIDUAL_AXES = 2
_MARKERS = 20
# A marker is judged only if the fit expects this many counts of it where its type is common, and a rise by this factor.
_MARKER_COUNTS, _MARKER_RISE = 10, 1.5
_FEWEST_MARKERS = 5


class FreeType(NamedTuple):
    """One more cell type, whose signature was fitted to what the others leave unexplained.

    Attributes:
        over_chance: Its gain in log-likelihood, over that which as many parameters gain from noise.
        share: Its gain beyond that, as a share of what all types together gain.
        folds: For each gene, a lower bound on how many times its counts exceed the fit where this type is commonest.
    """

    over_chance: float
    share: float
    folds: np.ndarray


class Measures:
    """Refits a sample of the slide.

    Args:
        counts: Of shape (locations, genes). Every location and every gene has a count.
        batches: Each location's batch, of shape (locations,).
        signatures: Of shape (types, genes).
        rna: The counts that the model gives to each type, of shape (locations, types).
    """

    def __init__(self, counts: np.ndarray, batches: np.ndarray, signatures: np.ndarray, rna: np.ndarray) -> None:
        self._panel, self._shares = Panel(counts, batches), rna / rna.sum(1, keepdims=True)
        # The model fits each gene's sensitivity, so only the differences between the types matter.
        self._relative = (signatures + 1e-9) / (signatures + 1e-9).mean(0)
        self._uniform = self._panel.fit(self._panel.average, 2)

    def _signatures(self, relative: np.ndarray) -> Tensor:
        return torch.tensor(relative, dtype=torch.float32, device="cpu") * self._panel.average

    def _with_background(self, relative: np.ndarray) -> Fit:
        return self._panel.fit(torch.cat([self._signatures(relative), self._panel.average]), _UPDATES)

    @functools.cached_property
    def _fit(self) -> Fit:
        return self._with_background(self._relative)

    def _gain(self, fit: Fit) -> float:
        """Return the log-likelihood above that of a slide with the same composition everywhere, and at least 1."""
        return max(fit.log_likelihood - self._uniform.log_likelihood, 1.0)

    def gain_over_shuffled(self) -> float:
        """Return how many times more the signatures explain than the best of a few shuffles of their genes."""
        random, shuffles = np.random.default_rng(0), np.clip(_SHUFFLED_GENES // self._relative.shape[1], 2, 20)
        shuffled = (self._with_background(random.permutation(self._relative, axis=1)) for _ in range(shuffles))
        return self._gain(self._fit) / max(self._gain(fit) for fit in shuffled)

    def marker_slopes(self) -> np.ndarray:
        """Return how far each type's markers follow its map, of shape (types,).

        That is the median, over the markers, of the logarithm of their rise from where the type is rare to where it is
        common, over the logarithm of the rise that the map implies. It is NaN for a type that is too rare to judge.
        """
        counts, relative = self._panel.counts.numpy(), self._relative
        profiles = relative * counts.mean(0)
        expected = self._shares @ (profiles / profiles.sum(1, keepdims=True)) * counts.sum(1, keepdims=True)
        expected *= counts.sum(0) / expected.sum(0)
        # A marker is brighter in its type than in any other, and has enough counts to show it.
        runner_up = np.sort(relative, 0)[-2] if len(relative) > 1 else relative[0]
        scores = np.log((relative + 0.05) / (runner_up + 0.05)) * np.sqrt(np.minimum(counts.sum(0), 300))
        slopes = np.full(len(relative), np.nan)
        for cell_type in np.flatnonzero(self._shares.mean(0) > 0.5 / len(relative)):
            order = np.argsort(-self._shares[:, cell_type])
            common, rare = order[: len(order) // 10 + 1], order[len(order) // 2 :]
            markers = np.argsort(-scores[cell_type])[:_MARKERS]
            markers = markers[scores[cell_type, markers] > 0]
            high, low = (
                np.stack([each[rows][:, markers].sum(0) for each in (counts, expected)]) for rows in (common, rare)
            )
            found, implied = np.log((high + 0.5) / (low + 0.5) * counts[rare].sum() / counts[common].sum())
            is_judged = (high[1] > _MARKER_COUNTS) & (implied > np.log(_MARKER_RISE))
            if is_judged.sum() >= _FEWEST_MARKERS:
                slopes[cell_type] = np.median(found[is_judged] / implied[is_judged])
        return slopes

    @functools.cached_property
    def _continued(self) -> Fit:
        """The fit after as many more updates as a free type gets. With similar signatures, those alone gain much."""
        return self._panel.fit(self._fit.signatures, _FREE_UPDATES, start=self._fit.abundances)

    def _free_type(self, start: Tensor) -> FreeType:
        """Fit a free type from this much of it at each location, which is from 0 to 1."""
        panel, fit = self._panel, self._fit
        signature = (start @ (panel.weighted - fit.mean)).clamp(min=0) + 0.02 * (start @ fit.mean)
        signatures = torch.vstack([fit.signatures, signature * panel.average.sum() / signature.sum()])
        abundances = torch.column_stack([fit.abundances, fit.abundances.sum(1) * (0.01 + start / 2)])
        free = panel.fit(signatures, _FREE_UPDATES, start=abundances, learns_last=True)
        gain, chance = free.log_likelihood - self._continued.log_likelihood, sum(fit.mean.shape) / 2

        order, mean = free.shares[:, -1].argsort(descending=True), fit.mean / panel.weights
        common, rare = order[: max(10, len(order) // 20)], order[len(order) // 2 :]
        found, expected = panel.counts[common].sum(0), mean[common].sum(0)
        # A missing type's markers raise their own sensitivity, which leaves the fit too high everywhere else.
        elsewhere = (panel.counts[rare].sum(0) + 1) / (mean[rare].sum(0) + 1)
        folds = (found - 2 * found.sqrt()) / (expected * elsewhere + 1) * (found > 1.3 * expected)
        return FreeType(gain / chance, (gain - chance) / self._gain(free), folds.numpy())

    def free_types(self) -> list[FreeType]:
        """Return free types that were fitted from different starts."""
        mean = self._fit.mean
        residuals = ((self._panel.weighted - mean) / (mean + mean.square() / DISPERSION + 0.1).sqrt()).clamp(-5, 5)
        axes = torch.svd_lowrank(residuals, min(3 * _RESIDUAL_AXES, *mean.shape), niter=4)[0].T[:_RESIDUAL_AXES]
        return [self._free_type((end / end.max()).clamp(min=0)) for end in torch.cat([axes, -axes]) if end.max() > 0]

    def split_half(self) -> tuple[float, float]:
        """Deal the counts into two halves at random, and fit each.

        Returns:
            The correlation between the fit of all counts and that of unlimited counts, by the Spearman-Brown formula,
            as a mean over the types by their RNA. Then the share of a location that the halves give to different types.
        """
        panel = self._panel
        first = torch.binomial(panel.counts, torch.full_like(panel.counts, 0.5)) * panel.weights
        halves = first, (panel.weighted - first).clamp(min=0)
        one, other = (panel.fit(self._signatures(self._relative), _UPDATES, weighted=half).shares for half in halves)
        agreement = torch.cosine_similarity(one - one.mean(0), other - other.mean(0), dim=0).clamp(0, 1).numpy()
        correlation = np.sqrt(2 * agreement / (1 + agreement)) @ self._shares.mean(0)
        return float(correlation), float((one - other).abs().sum(1).mean() / 2)
