"""Point-cloud ops beside their peers, and their share of a training step on the CPU.

Usage: python benchmarks/bench_pointnet.py [SHAPES.npz SCAN.npz]

Each file holds ``pos``: at least 32 shapes of 1,024 points within (−1, 1), and one large scan in metres.
Without them, both are generated.
The peers are whichever of mps-pointops, torch-cluster and torch-fps are installed.
"""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.nn import PointNetConv

import _pointops
import mps_ports.pyg
from _run import Run, argument_parser
from _timing import kernel_milliseconds, milliseconds, verdict
from mps_recipes.pointnet import shapes as simple_shapes
from mps_recipes.pointnet.networks import Classifier, Level

Work = Callable[[], Any]
SEARCH = "pointnet-search"
STEP = "A training step of the classification example"
# The profiler slows all later launches, so it runs last. The keys are a benchmark, a case and an implementation.
to_profile: dict[tuple[str, str, str], Work] = {}


def optional(name: str) -> Any:
    """Import a peer, or return None if it is not installed."""
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def compare(run: Run, case: str, contenders: dict[str, Work], targets: dict[str, float]) -> list[bool]:
    """Time the port and its peers. Each peer must be slower by the clock, by its factor in ``targets`` or at all."""
    times, ours = {}, contenders["port"]().flatten()
    for name, work in contenders.items():
        result = work().flatten()
        same = (result == ours).float().mean().item() if result.numel() == ours.numel() else 0
        elapsed = milliseconds(work, run.device, calls=1 if run.tiny else 50, rounds=5)
        times[name] = run.record(SEARCH, case, name, "time", elapsed, "ms")
        if name != "port":
            run.record(SEARCH, case, name, "indices equal to the port's", 100 * same, "%")
        to_profile[SEARCH, case, name] = work
    own = times.pop("port")
    return [verdict(f"  Times faster than {name}", time / own, targets.get(name, 1)) for name, time in times.items()]


def searches(run: Run, shapes: Tensor, scan: Tensor) -> list[bool]:
    """Compare fps, radius and knn on a batch of shapes (clouds, points, 3) and on one scan (points, 3)."""
    device, (clouds, points, _) = run.device, shapes.shape
    peers = {"port": mps_ports.pyg, "mps-pointops": _pointops.load(device)}
    if device.type == "cuda":
        peers["torch-cluster"] = optional("torch_cluster")
    dense_fps = optional("torch_fps")

    def calls(function: str, *args: Any) -> dict[str, Work]:
        return {name: functools.partial(getattr(peer, function), *args) for name, peer in peers.items() if peer}

    met, x = [], shapes.flatten(0, 1)
    batch = torch.arange(clouds, device=device).repeat_interleave(points)
    for case, dense, dense_batch, samples, target in (
        ("`fps`, half of each shape", shapes, batch, points // 2, 1.5),
        (f"`fps`, {points:,} points of the scan", scan.unsqueeze(0), None, points, 3),
    ):
        # The count is rounded up, so the ratio is a little less than the exact one.
        contenders = calls("fps", dense.flatten(0, 1), dense_batch, (samples - 0.01) / dense.shape[1], False)
        if dense_fps:
            mask = torch.ones(dense.shape[:2], dtype=torch.bool, device=device)
            offsets = torch.arange(len(dense), device=device).unsqueeze(1) * dense.shape[1]
            sample = functools.partial(dense_fps.farthest_point_sampling, dense, mask, samples, random_start=False)
            contenders["torch-fps"] = functools.partial(lambda sample, offsets: sample() + offsets, sample, offsets)
        met += compare(run, case, contenders, {"mps-pointops": target})

    chosen = mps_ports.pyg.fps(x, batch, 0.5, False)
    y, batch_y = x[chosen], batch[chosen]
    for case, contenders in {
        "`radius` 0.2, around half of each shape": calls("radius", x, y, 0.2, batch, batch_y, 64),
        "`knn`, k = 16, around half of each shape": calls("knn", x, y, 16, batch, batch_y),
        "`radius` 0.05, the scan in itself": calls("radius", scan, scan, 0.05, None, None, 64),
        "`knn`, k = 16, the scan in itself": calls("knn", scan, scan, 16),
    }.items():
        met += compare(run, case, contenders, {})
    return met


def on_the_cpu(run: Run, shapes: Tensor) -> list[bool]:
    """Measure the share of a step on the CPU that fps and radius take."""
    batch, cpu = Batch.from_data_list([Data(pos=pos) for pos in shapes.cpu()]), torch.device("cpu")
    model = Classifier(10, PointNetConv)
    step = milliseconds(lambda: model(batch).sum().backward(), cpu, calls=1, rounds=1)
    for level in (model.encoder.fine, model.encoder.coarse):
        level.conv.forward = lambda x, pos, edges: pos[1]
    given = Level(None, batch.pos, batch.batch)
    search = milliseconds(lambda: model.encoder.coarse(model.encoder.fine(given)), cpu, calls=1, rounds=1)
    run.record("pointnet-cpu", STEP, "port", "share of fps and radius", 100 * search / step, "%", cpu)
    return [verdict("  Share of the step outside fps and radius", 1 - search / step, 0.85)]


def generated() -> tuple[Tensor, Tensor]:
    """Return simple shapes, and a room as a scanner in its middle would see it, line by line."""
    rng = np.random.default_rng(0)
    clouds = [simple_shapes.generate(kind, 1024, rng).pos for kind in simple_shapes.CLASSES * 8]
    up, around = torch.cartesian_prod(torch.linspace(-1.5, 1.5, 280), torch.linspace(0, 6.27, 400)).T
    rays = torch.stack([up.cos() * around.cos(), up.cos() * around.sin(), up.sin()], 1)
    scan = rays / (rays.abs() / torch.tensor([4, 3, 1.5])).amax(1, keepdim=True)
    return torch.stack(clouds), scan + 0.005 * torch.randn_like(scan)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("files", nargs="*", help="the shapes and the scan")
    options = parser.parse_args()
    if len(options.files) not in (0, 2):
        parser.error("give both files or neither")
    run = Run(options)
    torch.manual_seed(0)
    shapes, scan = [torch.tensor(np.load(path)["pos"]) for path in options.files] or generated()
    shapes = shapes[torch.randperm(len(shapes))[:32], :1024]
    if run.tiny:
        shapes, scan = shapes[:2, :64], scan[:200]
    shapes, scan = shapes.contiguous().to(run.device), scan.to(run.device)
    run.note = (
        f"The input is {'real' if options.files else 'generated'}: {len(shapes)} shapes of {shapes.shape[1]:,} points, "
        f"and a scan of {len(scan):,} points."
    )
    met = [] if run.device.type == "cpu" else searches(run, shapes, scan)
    if run.device.type == "cuda":
        for key, work in to_profile.items():
            run.record(*key, "GPU time", kernel_milliseconds(work, 2), "ms")
    torch.set_num_threads(min(2, torch.get_num_threads()))
    sys.exit(not all(met + on_the_cpu(run, shapes)))


if __name__ == "__main__":
    main()
