"""A level of PointNet++. Stock PyG may have no sampling or search, so on the CPU those are the plain versions."""

from typing import Any

import torch
from torch import Tensor

from ....pyg import PointNetConvMPS, fps, radius
from . import Work

# Enough edges to reach the length at which M1 and M2 get a weight gradient wrong.
_CLOUDS, _POINTS = 2, 768
WORK = f"fps, radius and PointNetConv with its gradients, on {_CLOUDS} clouds of {_POINTS} points"
TOLERANCE = 1e-3


def _level(conv: Any, x: Tensor, pos: Tensor, batch: Tensor) -> list[Tensor]:
    chosen = fps(pos, batch, 0.5, random_start=False)
    edges = radius(pos, pos[chosen], 0.3, batch, batch[chosen], 64).flip(0)
    out = conv((x, None), (pos, pos[chosen]), edges)
    gradients = torch.autograd.grad(out.square().sum(), list(conv.parameters()))
    return [chosen, out, torch.cat([gradient.flatten() for gradient in gradients])]


def prepare(device: torch.device) -> tuple[Work, Work]:
    """Return stock's work on the CPU, and the port's on ``device``."""
    from torch_geometric.nn import MLP, PointNetConv

    inputs = *torch.rand(2, _CLOUDS * _POINTS, 3), torch.arange(_CLOUDS * _POINTS) // _POINTS
    stock, ported = (cls(MLP([6, 16, 16, 16]), add_self_loops=False) for cls in (PointNetConv, PointNetConvMPS))
    ported.load_state_dict(stock.state_dict())
    ported, moved = ported.to(device), [tensor.to(device) for tensor in inputs]
    return lambda: _level(stock, *inputs), lambda: _level(ported, *moved)
