"""Two levels of the stand-in for ``pointnet2_ops``. The real one needs CUDA, so on the CPU torch's layers serve."""

import copy

import torch
from torch import Tensor, nn

from ....pointnet._packages.pointnet2_modules import PointnetSAModule
from . import Steps, Timing, Work, training

# Enough neighbours to reach the length at which M1 and M2 get a weight gradient wrong.
_CLOUDS, _POINTS = 2, 768
WORK = f"two levels of pointnet2_ops with their gradients, on {_CLOUDS} clouds of {_POINTS} points"
TOLERANCE = 1e-3


def _step(levels: nn.ModuleList, xyz: Tensor) -> list[Tensor]:
    centres, features = levels[0](xyz, None)
    out = levels[1](centres, features)[1]
    gradients = torch.autograd.grad(out.square().sum(), list(levels.parameters()))
    return [centres, out, torch.cat([gradient.flatten() for gradient in gradients])]


def prepare(device: torch.device) -> tuple[Work, Work]:
    """Return the work on the CPU, and on ``device``."""
    xyz = torch.rand(_CLOUDS, _POINTS, 3)
    levels = nn.ModuleList([PointnetSAModule([0, 16, 16], 512, 0.3, 32), PointnetSAModule([16, 16])])
    moved = copy.deepcopy(levels).to(device), xyz.to(device)
    return lambda: _step(levels, xyz), lambda: _step(*moved)


def steps(device: torch.device, tiny: bool) -> Timing:
    """Train the three levels of the PointNet++ classifier."""
    clouds, points, width = (2, 64, 4) if tiny else (8, 1024, 64)
    xyz = torch.rand(clouds, points, 3)

    def on(place: torch.device) -> Steps:
        first = PointnetSAModule([0, width, width, 2 * width], points // 2, 0.2, 32)
        second = PointnetSAModule([2 * width, 2 * width, 2 * width, 4 * width], points // 8, 0.4, 64)
        third = PointnetSAModule([4 * width, 4 * width, 8 * width, 16 * width])
        levels, moved = nn.ModuleList([first, second, third]).to(place), xyz.to(place)
        return training(levels, lambda: third(*second(*first(moved, None)))[1])

    return f"training PointNet++ on {clouds} clouds of {points} points", on(torch.device("cpu")), on(device)
