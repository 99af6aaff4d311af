"""The options of ``mps-recipes yolox-demo``."""

from pathlib import Path
from typing import Annotated

from typer import Option

from .._shared.imports import lasting_imports
from .._shared.limits import MAX_BATCH_SIZE
from .._shared.options import Device, Out, Quick, Seed
from ..yolox_train.options import ClassNames, Confidence, Model, Nms, Size, Weights


def yolox_demo(
    quick: Quick = False,
    device: Device = None,
    out: Out = None,
    seed: Seed = 0,
    path: Annotated[
        Path | None, Option(exists=True, help="An image, a folder or a video.", show_default="upstream's dog.jpg")
    ] = None,
    model: Model = None,
    weights: Weights = None,
    class_name: ClassNames = None,
    size: Size = None,
    confidence: Confidence = 0.25,
    nms: Nms = 0.45,
    class_agnostic: Annotated[bool, Option(help="Let boxes of different classes suppress each other.")] = True,
    batch_size: Annotated[int, Option(min=1, max=MAX_BATCH_SIZE, help="Images or frames at a time.")] = 8,
) -> None:
    """Find the objects in an image, a folder or a video with YOLOX."""
    with lasting_imports():
        from mps_ports.yolox import require_extra

        require_extra()

        from .._shared.run import Run
        from ..yolox_train.tutorial import quick_outputs
        from . import tutorial

    model_options = tutorial.ModelOptions(model, weights, class_name or None, size)
    detection_options = tutorial.DetectionOptions(confidence, nms, class_agnostic, batch_size)
    inputs, outputs = [path, weights], [*tutorial.OUTPUTS, *quick_outputs(quick, weights, path)]
    with Run("yolox-demo", quick=quick, device=device, out=out, seed=seed, inputs=inputs, outputs=outputs) as run:
        tutorial.main(run, path, model_options, detection_options)
