"""A training step of DGCNN: the patched DynamicEdgeConv against stock's layers with the port's search.

Usage: python benchmarks/bench_dgcnn.py [--laptop]

The networks have the layers, the neighbours and the batches of PyG's two examples.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch_geometric.typing as pyg_flags
from torch import Tensor, nn
from torch_geometric.nn import MLP, DynamicEdgeConv, EdgeConv
from torch_geometric.utils import scatter

import mps_ports
from _memory import peak_bytes
from _run import Run, argument_parser
from _timing import in_turns, milliseconds, verdict
from mps_ports.pyg import checked_scatter, knn_graph
from mps_recipes.pointnet import shapes

TARGET = 1.5
_CLASSES = 10


class Example(NamedTuple):
    """The sizes of a network and of its batch. Without ``pooled`` channels, it labels each point."""

    clouds: int
    points: int
    k: int
    convolutions: list[list[int]]
    pooled: int | None
    head: list[int]


EXAMPLES = {
    "Classification": Example(32, 1024, 20, [[6, 64, 64, 64], [128, 128]], 1024, [1024, 512, 256]),
    "Segmentation": Example(10, 2048, 30, [[12, 64, 64], [128, 64, 64], [128, 64, 64]], None, [192, 1024, 256, 128]),
}


class StockConv(EdgeConv):
    """PyG's own messages and maximum, on the edges that the port finds."""

    def __init__(self, network: nn.Module, k: int) -> None:
        super().__init__(network)
        self.k = k

    def forward(self, x: Tensor, batch: Tensor) -> Tensor:
        return super().forward(x, knn_graph(x, self.k, batch, loop=True))


class Network(nn.Module):
    """DGCNN, with the given kind of convolution and the given function in place of ``scatter`` for its pooling."""

    def __init__(self, example: Example, conv: type, pool: Callable[..., Tensor]) -> None:
        super().__init__()
        self.convs = nn.ModuleList(conv(MLP(widths), example.k) for widths in example.convolutions)
        joined = sum(widths[-1] for widths in example.convolutions)
        self.before_pooling = MLP([joined, example.pooled]) if example.pooled else None
        self.head, self.pool = MLP([*example.head, _CLASSES], dropout=0.5, norm=None), pool

    def forward(self, x: Tensor, batch: Tensor) -> Tensor:
        x = torch.cat([x := conv(x, batch) for conv in self.convs], 1)
        return self.head(x if self.before_pooling is None else self.pool(self.before_pooling(x), batch, 0, None, "max"))


def patched_if_port(side: str) -> contextlib.AbstractContextManager[object]:
    return mps_ports.patch("pyg") if side == "port" else contextlib.nullcontext()


def inputs(example: Example, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the features, each point's cloud, and the labels. Directions from the origin stand for the normals."""
    random, kinds = np.random.default_rng(0), (shapes.CLASSES * example.clouds)[: example.clouds]
    pos = torch.cat([shapes.generate(kind, example.points, random).pos for kind in kinds])
    x = pos if example.pooled else torch.cat([nn.functional.normalize(pos), pos], 1)
    batch = torch.arange(example.clouds).repeat_interleave(example.points)
    return x.to(device), batch.to(device), torch.randint(_CLASSES, (example.clouds if example.pooled else len(x),))


def training_step(model: Network, x: Tensor, batch: Tensor, labels: Tensor) -> Callable[[], None]:
    optimizer, labels = torch.optim.Adam(model.train().parameters(), lr=0.001), labels.to(x.device)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x, batch), labels).backward()
        optimizer.step()

    return step


def compare(run: Run, name: str, example: Example) -> bool:
    case = f"{name}, {example.clouds} × {example.points:,} points, k = {example.k}"
    record, device = functools.partial(run.record, "dgcnn", case), run.device
    x, batch, labels = inputs(example, device)
    models = {"stock": Network(example, StockConv, scatter)}
    with mps_ports.patch("pyg"):
        # The patch serves only mps with this pooling, so it is named here for the sake of NVIDIA GPUs.
        models["port"] = Network(example, DynamicEdgeConv, checked_scatter)
    models["port"].load_state_dict(models["stock"].state_dict())
    outputs, steps = {}, {}
    for side, model in models.items():
        with patched_if_port(side):
            outputs[side] = model.to(device).eval()(x, batch).detach()
            steps[side] = training_step(model, x, batch, labels)
            record(side, "memory", peak_bytes(steps[side], device) / 1e9, "GB")
    record("port", "relative difference", float((outputs["port"] - outputs["stock"]).norm() / outputs["stock"].norm()))

    def time_of(side: str) -> float:
        with patched_if_port(side):
            return milliseconds(steps[side], device, calls=1 if run.tiny else 2, rounds=1)

    rounds = in_turns({side: functools.partial(time_of, side) for side in steps}, 1 if run.tiny else 3)
    times = {side: record(side, "time", rounds[side], "ms") for side in steps}
    return verdict("  Times faster", times["stock"] / times["port"], TARGET)


def main() -> None:
    run = Run(argument_parser(__doc__).parse_args())
    # PyG looks for pyg-lib or, before release 2.8, for torch-cluster.
    if run.device.type == "cuda" and any(
        getattr(pyg_flags, flag, False) for flag in ("WITH_KNN", "WITH_TORCH_CLUSTER")
    ):
        sys.exit("Uninstall pyg-lib and torch-cluster: with them, the patch leaves DynamicEdgeConv on CUDA to PyG.")
    torch.manual_seed(0)
    met = [
        compare(run, name, example._replace(clouds=2, points=12, k=3) if run.tiny else example)
        for name, example in EXAMPLES.items()
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
