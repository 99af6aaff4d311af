"""The steps of YOLOX's tutorial on custom data, with its settings."""

import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import torch
from torch import Tensor
from yolox.config import YoloxConfig

from mps_ports.yolox import _weights

from .._run import Run
from . import shapes
from .data import Images, Split
from .evaluation import average_precision
from .training import LOSSES, Trainer

LATEST, BEST = "latest_ckpt.pth", "best_ckpt.pth"
_QUICK_EPOCHS, _QUICK_IMAGES = 12, {"train2017": 320, "val2017": 48}


class Options(NamedTuple):
    model: str | None = None
    weights: Path | None = None
    size: int | None = None
    epochs: int | None = None
    batch_size: int = 16
    workers: int | None = None
    resume: bool = False


def _small_model() -> YoloxConfig:
    """For ``--quick``: small enough, and with a task easy enough, to learn from scratch in a minute."""
    config = YoloxConfig("custom", depth=0.33, width=0.125, basic_lr_per_img=0.02 / 16, multiscale_range=0)
    config.input_size = config.test_size = (shapes.SIDE, shapes.SIDE)
    config.mosaic_scale, config.mosaic_prob, config.enable_mixup, config.degrees = (0.8, 1.2), 0.5, False, 0.0
    return config


def _starting_point(run: Run, options: Options) -> tuple[YoloxConfig, dict[str, Tensor] | None]:
    if run.quick and options.weights is None:
        config, state = _small_model() if options.model is None else _weights.named_config(options.model), None
    else:
        state, config, _ = _weights.load(*_weights.choice(options.model, options.weights))
    size = options.size or (shapes.SIDE if run.quick and state is None else None)
    if size is not None:
        config.input_size = config.test_size = _weights.input_size(size)
    cells = config.input_size[0] // 32
    if cells < 2:
        raise ValueError("Training needs a --size of at least 64.")
    # Upstream's range of sizes is for the model's own input. Another input varies by up to a quarter.
    if config.random_size is None or config.input_size != _weights.named_config(config.name).input_size:
        config.random_size, config.multiscale_range = None, min(config.multiscale_range, cells // 4)
    # The warm-up and the epochs without mosaic shrink for runs of under 30 epochs.
    config.max_epoch = options.epochs or (_QUICK_EPOCHS if run.quick else config.max_epoch)
    config.warmup_epochs = min(config.warmup_epochs, math.ceil(config.max_epoch / 6))
    config.no_aug_epochs = min(config.no_aug_epochs, config.max_epoch // 2)
    return config, state


def _earlier_run(run: Run, resume: bool) -> dict[str, Any] | None:
    path = run.out / LATEST
    if not resume:
        if path.exists() and not (run.quick and _weights.read_checkpoint(path).get("settings", {}).get("quick")):
            raise FileExistsError(f"{run.out} holds an earlier run. Go on with --resume, or choose another --out.")
        return None
    if not path.exists():
        raise FileNotFoundError(f"There is nothing to resume: {path} does not exist.")
    checkpoint = _weights.read_checkpoint(path)
    if "settings" not in checkpoint:
        raise ValueError(f"{path} was not written by this recipe. To start from it, give it as --weights.")
    return checkpoint


def _save(run: Run, name: str, checkpoint: dict[str, Any]) -> None:
    # Through a file object, a full disk is an OSError.
    with run.file(name) as path, path.open("wb") as file:
        torch.save(checkpoint, file)


def _train(
    run: Run,
    trainer: Trainer,
    config: YoloxConfig,
    val: Images,
    settings: dict[str, Any],
    history: list[dict[str, float]],
) -> None:
    for epoch in range(len(history), config.max_epoch):
        best = max((row["ap"] for row in history if "ap" in row), default=-1.0)
        row = {"epoch": epoch + 1, **trainer.epoch(epoch)}
        last_epochs = epoch + 1 == config.max_epoch if run.quick else not trainer.uses_mosaic(epoch)
        if last_epochs or (epoch + 1) % config.eval_interval == 0:
            row |= average_precision(trainer.average.model(), val, config, settings["batch size"])
        history.append(row)
        checkpoint = trainer.state() | {
            "start_epoch": epoch + 1,
            "best_ap": max(best, row.get("ap", 0.0)),
            "curr_ap": row.get("ap"),
            "class_names": val.class_names,
            "input_size": config.test_size,
            "settings": settings,
            "history": history,
        }
        if row.get("ap", -1.0) > best:
            _save(run, BEST, checkpoint)
        _save(run, LATEST, checkpoint)
        print(
            f"Epoch {epoch + 1}/{config.max_epoch}: " + ", ".join(f"{k} {row[k]:.3f}" for k in list(row)[1:]),
            flush=True,
        )


def _plot(history: list[dict[str, float]]) -> None:
    _, axes = plt.subplots(1, 2, sharex=True, figsize=(10, 3.5), layout="constrained")
    for axis, title, names in zip(axes, ("Training loss", "Validation AP"), (LOSSES, ("ap", "ap50")), strict=True):
        for name in names:
            rows = [row for row in history if name in row]
            axis.plot([row["epoch"] for row in rows], [row[name] for row in rows], ".-", label=name)
        axis.set(title=title, xlabel="Epoch")
        axis.xaxis.get_major_locator().set_params(integer=True)
        axis.legend()


def main(run: Run, splits: tuple[Split, Split] | None, options: Options) -> dict[str, Any]:
    """Train, on generated shapes if there are no ``splits``, and return the metrics."""
    with run.step("Read the data"):
        earlier = _earlier_run(run, options.resume)
        config, state = _starting_point(run, options)
        first, second = splits or (shapes.write(run.out / "shapes", *item, run.seed) for item in _QUICK_IMAGES.items())
        train, val = Images(first, config.input_size, "train"), Images(second, config.test_size, "val")
        if train.class_names != val.class_names:
            raise ValueError(f"The classes differ: {train.class_names} for training, {val.class_names} for validation.")
    settings = {
        "model": (config.name, config.width),
        "size": config.input_size,
        "epochs": config.max_epoch,
        "batch size": options.batch_size,
        "seed": run.seed,
        "quick": run.quick,
        "number of images": len(train),
        "classes": train.class_names,
    }
    for name, value in settings.items():
        if earlier and earlier["settings"][name] != value:
            raise ValueError(f"Cannot resume with another {name}: it was {earlier['settings'][name]}, and is {value}.")

    with run.step("Train"):
        torch.manual_seed(run.seed)
        config.num_classes = len(train.class_names)
        model = _weights.build(config, state, new_classes=True).to(run.device)
        spare = 0 if run.quick else min(4, (os.cpu_count() or 1) - 1)
        workers = spare if options.workers is None else options.workers
        trainer = Trainer(model, config, train, batch_size=options.batch_size, workers=workers, seed=run.seed)
        history = earlier["history"] if earlier else []
        if earlier:
            trainer.restore(earlier)
        try:
            _train(run, trainer, config, val, settings, history)
        except KeyboardInterrupt:
            if (run.out / LATEST).exists():
                print("\nStopped. To go on from the last finished epoch, repeat the command with --resume.")
            raise
    with run.figures("training"):
        _plot(history)
    best = max((row for row in history if "ap" in row), key=lambda row: row["ap"])
    return {
        "ap": best["ap"],
        "ap50": best["ap50"],
        "best_epoch": best["epoch"],
        "settings": settings,
        "history": history,
    }
