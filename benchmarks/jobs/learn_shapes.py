"""Train PointNet++ with PyG's layers to classify or to segment clouds, or classify them with a trained one.

The networks have the sizes of PyG's examples, and the recipes' names for their layers.
"""

import importlib
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric import transforms
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import MLP, global_max_pool

from . import note, settings

KINDS = ["ball", "cone", "plane", "table"]


class Network(nn.Module):
    """A classifier or a segmenter. ``pyg`` is the module with the functions for sampling and search."""

    def __init__(self, pyg: Any, segments: bool) -> None:
        super().__init__()
        self.pyg, self.segments = pyg, segments
        conv = getattr(pyg, "PointNetConvMPS", None) or pyg.PointNetConv
        widths = {"fine": [3 + 3 * segments, 64, 64, 128], "coarse": [131, 128, 128, 256]}
        levels = {name: nn.ModuleDict({"conv": conv(MLP(each), add_self_loops=False)}) for name, each in widths.items()}
        self.encoder: Any = nn.ModuleDict(levels | {"whole": MLP([259, 256, 512, 1024])})
        self.decoder = nn.ModuleList(map(MLP, [[1280, 256, 256], [384, 256, 128], [131, 128, 128, 128]] * segments))
        self.head = MLP([128, 128, 128, 5] if segments else [1024, 512, 256, len(KINDS)], dropout=0.5, norm=None)

    def forward(self, clouds: Any) -> Tensor:
        x, pos, batch = clouds.x, clouds.pos, clouds.batch
        levels = [(x, pos, batch)]
        for name, ratio, radius in (("fine", 0.2 if self.segments else 0.5, 0.2), ("coarse", 0.25, 0.4)):
            chosen = self.pyg.fps(pos, batch, ratio)
            edges = self.pyg.radius(pos, pos[chosen], radius, batch, batch[chosen], max_num_neighbors=64).flip(0)
            x = self.encoder[name].conv((x, None), (pos, pos[chosen]), edges)
            pos, batch = pos[chosen], batch[chosen]
            levels.append((x, pos, batch))
        x = global_max_pool(self.encoder.whole(torch.cat([x, pos], 1)), batch)
        pos, batch = x.new_zeros(len(x), 3), torch.arange(len(x), device=x.device)
        for mlp, (skipped, finer, finer_batch) in zip(self.decoder, reversed(levels), strict=False):
            x = mlp(torch.cat([self.pyg.knn_interpolate(x, pos, finer, batch, finer_batch, k=3), skipped], 1))
            pos, batch = finer, finer_batch
        return self.head(x)


def read(job: SimpleNamespace, split: str) -> list[Data]:
    clouds = []
    for path in sorted(job.inputs.glob(f"classes/*/{split}/*.txt")):
        if job.task == "segment":
            table = torch.from_numpy(np.loadtxt(job.inputs / "parts/shapes" / path.name, np.float32))
            clouds.append(Data(pos=table[:, :3], x=table[:, 3:6], y=table[:, 6].long()))
        else:
            label = torch.tensor([KINDS.index(path.parts[-3])])
            clouds.append(Data(pos=torch.from_numpy(np.loadtxt(path, np.float32)), y=label))
    return clouds


@torch.no_grad()
def accuracy(model: nn.Module, clouds: list[Data], job: SimpleNamespace) -> float:
    batches = DataLoader(clouds, job.batch)
    hits = torch.cat([model.eval()(batch.to(job.device)).argmax(1) == batch.y for batch in batches])
    Path("hits.txt").write_text(str(hits.tolist()))
    return hits.float().mean().item()


def main() -> None:
    job = settings()
    torch.manual_seed(0)
    pyg = importlib.import_module("mps_ports.pyg" if job.way == "port" else "torch_geometric.nn")
    model = Network(pyg, job.task == "segment").to(job.device)
    if job.task == "predict":
        model.load_state_dict(torch.load(job.inputs / "out/checkpoint.pt")["model"])
        # The recipe scores four random samples of each cloud.
        samples = map(transforms.FixedPoints(job.points, replace=False), 4 * read(job, "*"))
        note("accuracy", accuracy(model, list(samples), job))
        return
    training, held_out, optimizer = read(job, "train"), read(job, "test"), torch.optim.Adam(model.parameters())
    steps = [transforms.FixedPoints(job.points, replace=False)]
    steps += [transforms.RandomJitter(0.01), *(transforms.RandomRotate(15, axis) for axis in range(3))] * model.segments
    for _ in range(job.epochs):
        for batch in DataLoader(list(map(transforms.Compose(steps), training)), job.batch, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model.train()(batch.to(job.device)), batch.y).backward()
            optimizer.step()
        score = accuracy(model, held_out, job)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "checkpoint.pt")
    note("accuracy", score)


if __name__ == "__main__":
    main()
