"""Cut a mesh's faces into triangles that cover the same surface."""

import collections
from collections.abc import Sequence

import numpy as np


def _turn(first: np.ndarray, second: np.ndarray, third: np.ndarray) -> np.ndarray:
    """Return twice the area of triangles in a plane, which is negative if their corners run clockwise."""
    along, across = second - first, third - first
    return along[..., 0] * across[..., 1] - along[..., 1] * across[..., 0]


def _clip_ears(corners: np.ndarray, normal: np.ndarray) -> list[list[int]]:
    """Return the triangles of one concave face, as places among its ``corners``, which have shape (corners, 3)."""
    axis = np.abs(normal).argmax()
    flat = corners[:, [(axis + 1) % 3, (axis + 2) % 3]] * [1, np.sign(normal[axis])]
    left, triangles, tries = collections.deque(range(len(flat))), [], 0
    while len(left) > 3 and tries < len(left):
        ear = [left[-1], left[0], left[1]]
        a, b, c = flat[ear]
        others = flat[list(left)]
        others = others[~(others[:, None] == flat[ear]).all(2).any(1)]
        is_inside = (_turn(a, b, others) >= 0) & (_turn(b, c, others) >= 0) & (_turn(c, a, others) >= 0)
        if _turn(a, b, c) >= 0 and not is_inside.any():
            triangles.append(ear)
            left.popleft()
            tries = 0
        else:
            left.rotate()
            tries += 1
    # More than three corners are left only of a face that crosses itself, and so has no one right surface.
    return triangles + [[left[0], left[place], left[place + 1]] for place in range(1, len(left) - 1)]


def _cut(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Return the triangles of faces of shape (faces, corners)."""
    if faces.min() < 0 or faces.max() >= len(vertices):
        raise ValueError(f"a face has a corner that is none of its {len(vertices):,} vertices")
    if faces.shape[1] == 3:
        return faces
    fans = faces[:, [[0, place, place + 1] for place in range(1, faces.shape[1] - 1)]]
    first, second, third = np.moveaxis(vertices[fans], 2, 0)
    normals = np.cross(second - first, third - first)
    # A fan of triangles around the first corner reaches outside a concave face where one of them is turned over.
    whole = normals.sum(1, keepdims=True)
    for row in np.flatnonzero(((normals * whole).sum(2) < 0).any(1)):
        fans[row] = faces[row][_clip_ears(vertices[faces[row]], whole[row, 0])]
    return fans.reshape(-1, 3)


def triangulate(vertices: np.ndarray, faces: np.ndarray | Sequence[Sequence[float]]) -> np.ndarray:
    """Return triangles of shape (triangles, 3), for faces with any numbers of corners. Lines and points have none.

    Raises:
        ValueError: If a face refers to a vertex that does not exist.
    """
    if isinstance(faces, np.ndarray):
        groups = [faces.astype("int64")]
    else:
        by_corners = collections.defaultdict(list)
        for face in faces:
            by_corners[len(face)].append(face)
        groups = [np.array(group, "int64") for group in by_corners.values()]
    triangles = [_cut(vertices, group) for group in groups if group.size and group.shape[1] >= 3]
    return np.concatenate([np.empty((0, 3), "int64"), *triangles])
