"""A training step of yanx27's PointNet++ classifiers, from the program's own files, without the patch and with it.

Usage: python benchmarks/bench_pointnet_programs.py CHECKOUT [--shapes SHAPES.npz] [--profile]

CHECKOUT is a clone of https://github.com/yanx27/Pointnet_Pointnet2_pytorch, of which ``provider.py`` and ``models``
are used. By default it is the folder of that name in ``MPS_PORTS_TEST_PROGRAMS``.
SHAPES.npz holds ``pos``: at least 24 shapes of 1,024 points. Without it, they are generated. The port gains more where
balls hold fewer points.
"""

import contextlib
import copy
import functools
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import mps_ports
from _run import Run, argument_parser
from _timing import in_turns, seconds, verdict

BENCHMARK = "pointnet-programs"
REPOSITORY = "Pointnet_Pointnet2_pytorch"
# The program's defaults.
CLOUDS, POINTS, CLASSES = 24, 1024, 40
# Each model, its case, and how many times as fast as stock it must be.
MODELS = {
    "pointnet2_cls_ssg": ("A step of yanx27's PointNet++", 4),
    "pointnet2_cls_msg": ("The same with three scales", 1),
}


def generated_shapes() -> Tensor:
    """Return the surfaces of boxes and ellipsoids, most of them flat or long, as furniture is."""
    points = torch.randn(CLOUDS, POINTS, 3)
    points[::2] /= points[::2].abs().amax(2, keepdim=True)
    points[1::2] /= points[1::2].norm(dim=2, keepdim=True)
    return points * (0.1 + torch.rand(CLOUDS, 1, 3) ** 2)


def batch(shapes: Tensor) -> Tensor:
    """Return the shapes as the program's loader scales them, and as its own functions augment them."""
    provider = importlib.import_module("provider")
    points = shapes - shapes.mean(1, keepdim=True)
    points /= points.norm(dim=2).amax(1).view(-1, 1, 1)
    dropped = provider.random_point_dropout(points.numpy())
    return torch.tensor(provider.shift_point_cloud(provider.random_scale_point_cloud(dropped))).transpose(2, 1)


def training_step(model: torch.nn.Module, points: Tensor, device: torch.device) -> Callable[[], float]:
    """Return the body of the loop in train_classification.py, with its upload and its read of the accuracy."""
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, weight_decay=1e-4)
    labels = torch.arange(len(points)) % CLASSES

    def step() -> float:
        optimizer.zero_grad()
        target = labels.to(device)
        scores, _ = model(points.to(device))
        loss = torch.nn.functional.nll_loss(scores, target)
        correct = scores.argmax(1).eq(target).cpu().sum().item()
        loss.backward()
        optimizer.step()
        return correct

    return step


def show_profile(step: Callable[[], float]) -> None:
    """Print the kernels that take the most of an NVIDIA GPU's time."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    print(profile.key_averages().table(sort_by="self_device_time_total", row_limit=25, max_name_column_width=70))


def compare(run: Run, name: str, points: Tensor, profile: bool) -> bool:
    """Time one model's step on both sides, and return whether the port meets its target."""
    case, target = MODELS[name]
    model = importlib.import_module(name).get_model(CLASSES, normal_channel=False).to(run.device)
    if run.tiny:
        model.sa1.npoint, model.sa2.npoint = 128, 4
    steps = {side: training_step(copy.deepcopy(model), points, run.device) for side in ("stock", "port")}

    def milliseconds(side: str) -> float:
        with mps_ports.patch("pointnet") if side == "port" else contextlib.nullcontext():
            steps[side]()  # Each patch makes its parity checks anew.
            return 1e3 * seconds(steps[side], run.device, 1 if run.tiny else 2)

    times = in_turns({side: functools.partial(milliseconds, side) for side in steps}, 1 if run.tiny else 3)
    stock, port = (run.record(BENCHMARK, case, side, "time", times[side], "ms") for side in steps)
    if fallbacks := [line for work, line in mps_ports.status().items() if work.startswith("pointnet fallback")]:
        raise RuntimeError(f"The port did not serve: {fallbacks}")
    if profile:
        with mps_ports.patch("pointnet"):
            steps["port"]()
            show_profile(steps["port"])
    return verdict("  Times faster than stock", stock / port, target)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("checkout", nargs="?", type=Path, help="the program's folder")
    parser.add_argument("--shapes", type=Path, help="a file of real shapes")
    parser.add_argument("--profile", action="store_true", help="time only the first model, and list its CUDA kernels")
    options = parser.parse_args()
    if options.checkout is None and "MPS_PORTS_TEST_PROGRAMS" not in os.environ:
        print(f"Nothing is timed without a checkout of yanx27/{REPOSITORY}.")
        return
    checkout = options.checkout or Path(os.environ["MPS_PORTS_TEST_PROGRAMS"], REPOSITORY)
    if not (checkout / "models" / "pointnet2_utils.py").is_file():
        parser.error(f"{checkout} is not a checkout of yanx27/{REPOSITORY}")
    sys.path += [str(checkout), str(checkout / "models")]
    run = Run(options)
    kind = "real" if options.shapes else "generated"
    run.note = f"A batch has {CLOUDS} {kind} shapes of {POINTS:,} points, and the weights are untrained."
    torch.manual_seed(0)
    np.random.seed(0)  # The program draws from NumPy's global generator.
    shapes = torch.tensor(np.load(options.shapes)["pos"]).float() if options.shapes else generated_shapes()
    points = batch(shapes[torch.randperm(len(shapes))[: 2 if run.tiny else CLOUDS], :POINTS])
    names = list(MODELS)[: 1 if options.profile or run.tiny else None]
    met = [compare(run, name, points, options.profile) for name in names]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
