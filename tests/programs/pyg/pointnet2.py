"""A small PointNet++: two set abstractions and, for segmentation, feature propagation back to the points."""

import torch
from torch import nn
from torch_geometric.nn import MLP, PointNetConv, fps, global_max_pool, knn_interpolate, radius
from training import CLASSES, SEGMENT, train


class PointNet2(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(PointNetConv(MLP([width + 3, 16, 16]), add_self_loops=False) for width in (3, 16))
        self.up = nn.ModuleList(MLP([16 + width, 16, 16]) for width in (16, 3))
        self.head = MLP([16, 16, CLASSES], dropout=0.2, norm=None)

    def forward(self, pos, batch):
        x, finer_levels = pos, []
        for conv, reach in zip(self.down, (0.5, 0.9), strict=True):
            finer_levels.append((x, pos, batch))
            centres = fps(pos, batch, ratio=0.5)
            edges = radius(pos, pos[centres], reach, batch, batch[centres], max_num_neighbors=16).flip(0)
            x = conv((x, None), (pos, pos[centres]), edges)
            pos, batch = pos[centres], batch[centres]
        if not SEGMENT:
            return self.head(global_max_pool(x, batch))
        for mlp, (skip, finer_pos, finer_batch) in zip(self.up, reversed(finer_levels), strict=True):
            x = mlp(torch.cat([knn_interpolate(x, pos, finer_pos, batch, finer_batch), skip], 1))
            pos, batch = finer_pos, finer_batch
        return self.head(x)


train(PointNet2())
