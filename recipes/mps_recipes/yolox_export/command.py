"""``mps-recipes yolox-export``."""

import enum
import logging
import warnings
from pathlib import Path
from typing import Annotated

from typer import Option

from .._shared.imports import lasting_imports
from .._shared.options import Out
from ..yolox_train.options import ClassNames, Model, Size, Weights


class Format(enum.StrEnum):
    """The formats that a model can be written in."""

    ONNX = "onnx"
    CORE_ML = "coreml"


def yolox_export(
    out: Out = None,
    model: Model = None,
    weights: Weights = None,
    class_name: ClassNames = None,
    size: Size = None,
    formats: Annotated[
        list[Format] | None, Option("--format", help="Repeat it for both formats.", show_default="onnx")
    ] = None,
) -> None:
    """Write YOLOX as an ONNX file or a Core ML package, with its class names."""
    with lasting_imports():
        from mps_ports.yolox import Detector, require_exporter

        from .._shared.run import Run
        from .._shared.text import require_names
        from ..yolox_train.tutorial import EXPORTS, model_and_weights

    files = [EXPORTS[each] for each in dict.fromkeys(formats or [Format.ONNX])]
    for file in files:
        require_exporter(Path(file))
    require_names(class_name or [], "--class-name")
    outputs = list(EXPORTS.values())
    with Run("yolox-export", quick=False, device="cpu", out=out, seed=0, inputs=[weights], outputs=outputs) as run:
        name, weights = model_and_weights(model, weights)
        detector = Detector(name, weights=weights, class_names=class_name or None, size=size, device=run.device)
        # The exporters list the parts of themselves that they do not use. The run restores both settings at its end.
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore", FutureWarning)
        for file in files:
            with run.step(f"Write {file}"), run.file(file) as path:
                detector.export(path)
                if file == files[0]:
                    run.folder.set_aside_results(outputs)
        run.finish(["pixeltable-yolox"], files=files, size=detector.size, classes=detector.class_names)
