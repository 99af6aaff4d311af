"""``pointnet2_ops.pointnet2_modules``: the levels of PointNet++, with the real package's state dicts."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from mps_ops.points import take_points
from mps_ops.runtime import is_traced

from ..._core.fallback import NotCovered, report_fallback, report_fast_path, require_covered
from ..._core.guard import require_stock
from .._fused import PORT, Layer, max_over_groups, require_fusable, whole_clouds
from . import pointnet2_utils as utils

__all__ = ["PointnetFPModule", "PointnetSAModule", "PointnetSAModuleMSG", "_PointnetSAModuleBase", "build_shared_mlp"]

# A pickle names the classes by this module, so that it also loads beside the real package.
_REAL_MODULE = "pointnet2_ops.pointnet2_modules"
_WORK = "PointnetSAModule"


def build_shared_mlp(mlp_spec: list[int], bn: bool = True) -> nn.Sequential:
    """Return a 1 × 1 convolution, a BatchNorm if ``bn``, and a ReLU for each width after the first."""
    network = nn.Sequential()
    for inputs, outputs in itertools.pairwise(mlp_spec):
        network.append(nn.Conv2d(inputs, outputs, 1, bias=not bn))
        if bn:
            network.append(nn.BatchNorm2d(outputs))
        network.append(nn.ReLU(inplace=True))
    return network


def _fusable_layers(network: Any) -> list[Layer]:
    """Return the layers of a network that is laid out as ``build_shared_mlp`` does it, or raise ``NotCovered``."""
    require_stock(network, [nn.Sequential])
    modules = list(network)
    step = 2 if len(modules) > 1 and type(modules[1]) is nn.ReLU else 3
    require_covered(len(modules) % step == 0, "its network has other layers than the package's")
    for activation in modules[step - 1 :: step]:
        require_stock(activation, [nn.ReLU])
    return [Layer(modules[at], modules[at + 1] if step == 3 else None) for at in range(0, len(modules), step)]


def _fused(grouper: Any, network: Any, xyz: Tensor, centres: Tensor | None, features: Tensor | None) -> Tensor:
    require_stock(grouper, [utils.GroupAll if centres is None else utils.QueryAndGroup])
    fits = grouper.use_xyz if features is None else features.dim() == 3 and features.shape[::2] == xyz.shape[:2]
    require_covered(fits, "its inputs do not match")
    layers = _fusable_layers(network)
    channels = xyz.shape[2] * bool(grouper.use_xyz) + (0 if features is None else features.shape[1])
    edges = len(xyz) * (xyz.shape[1] if centres is None else centres.shape[1] * grouper.nsample)
    require_fusable(layers, xyz, features, channels, edges)
    index = whole_clouds(xyz) if centres is None else utils.ball_query(grouper.radius, grouper.nsample, xyz, centres)
    features = None if features is None else features.transpose(1, 2)
    return max_over_groups(layers, index, xyz if grouper.use_xyz else None, centres, features)


def _pooled(grouper: Any, network: Any, xyz: Tensor, centres: Tensor | None, features: Tensor | None) -> Tensor:
    """Return the maximum of the network's output over each group, of shape (clouds, channels, groups)."""
    # On the CPU, torch's own layers are the faster.
    if not (xyz.is_cpu or is_traced()):
        try:
            out = _fused(grouper, network, xyz, centres, features)
        except NotCovered as reason:
            report_fallback(PORT, _WORK, reason)
        else:
            report_fast_path(PORT, _WORK, "fused layers")
            return out
    return network(grouper(xyz, centres, features).contiguous()).max(3).values


class _PointnetSAModuleBase(nn.Module):
    """A level that samples centres, and pools a network over each one's neighbours. A subclass fills in its parts."""

    __module__ = _REAL_MODULE

    def __init__(self) -> None:
        super().__init__()
        self.npoint: int | None = None
        self.groupers: Any = None
        self.mlps: Any = None

    def forward(self, xyz: Tensor, features: Tensor | None) -> tuple[Tensor | None, Tensor]:
        """Run the level.

        Args:
            xyz: Of shape (clouds, points, 3).
            features: Of shape (clouds, channels, points), or None.

        Returns:
            The centres, of shape (clouds, npoint, 3), and their features, of shape (clouds, out_channels, npoint).
            Without ``npoint``, the centres are None and each cloud is one group.
        """
        centres = None if self.npoint is None else take_points(xyz, utils.furthest_point_sample(xyz, self.npoint))
        scales = zip(self.groupers, self.mlps, strict=False)
        return centres, torch.cat([_pooled(grouper, network, xyz, centres, features) for grouper, network in scales], 1)


class PointnetSAModuleMSG(_PointnetSAModuleBase):
    """A level with several sizes of ball. As in the real package, ``use_xyz`` adds 3 to the caller's own ``mlps``."""

    __module__ = _REAL_MODULE

    def __init__(
        self,
        npoint: int | None,
        radii: list[Any],
        nsamples: list[Any],
        mlps: list[list[int]],
        bn: bool = True,
        use_xyz: bool = True,
    ) -> None:
        super().__init__()
        if not len(radii) == len(nsamples) == len(mlps):
            raise AssertionError("radii, nsamples and mlps must be equally long.")
        self.npoint, self.groupers, self.mlps = npoint, nn.ModuleList(), nn.ModuleList()
        for radius, nsample, widths in zip(radii, nsamples, mlps, strict=True):
            widths[0] += 3 * bool(use_xyz)
            grouper = utils.GroupAll(use_xyz) if npoint is None else utils.QueryAndGroup(radius, nsample, use_xyz)
            self.groupers.append(grouper)
            self.mlps.append(build_shared_mlp(widths, bn))


class PointnetSAModule(PointnetSAModuleMSG):
    """A level with one size of ball."""

    __module__ = _REAL_MODULE

    def __init__(
        self,
        mlp: list[int],
        npoint: int | None = None,
        radius: float | None = None,
        nsample: int | None = None,
        bn: bool = True,
        use_xyz: bool = True,
    ) -> None:
        super().__init__(npoint, [radius], [nsample], [mlp], bn, use_xyz)


class PointnetFPModule(nn.Module):
    """Carries features from a level's centres back to its points, weighted by inverse distance."""

    __module__ = _REAL_MODULE

    def __init__(self, mlp: list[int], bn: bool = True) -> None:
        super().__init__()
        self.mlp = build_shared_mlp(mlp, bn)

    def forward(
        self, unknown: Tensor, known: Tensor | None, unknow_feats: Tensor | None, known_feats: Tensor
    ) -> Tensor:
        """Interpolate ``known_feats``, append ``unknow_feats``, and run the network.

        Args:
            unknown: The points, of shape (clouds, n, 3).
            known: The centres, of shape (clouds, m, 3), or None if each cloud has one set of features.
            unknow_feats: The points' own features, of shape (clouds, channels, n), or None.
            known_feats: The centres' features, of shape (clouds, channels, m).

        Returns:
            Features of shape (clouds, out_channels, n).
        """
        if known is None:
            features = known_feats.expand(-1, -1, unknown.shape[1])
        else:
            distances, index = utils.three_nn(unknown, known)
            closeness = (distances + 1e-8).reciprocal()
            features = utils.three_interpolate(known_feats, index, closeness / closeness.sum(2, keepdim=True))
        if unknow_feats is not None:
            features = torch.cat([features, unknow_feats], 1)
        return self.mlp(features.contiguous().unsqueeze(3)).squeeze(3)
