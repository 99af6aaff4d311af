"""The CAREamics port's ops beside torch's, and its predictions. bench_networks.py compares it with stock.

Usage: python benchmarks/bench_careamics.py [ops] [prediction] [large]

The volumes are random and have the tutorial's shape, or for `large` ten times its voxels.
torch's ops need CUDA, or a Mac with torch 2.9 or later.
"""

import functools
import importlib.metadata
import logging
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from careamics.config import create_advanced_n2v_config
from lightning.pytorch import Callback

import mps_ports
from _memory import bytes_in_use
from _run import Run, argument_parser
from _timing import one_thread_milliseconds, seconds, verdict
from mps_ops.runtime import registry
from mps_ports.careamics import CAREamistMPS

SHAPE = (35, 692, 520)
TINY_SHAPE = (8, 48, 48)
LARGE_SHAPES = [(35, 2188, 1644), (350, 692, 520)]
TUTORIALS_TILES = {"tile_size": (32, 128, 128), "tile_overlap": (8, 48, 48)}
TINY_TILES = {"tile_size": (8, 32, 32), "tile_overlap": (4, 8, 8)}
MASKINGS: dict[str, dict[str, Any]] = {
    "N2V": {},
    "N2V2": {"use_n2v2": True},
    "structN2V": {"struct_n2v_axes": "horizontal"},
}
BUDGET_GB = 4


def volume(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)


def written(shape: tuple[int, ...]) -> str:
    return " × ".join(f"{side:,}" for side in shape)


class Clock(Callback):
    """Notes when each step starts, so that a step's time includes loading and logging."""

    def __init__(self) -> None:
        self.starts: list[float] = []

    def on_train_batch_start(self, *_: object) -> None:
        self.starts.append(time.perf_counter())


def train(
    run: Run, kind: type, folder: str, steps: int, callbacks: Sequence[Callback] = (), axes: str = "ZYX", **options: Any
) -> tuple[Any, float]:
    """Train with the tutorial's settings, and with no loader workers as on a Mac. The axes "SYX" train in 2-D.

    Returns:
        The trained CAREamist, and the median milliseconds of a step.
    """
    config = create_advanced_n2v_config(
        experiment_name="bench",
        data_type="array",
        axes=axes,
        patch_size=((8, 16, 16) if run.tiny else (16, 64, 64)) if "Z" in axes else (32, 32) if run.tiny else (64, 64),
        batch_size=2 if "Z" in axes or run.tiny else 32,
        num_epochs=1,
        num_steps=2 if run.tiny else steps,
        augmentations=[],
        n_val_patches=2 if run.tiny else 10,
        num_workers=0,
        seed=1,
        normalization_params={"input_means": [0.5], "input_stds": [0.29]},
        trainer_params={"enable_model_summary": False, "num_sanity_val_steps": 0},
        **options,
    )
    clock = Clock()
    work_dir = tempfile.mkdtemp(dir=folder)
    careamist = kind(config, work_dir=work_dir, callbacks=[clock, *callbacks], enable_progress_bar=False)
    careamist.train(train_data=volume(TINY_SHAPE if run.tiny else SHAPE))
    return careamist, float(np.median(np.diff(clock.starts))) * 1e3


def forward_and_backward(forward: Callable[[], torch.Tensor], inputs: list[torch.Tensor], grad: torch.Tensor) -> None:
    torch.autograd.grad(forward(), inputs, grad)


def ops(run: Run, folder: str) -> list[bool]:
    """Time each 3-D op's own implementation beside torch's, forward and backward."""
    patches, coarse, ones = (2, 32, 16, 64, 64), (2, 32, 8, 32, 32), (1, 1, 1)
    # The title, the op, our implementation, the shapes of its tensors, and its other arguments.
    cases: list[tuple[str, str, str, list[tuple[int, ...]], tuple[Any, ...]]] = [
        ("Max pooling", "max_pool3d", "kernel", [patches], (2, 2)),
        ("Max pooling", "max_pool3d", "kernel", [(1, 32, 36, 268, 520)], (2, 2)),
        ("Upsampling", "upsample_trilinear3d", "kernel", [coarse], ()),
        ("Upsampling", "upsample_trilinear3d", "kernel", [(1, 32, 18, 134, 260)], ()),
        ("Convolution as `conv2d`", "conv3d", "conv2d", [patches, (32, 32, 3, 3, 3), (32,)], (ones, ones, 1)),
        ("Convolution as `winograd`", "conv3d", "winograd", [patches, (32, 32, 3, 3, 3), (32,)], (ones, ones, 1)),
        ("BatchNorm as `flat`", "batch_norm3d", "flat", [patches, (32,), (32,)], (True,)),
    ]
    for title, op, ours, shapes, arguments in cases:
        if run.tiny:
            shapes[0] = (*shapes[0][:2], 4, 4, 4)
        inputs = [torch.randn(shape, device=run.device, requires_grad=True) for shape in shapes]
        for side, implementation in {"torch": "torch", "port": ours}.items():
            forward = functools.partial(registry.autotuners()[op].implementations[implementation], *inputs, *arguments)
            work = functools.partial(forward_and_backward, forward, inputs, torch.randn_like(forward()))
            elapsed = one_thread_milliseconds(work, run.device, calls=1 if run.tiny else 5)
            run.record("careamics-ops", f"{title}, {written(shapes[0])}", side, "time", elapsed, "ms")
    return []


def time_and_memory(run: Run, work: Callable[[], object]) -> tuple[list[float], float]:
    """Repeat ``work`` five times, or until three seconds have passed.

    Returns:
        The milliseconds of each round, and the most gigabytes that torch held on the device, its cache included.
    """
    times: list[float] = []
    peak = 0
    while len(times) < (1 if run.tiny else 5) and sum(times) < 3000:
        if run.device.type != "cpu":
            getattr(torch, run.device.type).empty_cache()
        if run.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        times.append(seconds(work, run.device) * 1e3)
        is_cuda = run.device.type == "cuda"
        peak = max(peak, torch.cuda.max_memory_reserved() if is_cuda else bytes_in_use(run.device)["device memory"])
    return times, peak / 1e9


def warm_up(careamist: Any, stack: np.ndarray, **tiles: tuple[int, ...]) -> None:
    """Predict once. One column of fixed tiles is enough, but planned tiles depend on the whole stack."""
    careamist.predict(stack[:, :128, :128] if tiles else stack, **tiles)


def predict(run: Run, side: str, careamist: Any, stack: np.ndarray, **tiles: tuple[int, ...]) -> tuple[float, float]:
    """Record and return the milliseconds and the gigabytes of a prediction."""
    warm_up(careamist, stack, **tiles)
    times, peak = time_and_memory(run, functools.partial(careamist.predict, stack, **tiles))
    record = functools.partial(run.record, "careamics-prediction", written(stack.shape), side)
    return record("time", times, "ms"), record("memory", peak, "GB")


def prediction(run: Run, folder: str) -> list[bool]:
    """Time the port with the tutorial's tiles, which shows what its layers gain without its larger ones."""
    stack, tiles = (volume(TINY_SHAPE), TINY_TILES) if run.tiny else (volume(SHAPE), TUTORIALS_TILES)
    predict(run, "port with the tutorial's tiles", train(run, CAREamistMPS, folder, 3)[0], stack, **tiles)
    return []


def large(run: Run, folder: str) -> list[bool]:
    """Check that ten times the voxels stay within the budget, and take about ten times as long."""
    ported, _ = train(run, CAREamistMPS, folder, 3)
    stack = volume(TINY_SHAPE if run.tiny else SHAPE)
    ported.predict(stack)
    voxels_per_ms = stack.size / np.median(time_and_memory(run, functools.partial(ported.predict, stack))[0])
    met = []
    for shape in [(12, 48, 48)] if run.tiny else LARGE_SHAPES:
        stack = volume(shape)
        elapsed, peak = predict(run, "port", ported, stack)
        met.append(verdict("  Relative voxels per second", float(stack.size / elapsed / voxels_per_ms), 0.8))
        met.append(verdict("  Budget over the peak", BUDGET_GB / peak, 1))
    return met


def main() -> None:
    parts = {part.__name__: part for part in (ops, prediction, large)}
    parser = argument_parser(__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(parts)}")
    run = Run(options)
    if run.device.type == "cpu":
        sys.exit("This benchmark needs a GPU.")
    run.note = f"The volumes are random, and careamics is {importlib.metadata.version('careamics')}."
    os.environ["MPS_PORTS_MEMORY_GB"] = str(BUDGET_GB)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        met = [result for name in options.parts for result in parts[name](run, folder)]
    print("", *(f"{name}: {line}" for name, line in mps_ports.status().items() if name.endswith("choice")), sep="\n")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
