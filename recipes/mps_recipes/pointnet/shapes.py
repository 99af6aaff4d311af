"""Generated shapes for the quick runs, with a part label for every face."""

import numpy as np
import torch
import trimesh
from torch_geometric.data import Data
from trimesh import creation

from .files import normalised

CLASSES = ["ball", "cone", "plane", "table"]
PLANE_PARTS = ["body", "wings", "tail"]


def _box(size: np.ndarray | tuple[float, ...], centre: tuple[float, ...]) -> trimesh.Trimesh:
    return creation.box(size).apply_translation(centre)


def _parts(kind: str, rng: np.random.Generator) -> list[trimesh.Trimesh]:
    a, b, c = rng.uniform(0.75, 1.25, 3)
    if kind == "ball":
        return [creation.icosphere(2).apply_scale((a, b, c))]
    if kind == "cone":
        return [creation.cone(a / 2, 1.5 * b)]
    if kind == "table":
        legs = [_box((0.12, 0.12, c), (x * a, y * b, -c / 2)) for x in (-0.7, 0.7) for y in (-0.45, 0.45)]
        return [_box((1.6 * a, 1.1 * b, 0.05), (0, 0, 0)), *legs]
    body = creation.icosphere(2).apply_scale((a, 0.16, 0.16))
    wings = _box((0.3, 1.8 * b, 0.03), (0.3 * (c - 1), 0, 0))
    return [body, wings, _box((0.25, 0.03, 0.5 * c), (-0.85 * a, 0, 0.25 * c))]


def generate(kind: str, points: int, rng: np.random.Generator) -> Data:
    """Points on the surface, with their normals in ``x`` and their parts in ``y``."""
    parts = _parts(kind, rng)
    mesh = trimesh.util.concatenate(parts)
    positions, faces = trimesh.sample.sample_surface(mesh, points, seed=int(rng.integers(2**31)))
    labels = np.repeat(np.arange(len(parts)), [len(part.faces) for part in parts])
    normals = torch.tensor(mesh.face_normals[faces], dtype=torch.float32)
    return Data(normals, pos=normalised(positions), y=torch.tensor(labels[faces]))
