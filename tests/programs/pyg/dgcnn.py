"""A small DGCNN: edge convolutions on graphs that each layer finds among its own features."""

import torch
from torch import nn
from torch_geometric.nn import MLP, DynamicEdgeConv, global_max_pool
from training import CLASSES, SEGMENT, train


class DGCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(DynamicEdgeConv(MLP(widths), k=6) for widths in ([6, 8, 8], [16, 8]))
        self.head = MLP([16, 16, CLASSES], dropout=0.2, norm=None)

    def forward(self, pos, batch):
        features = [pos]
        for conv in self.convs:
            features.append(conv(features[-1], batch))
        x = torch.cat(features[1:], 1)
        return self.head(x if SEGMENT else global_max_pool(x, batch))


train(DGCNN())
