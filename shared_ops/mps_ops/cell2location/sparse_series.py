"""How the mapping model's zeros are summed without visiting most of them. Both paths follow these rules.

A zero with mean ``m`` and dispersion ``a`` adds ``-a * log(1 + m / a)`` to the log-likelihood. Its series is
``-m + m**2 / (2 * a)``, and since the means are a product of two thin matrices, the series' sum over a chunk of
spots needs only small matrices of moments.

What the series leaves out of a gene's term, and of each of its gradients, is at most ``4/3 * sum(m**3) / a**2``. A
bound on that is computed anew at every step. A gene whose bound reaches ``largest_error`` is computed exactly.
Any other takes a Russian-roulette estimator: it is computed exactly with a probability in proportion to its bound, and
the difference from the series is then divided by that probability. So the estimate has no bias, and no gene's is ever
off by more than ``largest_error``, before a minibatch's likelihood scale multiplies both it and its error.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._broadcast import slices

# The most spots that share one choice of exact genes. A matrix product over this many rows is safe on every Mac.
CHUNK_SPOTS = 2**14
# A smaller probability would magnify the rounding errors of the difference.
MIN_PROBABILITY = 2.0**-8
# The draw from the guide makes a gradient's noise grow with the root of the spots, so the allowed error does too.
ERROR_PER_ROOT_SPOT = 1 / 16


class Chunk(NamedTuple):
    """Spots of one batch that share a choice of the genes that are computed exactly."""

    batch: int
    # Where they are in a minibatch's ``rows``, and in its ``slots`` with the padding.
    rows: slice
    slots: slice

    @property
    def largest_error(self) -> float:
        """The most by which a gene's term or gradient may be off, in nats."""
        return ERROR_PER_ROOT_SPOT * math.sqrt(self.rows.stop - self.rows.start)

    def seed(self, step: int) -> int:
        """Return 32 random bits that depend only on the step and the chunk, so that a resumed run repeats them."""
        return int(np.random.SeedSequence([step, self.slots.start]).generate_state(1)[0])


def chunks(batches: np.ndarray, rows_per_group: int) -> Iterator[Chunk]:
    """Cut a minibatch into chunks of about equal length. ``batches`` holds the batch of each of its ``rows``."""
    first_row = first_slot = 0
    for batch, size in zip(*(array.tolist() for array in np.unique(batches, return_counts=True)), strict=True):
        groups, count = -(-size // rows_per_group), -(-size // CHUNK_SPOTS)
        for piece in slices(groups * rows_per_group, -(-groups // count) * rows_per_group):
            rows = slice(first_row + piece.start, first_row + min(piece.stop, size))
            yield Chunk(batch, rows, slice(first_slot + piece.start, first_slot + piece.stop))
        first_row, first_slot = first_row + size, first_slot + groups * rows_per_group


def uniforms(seed: int, genes: int) -> np.ndarray:
    """Return a random number for each gene, uniform on [0, 1), as the kernel computes it."""
    # Steps of the golden ratio spread the genes' numbers evenly.
    return (((seed + np.arange(genes, dtype=np.int64) * 2654435769) & 0xFFFFFFFF) >> 8) * 2.0**-24
