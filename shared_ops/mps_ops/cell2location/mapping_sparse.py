"""The launches of mapping_zeros.metal and mapping_nonzeros.metal. sparse_series.py has the method."""

import itertools

import torch
from torch import Tensor

from ..runtime import commit
from ..special import matmul, matmul_into
from ..svi.minibatches import Minibatch
from ..svi.sparse_counts import SparseCounts
from .mapping_tiles import ROWS_PER_GROUP, THREADS, MappingTensors, Scratch, Tiling, sparse_library
from .sparse_series import MIN_PROBABILITY, Chunk, chunks

# The genes that are computed exactly are divided among enough threadgroups to fill a laptop's GPU several times.
_GROUPS_PER_LAUNCH = 128


class SparseLikelihood:
    """The mapping model's likelihood, in a time that follows the counts above zero and the bright genes."""

    def __init__(self, tiling: Tiling, tensors: MappingTensors, counts: SparseCounts, gene_terms: Tensor) -> None:
        self._tiling, self._tensors, self._counts = tiling, tensors, counts
        self._gene_terms = gene_terms[: counts.genes]
        self._launch = sparse_library(tiling).launch
        by_batch = itertools.groupby(counts.gene_blocks(), lambda block: block.key)
        self._gene_blocks = {batch: list(blocks) for batch, blocks in by_batch}
        self._gene_factors, self._products = torch.empty_like(tensors.signatures), torch.empty_like(tensors.signatures)
        # The last column of the spots' table holds no factor.
        self._is_factor = (torch.arange(tiling.columns) < tiling.columns - 1).float().to(counts.device)
        self._exact_weights = gene_terms.new_empty(counts.genes)
        self._listed, self._listed_count = counts.starts.new_empty(counts.genes), counts.starts.new_empty(1)
        self._spot_factors, self._grad_factors = Scratch(gene_terms), Scratch(gene_terms)
        self._zero_sums, self._gene_sums = Scratch(gene_terms), Scratch(gene_terms)

    def __call__(self, minibatch: Minibatch, step: int) -> tuple[Tensor, int]:
        """Add to the genes' gradients. Return the spots' sums, of shape (1, slots, columns), and 1."""
        tensors, launch, values = self._tensors, self._launch, self._tensors.draw.values
        shape = len(minibatch.slots), self._tiling.columns
        size = shape[0] * shape[1]
        factors, grads = (scratch.get(size)[:size].view(shape) for scratch in (self._spot_factors, self._grad_factors))
        launch("mapping_spot_factors", tensors.layout, minibatch.device_slots, values, factors, shape[0], threads=size)
        squared_totals = (factors @ self._is_factor).square_()
        self._gene_terms.zero_()
        if "chunks" not in minibatch.cache:
            minibatch.cache["chunks"] = list(chunks(tensors.host_batches[minibatch.rows], ROWS_PER_GROUP))

        for batch, batch_chunks in itertools.groupby(minibatch.cache["chunks"], lambda chunk: chunk.batch):
            launch(
                "mapping_gene_factors",
                *(tensors.layout, tensors.signatures, values, self._gene_factors, batch),
                threads=self._gene_factors.numel(),
            )
            for chunk in batch_chunks:
                own = chunk.slots
                self._add_series(chunk, factors[own], squared_totals[own], grads[own], minibatch.weight, step)
                self._add_by_spot(batch, minibatch.device_slots[own], factors[own], grads[own], minibatch.weight)
            self._add_by_gene(batch, minibatch, factors)
        return grads, 1

    def _add_series(
        self, chunk: Chunk, factors: Tensor, squared_totals: Tensor, grads: Tensor, weight: float, step: int
    ) -> None:
        """Choose the exact genes, add the series to the genes' gradients, and start the spots' ``grads`` with it."""
        tensors, genes = self._tensors, self._counts.genes
        moments, cube_weights = factors.T @ factors, squared_totals @ factors
        torch.mm(self._gene_factors, moments, out=self._products)
        self._launch(
            "mapping_series",
            *(tensors.layout, self._gene_factors, moments, cube_weights, tensors.draw.values, self._products),
            *(self._exact_weights, tensors.gradient.of_logs, self._gene_terms),
            *(chunk.batch, chunk.seed(step), chunk.largest_error, MIN_PROBABILITY, weight),
            threads=genes,
        )
        self._launch("mapping_list_genes", self._exact_weights, self._listed, self._listed_count, genes, threads=256)
        matmul_into(grads, factors, matmul(self._products.T, self._gene_factors))

    def _add_by_spot(self, batch: int, chunk_slots: Tensor, factors: Tensor, grads: Tensor, weight: float) -> None:
        """Add the listed genes' exact zeros to both sides, and the counts above zero to the spots' ``grads``."""
        tiling, tensors, counts, launch = self._tiling, self._tensors, self._counts, self._launch
        values, genes = tensors.draw.values, counts.genes
        for piece in tiling.launch_pieces(chunk_slots.shape[0], genes, is_sparse=True):
            slots, slot_count = chunk_slots[piece], piece.stop - piece.start
            groups = slot_count // tiling.group_spots
            spans = min(-(-_GROUPS_PER_LAUNCH // groups), -(-genes // 256))
            zero_sums = self._zero_sums.get(spans * slot_count * tiling.columns)
            gene_sums = self._gene_sums.get(groups * 3 * genes)
            launch(
                "mapping_zeros",
                *(tensors.layout, self._listed, self._listed_count, self._exact_weights, slots, tensors.signatures),
                *(values, zero_sums, gene_sums, batch),
                threads=(groups * THREADS, spans),
                group=(THREADS, 1),
            )
            launch(
                "mapping_gene_sums",
                *(tensors.layout, slots, tensors.batches, gene_sums, self._exact_weights, tensors.gradient.of_logs),
                *(groups, weight),
                threads=3 * genes,
            )
            launch(
                "mapping_nonzeros_by_spot",
                *(tensors.layout, counts.starts, counts.entries, slots, factors[piece], self._gene_factors, values),
                *(zero_sums, grads[piece], int(counts.has_wide_entries), batch, slot_count, spans),
                threads=32 * slot_count,
                group=THREADS,
            )
            commit(counts.device)

    def _add_by_gene(self, batch: int, minibatch: Minibatch, factors: Tensor) -> None:
        """Add one batch's counts above zero to the genes' gradients and terms."""
        tensors = self._tensors
        for block in self._gene_blocks[batch]:
            self._launch(
                "mapping_nonzeros_by_gene",
                *(tensors.layout, block.genes, block.starts, block.entries),
                *(minibatch.positions.index_select(0, block.rows), factors, self._gene_factors, tensors.draw.values),
                *(tensors.gradient.of_logs, self._gene_terms, block.genes.shape[0], int(self._counts.has_wide_entries)),
                *(batch, minibatch.first_position, len(minibatch.slots), minibatch.weight),
                threads=32 * block.genes.shape[0],
                group=THREADS,
            )
            commit(self._counts.device)
