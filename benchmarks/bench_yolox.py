"""The loss, a training step, postprocess and inference, beside stock's on the same GPU. Stock cannot run on mps.

Usage: python benchmarks/bench_yolox.py [WEIGHTS COCO_FOLDER]
It uses 16 images of the folder's val2017, with upstream's augmentation for training.
Without the two, it uses an untrained Nano and generated pictures, with scores drawn for postprocess.

Only the head is ported, as under the patch. bench_networks.py times the fused layers.
"""

import copy
import functools
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from yolox import utils

from _run import Run, argument_parser
from _timing import milliseconds, verdict
from mps_ports.yolox import letterbox, load_weights, named_config, port, postprocess, read_rgb
from mps_recipes.yolox_train import shapes
from mps_recipes.yolox_train.average import Average
from mps_recipes.yolox_train.data import Batches
from mps_recipes.yolox_train.images import Images
from mps_recipes.yolox_train.labels import Split

BATCH = 16
Work = Callable[[], object]
# How many times faster than stock the port should be.
TARGETS = {
    "Loss and its backward pass": 10,
    "Training step": 1.7,
    "Postprocess of 16 images, confidence 0.25": 5,
    "Postprocess of 16 images, confidence 0.001": 5,
    "Postprocess of one image, confidence 0.25": 1,
    "Postprocess of one image, confidence 0.001": 1,
}


def training(model: Any, images: Tensor, labels: Tensor, ported: bool) -> dict[str, Work]:
    """Return the cases of training, by name."""
    with mock.patch.object(model.train().head, "get_losses", wraps=model.head.get_losses) as spy:
        print(f"{'port' if ported else 'stock'}: loss {model(images, labels)['total_loss'].item():.6f}")
    *before, outputs, raw = spy.call_args.args
    outputs = outputs.detach().requires_grad_()
    # No learning, so that both sides go on assigning the same labels.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9, nesterov=True)
    update = Average(model).step if ported else functools.partial(utils.ModelEMA(model).update, model)

    def loss() -> None:
        torch.autograd.grad(model.head.get_losses(*before, outputs, raw, dtype=outputs.dtype)[0], outputs)

    def step() -> None:
        optimizer.zero_grad()
        model(images, labels)["total_loss"].backward()
        optimizer.step()

    def step_and_average() -> None:
        step()
        update()

    return {
        "Loss and its backward pass": loss,
        "Training step": step,
        "Training step with the recipe's EMA": step_and_average,
    }


def with_drawn_scores(prediction: Tensor) -> Tensor:
    """Draw scores that leave an image some 50 candidates at 0.25 and 250 at 0.001, as a trained Nano does on COCO."""
    draws = torch.rand(*prediction.shape[:2], 2, generator=torch.Generator().manual_seed(0))
    classes = torch.nn.functional.one_hot((8 * draws[..., 1]).long(), prediction.shape[2] - 5)
    return torch.cat([prediction[..., :4].cpu(), (-100 * draws[..., :1]).exp(), classes], 2).to(prediction.device)


@torch.no_grad()
def inference(model: Any, images: Tensor, ported: bool, trained: bool) -> dict[str, Work]:
    """Return the cases of inference, by name."""
    function, classes = postprocess if ported else utils.postprocess, model.eval().head.num_classes
    predictions = model(images) if trained else with_drawn_scores(model(images))

    def finish(prediction: Tensor, confidence: float) -> object:
        # Upstream overwrites its input, so both sides pay for a copy.
        return function(prediction.clone(), classes, confidence, 0.65)

    @torch.no_grad()
    def whole(batch: Tensor) -> object:
        return function(model(batch), classes, 0.25, 0.65)

    works: dict[str, Work] = {}
    for size, words in ((len(images), f"{len(images)} images"), (1, "one image")):
        for confidence in (0.25, 0.001):
            name = f"Postprocess of {words}, confidence {confidence}"
            works[name] = functools.partial(finish, predictions[:size], confidence)
        works[f"Network and postprocess of {words}"] = functools.partial(whole, images[:size])
    return works


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="the weights and the folder")
    options = parser.parse_args()
    paths = options.paths
    if len(paths) not in (0, 2):
        parser.error("give both paths or neither")
    warnings.simplefilter("ignore", FutureWarning)
    run = Run(options)
    device, batch = run.device, 2 if run.tiny else BATCH
    if device.type == "cpu" and not run.tiny:
        sys.exit("This benchmark needs a GPU.")
    state, config = load_weights(paths[0])[:2] if paths else (None, named_config("yolox_nano"))
    if run.tiny:
        config.input_size = config.test_size = (64, 64)
    with tempfile.TemporaryDirectory() as scratch:
        split = Split(paths[1], "val2017", "instances_val2017.json") if paths else None
        data = Images(split or shapes.write(Path(scratch), "val2017", batch, 0), config.input_size, "val")
        pixels = np.stack([letterbox(read_rgb(path), config.test_size)[0] for path in data.paths[:batch]])
        mosaics, labels = next(Batches(data, config, batch).of_epochs([((0, 0), True)]))
    height, width = config.input_size
    run.note = (
        f"The model is {config.name} at {height} × {width} in float32, on {'COCO' if paths else 'generated'} images. "
        f"The training batch has {batch} images and {int((labels.sum(2) > 0).sum())} boxes."
    )
    stock = config.get_model()
    if state is not None:
        stock.load_state_dict(state)

    sides = {}
    for side in ["port"] if device.type == "mps" else ["stock", "port"]:
        ported = side == "port"
        to_train, to_predict = (copy.deepcopy(stock).to(device) for _ in range(2))
        if ported:
            port(to_train.head)
            port(to_predict.head)
        sides[side] = training(to_train, mosaics.to(device).float(), labels.to(device), ported)
        sides[side] |= inference(to_predict, torch.from_numpy(pixels).to(device).float(), ported, bool(paths))
    timer = functools.partial(milliseconds, device=device, calls=1 if run.tiny else 10, rounds=1 if run.tiny else 7)
    met = []
    for case in sides["port"]:
        times = {
            side: run.record("yolox", case, side, "time", timer(works[case]), "ms") for side, works in sides.items()
        }
        if "stock" in times and case in TARGETS:
            met.append(verdict("  Times faster", times["stock"] / times["port"], TARGETS[case]))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
