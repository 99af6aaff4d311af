"""PointNet++ at the sizes of PyG's examples."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric.nn import MLP, global_max_pool

from mps_ops import radius
from mps_ports.pyg import PointNetConvMPS, fps, knn_interpolate


class Level(NamedTuple):
    features: Any
    pos: Tensor
    batch: Tensor


class SetAbstraction(nn.Module):
    """Sample centres, and describe each by the points around it."""

    def __init__(self, ratio: float, r: float, widths: list[int], conv: type) -> None:
        super().__init__()
        self.ratio, self.r = ratio, r
        self.conv = conv(MLP(widths), add_self_loops=False)

    def forward(self, level: Level) -> Level:
        chosen = fps(level.pos, level.batch, self.ratio)
        centres, batch = level.pos[chosen], level.batch[chosen]
        edges = radius(level.pos, centres, self.r, level.batch, batch, max_num_neighbors=64, flip=True)
        return Level(self.conv((level.features, None), (level.pos, centres), edges), centres, batch)


class Encoder(nn.Module):
    """Returns the input, two ever coarser levels, and one point per shape."""

    def __init__(self, features: int, ratio: float, conv: type = PointNetConvMPS) -> None:
        super().__init__()
        self.fine = SetAbstraction(ratio, 0.2, [features + 3, 64, 64, 128], conv)
        self.coarse = SetAbstraction(0.25, 0.4, [128 + 3, 128, 128, 256], conv)
        self.whole = MLP([256 + 3, 256, 512, 1024])

    def forward(self, shapes: Any) -> list[Level]:
        given = Level(shapes.x, shapes.pos, shapes.batch)
        fine = self.fine(given)
        coarse, count = self.coarse(fine), shapes.num_graphs
        pooled = global_max_pool(self.whole(torch.cat([coarse.features, coarse.pos], 1)), coarse.batch, count)
        return [
            given,
            fine,
            coarse,
            Level(pooled, pooled.new_zeros(count, 3), torch.arange(count, device=pooled.device)),
        ]


class Classifier(nn.Module):
    def __init__(self, classes: int, conv: type = PointNetConvMPS) -> None:
        super().__init__()
        self.encoder = Encoder(0, 0.5, conv)
        self.head = MLP([1024, 512, 256, classes], dropout=0.5, norm=None)

    def forward(self, shapes: Any) -> Tensor:
        return self.head(self.encoder(shapes)[-1].features)


class Segmenter(nn.Module):
    """Takes each point's normal as its features."""

    def __init__(self, parts: int) -> None:
        super().__init__()
        self.encoder = Encoder(3, 0.2)
        widths = [1024 + 256, 256, 256], [256 + 128, 256, 128], [128 + 3, 128, 128, 128]
        self.decoder = nn.ModuleList(map(MLP, widths))
        self.head = MLP([128, 128, 128, parts], dropout=0.5, norm=None)

    def forward(self, shapes: Any) -> Tensor:
        *finer, level = self.encoder(shapes)
        for mlp, skip in zip(self.decoder, reversed(finer), strict=True):
            spread = knn_interpolate(level.features, level.pos, skip.pos, level.batch, skip.batch, k=3)
            level = skip._replace(features=mlp(torch.cat([spread, skip.features], 1)))
        return self.head(level.features)
