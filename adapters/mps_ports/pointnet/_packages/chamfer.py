"""The compiled Chamfer modules, whose wrappers programs carry themselves.

The ``chamfer`` of Point-MAE and its kin returns its results. ``chamfer_3D`` and its siblings, from
ThibaultGROUEIX/ChamferDistancePytorch, fill tensors that they are given. The number of arguments tells which is meant.
"""

import torch
from torch import Tensor

from mps_ops.points import check_clouds, dense_neighbors, take_points

from ..._core.fallback import report_fast_path
from ..._core.supply import Modules
from .._fused import PORT

# What the modules that fill tensors return.
_SUCCESS = 1


def modules() -> Modules:
    """Return the stand-in's one module."""
    report_fast_path(PORT, "chamfer", "our stand-in for the compiled module")
    return {"": {"forward": forward, "backward": backward}}


@torch.no_grad()
def forward(xyz1: Tensor, xyz2: Tensor, *outputs: Tensor) -> list[Tensor] | int:
    """Find each point's nearest in the other cloud.

    Args:
        xyz1: Of shape (clouds, n, dim).
        xyz2: Of shape (clouds, m, dim).
        *outputs: Nothing, or four tensors that get the results.

    Returns:
        Squared distances of shapes (clouds, n) and (clouds, m), and then int32 indices of the same shapes.
    """
    check_clouds("The Chamfer distance", xyz1=xyz1, xyz2=xyz2)
    if not (xyz1.shape[1] and xyz2.shape[1]):
        raise ValueError("The Chamfer distance needs a point in each cloud.")
    distances, indices = [], []
    for own, other in ((xyz1, xyz2), (xyz2, xyz1)):
        index = dense_neighbors(other, own, 1).squeeze(2)
        distances.append((own - take_points(other, index)).square_().sum(2))
        indices.append(index.int())
    if not outputs:
        return distances + indices
    for output, result in zip(outputs, distances + indices, strict=True):
        output.copy_(result)
    return _SUCCESS


@torch.no_grad()
def backward(xyz1: Tensor, xyz2: Tensor, *tensors: Tensor) -> list[Tensor] | int:
    """Compute the gradients of both clouds.

    Args:
        xyz1: As for ``forward``.
        xyz2: Likewise.
        *tensors: Both indices and then both distances' gradients. Or else two tensors to which the results are added,
            both distances' gradients, and both indices.
    """
    if is_filling := len(tensors) == 6:
        grad1, grad2, grad_dist1, grad_dist2, index1, index2 = tensors
    else:
        index1, index2, grad_dist1, grad_dist2 = tensors
        grad1, grad2 = xyz1.new_zeros(xyz1.shape), xyz2.new_zeros(xyz2.shape)
    sides = (xyz1, xyz2, index1, grad_dist1, grad1, grad2), (xyz2, xyz1, index2, grad_dist2, grad2, grad1)
    for own, other, index, grad_dist, grad_own, grad_other in sides:
        pull = 2 * grad_dist.unsqueeze(2) * (own - take_points(other, index))
        grad_own.add_(pull)
        # The caller's tensor may be a view, which a scatter on mps can leave unchanged.
        grad_other.sub_(pull.new_zeros(other.shape).scatter_add_(1, index.long().unsqueeze(2).expand_as(pull), pull))
    return _SUCCESS if is_filling else [grad1, grad2]
