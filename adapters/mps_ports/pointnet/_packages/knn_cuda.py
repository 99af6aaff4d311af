"""``knn_cuda``, from unlimblue/KNN_CUDA. Its distances are not squared, and have no gradient."""

from torch import Tensor, nn

from mps_ops.points import check_clouds, dense_neighbors, take_points

from ..._core.fallback import report_fast_path
from ..._core.supply import Modules
from .._fused import PORT


def modules() -> Modules:
    """Return the stand-in's one module."""
    report_fast_path(PORT, "knn_cuda", "our stand-in for the package")
    return {"": {"KNN": KNN, "knn": knn, "__version__": "0.2"}}


def _search(ref: Tensor, query: Tensor, k: int, points_first: bool) -> tuple[Tensor, Tensor]:
    if ref.dim() == query.dim() == 2:
        distances, index = _search(ref.unsqueeze(0), query.unsqueeze(0), k, points_first)
        return distances[0], index[0]
    if not points_first:
        distances, index = _search(ref.mT, query.mT, k, True)
        return distances.mT.contiguous(), index.mT.contiguous()
    check_clouds("KNN", ref=ref, query=query)
    if k > ref.shape[1]:
        raise ValueError(f"KNN: k is {k}, but ref has only {ref.shape[1]} points. Is transpose_mode right?")
    ref, query = ref.detach().float(), query.detach().float()
    index = dense_neighbors(ref, query, k)
    return (take_points(ref, index) - query.unsqueeze(2)).square_().sum(3).sqrt_(), index


def knn(ref: Tensor, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Search one cloud of shape (dim, n) for queries of shape (dim, m). Returns distances and indices, each (k, m)."""
    return _search(ref, query, k, False)


class KNN(nn.Module):
    """Finds the ``k`` nearest points, nearest first. With ``transpose_mode``, the points come before their axes."""

    # A pickle names the class by this module, so that it also loads beside the real package.
    __module__ = "knn_cuda"

    def __init__(self, k: int, transpose_mode: bool = False) -> None:
        super().__init__()
        self.k, self._t = k, transpose_mode

    def forward(self, ref: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        """Search each cloud of ``ref``.

        Args:
            ref: Of shape (clouds, dim, n), or (clouds, n, dim) with ``transpose_mode``.
            query: Likewise, with m points.

        Returns:
            float32 distances and int64 indices, each of shape (clouds, k, m), or (clouds, m, k).
        """
        return _search(ref, query, self.k, self._t)
