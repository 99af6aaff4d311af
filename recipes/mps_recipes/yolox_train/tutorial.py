"""The steps of YOLOX's tutorial on custom data, with its settings."""

import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn
from yolox.config import YoloxConfig

from mps_ports.yolox import build_model, input_size, load_weights, named_config

from .._shared.checkpoints import Checkpoints, require_epochs_left, require_same
from .._shared.digest import CONTENT, digest
from .._shared.old_checkpoints import classes_to_resume, upgrade_yolox
from .._shared.run import Run
from . import shapes
from .batch_norm import rescale_filters
from .classes import known_names, pair_classes, with_classes
from .evaluation import average_precision
from .images import Images, account_for_files
from .labels import Split, YoloSplit
from .memory import require_room
from .training import LOSSES, Trainer

LATEST = "latest_ckpt.pth"
BEST = "best_ckpt.pth"
# yolox-eval and yolox-export may write these beside the weights that they read, and further training outdates them.
EVALUATION_TABLE = "ap_by_class.csv"
EXPORTS = {"onnx": "model.onnx", "coreml": "model.mlpackage"}
OUTPUTS = (LATEST, BEST, "training.png", EVALUATION_TABLE, *EXPORTS.values())
# Upstream's "backbone" module has the neck too.
_FROZEN_MODULES = {"backbone": "backbone.backbone", "backbone+neck": "backbone"}
_QUICK_EPOCHS = 12
_QUICK_TRAIN_IMAGES = 320
_QUICK_VAL_IMAGES = 48
# An untrained model has some very large gradients, and a quick run is too short to recover from such a step.
_QUICK_MAX_GRAD_NORM = 2.0


class Options(NamedTuple):
    """The options of ``mps-recipes yolox-train``. None stands for one that was left out."""

    model: str | None = None
    weights: Path | None = None
    size: int | None = None
    epochs: int | None = None
    batch_size: int = 16
    workers: int | None = None
    resume: bool = False
    lr: float | None = None
    freeze: str | None = None


def quick_outputs(quick: bool, weights: Path | None, data: Path | None) -> list[str]:
    """Return the names of what a quick run writes in place of the weights and the data that it was not given."""
    if quick and weights is None:
        return [*OUTPUTS, "shapes"]
    return ["shapes"] if quick and data is None else []


def model_and_weights(model: str | None, weights: Path | None) -> tuple[str | Path, Path | None]:
    """Turn ``--model`` and ``--weights``, either of which may be left out, into those arguments of ``Detector``."""
    if model:
        return model, weights
    return weights or "yolox_s", None


def _quick_config() -> YoloxConfig:
    """Return a model and settings with which the generated shapes are learnt from scratch in about a minute."""
    config = YoloxConfig("custom", depth=0.33, width=0.125, basic_lr_per_img=0.1 / 16, multiscale_range=0)
    config.input_size = config.test_size = (shapes.SIDE, shapes.SIDE)
    config.mosaic_scale, config.mosaic_prob, config.enable_mixup, config.degrees = (0.8, 1.2), 0.5, False, 0.0
    # These last epochs have the lowest learning rate, and so short a run cannot spare more of its steps for that.
    config.no_aug_epochs = 1
    return config


def _set_priors_for_shapes(model: Any) -> None:
    """Set an untrained head's biases to suit the generated shapes. With upstream's, some seeds learn too slowly."""
    for box_layer, class_layer in zip(model.head.reg_preds, model.head.cls_preds, strict=True):
        # The first boxes decide which level of the head gets each class, and that choice then reinforces itself. Boxes
        # of three strides instead of one send the shapes to the finest level, which learns the fastest. The last two
        # outputs are the logarithms of the width and height.
        torch.nn.init.constant_(box_layer.bias[2:], math.log(3))
        # Upstream starts each class at 1%, which suits COCO's 80 classes. This is about 25%.
        torch.nn.init.constant_(class_layer.bias, -1.0)


def _starting_point(run: Run, options: Options) -> tuple[YoloxConfig, dict[str, Tensor] | None, list[str]]:
    """Return the configuration, the weights to start from or None for random ones, and their classes' names."""
    if run.quick and options.weights is None:
        config = _quick_config() if options.model is None else named_config(options.model)
        state, names = None, []
    else:
        state, config, saved_names = load_weights(*model_and_weights(options.model, options.weights))
        names = known_names(saved_names, config.num_classes)
    size = shapes.SIDE if options.size is None and state is None else options.size
    if size is not None:
        config.input_size = config.test_size = input_size(size)
    cells = config.input_size[0] // 32
    if cells < 2:
        raise ValueError("Training needs a --size of at least 64.")
    # Upstream's range of random sizes suits the model's own input size. Any other size varies by up to a quarter.
    if config.random_size is None or config.input_size != named_config(config.name).input_size:
        config.random_size, config.multiscale_range = None, min(config.multiscale_range, cells // 4)
    config.max_epoch = options.epochs or (_QUICK_EPOCHS if run.quick else config.max_epoch)
    # The warm-up and the epochs without mosaic shrink for runs of under 30 epochs.
    config.warmup_epochs = min(config.warmup_epochs, math.ceil(config.max_epoch / 6))
    config.no_aug_epochs = min(config.no_aug_epochs, config.max_epoch // 2)
    if options.lr is not None:
        config.basic_lr_per_img = options.lr / options.batch_size
    return config, state, names


def _read_data(
    run: Run, splits: tuple[Split | YoloSplit, Split | YoloSplit] | None, config: YoloxConfig
) -> tuple[Images, Images]:
    """Return the checked training and validation images, with their classes numbered alike."""
    train_split, val_split = splits or (
        shapes.write(run.out / "shapes", "train2017", _QUICK_TRAIN_IMAGES, run.seed),
        shapes.write(run.out / "shapes", "val2017", _QUICK_VAL_IMAGES, run.seed),
    )
    train, val = Images(train_split, config.input_size, "train", run), Images(val_split, config.test_size, "val", run)
    if splits:
        account_for_files(run, train, val)
    if extra := sorted(set(val.class_names) - set(train.class_names)):
        raise ValueError(f"The classes differ: {val.source} has {extra}, which {train.source} lacks.")
    val.renumber(train.class_names)
    return train, val


def _starting_model(
    run: Run, config: YoloxConfig, state: dict[str, Tensor] | None, known: list[str], class_names: list[str]
) -> nn.Module:
    """Build the model for the dataset's classes, on the run's device. A class that the weights know keeps its layer."""
    torch.manual_seed(run.seed)
    n_known, config.num_classes = config.num_classes, len(class_names)
    model = build_model(config, None)
    if state is None:
        _set_priors_for_shapes(model)
    else:
        model = build_model(config, with_classes(state, model, pair_classes(class_names, known, n_known)))
    return model.to(run.device)


class _Record:
    """The scores of a run, and its checkpoints. The best one is never worse than the starting weights.

    Attributes:
        history: A row of losses and scores for each finished epoch.
        start: The scores of the starting weights, as a row for epoch 0, or None if they are random.
    """

    def __init__(
        self, run: Run, checkpoints: Checkpoints, settings: dict[str, Any], earlier: dict[str, Any] | None
    ) -> None:
        self._run, self._checkpoints, self._settings = run, checkpoints, settings
        self.history: list[dict[str, float]] = earlier["history"] if earlier else []
        self.start: dict[str, float] | None = earlier["start"] if earlier else None

    def rows(self) -> list[dict[str, float]]:
        """Return the start's row, if there is one, and then each epoch's."""
        return [self.start, *self.history] if self.start else self.history

    def best(self) -> dict[str, float] | None:
        """Return the earliest row with the highest AP, or None if nothing has been scored."""
        return max((row for row in self.rows() if "ap" in row), key=lambda row: row["ap"], default=None)

    def add(self, row: dict[str, float], state: dict[str, Any]) -> None:
        """Keep and print the row of an epoch or of the start, and save ``state`` with it."""
        epoch = row["epoch"]
        if epoch:
            self.history.append(row)
        else:
            self.start = row
        best = self.best()
        checkpoint = state | {
            "start_epoch": epoch,
            "best_ap": best["ap"] if best else 0.0,
            "curr_ap": row.get("ap"),
            "class_names": self._settings["classes"],
            "input_size": self._settings["size"],
            "settings": self._settings,
            "history": self.history,
            "start": self.start,
        }
        if row is best:
            self._checkpoints.save(checkpoint, BEST)
        if epoch:
            self._checkpoints.save(checkpoint)
        summary = ", ".join(f"{name} {value:.3f}" for name, value in row.items() if name != "epoch")
        self._run.say(f"Epoch {epoch}/{self._settings['epochs']}: {summary}" if epoch else f"Start: {summary}")

    def verdict(self) -> str | None:
        """Return a sentence on whether fine-tuning helped, or None if the model started from random weights."""
        best = self.best()
        if self.start is None or best is None:
            return None
        if best is not self.start:
            return f"AP rose from {self.start['ap']:.3f} to {best['ap']:.3f}. {BEST} holds epoch {best['epoch']}."
        return (
            f"Training did not help: no epoch beat the starting weights' AP of {best['ap']:.3f}, so {BEST} holds "
            "those. Try more --epochs or images, another --lr, or --freeze backbone."
        )


def _train(run: Run, trainer: Trainer, config: YoloxConfig, val: Images, batch_size: int, record: _Record) -> None:
    """Train the epochs that ``record`` lacks, and add each to it."""
    epochs = range(len(record.history), config.max_epoch)
    with run.progress(total=len(epochs) * trainer.steps_per_epoch, unit="step") as progress:
        for epoch in epochs:
            metrics = trainer.epoch(epoch, after_step=progress.update)
            # Upstream evaluates at an interval, and after each epoch without mosaic. A quick run skips most of those.
            near_the_end = epoch + 1 == config.max_epoch if run.quick else not trainer.uses_mosaic(epoch)
            if near_the_end or (epoch + 1) % config.eval_interval == 0:
                if record.start is not None:
                    trainer.recompute_statistics()
                metrics |= average_precision(trainer.average.model(), val, config, batch_size)
            record.add({"epoch": epoch + 1, **metrics}, trainer.state())


def _plot(history: list[dict[str, float]]) -> None:
    _, axes = plt.subplots(1, 2, sharex=True, figsize=(10, 3.5), layout="constrained")
    for axis, title, names in zip(axes, ("Training loss", "Validation AP"), (LOSSES, ("ap", "ap50")), strict=True):
        for name in names:
            rows = [row for row in history if name in row]
            axis.plot([row["epoch"] for row in rows], [row[name] for row in rows], ".-", label=name)
        axis.set(title=title, xlabel="Epoch")
        axis.xaxis.get_major_locator().set_params(integer=True)
        axis.legend()


def main(run: Run, splits: tuple[Split | YoloSplit, Split | YoloSplit] | None, options: Options) -> dict[str, Any]:
    """Train a model, and write its checkpoints and the plot of its training.

    Args:
        run: The run.
        splits: The training and validation data, or None for generated shapes.
        options: The command's options.

    Returns:
        The entries for ``metrics.json``: the best epoch with its AP, the starting weights' scores, the settings, and a
        row for each epoch. The best epoch is 0 if none beat the starting weights.

    Raises:
        FloatingPointError: If training diverges.
        MemoryError: If a batch cannot fit.
        OSError: If an input is missing, or the download of the weights fails.
        ValueError: If the data or weights cannot be used, or the settings differ from those of the resumed run.
    """
    with run.step("Read the data"):
        checkpoints = Checkpoints(run, LATEST, OUTPUTS[1:], resume=options.resume, kept=[BEST])
        if earlier := checkpoints.load():
            if "settings" not in earlier:
                raise ValueError(f"{checkpoints.path} is not this recipe's. To start from it, give it as --weights.")
            earlier = upgrade_yolox(earlier)
            options = options._replace(epochs=options.epochs or earlier["settings"]["epochs"])
        config, state, known = _starting_point(run, options)
        if options.freeze and state is None:
            raise ValueError("--freeze needs trained weights. Give --weights, or leave out --quick.")
        # A frozen part keeps no activations for the backward pass.
        require_room(options.batch_size, config.input_size, config.width, run.device, training=not options.freeze)
        train, val = _read_data(run, splits, config)
        if earlier:
            for images in (train, val):
                images.renumber(classes_to_resume(earlier["settings"]["classes"], images.class_names))
    # A resumed run may change only the epochs. Checkpoints store these keys, so they cannot be renamed.
    settings = {
        "model": (config.name, config.width),
        "size": config.input_size,
        "epochs": config.max_epoch,
        "batch size": options.batch_size,
        "seed": run.seed,
        "quick": run.quick,
        "number of images": len(train),
        "number of validation images": len(val),
        "classes": train.class_names,
        "learning rate": config.basic_lr_per_img * options.batch_size,
        "frozen part": options.freeze,
        # Generated shapes follow from the seed, though their files may differ from one machine to another.
        CONTENT: digest([*train.paths, *train.rows, *val.paths, *val.rows]) if splits else None,
    }
    if earlier:
        require_same(earlier["settings"], {name: value for name, value in settings.items() if name != "epochs"})
        require_epochs_left(earlier["start_epoch"], config.max_epoch)

    with run.step("Train"):
        record = _Record(run, checkpoints, settings, earlier)
        model = _starting_model(run, config, state, known, train.class_names)
        if state is not None:
            if record.start is None:
                scores = average_precision(model.eval(), val, config, options.batch_size)
                record.add({"epoch": 0, **scores}, {"model": model.state_dict()})
            if options.freeze:
                model.get_submodule(_FROZEN_MODULES[options.freeze]).requires_grad_(False)
            rescale_filters(model)
        default_workers = 0 if run.quick else min(4, (os.cpu_count() or 1) - 1)
        is_quick_model = state is None and options.model is None
        trainer = Trainer(
            model,
            config,
            train,
            batch_size=options.batch_size,
            workers=default_workers if options.workers is None else options.workers,
            seed=run.seed,
            max_grad_norm=_QUICK_MAX_GRAD_NORM if is_quick_model else None,
            fine_tuning=state is not None,
        )
        if earlier:
            trainer.restore(earlier)
        _train(run, trainer, config, val, options.batch_size, record)
    with run.figures("training"):
        _plot(record.rows())
    best = record.best()
    if best is None:
        raise ValueError(f"None of the {config.max_epoch} finished epochs was scored. Resume with more --epochs.")
    if verdict := record.verdict():
        run.say(verdict)
    return {
        "ap": best["ap"],
        "ap50": best["ap50"],
        "best_epoch": best["epoch"],
        "start": record.start,
        "settings": settings,
        "history": record.history,
    }
