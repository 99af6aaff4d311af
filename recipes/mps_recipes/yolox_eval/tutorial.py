"""The steps of an evaluation."""

import csv
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mps_ports.yolox import build_model, detect, input_size, load_weights

from .._shared.run import Run
from .._shared.text import csv_text
from ..yolox_train import shapes
from ..yolox_train import tutorial as training
from ..yolox_train.classes import comparable, known_names, pair_classes
from ..yolox_train.evaluation import Scores, score
from ..yolox_train.images import Images, account_for_files
from ..yolox_train.labels import Split, YoloSplit
from ..yolox_train.memory import require_room

TABLE = training.EVALUATION_TABLE
_QUICK_IMAGES = 48


class Options(NamedTuple):
    """The options of ``mps-recipes yolox-eval``. None stands for one that was left out."""

    model: str | None
    weights: Path | None
    class_names: list[str] | None
    size: int | None
    confidence: float
    nms: float
    batch_size: int


def _pairs(run: Run, images: Images, saved_names: list[str] | None, n_classes: int) -> dict[int, int]:
    """Pair the dataset's classes with the model's: by name or, if the weights have no names, by order."""
    names, known = images.class_names, known_names(saved_names, n_classes)
    pairs = pair_classes(names, known, n_classes)
    if not pairs:
        raise ValueError(
            f"The weights know none of the classes in {images.source}, such as {names[0]!r}. "
            "Fine-tune them with yolox-train first."
        )
    if unknown := [name for label, name in enumerate(names) if label not in pairs]:
        run.say(f"The weights do not know these classes, which score 0: {', '.join(map(repr, unknown))}")
    for label, index in pairs.items() if known else ():
        if comparable(names[label]) != comparable(known[index]):
            raise ValueError(
                f"{images.source} has the class {names[label]!r} where the weights have {known[index]!r}. If those are "
                "the same, name the weights' classes as the data does, with one --class-name for each, in order."
            )
    return pairs


def _report(run: Run, images: Images, scores: Scores) -> list[dict[str, Any]]:
    """Print and save the table of classes, and return its rows. A class with no box has no AP."""
    boxes = np.concatenate(images.rows)
    counts = np.bincount(boxes[boxes[:, 5] == 0, 4].astype(int), minlength=len(images.class_names)).tolist()
    rows: list[dict[str, Any]] = [
        {"name": name, "boxes": count, "ap": None if math.isnan(ap) else ap, "ap50": None if math.isnan(ap50) else ap50}
        for name, count, ap, ap50 in zip(images.class_names, counts, *map(np.ndarray.tolist, scores), strict=True)
    ]
    run.folder.set_aside_results([TABLE])
    with run.file(TABLE) as path, path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row | {"name": csv_text(row["name"])} for row in rows)
    run.say("   AP   AP50    Boxes  Class")
    for row in [*(row for row in rows if row["boxes"]), {"name": "(all)", "boxes": sum(counts), **scores.means()}]:
        run.say(f"{row['ap']:.3f}  {row['ap50']:.3f}  {row['boxes']:7,}  {row['name']}")
    return rows


def main(run: Run, split: Split | YoloSplit | None, role: str, options: Options) -> dict[str, Any]:
    """Score a model, and write the table of its classes.

    Args:
        run: The run. A quick one that is given no weights first trains a small model on generated shapes.
        split: The labelled images, or None for generated shapes.
        role: Which part of a dataset in YOLO's format to score.
        options: The command's options.

    Returns:
        The entries for ``metrics.json``: the AP over all classes, a row for each class, and the settings.

    Raises:
        OSError: If an input is missing, or the download of the weights fails.
        ValueError: If the data or weights cannot be used, or they have no class in common.
    """
    weights = options.weights
    if run.quick and weights is None:
        training.main(run, None, training.Options(model=options.model, size=options.size))
        weights = run.out / training.BEST
    with run.step("Read the labelled images"):
        state, config, saved_names = load_weights(*training.model_and_weights(options.model, weights))
        if options.class_names and len(options.class_names) != config.num_classes:
            raise ValueError(f"The weights have {config.num_classes} classes. Give one --class-name for each.")
        size = config.test_size if options.size is None else input_size(options.size)
        images = Images(split or shapes.write(run.out / "shapes", "test", _QUICK_IMAGES, run.seed), size, role, run)
        if split:
            account_for_files(run, images)
        require_room(min(options.batch_size, len(images)), size, config.width, run.device, training=False)
        pairs = _pairs(run, images, options.class_names or saved_names, config.num_classes)
    with run.step("Evaluate"):
        all_detections = detect(
            build_model(config, state).eval().to(run.device),
            run.progress(images.frames(), total=len(images), unit="image"),
            size,
            [str(index) for index in range(config.num_classes)],
            confidence=options.confidence,
            nms=options.nms,
            batch_size=options.batch_size,
        )
        scores = score(all_detections, images, pairs)
        rows = _report(run, images, scores)
    settings = {"size": size, "confidence": options.confidence, "nms": options.nms}
    return {**scores.means(), "images": len(images), "classes": rows, "settings": settings}
