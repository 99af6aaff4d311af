"""The options of ``mps-recipes yolox-eval``."""

import enum
from typing import Annotated

from typer import Option

from .._shared.imports import lasting_imports
from .._shared.limits import MAX_BATCH_SIZE
from .._shared.options import Device, Out, Quick, Seed
from ..yolox_train.options import AnnotationFile, ClassNames, Confidence, Data, ImageFolder, Model, Nms, Size, Weights


class Part(enum.StrEnum):
    """The parts of a dataset in YOLO's format."""

    VAL = "val"
    TEST = "test"
    TRAIN = "train"


def yolox_eval(
    quick: Quick = False,
    device: Device = None,
    out: Out = None,
    seed: Seed = 0,
    data: Data = None,
    val_images: ImageFolder = "val2017",
    val_annotations: AnnotationFile = "instances_val2017.json",
    split: Annotated[Part, Option(help="For YOLO's format: the part to score.")] = Part.VAL,
    model: Model = None,
    weights: Weights = None,
    class_name: ClassNames = None,
    size: Size = None,
    confidence: Confidence = 0.01,
    nms: Nms = 0.65,
    batch_size: Annotated[int, Option(min=1, max=MAX_BATCH_SIZE, help="Images at a time.")] = 16,
) -> None:
    """Score YOLOX on labelled images, with the AP of each class."""
    with lasting_imports():
        from mps_ports.yolox import require_extra

        require_extra()

        from .._shared.run import Run
        from ..yolox_train.labels import Split, find_split
        from ..yolox_train.tutorial import quick_outputs
        from . import tutorial

    if data is None and not quick:
        raise ValueError("Give a folder in COCO's format or a data.yaml with --data, or try --quick.")
    options = tutorial.Options(model, weights, class_name or None, size, confidence, nms, batch_size)
    outputs = [tutorial.TABLE, *quick_outputs(quick, weights, data)]
    # A quick run writes its shapes before the labels say which files are inputs.
    inputs = [weights, data if quick else None]
    with Run("yolox-eval", quick=quick, device=device, out=out, seed=seed, inputs=inputs, outputs=outputs) as run:
        labels = find_split(run, data, val_images, val_annotations) if data else None
        if isinstance(labels, Split) and split != Part.VAL:
            raise ValueError("--split is for YOLO's format. For COCO's, give --val-images and --val-annotations.")
        run.finish(["pixeltable-yolox"], **tutorial.main(run, labels, split.value, options))
