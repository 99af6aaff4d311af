"""The launches of a mapping step: the likelihood, and then the priors of each spot's own sites."""

import torch
from torch import Tensor

from ..special import matmul
from ..svi.counts import Counts
from ..svi.minibatches import Minibatch
from ..svi.sparse_counts import SparseCounts
from .mapping_dense import DenseLikelihood
from .mapping_sparse import SparseLikelihood
from .mapping_tiles import MappingTensors, Tiling, priors_library

# kSpotLanes in mapping_priors.metal.
_LANES_PER_SPOT = 8


class MappingKernels:
    """See ``ModelKernels``.

    Args:
        tiling: The variant of the kernels.
        tensors: What they read and write.
        counts: The counts, whose storage decides how the likelihood is computed.
        priors: The numbers that mapping_priors.metal describes.
        expected_cells: The prior mean of each spot's number of cells, of shape (spots, 1).
        loadings: A view of the drawn loadings, of shape (spots, groups).
        composition: Views of the groups' drawn composition and of its gradient, of shape (groups, types).
    """

    def __init__(
        self,
        tiling: Tiling,
        tensors: MappingTensors,
        counts: Counts,
        priors: Tensor,
        expected_cells: Tensor,
        loadings: Tensor,
        composition: tuple[Tensor, Tensor],
    ) -> None:
        self._tensors, self._priors, self._loadings, self._composition = tensors, priors, loadings, composition
        self._expected_cells, self._launch = expected_cells, priors_library(tiling).launch
        self._spots, types = len(tensors.batches), composition[0].shape[1]
        self._means, self._detection_mean_grads = priors.new_empty(self._spots, types), priors.new_empty(self._spots)
        # A term of the ELBO for each spot, and then those that the likelihood keeps by gene.
        self._terms = priors.new_zeros(self._spots + tensors.batch_count * counts.genes)
        gene_terms = self._terms[self._spots :]
        self._likelihood = (
            SparseLikelihood(tiling, tensors, counts, gene_terms)
            if isinstance(counts, SparseCounts)
            else DenseLikelihood(tiling, tensors, counts, gene_terms)
        )

    def __call__(self, minibatch: Minibatch, step: int) -> Tensor:
        tensors, launch, threads = self._tensors, self._launch, self._spots * _LANES_PER_SPOT
        loadings, (composition, grad_composition) = self._loadings, self._composition
        grad_logs, weights = tensors.gradient.of_logs, tensors.gradient.weights
        first_position, slot_count = minibatch.first_position, len(minibatch.slots)

        spot_sums, spans = self._likelihood(minibatch, step)
        torch.mm(loadings, composition, out=self._means)
        launch(
            "mapping_abundances",
            *(tensors.layout, self._priors, minibatch.positions, tensors.batches, *tensors.draw, spot_sums),
            *(self._means, grad_logs, weights, self._detection_mean_grads, self._terms),
            *(first_position, slot_count, spans, minibatch.weight),
            threads=threads,
        )
        grad_means = self._means
        # macOS 14 cannot write a product into a view of the gradient, so the kernel carries it there.
        grad_loadings = grad_means @ composition.T
        grad_composition.addcmul_(matmul(loadings.T, grad_means), composition)
        launch(
            "mapping_loadings",
            *(tensors.layout, self._priors, self._expected_cells, minibatch.positions, *tensors.draw),
            *(grad_loadings, grad_logs, weights, self._terms, first_position, slot_count, minibatch.weight),
            threads=threads,
        )
        launch(
            "mapping_detection_mean",
            *(tensors.layout, tensors.batches, self._detection_mean_grads, grad_logs),
            threads=tensors.batch_count * 256,
        )
        return self._terms
