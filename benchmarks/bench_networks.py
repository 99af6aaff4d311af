"""Whole networks in float32: stock, torch.compile of stock and the port in one run, with bytes beside the times.

Usage: python benchmarks/bench_networks.py --laptop [--no-compile] [ROW ...]

The rows are nano-1, nano-8, s-8, nano-step, patch, pointnet-step, n2v-step, flywing, n2v-2d, resnet, monai and 3dunet,
and by default all of them. The last two need MONAI and pytorch-3dunet, and are left out without those.
The targets are for --laptop. The input is generated, and the weights are untrained.
"""

import contextlib
import copy
import functools
import gc
import importlib.util
import logging
import os
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torchvision
from careamics import CAREamist
from lightning.pytorch import Callback
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import PointNetConv
from yolox import utils

import bench_careamics
import bench_pointnet
import bench_yolox
import mps_ports
from _bytes import counting_bytes
from _memory import peak_bytes
from _run import Run, argument_parser
from _timing import in_turns, milliseconds, verdict
from mps_ports.careamics import CAREamistMPS
from mps_ports.pyg import PointNetConvMPS
from mps_ports.yolox import named_config, port, postprocess
from mps_recipes.pointnet.networks import Classifier
from mps_recipes.yolox_train import shapes
from mps_recipes.yolox_train.data import Batches
from mps_recipes.yolox_train.images import Images

STOCK, COMPILED, PORT, PATCH = "stock", "torch.compile", "port", "patch"
# A laptop's memory moves about this many gigabytes in a second.
LAPTOP_BANDWIDTH = 100
Work = Callable[[], object]


class Side(NamedTuple):
    """One side of a comparison, which is ready to be measured.

    Attributes:
        time: Measures one round, and returns the milliseconds of a call.
        bytes_moved: Counts the bytes of one call.
        peak_gb: Measures the peak of the device's memory, where that is of interest.
    """

    time: Callable[[], float]
    bytes_moved: Callable[[], int]
    peak_gb: Callable[[], float] | None = None


def compile_if_asked(run: Run, side: str, module: nn.Module) -> None:
    """Compile a module in place. A tiny run only traces it, since generating code takes minutes."""
    if side == COMPILED:
        module.compile(backend="eager" if run.tiny else "inductor")


def bytes_moved(work: Work) -> int:
    with counting_bytes() as counter:
        work()
    return counter.total


def warmed_up(run: Run, work: Work) -> Side:
    """Return a side that repeats some work, after the calls in which layers are compiled or tuned."""
    # torch.compile starts again when it first meets another shape, such as another number of edges.
    for _ in range(1 if run.tiny else 3):
        work()
    timer = functools.partial(milliseconds, work, run.device, calls=1 if run.tiny else 20, rounds=1)
    return Side(timer, functools.partial(bytes_moved, work))


def yolox_model(run: Run, side: str, name: str) -> tuple[Any, Any]:
    """Return a model on the device, and its configuration."""
    config = named_config(name)
    if run.tiny:
        config.input_size = config.test_size = (64, 64)
    model = copy.deepcopy(config.get_model()).to(run.device)
    return port(model) if side == PORT else model, config


@torch.no_grad()
def yolox_inference(name: str, batch: int, run: Run, side: str) -> Side:
    """An untrained model finds nothing, so postprocess gets drawn scores, which both sides must copy."""
    model, config = yolox_model(run, side, name)
    images = 255 * torch.rand(min(batch, 2) if run.tiny else batch, 3, *config.test_size).to(run.device)
    drawn = bench_yolox.with_drawn_scores(model.eval()(images))
    compile_if_asked(run, side, model)
    finish = postprocess if side in (PORT, PATCH) else utils.postprocess

    @torch.no_grad()
    def detect() -> object:
        model(images)
        return finish(drawn.clone(), config.num_classes, 0.25, 0.65)

    return warmed_up(run, detect)


def yolox_step(name: str, run: Run, side: str) -> Side:
    (model, config), batch = yolox_model(run, side, name), 2 if run.tiny else 8
    with tempfile.TemporaryDirectory() as scratch:
        data = Images(shapes.write(Path(scratch), "val2017", batch, 0), config.input_size, "val")
        images, labels = next(iter(Batches(data, config, batch).of_epochs([((0, 0), True)])))
    works = bench_yolox.training(model, images.to(run.device).float(), labels.to(run.device), side == PORT)
    # The loss changes its shapes with the labels, and would be compiled again and again.
    compile_if_asked(run, side, model.backbone)
    return warmed_up(run, works["Training step"])


def under_patch(prepare: Callable[[Run, str], Side], run: Run, side: str) -> Side:
    """Give the side ``PATCH`` a stock model that is timed under the patch, which the other sides must not have."""
    if side != PATCH:
        return prepare(run, side)
    with mps_ports.patch("yolox"):
        patched = prepare(run, side)
        moved = patched.bytes_moved()

    def time() -> float:
        with mps_ports.patch("yolox"):
            patched.time()  # The model is traced again under each new patch.
            return patched.time()

    return Side(time, lambda: moved)


def any_network(build: Callable[[], nn.Module], shape: tuple[int, ...], run: Run, side: str) -> Side:
    """Inference through ``mps_ports.port``."""
    network = build().eval().to(run.device)
    x = torch.rand((1, shape[1], *[32] * (len(shape) - 2)) if run.tiny else shape)
    compile_if_asked(run, side, network)
    predict = functools.partial(mps_ports.port(network) if side == PORT else network, x.to(run.device))
    return warmed_up(run, torch.no_grad()(predict))


def monai_unet() -> nn.Module:
    """The network of MONAI's tutorial on segmenting the spleen, with its default norm."""
    unet = importlib.import_module("monai.networks.nets").UNet
    return unet(3, 1, 2, channels=(16, 32, 64, 128, 256), strides=(2, 2, 2, 2), num_res_units=2)


def wolny_unet() -> nn.Module:
    """The network of pytorch-3dunet's examples on cell boundaries."""
    return importlib.import_module("pytorch3dunet.unet3d.model").UNet3D(1, 1, f_maps=32, layer_order="gcr")


def pointnet_step(run: Run, side: str) -> Side:
    """All sides use the port's sampling and search."""
    clouds = bench_pointnet.generated()[0]
    clouds = clouds[:2, :64] if run.tiny else clouds[:32]
    batch = Batch.from_data_list([Data(pos=pos, y=torch.tensor([i % 10])) for i, pos in enumerate(clouds)])
    model = Classifier(10, PointNetConvMPS if side == PORT else PointNetConv).to(run.device)
    for level in (model.encoder.fine, model.encoder.coarse):
        compile_if_asked(run, side, level.conv)
    optimizer, batch = torch.optim.Adam(model.parameters(), lr=0.001), batch.to(run.device)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch), batch.y).backward()
        optimizer.step()

    return warmed_up(run, step)._replace(peak_gb=lambda: peak_bytes(step, run.device) / 1e9)


class _Compile(Callback):
    def __init__(self, run: Run, side: str) -> None:
        self._run, self._side = run, side

    def on_train_start(self, trainer: Any, module: Any) -> None:
        compile_if_asked(self._run, self._side, module.model)


class _CountSecondStep(Callback):
    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self.counter: Any = None

    def on_train_batch_start(self, trainer: Any, *_: object) -> None:
        if trainer.global_step == 1:
            self.counter = self._stack.enter_context(counting_bytes())

    def on_train_batch_end(self, *_: object) -> None:
        self._stack.close()


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Return a folder that lasts until the script ends, because a CAREamist logs each of its predictions."""
    return tempfile.TemporaryDirectory()


def _train(run: Run, side: str, steps: int, *callbacks: Callback, **options: Any) -> tuple[Any, float]:
    kind = CAREamistMPS if side == PORT else CAREamist
    return bench_careamics.train(run, kind, _scratch().name, steps, callbacks, **options)


def n2v_step(masking: str, run: Run, side: str, axes: str = "ZYX") -> Side:
    """A step's time includes loading, masking and logging. It is the median, which the first steps do not move."""

    def train(steps: int, callback: Callback) -> float:
        return _train(run, side, steps, callback, axes=axes, **bench_careamics.MASKINGS[masking])[1]

    def count() -> int:
        train(2, probe := _CountSecondStep())
        return probe.counter.total

    train(2, _Compile(run, side))
    return Side(lambda: train(12, _Compile(run, side)), count)


def flywing(run: Run, side: str) -> Side:
    """Stock has the tutorial's tiles, and the port plans its own."""
    stack = bench_careamics.volume(bench_careamics.TINY_SHAPE if run.tiny else bench_careamics.SHAPE)
    tiles = {} if side == PORT else bench_careamics.TINY_TILES if run.tiny else bench_careamics.TUTORIALS_TILES
    careamist, _ = _train(run, side, 2)
    compile_if_asked(run, side, careamist.model.model)
    bench_careamics.warm_up(careamist, stack, **tiles)
    work = functools.partial(careamist.predict, stack, **tiles)
    # One run gives both the times and the peak.
    measure = functools.cache(functools.partial(bench_careamics.time_and_memory, run, work))
    return Side(lambda: statistics.median(measure()[0]), functools.partial(bytes_moved, work), lambda: measure()[1])


def n2v_images(run: Run, side: str) -> Side:
    """Both sides predict whole images, one at a time."""
    images = bench_careamics.volume((1, 32, 32) if run.tiny else (8, 1024, 1024))
    careamist, _ = _train(run, side, 2, axes="SYX")
    compile_if_asked(run, side, careamist.model.model)
    (work := functools.partial(careamist.predict, images))()
    return Side(functools.partial(milliseconds, work, run.device, 1, 1), functools.partial(bytes_moved, work))


class Case(NamedTuple):
    """Some work, and how many times faster than stock the port must be at it, and should be."""

    title: str
    prepare: Callable[[Run, str], Side]
    must: float | None = None
    goal: float | None = None
    rounds: int = 7
    budget_gb: float | None = None
    share_of_memory_saved: float | None = None


ROWS = {
    "nano-1": [Case("YOLOX-Nano, one image", functools.partial(yolox_inference, "yolox_nano", 1), 3, 5)],
    "nano-8": [Case("YOLOX-Nano, 8 images", functools.partial(yolox_inference, "yolox_nano", 8), 2, 3)],
    "s-8": [Case("YOLOX-s, 8 images", functools.partial(yolox_inference, "yolox_s", 8), 1.3, 1.8, rounds=3)],
    "nano-step": [Case("YOLOX-Nano, a training step of 8", functools.partial(yolox_step, "yolox_nano"), 2, 3)],
    "patch": [
        Case(title, functools.partial(under_patch, prepare), rounds=2)
        for title, prepare in {
            "YOLOX-s, one image": functools.partial(yolox_inference, "yolox_s", 1),
            "YOLOX-s, a training step of 8": functools.partial(yolox_step, "yolox_s"),
        }.items()
    ],
    "pointnet-step": [Case("A PointNet++ step", pointnet_step, 2.5, 3.5, rounds=5, share_of_memory_saved=0.4)],
    "n2v-step": [
        Case("An N2V step", functools.partial(n2v_step, "N2V"), 2.1, 3, rounds=2),
        Case("An N2V2 step", functools.partial(n2v_step, "N2V2"), rounds=2),
        Case("A structN2V step", functools.partial(n2v_step, "structN2V"), rounds=2),
    ],
    "flywing": [Case("Flywing prediction, in 4 GB", flywing, 6, 10, 1, bench_careamics.BUDGET_GB)],
    "n2v-2d": [
        Case("An N2V step in 2-D, 32 × 64 × 64", functools.partial(n2v_step, "N2V", axes="SYX"), 1.8, 3, rounds=2),
        Case("N2V's prediction in 2-D, 8 × 1,024 × 1,024", n2v_images, 2, 4, rounds=2),
    ],
    **{
        name: [Case(title, functools.partial(any_network, build, shape), 1.5, 2.5, rounds=3)]
        for name, package, title, build, shape in [
            ("resnet", "torchvision", "ResNet-18, 16 × 224 × 224", torchvision.models.resnet18, (16, 3, 224, 224)),
            ("monai", "monai", "MONAI's UNet, 4 × 96 × 96 × 96", monai_unet, (4, 1, 96, 96, 96)),
            ("3dunet", "pytorch3dunet", "pytorch-3dunet, 64 × 96 × 96", wolny_unet, (1, 1, 64, 96, 96)),
        ]
        if importlib.util.find_spec(package)
    },
}
# The port may take this many times as long for a variant of N2V as for N2V, and under the patch as through `port`.
MAX_SLOWDOWN_OF_VARIANTS, MAX_SLOWDOWN_UNDER_PATCH = 1.15, 1.1


def prepare(run: Run, case: Case, names: list[str]) -> dict[str, Side]:
    """Return the sides of a case, but not that of ``torch.compile`` if it fails."""
    sides = {}
    torch.compiler.reset()
    for name in names:
        torch.manual_seed(0)
        try:
            sides[name] = case.prepare(run, name)
        except Exception as error:
            if name != COMPILED:
                raise
            print(f"{case.title} | {name} does not work here ({type(error).__name__}: {str(error)[:200]})")
    return sides


def compare(run: Run, case: Case, names: list[str]) -> tuple[dict[str, float], dict[str, float]]:
    """Measure and record each side of a case. Return their milliseconds, and any peaks of memory in gigabytes."""
    sides, record = prepare(run, case, names), functools.partial(run.record, "networks", case.title)
    rounds = in_turns({name: side.time for name, side in sides.items()}, 1 if run.tiny else case.rounds)
    times = {name: record(name, "time", rounds[name], "ms") for name in sides}
    peaks = {name: record(name, "memory", side.peak_gb(), "GB") for name, side in sides.items() if side.peak_gb}
    # The counter cannot see into compiled code.
    for name in (name for name in sides if name != COMPILED):
        gigabytes = record(name, "bytes", sides[name].bytes_moved() / 1e9, "GB")
        record(name, "bytes on a laptop", 1e3 * gigabytes / LAPTOP_BANDWIDTH, "ms")
    return times, peaks


def run_row(run: Run, name: str, may_compile: bool) -> list[bool]:
    """Measure one row, and return whether each of its targets was met."""
    # An earlier row's networks would otherwise count towards this one's memory.
    gc.collect()
    sides = [STOCK, COMPILED, PORT] if may_compile else [STOCK, PORT]
    if run.device.type == "mps":
        # Stock YOLOX cannot run on mps, and torch's compiler for it is a prototype.
        sides = [PORT] if name.startswith(("nano", "s-", "patch")) else [STOCK, PORT]
    sides += [PATCH] * (name == "patch")
    met, first_time = [], None
    for case in ROWS[name]:
        times, peaks = compare(run, case, sides)
        if case.budget_gb and peaks[PORT]:
            met.append(verdict("  Budget over the peak", case.budget_gb / peaks[PORT], 1))
        if case.share_of_memory_saved and peaks[STOCK]:
            met.append(verdict("  Share of memory saved", 1 - peaks[PORT] / peaks[STOCK], case.share_of_memory_saved))
        if case.must and STOCK in times:
            met.append(verdict(f"  Times faster (goal {case.goal:g})", times[STOCK] / times[PORT], case.must))
        if PATCH in times:
            allowed = MAX_SLOWDOWN_UNDER_PATCH * times[PORT]
            met.append(verdict("  The time allowed under the patch, over the time taken", allowed / times[PATCH], 1))
        if first_time and name == "n2v-step":
            allowed = MAX_SLOWDOWN_OF_VARIANTS * first_time
            met.append(verdict("  The time allowed, over the time taken", allowed / times[PORT], 1))
        first_time = first_time or times[PORT]
    return met


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS))
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which takes most of the time"
    )
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}; choose from {', '.join(ROWS)}")
    run = Run(options)
    if run.device.type == "cpu" and not run.tiny:
        sys.exit("This benchmark needs a GPU.")
    run.note = "The input is generated, and the weights are untrained."
    os.environ["MPS_PORTS_MEMORY_GB"] = str(bench_careamics.BUDGET_GB)
    torch.backends.cudnn.allow_tf32 = False  # Otherwise cuDNN rounds float32 operands to 10 bits.
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    # The row with a budget goes first, because what the others leave in torch's cache would count towards it.
    rows = sorted(options.rows, key=lambda name: not ROWS[name][0].budget_gb)
    met = [result for name in rows for result in run_row(run, name, not options.no_compile)]
    print("", *(f"{name}: {line}" for name, line in mps_ports.status().items() if name.endswith("choice")), sep="\n")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
