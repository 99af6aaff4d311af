"""The options of ``mps-recipes yolox-train``."""

import enum
from typing import Annotated

import typer
from typer import Option

from .._shared.imports import lasting_imports
from .._shared.limits import MAX_BATCH_SIZE, MAX_EPOCHS
from .._shared.options import Device, Out, Quick, Resume, Seed
from .options import AnnotationFile, Data, ImageFolder, Model, Size, Weights

MAX_WORKERS = 64


class Frozen(enum.StrEnum):
    """The parts of the model that ``--freeze`` can keep as they are."""

    BACKBONE = "backbone"
    BACKBONE_AND_NECK = "backbone+neck"


def _rate(value: float | None) -> float | None:
    if value is not None and not 0 < value <= 1:
        raise typer.BadParameter("must be above 0, and at most 1")
    return value


def yolox_train(
    quick: Quick = False,
    device: Device = None,
    out: Out = None,
    seed: Seed = 0,
    data: Data = None,
    train_images: ImageFolder = "train2017",
    val_images: ImageFolder = "val2017",
    train_annotations: AnnotationFile = "instances_train2017.json",
    val_annotations: AnnotationFile = "instances_val2017.json",
    model: Model = None,
    weights: Weights = None,
    size: Size = None,
    epochs: Annotated[
        int | None, Option(min=1, max=MAX_EPOCHS, help="Passes over the data.", show_default="300")
    ] = None,
    batch_size: Annotated[int, Option(min=1, max=MAX_BATCH_SIZE, help="Images in a step.")] = 16,
    workers: Annotated[
        int | None, Option(min=0, max=MAX_WORKERS, help="Processes that load images.", show_default="up to 4")
    ] = None,
    resume: Resume = False,
    lr: Annotated[
        float | None, Option(callback=_rate, help="The peak learning rate.", show_default="0.01 × batch size / 64")
    ] = None,
    freeze: Annotated[Frozen | None, Option(help="The part that is not trained.", show_default="none")] = None,
) -> None:
    """Fine-tune YOLOX on images that are labelled in COCO's format or YOLO's."""
    with lasting_imports():
        from mps_ports.yolox import require_extra

        require_extra()

        from .._shared.run import Run
        from . import tutorial
        from .labels import find_split

    if data is None and not quick:
        raise ValueError("Give a folder in COCO's format or a data.yaml with --data, or try --quick.")
    frozen = None if freeze is None else freeze.value
    options = tutorial.Options(model, weights, size, epochs, batch_size, workers, resume, lr, frozen)
    outputs = [*tutorial.OUTPUTS, "shapes"] if data is None else tutorial.OUTPUTS
    with Run("yolox-train", quick=quick, device=device, out=out, seed=seed, inputs=[weights], outputs=outputs) as run:
        splits = None
        if data is not None:
            train = find_split(run, data, train_images, train_annotations)
            splits = train, find_split(run, data, val_images, val_annotations)
        run.finish(["pixeltable-yolox"], **tutorial.main(run, splits, options))
