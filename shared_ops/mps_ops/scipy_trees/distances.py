"""A brute-force search's distances, and how far SciPy's can be from them."""

import numpy as np
from scipy.spatial import KDTree


def build_tree(points: np.ndarray, leaf_size: int = 16) -> KDTree:
    """Return a tree that splits at midpoints, which is built faster than one of medians, and searched as fast."""
    return KDTree(points, leaf_size, balanced_tree=False)


def squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return squared distances between points of shapes (..., dim) that broadcast, rounded as the kernels round."""
    total = a[..., 0] - b[..., 0]
    total *= total
    for axis in range(1, a.shape[-1]):
        difference = a[..., axis] - b[..., axis]
        difference *= difference
        total += difference
    return total


class Rounding:
    """Bounds the effect of rounding and underflow on the distances among some points."""

    def __init__(self, points: np.ndarray) -> None:
        info, dim = np.finfo(points.dtype), points.shape[1]
        # A square has dim + 2 roundings of eps / 2, and its root half of that. This covers two such roots twice over.
        self._relative = float(info.eps) * (dim + 4)
        self._absolute = 2 * float(info.tiny * dim) ** 0.5

    def above(self, distance: np.ndarray | float) -> np.ndarray | float:
        """Return a distance from which on a point is farther than one at ``distance``, however both are measured."""
        return distance * (1 + self._relative) + self._absolute

    def below(self, distance: float) -> float:
        """Return a distance under which a point is nearer than one at ``distance``, however both are measured."""
        return distance * (1 - self._relative) - self._absolute
