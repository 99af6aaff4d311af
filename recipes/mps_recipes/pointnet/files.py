"""Read meshes and point clouds."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pooch
import torch
from torch_geometric.data import Data

from .._shared.download import download
from .._shared.limits import require_at_most, require_memory
from .._shared.run import Run
from . import meshes
from .tables import POSITION, read_points

MESHES = tuple(meshes.READERS)
TABLES = (".npy", ".xyz", ".pts", ".txt", ".csv", ".tsv", ".asc")
MAX_FILE_BYTES = 4 * 10**9
# Reading a file takes at least this many times its size in memory, and keeping its points at least this share of it.
_READING_FACTOR, _KEPT_SHARE = 2, 1 / 8
_MAX_FAULTS_SHOWN = 20


def download_folder(url: str, name: str) -> Path:
    """Download and unpack the zip file at ``url`` unless it is cached, and return its folder ``name``."""
    return download(url, "--data", processor=pooch.Unzip(extract_dir=".")).parent / name


def is_shape(path: Path) -> bool:
    """Return whether a file's name is that of a mesh or of a table of points."""
    return path.suffix.lower() in MESHES + TABLES and path.stem.lower() != "readme"


def normalised(points: np.ndarray) -> torch.Tensor:
    """Centre points and scale them into (−1, 1), as PyG's ``NormalizeScale`` does.

    It works in float64, because float32 would lose the shape of a scan that lies far from the origin.

    Args:
        points: Positions of shape (points, 3).

    Returns:
        Float32 positions of the same shape.

    Raises:
        ValueError: If a coordinate is not finite, or all points are the same.
    """
    if not np.isfinite(points).all():
        raise ValueError("it has NaN or infinite coordinates")
    if len(points) == 0 or (points == points[0]).all():
        raise ValueError("it has fewer than two distinct points")
    centred = points.astype("float64") - points.mean(0, dtype="float64")
    return torch.tensor(centred * (0.999999 / np.abs(centred).max()), dtype=torch.float32)


def read_shape(path: Path, columns: Sequence[str] = ()) -> Data:
    """Read a mesh or a cloud.

    Args:
        path: A file with a suffix in ``MESHES`` or ``TABLES``.
        columns: The columns of a table with x, y and z, as ``--columns`` lists them.

    Returns:
        Normalised positions in ``pos``, of shape (points, 3). A mesh also has ``face``, of shape (3, faces).

    Raises:
        ValueError: If the file holds no usable shape.
    """
    if path.suffix.lower() in TABLES:
        return Data(pos=normalised(read_points(path, POSITION, columns)))
    vertices, faces = meshes.read_mesh(path)
    if faces is None:
        return Data(pos=normalised(vertices))
    # A vertex of no face, such as the end of a guide line, would shift and shrink the shape.
    used, corners = np.unique(faces, return_inverse=True)
    return Data(pos=normalised(vertices[used]), face=torch.tensor(corners.reshape(-1, 3), dtype=torch.int32).T)


def read_all(paths: list[Path], read: Callable[[Path], Data], run: Run) -> list[Data]:
    """Read every file, and report all the bad ones together.

    Args:
        paths: The files.
        read: What reads one of them.
        run: The run that shows the progress.

    Returns:
        A shape for each file, in order.

    Raises:
        ValueError: If any file cannot be used. The message gives the reason for each.
        MemoryError: If the files cannot fit in memory.
    """
    sizes = {path: path.stat().st_size for path in paths if path.exists()}
    for path, size in sizes.items():
        require_at_most(f"The size of {path} in bytes", size, MAX_FILE_BYTES)
    needed = max(_READING_FACTOR * max(sizes.values(), default=0), _KEPT_SHARE * sum(sizes.values()))
    require_memory(f"Reading these {len(paths):,} files", needed, "Use fewer shapes, or thin them first.")
    shapes, faults = [], []
    for path in run.progress(paths, "Reading", unit="file", leave=False):
        try:
            shapes.append(read(path))
        except (ValueError, OSError) as error:
            faults.append(f"  {path}: {str(error).strip()}")
    if faults:
        which = "this file, which" if len(faults) == 1 else f"the {len(faults)} files that"
        heading = f"Mend or remove {which} cannot be used:"
        raise ValueError("\n".join([heading, *faults[:_MAX_FAULTS_SHOWN]]))
    return shapes
