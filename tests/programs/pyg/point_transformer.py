"""A small point transformer: attention among nearest neighbours, on all points and on a quarter of them."""

from torch import nn
from torch_geometric.nn import MLP, PointTransformerConv, fps, global_mean_pool, knn, knn_graph, knn_interpolate
from torch_geometric.utils import scatter
from training import CLASSES, SEGMENT, train


class PointTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = MLP([3, 8], plain_last=False)
        self.fine, self.coarse = (PointTransformerConv(8, 8, attn_nn=MLP([8, 8, 8], norm=None)) for _ in range(2))
        self.head = nn.Linear(8, CLASSES)

    def forward(self, pos, batch):
        fine = self.fine(self.embed(pos), pos, knn_graph(pos, 5, batch)).relu()
        kept = fps(pos, batch, ratio=0.25)
        centres, members = knn(pos, pos[kept], 5, batch, batch[kept])
        pooled = scatter(fine[members], centres, dim_size=len(kept), reduce="max")
        coarse = self.coarse(pooled, pos[kept], knn_graph(pos[kept], 3, batch[kept]))
        if SEGMENT:
            return self.head(fine + knn_interpolate(coarse, pos[kept], pos, batch[kept], batch))
        return self.head(global_mean_pool(coarse, batch[kept]))


train(PointTransformer())
