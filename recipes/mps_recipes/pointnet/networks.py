"""PointNet++ at the sizes of PyG's examples.

Checkpoints name the layers' attributes, and pickles also name the classes and this module, so those names must stay.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch
from torch_geometric.nn import MLP, PointNetConv, global_max_pool

from mps_ops import radius
from mps_ports.pyg import PointNetConvMPS, fps, knn_interpolate


class Level(NamedTuple):
    """A batch of shapes at one resolution.

    Attributes:
        features: Of shape (points, channels). It is None for an input that has positions only.
        pos: The positions, of shape (points, 3).
        batch: The number of each point's shape, of shape (points,).
    """

    features: Tensor | None
    pos: Tensor
    batch: Tensor


def _concatenate(*matrices: Tensor | None) -> Tensor:
    """Return the channels of the matrices side by side, leaving out any that is None."""
    return torch.cat([matrix for matrix in matrices if matrix is not None], 1)


class SetAbstraction(nn.Module):
    """Samples centroids, and pools the features of the points around each.

    Args:
        ratio: The share of the points that become centres.
        r: The radius around each centre.
        widths: The channels of the MLP. The first is the number of input features plus 3.
        conv: ``PointNetConvMPS`` or PyG's ``PointNetConv``.
    """

    # Whether the first centre is a random point, or else the first one.
    random_start = True

    def __init__(self, ratio: float, r: float, widths: list[int], conv: type[PointNetConv]) -> None:
        super().__init__()
        self.ratio, self.r = ratio, r
        self.conv = conv(MLP(widths), add_self_loops=False)

    def forward(self, level: Level) -> Level:
        """Return the next coarser level."""
        chosen = fps(level.pos, level.batch, self.ratio, self.random_start)
        centres, batch = level.pos[chosen], level.batch[chosen]
        edges = radius(level.pos, centres, self.r, level.batch, batch, max_num_neighbors=64, flip=True)
        features = self.conv((level.features, None), (level.pos, centres), edges)
        return Level(features, centres, batch)


class Encoder(nn.Module):
    """Encodes shapes at successively coarser resolutions.

    Args:
        features: The channels of each input point, besides its position.
        ratio: The share of the points that the first level keeps.
        conv: ``PointNetConvMPS`` or PyG's ``PointNetConv``.
    """

    def __init__(self, features: int, ratio: float, conv: type[PointNetConv] = PointNetConvMPS) -> None:
        super().__init__()
        self.fine = SetAbstraction(ratio, 0.2, [features + 3, 64, 64, 128], conv)
        self.coarse = SetAbstraction(0.25, 0.4, [128 + 3, 128, 128, 256], conv)
        self.whole = MLP([256 + 3, 256, 512, 1024])

    def forward(self, shapes: Batch) -> list[Level]:
        """Return four levels: the input, two coarser ones, and one with a single point for each shape."""
        given = Level(shapes.x, shapes.pos, shapes.batch)
        fine = self.fine(given)
        coarse = self.coarse(fine)
        count = shapes.num_graphs
        pooled = global_max_pool(self.whole(_concatenate(coarse.features, coarse.pos)), coarse.batch, count)
        whole = Level(pooled, pooled.new_zeros(count, 3), torch.arange(count, device=pooled.device))
        return [given, fine, coarse, whole]


class Classifier(nn.Module):
    """Predicts each shape's class from its positions alone.

    Args:
        classes: The number of classes.
        conv: ``PointNetConvMPS`` or PyG's ``PointNetConv``. Their state dicts are the same.
    """

    def __init__(self, classes: int, conv: type[PointNetConv] = PointNetConvMPS) -> None:
        super().__init__()
        self.encoder = Encoder(0, 0.5, conv)
        self.head = MLP([1024, 512, 256, classes], dropout=0.5, norm=None)

    def forward(self, shapes: Batch) -> Tensor:
        """Return logits of shape (shapes, classes)."""
        return self.head(self.encoder(shapes)[-1].features)


class Segmenter(nn.Module):
    """Predicts each point's part from the positions, and from the normals in ``x``.

    Args:
        parts: The number of parts.
    """

    def __init__(self, parts: int) -> None:
        super().__init__()
        self.encoder = Encoder(3, 0.2)
        widths = [1024 + 256, 256, 256], [256 + 128, 256, 128], [128 + 3, 128, 128, 128]
        self.decoder = nn.ModuleList(map(MLP, widths))
        self.head = MLP([128, 128, 128, parts], dropout=0.5, norm=None)

    def forward(self, shapes: Batch) -> Tensor:
        """Return logits of shape (points, parts)."""
        *finer_levels, level = self.encoder(shapes)
        # Each stage carries the features to the next finer level, and joins them with the encoder's there.
        for mlp, finer in zip(self.decoder, reversed(finer_levels), strict=True):
            interpolated = knn_interpolate(level.features, level.pos, finer.pos, level.batch, finer.batch, k=3)
            level = finer._replace(features=mlp(_concatenate(interpolated, finer.features)))
        return self.head(level.features)
