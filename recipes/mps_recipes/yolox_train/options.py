"""The options that the YOLOX recipes share."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

MAX_SIZE = 8192


def fraction(value: float) -> float:
    """Check an option's range. Typer's own ``min`` and ``max`` would let NaN through."""
    if not 0 <= value <= 1:
        raise typer.BadParameter("must be from 0 to 1")
    return value


Data = Annotated[Path | None, Option(exists=True, help="A folder in COCO's format, or YOLO's data.yaml.")]
ImageFolder = Annotated[str, Option(help="For COCO's format: a folder in DATA.")]
AnnotationFile = Annotated[str, Option(help="For COCO's format: a file in DATA/annotations, or in DATA.")]
Model = Annotated[
    str | None, Option(help="yolox_nano, _tiny, _s, _m, _l or _x.", show_default="that of --weights, or yolox_s")
]
Weights = Annotated[
    Path | None, Option(exists=True, dir_okay=False, help="A .pth or safetensors file.", show_default="Megvii's")
]
ClassNames = Annotated[
    list[str] | None,
    Option(help="Repeat it for each class of the weights.", show_default="the checkpoint's, or COCO's"),
]
Size = Annotated[
    int | None, Option(max=MAX_SIZE, help="The input's side, a multiple of 32.", show_default="the model's")
]
Confidence = Annotated[float, Option(callback=fraction, help="The lowest score to report.")]
Nms = Annotated[float, Option(callback=fraction, help="The IoU above which the weaker box is dropped.")]
