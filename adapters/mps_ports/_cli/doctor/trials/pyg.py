"""A level of PointNet++. Stock PyG may have no sampling or search, so on the CPU those are the plain versions."""

from typing import Any

import torch
from torch import Tensor

from ....pyg import PointNetConvMPS, fps, radius
from . import Steps, Timing, Work, training

# Enough edges to reach the length at which M1 and M2 get a weight gradient wrong.
_CLOUDS, _POINTS = 2, 768
WORK = f"fps, radius and PointNetConv with its gradients, on {_CLOUDS} clouds of {_POINTS} points"
TOLERANCE = 1e-3


def _forward(conv: Any, x: Tensor, pos: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
    chosen = fps(pos, batch, 0.5, random_start=False)
    edges = radius(pos, pos[chosen], 0.3, batch, batch[chosen], 64).flip(0)
    return chosen, conv((x, None), (pos, pos[chosen]), edges)


def _clouds(count: int, points: int) -> tuple[Tensor, ...]:
    return *torch.rand(2, count * points, 3), torch.arange(count * points) // points


def _level(conv: Any, *inputs: Tensor) -> list[Tensor]:
    chosen, out = _forward(conv, *inputs)
    gradients = torch.autograd.grad(out.square().sum(), list(conv.parameters()))
    return [chosen, out, torch.cat([gradient.flatten() for gradient in gradients])]


def prepare(device: torch.device) -> tuple[Work, Work]:
    """Return stock's work on the CPU, and the port's on ``device``."""
    from torch_geometric.nn import MLP, PointNetConv

    inputs = _clouds(_CLOUDS, _POINTS)
    stock, ported = (cls(MLP([6, 16, 16, 16]), add_self_loops=False) for cls in (PointNetConv, PointNetConvMPS))
    ported.load_state_dict(stock.state_dict())
    ported, moved = ported.to(device), [tensor.to(device) for tensor in inputs]
    return lambda: _level(stock, *inputs), lambda: _level(ported, *moved)


def steps(device: torch.device, tiny: bool) -> Timing:
    """Train the first level of PyG's PointNet++ example, with its sampling and search."""
    from torch_geometric.nn import MLP, PointNetConv

    clouds, points, width = (2, 64, 4) if tiny else (8, 1024, 64)
    inputs = _clouds(clouds, points)

    def on(cls: Any, place: torch.device) -> Steps:
        conv = cls(MLP([6, width, width, 2 * width]), add_self_loops=False).to(place)
        moved = [tensor.to(place) for tensor in inputs]
        return training(conv, lambda: _forward(conv, *moved)[1])

    work = f"training a level of PointNet++ on {clouds} clouds of {points} points"
    return work, on(PointNetConv, torch.device("cpu")), on(PointNetConvMPS, device)
