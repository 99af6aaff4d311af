"""Check and sum a matrix of counts, wherever AnnData holds it."""

import hashlib
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from scipy import sparse

from mps_ops.runtime import map_ahead, slices
from mps_ops.svi import CountStatistics

_VALUES_AT_A_TIME = 2**22
_USE_RAW = "Put the raw counts in adata.X, or name the layer that holds them in setup_anndata(layer=...)."


class CountMatrix(Protocol):
    """Counts as AnnData holds them: a NumPy array, a sparse matrix, a DataFrame, or a matrix on disk."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> Any: ...


def _stored_values(counts: Any) -> Iterator[np.ndarray]:
    """Yield the stored values in pieces, so that a sparse matrix stays sparse and one on disk stays there."""
    if sparse.issparse(counts) and counts.format in ("csr", "csc") and counts.has_canonical_format:
        yield from np.array_split(counts.data, counts.nnz // _VALUES_AT_A_TIME + 1)
        return
    step = max(1, _VALUES_AT_A_TIME // counts.shape[1])
    for start in range(0, counts.shape[0], step):
        rows = counts[start : start + step]
        # Entries that are stored twice count as their sum.
        yield rows.tocoo().tocsr().data if sparse.issparse(rows) else np.asarray(rows)


def check_counts(
    counts: CountMatrix, name: str = "The counts", *, may_be_zero: bool = False, advice: str = _USE_RAW
) -> CountStatistics:
    """Check that a matrix holds raw counts, and return the sizes by which their storage is chosen.

    Args:
        counts: Of shape (rows, genes).
        name: What an error calls them.
        may_be_zero: Whether all counts may be zero, as they may in a part of the data.
        advice: The sentence with which an error says where raw counts belong.

    Raises:
        ValueError: If the matrix is empty or all zero, or a value is negative, fractional or not finite.
    """
    if 0 in counts.shape:
        raise ValueError(f"{name} have shape {counts.shape}. Check the filters that selected rows and genes.")
    largest = nonzeros = 0
    for values in _stored_values(counts):
        if not np.isfinite(values).all():
            raise ValueError(f"{name} hold NaN or infinite values. Drop those rows, or set the values to 0.")
        if (values < 0).any():
            raise ValueError(f"{name} hold negative values such as {values.min():g}, so they look scaled. {advice}")
        if values.dtype.kind == "f" and (fractional := values[values != np.rint(values)]).size:
            raise ValueError(
                f"{name} hold fractions such as {fractional[0]:g}, so they look normalised. "
                f"Counts that were corrected for background can be rounded. {advice}"
            )
        largest = max(largest, int(values.max(initial=0)))
        nonzeros += int(np.count_nonzero(values))
    if not (largest or may_be_zero):
        raise ValueError(f"{name} are all zero. {advice}")
    return CountStatistics(counts.shape[0], counts.shape[1], nonzeros, largest)


def counts_digest(counts: Any) -> str:
    """Return a hash of every count and its place. It is the same for any dtype, and for dense, sparse or on disk."""
    # The old generator's numbers never change. Whole weights make each row's sum exact, in whichever order it is added.
    weights = np.random.RandomState(0).randint(1, 2**20, counts.shape[1]).astype(np.float64)
    # Taking some rows of a matrix that is stored by columns would read all of it each time.
    step = counts.shape[0] if sparse.issparse(counts) and counts.format != "csr" else _VALUES_AT_A_TIME // len(weights)
    digest = hashlib.sha256()
    for sums in map_ahead(lambda rows: counts[rows] @ weights, slices(counts.shape[0], max(1, step))):
        digest.update(np.asarray(sums, np.float64).tobytes())
    return digest.hexdigest()


def row_totals(counts: Any) -> np.ndarray:
    """Return the sum of each row, of shape (rows,). A matrix on disk is read a piece at a time."""
    pieces = [counts] if hasattr(counts, "sum") else (counts[rows] for rows in slices(counts.shape[0], 1024))
    return np.concatenate([np.asarray(piece.sum(axis=1)).ravel() for piece in pieces])
