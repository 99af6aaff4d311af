"""Read meshes and point clouds."""

import io
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pooch
import torch
import trimesh
from torch_geometric.data import Data
from tqdm.auto import tqdm

from .._download import download

MESHES = (".off", ".obj", ".ply", ".stl", ".glb")
TABLES = (".npy", ".xyz", ".pts", ".txt", ".csv")


def download_folder(url: str, name: str) -> Path:
    """The folder ``name`` from a zip file."""
    return download(url, "--data", processor=pooch.Unzip(extract_dir=".")).parent / name


def read_table(path: Path) -> np.ndarray:
    """One point a row, with x, y and z first. Text may have a header, and commas or semicolons."""
    if path.suffix.lower() == ".npy":
        table = np.load(path)
    else:
        lines = re.sub("[,;]", " ", path.read_text("utf-8-sig")).splitlines()
        header = bool(lines) and (len(lines[0].split()) < 3 or not re.match(r"\s*[-+.\d]", lines[0]))
        table = np.loadtxt(lines[header:], ndmin=2) if lines[header:] else np.empty((0, 3))
    if table.ndim != 2 or table.shape[1] < 3:
        raise ValueError(f"it must have a row of x, y and z for each point, but has shape {table.shape}")
    return table


def normalised(points: np.ndarray) -> torch.Tensor:
    """Centred and scaled into (−1, 1), as PyG's NormalizeScale does, but before float32 can lose digits."""
    if not np.isfinite(points).all():
        raise ValueError("it has NaN or infinite coordinates")
    if len(points) == 0 or (points == points[0]).all():
        raise ValueError("it has fewer than two distinct points")
    centred = points.astype("float64") - points.mean(0, dtype="float64")
    return torch.tensor(centred * (0.999999 / np.abs(centred).max()), dtype=torch.float32)


def read_shape(path: Path) -> Data:
    """A mesh has ``pos`` and ``face``, and a cloud ``pos`` alone."""
    if path.suffix.lower() in TABLES:
        return Data(pos=normalised(read_table(path)[:, :3]))
    if path.suffix.lower() == ".off":
        # Some of ModelNet's files lack the line break after the first word.
        shape = trimesh.load(io.BytesIO(re.sub(rb"\AOFF", b"OFF\n", path.read_bytes())), "off", process=False)
    else:
        shape = trimesh.load(path, process=False)
    if isinstance(shape, trimesh.Scene):
        shape = shape.to_geometry()
    data = Data(pos=normalised(np.asarray(shape.vertices)))
    if len(getattr(shape, "faces", ())):
        if not shape.area > 0:
            raise ValueError("its faces have no area")
        data.face = torch.tensor(np.asarray(shape.faces), dtype=torch.int32).T
    return data


def read_all(paths: list[Path], read: Callable[[Path], Data]) -> list[Data]:
    """Read every file, and report all the bad ones together."""
    shapes, faults = [], []
    for path in tqdm(paths, desc="Files", delay=1):
        try:
            shapes.append(read(path))
        except Exception as error:
            faults.append(f"  {path}: {error}")
    if faults:
        raise ValueError("\n".join([f"Mend or remove the {len(faults)} files that cannot be used:", *faults[:20]]))
    return shapes
