"""Launch the kernels that build on rows.metal, in which a thread takes one or four columns of a strip of rows."""

import math

from torch import Tensor

from ..runtime import Library


def count_strips(matrix: Tensor, strip_rows: int) -> int:
    """Return the number of strips of ``strip_rows`` rows that cover ``matrix``."""
    return math.ceil(matrix.shape[0] / strip_rows)


def launch_strips(
    library: Library,
    name: str,
    matrix: Tensor,
    *arguments: Tensor | int,
    strip_rows: int = 16,
    columns_per_thread: int = 1,
) -> None:
    """Launch a kernel that takes ``matrix``, then ``arguments``, and then ``rows``, ``columns`` and ``strip_rows``.

    If a thread takes several columns, the kernel's ``columns`` is the number of threads that share a row.
    """
    rows, columns = matrix.shape[0], matrix.shape[1] // columns_per_thread
    threads = count_strips(matrix, strip_rows) * columns
    library.launch(name, matrix, *arguments, rows, columns, strip_rows, threads=threads)


def as_vectors(tensor: Tensor) -> Tensor:
    """Return the tensor, or a copy if it does not start where a kernel can read it four elements at a time."""
    return tensor.clone() if tensor.storage_offset() % 4 else tensor


def fits_one_launch(rows: int, columns: int) -> bool:
    """Return whether one pass over a matrix of this size is short enough for macOS's watchdog.

    Args:
        rows: The matrix's rows.
        columns: Its columns.

    Returns:
        Whether it has fewer than 2^30 elements, which by its memory bandwidth an M1 passes in well under a second.
    """
    return rows * columns < 2**30
