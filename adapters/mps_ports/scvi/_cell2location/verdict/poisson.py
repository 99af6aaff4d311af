"""Quick Poisson fits of a part of the slide, by multiplicative updates. They try other signatures than the model's."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# A gene with this mean count has half the weight, since real counts vary more than Poisson's, and bright genes most.
DISPERSION = 5.0
# No factor falls below this, so that products of them stay normal float32 numbers.
_FLOOR = 1e-10


class Fit(NamedTuple):
    """The mean of a count is ``(abundances @ signatures) * sensitivities[its location's batch]``.

    Attributes:
        abundances: Of shape (locations, types).
        signatures: Of shape (types, genes).
        mean: Of shape (locations, genes).
        shares: The share of each location's counts that each type gives, of shape (locations, types).
        log_likelihood: Up to a constant.
    """

    abundances: Tensor
    signatures: Tensor
    mean: Tensor
    shares: Tensor
    log_likelihood: float


class Panel:
    """The counts of some locations and genes, weighted for the fits.

    Args:
        counts: Of shape (locations, genes). Every location and every gene has a count.
        batches: Each location's batch, of shape (locations,).

    Attributes:
        weights: The weight of each gene's counts, of shape (genes,).
        weighted: The counts times those.
        average: The weighted counts of the average location, of shape (1, genes).
    """

    def __init__(self, counts: np.ndarray, batches: np.ndarray) -> None:
        self.counts = torch.tensor(counts, dtype=torch.float32, device="cpu")
        self.weights = 1 / (1 + self.counts.mean(0) / DISPERSION)
        self.weighted = self.counts * self.weights
        self.average = self.weighted.mean(0, keepdim=True)
        self._batches = torch.from_numpy(np.unique(batches, return_inverse=True)[1])
        self._in_batch = torch.nn.functional.one_hot(self._batches).float()

    def fit(
        self,
        signatures: Tensor,
        updates: int,
        *,
        start: Tensor | None = None,
        weighted: Tensor | None = None,
        learns_last: bool = False,
    ) -> Fit:
        """Fit the abundances, and each gene's sensitivity in each batch.

        Args:
            signatures: Of shape (types, genes).
            updates: The number of updates.
            start: The abundances to start from. By default all types are equally common.
            weighted: Other weighted counts of the same shape, to fit in place of the panel's.
            learns_last: Whether the last type's signature is fitted too.
        """
        counts, signatures = self.weighted if weighted is None else weighted, signatures.clamp(min=_FLOOR)
        if start is None:
            start = counts.sum(1, keepdim=True).expand(-1, len(signatures)) / signatures.sum()
        abundances, totals = start.clamp(min=_FLOOR), self._in_batch.T @ counts + 1e-6

        def sensitivities() -> Tensor:
            return totals / (self._in_batch.T @ abundances @ signatures)

        for _ in range(updates):
            by_batch, ratios = sensitivities(), counts / (abundances @ signatures)
            if learns_last:
                last = abundances[:, -1]
                signatures[-1].mul_((last @ ratios) / (last @ self._in_batch @ by_batch)).clamp_(min=_FLOOR)
                ratios = counts / (abundances @ signatures)
            abundances.mul_((ratios @ signatures.T) / (by_batch @ signatures.T)[self._batches]).clamp_(min=_FLOOR)
        by_batch = sensitivities()
        mean = (abundances @ signatures) * by_batch[self._batches]
        shares = abundances * (by_batch @ signatures.T)[self._batches] / mean.sum(1, keepdim=True)
        return Fit(abundances, signatures, mean, shares, float((counts.xlogy(mean) - mean).sum(dtype=torch.float64)))
