"""The mapping model's likelihood for sparse counts on the CPU. sparse_series.py has the method."""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from .._broadcast import slices
from ..svi.counts import Counts
from ..svi.minibatches import Minibatch
from ..svi.plain_likelihood import TalliedSums, block_rows, with_gradient
from .mapping_tiles import ROWS_PER_GROUP
from .sparse_series import MIN_PROBABILITY, Chunk, chunks, uniforms


class _Part(NamedTuple):
    """A part of the log-likelihood, and its gradients in the spots' factors, the genes' and the dispersions."""

    value: Tensor
    grad_spots: Tensor
    grad_genes: Tensor
    grad_dispersion: Tensor


def exact_weights(spots: Tensor, genes: Tensor, dispersion: Tensor, chunk: Chunk, step: int) -> Tensor:
    """Return each gene's Russian-roulette weight: 1 over its probability if it is computed exactly, and otherwise 0.

    ``spots`` and ``genes`` hold a row of factors for each. With a spot's factors summing to ``t``, Jensen's
    inequality bounds a cubed mean by ``t**2 * sum(spot * gene**3)``.
    """
    cube_bound = genes**3 @ (spots.sum(1).square() @ spots)
    probability = (4 / 3 * cube_bound / dispersion.square() / chunk.largest_error).clamp(MIN_PROBABILITY, 1)
    uniform = torch.from_numpy(uniforms(chunk.seed(step), len(genes)))
    return torch.where(uniform < probability, 1 / probability, 0)


def _series(spots: Tensor, genes: Tensor, dispersion: Tensor, weights: Tensor) -> _Part:
    """Sum ``weights * (-mean + mean**2 / (2 * dispersion))`` over all spots and genes."""
    totals, products, curvature = spots.sum(0), genes @ (spots.T @ spots), weights / dispersion
    half_squares = (products * genes).sum(1) * curvature / 2
    return _Part(
        value=(half_squares - weights * (genes @ totals)).sum(dtype=torch.float64),
        grad_spots=spots @ ((genes.T * curvature) @ genes) - weights @ genes,
        grad_genes=products * curvature.unsqueeze(1) - weights.outer(totals),
        grad_dispersion=-half_squares / dispersion,
    )


def _exact_zeros(spots: Tensor, genes: Tensor, dispersion: Tensor, weights: Tensor) -> _Part:
    """Sum ``weights * -dispersion * log(1 + mean / dispersion)`` over the genes whose weight is not zero."""
    (listed,) = weights.nonzero(as_tuple=True)
    a, weight, factors = dispersion[listed], weights[listed], genes[listed]
    over_a, weighted = (factors / a.unsqueeze(1)).T.contiguous(), -factors * weight.unsqueeze(1)
    grad_spots, spot_sums = torch.empty_like(spots), torch.zeros_like(over_a)
    log_sums = torch.zeros_like(a, dtype=torch.float64)
    for block in slices(len(spots), block_rows(len(listed), spots.device)):
        ratio = spots[block] @ over_a
        log_sums += ratio.log1p().sum(0)
        # Minus the derivative in the mean.
        shrinkage = ratio.add_(1).reciprocal_()
        torch.mm(shrinkage, weighted, out=grad_spots[block])
        spot_sums.addmm_(spots[block].T, shrinkage)
    grad_genes, grad_dispersion = torch.zeros_like(genes), torch.zeros_like(dispersion)
    grad_genes[listed] = -(spot_sums * weight).T
    grad_dispersion[listed] = (weight * ((spot_sums * over_a).sum(0) - log_sums)).to(a.dtype)
    return _Part(-(weight * a * log_sums).sum(), grad_spots, grad_genes, grad_dispersion)


def _nonzeros(spots: Tensor, genes: Tensor, dispersion: Tensor, matrix: sparse.csr_array) -> _Part:
    """Sum ``count * log(mean / (dispersion + mean))`` over the counts above zero."""
    starts, columns = torch.from_numpy(matrix.indptr), torch.from_numpy(matrix.indices)
    x = torch.from_numpy(matrix.data).to(spots.dtype)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
        pattern = torch.sparse_csr_tensor(starts, columns, x, matrix.shape, check_invariants=False)
    mean = torch.sparse.sampled_addmm(pattern, spots, genes.T, beta=0).values()
    a = dispersion.index_select(0, columns)
    inverse_sum = (a + mean).reciprocal_()
    value = (mean * inverse_sum).log_().mul_(x).sum(dtype=torch.float64)
    minus_grad_a = inverse_sum.mul_(x)
    grad_mean = a.mul_(minus_grad_a).div_(mean)
    grad_spots = torch.nn.functional.embedding_bag(
        columns, genes, starts, mode="sum", per_sample_weights=grad_mean, include_last_offset=True
    )
    grad_genes = sparse.csr_array((grad_mean.numpy(), matrix.indices, matrix.indptr), matrix.shape).T @ spots.numpy()
    grad_dispersion = -np.bincount(matrix.indices, minus_grad_a.numpy(), len(dispersion))
    return _Part(value, grad_spots, torch.from_numpy(grad_genes), torch.from_numpy(grad_dispersion))


def sparse_likelihood(
    spot_factors: Tensor,
    type_factors: Tensor,
    backgrounds: Tensor,
    dispersions: Tensor,
    batches: np.ndarray,
    counts: Counts,
    minibatch: Minibatch,
    step: int,
) -> Tensor:
    """Estimate the minibatch's log-likelihood without bias. Autograd can differentiate the result once.

    Args:
        spot_factors: Of shape (rows, types + 1), with the detection in the last column.
        type_factors: The signatures times the sensitivities, of shape (types, genes).
        backgrounds: Of shape (batches, genes).
        dispersions: Of shape (batches, genes).
        batches: The batch of every spot of the data.
        counts: The counts.
        minibatch: The rows.
        step: It seeds the Russian-roulette estimator.
    """
    inputs = spot_factors, type_factors, backgrounds, dispersions
    grad_spots, grad_types, grad_backgrounds, grad_dispersions = grads = [torch.zeros_like(each) for each in inputs]
    spot_factors, type_factors, backgrounds, dispersions = (each.detach() for each in inputs)
    total = torch.zeros((), dtype=torch.float64)
    for chunk in chunks(batches[minibatch.rows], ROWS_PER_GROUP):
        spots, dispersion = spot_factors[chunk.rows], dispersions[chunk.batch]
        genes = torch.cat([type_factors.T, backgrounds[chunk.batch].unsqueeze(1)], 1)
        matrix = minibatch.cache.get(key := ("rows", chunk.rows.start))
        if matrix is None:
            matrix = counts.sparse_rows(minibatch.rows[chunk.rows])
        if minibatch.is_full_batch:
            minibatch.cache[key] = matrix
        gamma_functions = TalliedSums(dispersion, counts, minibatch, chunk.rows)
        total += gamma_functions.value
        grad_dispersion = gamma_functions.grad_dispersion

        weights = exact_weights(spots, genes, dispersion, chunk, step)
        for part in (
            _series(spots, genes, dispersion, 1 - weights),
            _exact_zeros(spots, genes, dispersion, weights),
            _nonzeros(spots, genes, dispersion, matrix),
        ):
            total += part.value
            grad_spots[chunk.rows] += part.grad_spots
            grad_types += part.grad_genes[:, :-1].T
            grad_backgrounds[chunk.batch] += part.grad_genes[:, -1]
            grad_dispersion += part.grad_dispersion
        grad_dispersions[chunk.batch] += grad_dispersion
    return with_gradient(total, inputs, grads)
