"""Write a YOLOX model as an ONNX file or a Core ML package."""

import copy
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from .._core.extras import require
from .._core.files import staged

_INPUT, _OUTPUTS = "image", ["boxes", "scores"]
_DESCRIPTION = (
    "YOLOX. The image is RGB from 0 to 255, scaled to fit and padded with 114 on the right and at the bottom. The "
    "boxes are left, top, right and bottom in its pixels, and the scores are each class's. NMS has not been applied."
)


class _BoxesAndScores(nn.Module):
    """A float32 copy of a model on the CPU, which takes RGB and gives each anchor's corners and class scores."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).cpu().float()

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        red, green, blue = image.split(1, dim=1)
        prediction = self.model(torch.cat([blue, green, red], dim=1))
        centres, half_sides = prediction[..., :2], prediction[..., 2:4] / 2
        boxes = torch.cat([centres - half_sides, centres + half_sides], dim=2)
        return boxes, prediction[..., 4:5] * prediction[..., 5:]


def _write_onnx(program: torch.export.ExportedProgram, metadata: dict[str, str], path: Path) -> None:
    exported = torch.onnx.export(program, dynamo=True, input_names=[_INPUT], output_names=_OUTPUTS, verbose=False)
    assert exported is not None
    exported.model.doc_string = _DESCRIPTION
    exported.model.metadata_props.update(metadata)
    # The exporter notes each operator's line of source, with the paths of this computer.
    for node in exported.model.graph:
        node.metadata_props.clear()
    exported.save(path, external_data=False)


def _write_core_ml(program: torch.export.ExportedProgram, metadata: dict[str, str], path: Path) -> None:
    import coremltools

    package = coremltools.convert(
        program.run_decompositions({}),
        inputs=[coremltools.ImageType(_INPUT, shape=program.example_inputs[0][0].shape)],
        outputs=[coremltools.TensorType(name) for name in _OUTPUTS],
        # With the default, float16, a corner beyond 512 pixels would be rounded to half a pixel or worse.
        compute_precision=coremltools.precision.FLOAT32,
        skip_model_load=True,
    )
    package.short_description = _DESCRIPTION
    package.user_defined_metadata.update(metadata)
    package.save(str(path))


# For each format's extension: our extra, the package that it needs, and the function that writes it.
_FORMATS = {".onnx": ("onnx", "onnxscript", _write_onnx), ".mlpackage": ("coreml", "coremltools", _write_core_ml)}


def require_exporter(path: Path) -> None:
    """Check that the extension of ``path`` names a format, and that the extra for that format is installed.

    Raises:
        ModuleNotFoundError: If the extra is missing. The message gives the install command.
        ValueError: If the extension is unknown.
    """
    if path.suffix not in _FORMATS:
        raise ValueError(f"Cannot export to {path}: the name must end in .onnx, or in .mlpackage for Core ML.")
    require(*_FORMATS[path.suffix][:2])


def export(model: nn.Module, size: tuple[int, int], class_names: Sequence[str], path: Path) -> None:
    """Write a model for one image of ``size``, as ``Detector.export`` describes. A failure leaves ``path`` alone."""
    require_exporter(path)
    if path.is_dir() and not (path / "Manifest.json").exists():
        raise FileExistsError(f"Cannot export to {path}: it is a folder, and no Core ML package.")
    with torch.no_grad():
        program = torch.export.export(_BoxesAndScores(model).eval(), (torch.zeros(1, 3, *size),), strict=False)
    *_, write = _FORMATS[path.suffix]
    with staged(path.parent, path.name) as scratch:
        write(program, {"class_names": json.dumps(list(class_names))}, scratch / path.name)
        # A package is a folder, and one folder cannot be moved over another.
        if path.is_dir():
            shutil.rmtree(path)
