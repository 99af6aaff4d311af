"""Split each count among the cell types, in proportion to what the model expects of each."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from scipy import sparse
from scvi import REGISTRY_KEYS
from scvi.data import AnnDataManager

from mps_ops.runtime import slices

# One summary of the posterior, with an array for each site.
Samples = Mapping[str, np.ndarray]
_PRODUCTS_AT_A_TIME = 2**20


def counts_by_cell_type(
    samples: Samples,
    signatures: np.ndarray,
    manager: AnnDataManager,
    cell_types: Iterable[int],
    rows: np.ndarray | None,
) -> Iterator[sparse.csr_matrix]:
    """Yield a matrix of shape (rows, genes) for each cell type. The mean is computed only where a count is stored.

    Args:
        samples: The posterior's summary.
        signatures: Of shape (genes, cell types).
        manager: What holds the counts and their batches.
        cell_types: The wanted columns of ``signatures``.
        rows: The wanted locations. None means all.
    """
    wanted = slice(None) if rows is None else rows
    counts = manager.get_from_registry(REGISTRY_KEYS.X_KEY)
    counts = counts if sparse.issparse(counts) else sparse.csr_matrix(counts[:])
    counts = counts.tocsr() if rows is None else counts.tocsr()[rows]
    batches = np.ravel(manager.get_from_registry(REGISTRY_KEYS.BATCH_KEY))[wanted]
    abundance, expression = samples["w_sf"][wanted], signatures * samples["m_g"].reshape(-1, 1)

    genes, locations = counts.indices, np.repeat(np.arange(counts.shape[0], dtype=np.int32), np.diff(counts.indptr))
    count_over_mean = np.empty(counts.nnz, np.result_type(counts.dtype, abundance.dtype))
    for piece in slices(counts.nnz, max(1, _PRODUCTS_AT_A_TIME // signatures.shape[1])):
        location, gene = locations[piece], genes[piece]
        from_cells = np.einsum("ij,ij->i", abundance[location], expression[gene])
        count_over_mean[piece] = counts.data[piece] / (from_cells + samples["s_g_gene_add"][batches[location], gene])
    for column in cell_types:
        shares = count_over_mean * abundance[locations, column] * expression[genes, column]
        yield sparse.csr_matrix((shares, genes.copy(), counts.indptr.copy()), counts.shape)
