"""The interface through which a training step reads counts, and the two ways to hold them densely."""

import abc
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from .._broadcast import slices
from ..runtime import map_ahead

# A packed row is padded with zeros to a multiple of this many genes.
GENE_PADDING = 32
# A count takes two bytes. If any is this large, every count takes four.
WIDE_COUNT = 2**16
# Below this share of counts above zero, sparse storage is both faster and smaller than dense storage.
SPARSE_DENSITY = 0.12
# A launch over this many counts is short even on an M1.
COUNTS_PER_LAUNCH = 2**27
# Counts become dense on the host in pieces of this many.
_COUNTS_PER_UPLOAD = 2**22

# A NumPy array, a CSR matrix of SciPy's, or a matrix on disk that gives one of those for sorted rows.
Matrix = Any


class CountStatistics(NamedTuple):
    """What the choice of a storage depends on."""

    rows: int
    genes: int
    nonzeros: int
    largest: int

    @property
    def is_sparse(self) -> bool:
        return self.nonzeros < SPARSE_DENSITY * self.rows * self.genes

    @property
    def is_wide(self) -> bool:
        return bool(self.largest >= WIDE_COUNT)

    @property
    def words_per_row(self) -> int:
        """The length of a packed row, in 32-bit words."""
        padded = -(-self.genes // GENE_PADDING) * GENE_PADDING
        return padded if self.is_wide else padded // 2


class PackedRows(NamedTuple):
    """Dense counts on the device, as the kernels read them."""

    # int32, of shape (any, words_per_row). A word holds two counts with the first in its low half, or one wide count.
    words: Tensor
    # int32, of shape (rows,): where each of the requested rows lies in ``words``. For padding it may be -1.
    positions: Tensor


class Counts(abc.ABC):
    """A matrix of whole numbers, of shape (rows, genes), as training on ``device`` reads it.

    Args:
        matrix: The counts on the host. They are never made dense as a whole.
        statistics: Their sizes.
        keys: The model's ``keys``, by which a storage may group the rows.
        device: Where training runs.

    Raises:
        ValueError: If the matrix, the statistics and the keys differ in size.
    """

    def __init__(self, matrix: Matrix, statistics: CountStatistics, keys: np.ndarray, device: torch.device) -> None:
        if tuple(matrix.shape) != (statistics.rows, statistics.genes) or len(keys) != statistics.rows:
            raise ValueError(
                f"The counts have shape {matrix.shape}, but their statistics are of {statistics[:2]} and there are "
                f"{len(keys)} keys."
            )
        self.keys = keys
        self._matrix, self.statistics, self.device = matrix, statistics, device
        self.genes, self.is_wide = statistics.genes, statistics.is_wide

    @staticmethod
    @abc.abstractmethod
    def buffer_bytes(statistics: CountStatistics, step_rows: int, device: torch.device) -> list[int]:
        """Return the size of each buffer that this storage needs on the device, for steps of this many rows."""

    @abc.abstractmethod
    def packed(self, rows: np.ndarray, device_rows: Tensor) -> PackedRows:
        """Return some rows for a kernel. The result holds until the next call.

        Args:
            rows: Row indices that cover about ``COUNTS_PER_LAUNCH`` counts at most. -1 is padding.
            device_rows: The same on the device.
        """

    def dense(self, rows: np.ndarray, device_rows: Tensor, dtype: torch.dtype) -> Tensor:
        """Return some rows, without padding among them, as a tensor of shape (rows, genes)."""
        words, index = self.packed(rows, device_rows)
        words = words.index_select(0, index.long())
        if self.is_wide:
            values = words
        elif words.is_cpu:
            values = words.view(torch.uint16)
        else:
            values = torch.stack([words & 0xFFFF, words >> 16 & 0xFFFF], 2).flatten(1)
        return values[:, : self.genes].to(dtype).contiguous()

    def _read(self, rows: np.ndarray) -> Any:
        """Return these rows of the host's matrix. A file is read in rising order, and fastest by a slice."""
        wanted, order = np.unique(rows, return_inverse=True)
        first, stop = int(wanted[0]), int(wanted[-1]) + 1
        values = self._matrix[slice(first, stop) if stop - first == len(wanted) else wanted]
        values = values.tocsr() if sparse.issparse(values) else np.asarray(values)
        if values.shape != (len(wanted), self.genes):
            raise ValueError(f"The counts have changed their shape to {self._matrix.shape} during training.")
        return values if np.array_equal(wanted, rows) else values[order]

    def sparse_rows(self, rows: np.ndarray) -> sparse.csr_array:
        """Return some rows on the host, with sorted genes, and with no zero or duplicate among the stored values."""
        is_sparse = sparse.issparse(self._matrix)
        pieces = slices(len(rows), len(rows) if is_sparse else _COUNTS_PER_UPLOAD // self.genes)
        parts = [sparse.csr_array(self._read(rows[piece]), dtype=np.int32) for piece in pieces]
        result = sparse.vstack(parts, format="csr") if len(parts) > 1 else parts[0].copy()
        result.sum_duplicates()
        result.eliminate_zeros()
        return result

    def _upload_packed(self, rows: np.ndarray) -> PackedRows:
        """Upload these rows for one launch. Their padding takes no memory."""
        index = torch.from_numpy((np.cumsum(rows >= 0) - 1).astype(np.int32))
        return PackedRows(self._upload(rows[rows >= 0]), index.to(self.device))

    def _upload(self, rows: np.ndarray) -> Tensor:
        """Pack these rows a few at a time, and return their words on the device."""
        words = torch.empty(len(rows), self.statistics.words_per_row, dtype=torch.int32, device=self.device)
        pieces = list(slices(len(rows), max(1, _COUNTS_PER_UPLOAD // self.genes)))
        for piece, block in zip(pieces, map_ahead(self._pack_dense, (rows[piece] for piece in pieces)), strict=True):
            words[piece] = block
        return words

    def _pack_dense(self, rows: np.ndarray) -> Tensor:
        values, words = self._read(rows), np.zeros((len(rows), self.statistics.words_per_row), np.int32)
        block = words.view(np.uint32 if self.is_wide else np.uint16)
        if sparse.issparse(values):
            parts = values.data.astype(block.dtype), values.indices, values.indptr
            sparse.csr_array(parts, shape=block.shape).toarray(out=block)
        else:
            block[:, : self.genes] = values
        return torch.from_numpy(words)


class DenseCounts(Counts):
    """All counts stay on the device, zeros included."""

    def __init__(self, matrix: Matrix, statistics: CountStatistics, keys: np.ndarray, device: torch.device) -> None:
        super().__init__(matrix, statistics, keys, device)
        self._words = self._upload(np.arange(statistics.rows))

    @staticmethod
    def buffer_bytes(statistics: CountStatistics, step_rows: int, device: torch.device) -> list[int]:
        return [4 * statistics.rows * statistics.words_per_row]

    def packed(self, rows: np.ndarray, device_rows: Tensor) -> PackedRows:
        return PackedRows(self._words, device_rows)


class StreamedCounts(Counts):
    """The counts stay on the host or on disk, and each launch's rows are uploaded when it needs them."""

    @staticmethod
    def buffer_bytes(statistics: CountStatistics, step_rows: int, device: torch.device) -> list[int]:
        # The next launch's rows arrive while the last one's are still in use.
        return [launch_bytes(statistics, step_rows)] * 2

    def packed(self, rows: np.ndarray, device_rows: Tensor) -> PackedRows:
        return self._upload_packed(rows)


def launch_bytes(statistics: CountStatistics, step_rows: int) -> int:
    """Return the size of the packed rows of one launch."""
    return 4 * statistics.words_per_row * min(step_rows, max(1, COUNTS_PER_LAUNCH // statistics.genes))
