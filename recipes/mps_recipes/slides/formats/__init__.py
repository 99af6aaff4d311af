"""Read every supported file or folder into one form: an AnnData as scanpy makes it of a Visium folder.

That form has raw counts in a CSR matrix ``X``, and, where the files give them, coordinates in ``obsm["spatial"]`` and
each slide's images and scale factors in ``uns["spatial"][name]``.
"""

import warnings
from collections.abc import Sequence
from pathlib import Path

from anndata import AnnData

from . import scverse, tenx
from .request import Request

__all__ = ["Request", "has_other_matrices", "read", "require_a_use"]


def read(path: Path, request: Request) -> AnnData:
    """Read a slide or a reference. The format is told from the contents.

    Raises:
        ValueError: If the format is unknown, or the files are damaged or hold no raw counts.
        MemoryError: If the counts cannot fit in memory.
    """
    try:
        with warnings.catch_warnings():
            # Repeated genes and barcodes are dealt with later.
            warnings.filterwarnings("ignore", ".* names are not unique")
            return (scverse if scverse.is_store(path) else tenx).read(path, request)
    except MemoryError:
        raise
    except Exception as error:  # A damaged file can fail in any of the libraries, with an error of any kind.
        raise ValueError(f"{request.option}: cannot read {path}. {error}") from error


def has_other_matrices(path: Path, request: Request) -> bool:
    """Return whether an input has layers, graphs or the like, or raise ``MemoryError`` if they cannot fit in memory."""
    return scverse.is_store(path) and scverse.has_other_matrices(path, request)


def require_a_use(request: Request, paths: Sequence[Path]) -> None:
    """Raise ValueError if the request names a matrix or a table, and none of these inputs can hold several."""
    stores = [path for path in paths if scverse.is_store(path)]
    if request.counts not in (None, "X") and not stores:
        raise ValueError(f"{request.option}-counts is for h5ad files and Zarr stores. 10x's files have one matrix.")
    if request.table is not None and not any((path / "tables").is_dir() for path in stores):
        raise ValueError(f"--table is for SpatialData stores, and {request.option} names none.")
