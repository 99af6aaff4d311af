"""Counts whose memory follows the number of them that are not zero."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from .._broadcast import slices
from ..runtime import Library, map_ahead
from .counts import Counts, CountStatistics, Matrix, PackedRows, launch_bytes

_LIBRARY = Library.from_files("svi/sparse_counts.metal")
# A block of counts by gene covers at most this many rows, whose factors then fit in a GPU's cache.
BLOCK_ROWS = 2**14
_ROWS_PER_UPLOAD = 2**12


class GeneBlock(NamedTuple):
    """The counts of some rows that have one key, ordered by gene. All tensors are int32."""

    key: int
    # The rows. An entry's index is a position in this list.
    rows: Tensor
    # The genes that have any count here, with the most first, and where the entries of each start.
    genes: Tensor
    starts: Tensor
    entries: Tensor


def _has_wide_entries(statistics: CountStatistics) -> bool:
    return statistics.is_wide or statistics.genes > 2**16


class SparseCounts(Counts):
    """The counts above zero, by row. sparse_counts.metal describes an entry.

    On the CPU this holds no copy, and the plain likelihood reads the host's matrix.

    Attributes:
        starts: int32, of shape (rows + 1,): where each row's entries start.
        entries: The entries, whose index is the gene.
        has_wide_entries: Whether an entry takes two words.
    """

    def __init__(self, matrix: Matrix, statistics: CountStatistics, keys: np.ndarray, device: torch.device) -> None:
        super().__init__(matrix, statistics, keys, device)
        self.has_wide_entries = _has_wide_entries(statistics)
        self._in_order = torch.empty(0, dtype=torch.int32, device=device)
        if device.type == "cpu":
            if not sparse.issparse(matrix):
                self._matrix = self.sparse_rows(np.arange(statistics.rows))
            return
        words_each = 1 + self.has_wide_entries
        self.entries = torch.empty(words_each * statistics.nonzeros, dtype=torch.int32, device=device)
        starts = np.zeros(statistics.rows + 1, np.int32)

        def pack(piece: slice) -> tuple[slice, np.ndarray, Tensor]:
            rows = self.sparse_rows(np.arange(piece.start, piece.stop))
            return piece, rows.indptr, self._pack(rows)

        for piece, own_starts, words in map_ahead(pack, slices(statistics.rows, _ROWS_PER_UPLOAD)):
            starts[piece.start : piece.stop + 1] = starts[piece.start] + own_starts
            first_word = words_each * int(starts[piece.start])
            self.entries[first_word : first_word + len(words)] = words
        self.starts = torch.from_numpy(starts).to(device)

    @staticmethod
    def buffer_bytes(statistics: CountStatistics, step_rows: int, device: torch.device) -> list[int]:
        entries = 4 * (1 + _has_wide_entries(statistics)) * statistics.nonzeros
        # A model needs either the counts by gene as well, or the packed rows of one launch.
        return [entries, max(entries, launch_bytes(statistics, step_rows))] if device.type != "cpu" else [2 * entries]

    def _pack(self, matrix: sparse.csr_array) -> Tensor:
        indices, counts = matrix.indices.astype(np.int32, copy=False), matrix.data
        words = np.stack([indices, counts], 1).ravel() if self.has_wide_entries else counts << 16 | indices
        return torch.from_numpy(words)

    def _by_gene(self, rows: np.ndarray) -> tuple[Tensor, ...]:
        """Return the tensors of these rows' ``GeneBlock``, on the host."""
        by_gene = self.sparse_rows(rows).T.tocsr()
        lengths = np.diff(by_gene.indptr)
        genes = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        by_gene = by_gene[genes]
        lists = (torch.from_numpy(array.astype(np.int32)) for array in (rows, genes, by_gene.indptr))
        return *lists, self._pack(by_gene)

    def gene_blocks(self) -> list[GeneBlock]:
        """Upload the counts once more, ordered by gene within blocks of rows."""
        by_key = (np.flatnonzero(self.keys == key) for key in np.unique(self.keys))
        blocks = [block for rows in by_key for block in np.array_split(rows, -(-len(rows) // BLOCK_ROWS))]
        return [
            GeneBlock(int(self.keys[rows[0]]), *(tensor.to(self.device) for tensor in tensors))
            for rows, tensors in zip(blocks, map_ahead(self._by_gene, blocks), strict=True)
        ]

    def packed(self, rows: np.ndarray, device_rows: Tensor) -> PackedRows:
        if self.device.type == "cpu":
            return self._upload_packed(rows)
        words = self.entries.new_empty(len(rows), self.statistics.words_per_row)
        if len(self._in_order) < len(rows):
            self._in_order = torch.arange(len(rows), dtype=torch.int32, device=self.device)
        _LIBRARY.launch(
            "sparse_unpack",
            *(self.starts, self.entries, device_rows.int(), words, self.statistics.words_per_row),
            *(int(self.has_wide_entries), int(self.is_wide)),
            threads=256 * len(rows),
        )
        return PackedRows(words, self._in_order[: len(rows)])
