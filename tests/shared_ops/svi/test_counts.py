"""Every storage gives back the matrix that it was given, in whatever form that came."""

import collections

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from count_models import CPU, store
from mps_ops import svi
from mps_ops.svi import counts as counts_module
from mps_ops.svi import tally as tally_module

STORAGES = [svi.DenseCounts, svi.StreamedCounts, svi.SparseCounts]


def untidy(matrix):
    """A CSR matrix with each count split in two entries, in reverse order, so that some entries are zero."""
    tidy = sparse.csr_matrix(matrix[:, ::-1])
    halves = np.stack([tidy.data // 2, tidy.data - tidy.data // 2], 1).ravel().astype(np.float32)
    return sparse.csr_matrix((halves, (matrix.shape[1] - 1 - tidy.indices).repeat(2), 2 * tidy.indptr), matrix.shape)


@st.composite
def matrices(draw):
    shape = draw(st.integers(1, 9)), draw(st.sampled_from([1, 2, 31, 64, 70, 2**16 + 3]))
    random = np.random.default_rng(draw(st.integers(0, 99)))
    matrix = random.poisson(draw(st.sampled_from([0.1, 1.0, 30.0])) if shape[1] < 100 else 0.001, shape)
    matrix[-1, -1] = draw(st.sampled_from([1, 2**15, 2**16 - 1, 2**16, 3_000_000]))
    return matrix


@pytest.mark.parametrize("storage", STORAGES)
@settings(max_examples=25)
@given(matrix=matrices(), form=st.sampled_from([np.float32, sparse.csr_array, untidy]), on_gpu=st.booleans())
def test_rows_come_back_in_any_order(mps, monkeypatch, storage, matrix, form, on_gpu):
    monkeypatch.setattr(counts_module, "_COUNTS_PER_UPLOAD", 200)
    device, given_matrix = mps if on_gpu else CPU, form(matrix)
    stored_values = given_matrix.data.copy() if sparse.issparse(given_matrix) else None
    statistics = svi.CountStatistics(*matrix.shape, np.count_nonzero(matrix), matrix.max())
    counts = storage(given_matrix, statistics, np.zeros(len(matrix), int), device)
    rows = np.random.default_rng(0).permutation(len(matrix))[:5]
    actual = counts.dense(rows, torch.from_numpy(rows).to(device), torch.int32)
    np.testing.assert_array_equal(actual.cpu(), matrix[rows])
    np.testing.assert_array_equal(counts.sparse_rows(rows).toarray(), matrix[rows])
    assert stored_values is None or np.array_equal(given_matrix.data, stored_values), "the user's matrix was changed"


@given(matrix=matrices())
def test_a_tally_counts_each_pair_of_a_gene_and_a_count(monkeypatch, matrix):
    monkeypatch.setattr(tally_module, "_NONZEROS_AT_A_TIME", 50)
    rows = np.arange(len(matrix))[::-2]
    found = tally_module.tally(store(svi.StreamedCounts, matrix, np.zeros(len(matrix), int), CPU), rows)
    chosen = matrix[rows]
    expected = collections.Counter(zip(chosen.nonzero()[1], chosen[chosen > 0], strict=True))
    assert list(zip(*found, strict=True)) == [(*pair, times) for pair, times in sorted(expected.items())]


def test_sparse_memory_follows_the_counts_above_zero_even_past_four_billion_cells(mps, simulate):
    rows, genes = 80_000, 60_000
    matrix = sparse.csr_array((np.ones(rows), np.arange(rows) % genes, np.arange(rows + 1)), (rows, genes))
    before = torch.mps.current_allocated_memory()
    counts = store(svi.SparseCounts, matrix, np.zeros(rows, int), mps)
    blocks = counts.gene_blocks()
    assert sum(len(block.entries) for block in blocks) == rows
    assert torch.mps.current_allocated_memory() - before < 32 * rows
