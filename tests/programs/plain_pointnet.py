"""A small PointNet++ with the names and the behaviour of yanx27's, for the tests that run without a checkout."""

import torch
from torch import nn


def farthest_point_sample(xyz, npoint):
    chosen = [torch.randint(xyz.shape[1], (len(xyz),)).to(xyz.device)]
    nearest = torch.full_like(xyz[:, :, 0], torch.inf)
    for _ in range(npoint - 1):
        nearest = nearest.minimum((xyz - pick(xyz, chosen[-1][:, None])).square().sum(2))
        chosen.append(nearest.argmax(1))
    return torch.stack(chosen, 1)


def query_ball_point(radius, nsample, xyz, new_xyz):
    size = xyz.shape[1]
    outside = (new_xyz[:, :, None] - xyz[:, None]).square().sum(3) > radius**2
    index = torch.where(outside, size, torch.arange(size, device=xyz.device)).sort().values[:, :, :nsample]
    return torch.where(index == size, index[:, :, :1], index)


def pick(points, index):
    return points[torch.arange(len(points), device=points.device).view(-1, *[1] * (index.dim() - 1)), index]


def network(widths):
    convs = nn.ModuleList(nn.Conv2d(*widths[at : at + 2], 1) for at in range(len(widths) - 1))
    return convs, nn.ModuleList(map(nn.BatchNorm2d, widths[1:]))


def pooled(convs, norms, parts):
    x = torch.cat([part for part in parts if part is not None], 3).permute(0, 3, 1, 2).contiguous()
    for conv, norm in zip(convs, norms, strict=True):
        x = norm(conv(x)).relu()
    return x.max(3).values


def grouped(radius, nsample, xyz, centres, points):
    index = query_ball_point(radius, nsample, xyz, centres)
    return [pick(xyz, index) - centres[:, :, None], None if points is None else pick(points.mT, index)]


class PointNetSetAbstraction(nn.Module):
    def __init__(self, npoint, radius, nsample, widths):
        super().__init__()
        self.npoint, self.radius, self.nsample, self.group_all = npoint, radius, nsample, npoint is None
        self.mlp_convs, self.mlp_bns = network(widths)

    def forward(self, xyz, points):
        xyz = xyz.mT
        if self.group_all:
            centres, parts = torch.zeros_like(xyz[:, :1]), [xyz[:, None], points.mT[:, None]]
        else:
            centres = pick(xyz, farthest_point_sample(xyz, self.npoint))
            parts = grouped(self.radius, self.nsample, xyz, centres, points)
        return centres.mT, pooled(self.mlp_convs, self.mlp_bns, parts)


class PointNetSetAbstractionMsg(nn.Module):
    def __init__(self, npoint, radius_list, nsample_list, widths):
        super().__init__()
        self.npoint, self.radius_list, self.nsample_list = npoint, radius_list, nsample_list
        self.conv_blocks, self.bn_blocks = map(nn.ModuleList, zip(*(network(widths) for _ in radius_list), strict=True))

    def forward(self, xyz, points):
        centres = pick(xyz.mT, farthest_point_sample(xyz.mT, self.npoint))
        scales = zip(self.conv_blocks, self.bn_blocks, self.radius_list, self.nsample_list, strict=True)
        outs = [pooled(convs, norms, grouped(*ball, xyz.mT, centres, points)[::-1]) for convs, norms, *ball in scales]
        return centres.mT, torch.cat(outs, 1)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine = PointNetSetAbstraction(40, 0.5, 21, [3, 8, 12])
        self.coarse = PointNetSetAbstractionMsg(7, [0.5, 1], [4, 8], [15, 6, 8])
        self.whole = PointNetSetAbstraction(None, None, None, [19, 16])

    def forward(self, xyz):
        return self.whole(*self.coarse(*self.fine(xyz, None)))[1]
