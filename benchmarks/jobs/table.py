"""The jobs, from the most important to the least."""

from collections.abc import Callable
from typing import Any, NamedTuple

from . import inputs

SIZES = ("small", "large")
# The ways to use a port: the changed import, ``mps_ports.patch``, ``mps-ports run``, and ``mps-recipes``.
PORTED, RECIPE = ("port", "patch", "run"), ("recipe",)


class Job(NamedTuple):
    """A job, from files to a result.

    Attributes:
        title: The case in the results. Like the commands, it is formatted with the numbers.
        port: The port that serves it.
        program: The module of this package that does it in upstream's code.
        write_inputs: What writes its files.
        numbers: The program's settings. A tuple has the value for a tiny, a small and a large input.
        ways: The ways in which it uses the port.
        command: The arguments of ``mps-recipes``, if it is a recipe.
        preparation: Those of a recipe that first trains its model, and is not timed.
        peer: What stands in for stock, as a faster alternative to it.
        target: How many times as fast as stock the large job must be through the changed import, after the imports.
    """

    title: str
    port: str
    program: str
    write_inputs: Callable[..., None]
    numbers: dict[str, Any]
    ways: tuple[str, ...] = PORTED
    command: str = ""
    preparation: str = ""
    peer: str | None = None
    target: float | None = None

    def numbers_for(self, size: str) -> dict[str, Any]:
        """Return the settings for "tiny" or one of ``SIZES``."""
        index = ("tiny", *SIZES).index(size)
        return {name: value[index] if isinstance(value, tuple) else value for name, value in self.numbers.items()}


def _recipe(command: str, title: str, *rest: Any, preparation: str = "") -> Job:
    return Job(f"`{command.split()[0]}`, {title}", *rest, ways=RECIPE, command=command, preparation=preparation)  # type: ignore[misc]


_PHOTOS = {"width": (96, 640, 640), "height": (72, 480, 480), "source": "photos"}
_COCO = _PHOTOS | {"size": (64, 416, 416), "batch": (2, 16, 16)}
_COCO_OPTIONS = "--weights {inputs}/weights.pth --size {size} --batch-size {batch} --data {inputs} --val-images photos"
_STACKS: dict[str, Any] = {"shape": ([8, 32, 32], [32, 256, 256], [48, 520, 520]), "batch": 2, "epochs": 1}
_STACKS |= {"patch": ([8, 16, 16], [16, 64, 64], [16, 64, 64])}
_STACK = "{shape[0]} × {shape[1]} × {shape[2]}"
_FLYWING = "flywing --stack {inputs}/stacks/0.tif --patch-size {patch[0]},{patch[1]},{patch[2]} --epochs 1"
_CELLS = {"cells": (2300, 5000, 30_000), "genes": (1300, 2000, 2000), "epochs": (1, 8, 4)}
_SLIDE = {"spots": (40, 800, 4000), "cells": (300, 3000, 20_000), "genes": (60, 2000, 8000)}
_SLIDE |= {"epochs": (2, 200, 200), "reference_epochs": (2, 10, 10), "samples": (2, 100, 100)}
_SHAPES = {"files": (8, 80, 640), "points": (64, 1024, 1024), "epochs": (1, 3, 3), "batch": (4, 32, 32)}
_CLASSIFY = "pointnet-classification --data {inputs}/classes --points {points} --batch-size {batch} --epochs "
_CLOUDS = "{files} clouds of {points:,} points"

JOBS = {
    "jpeg": Job(
        "YOLOX-Nano from JPEG files to boxes, {files:,} of {width} × {height}",
        *("yolox", "detect_objects", inputs.labelled_photos),
        _PHOTOS | {"files": (3, 50, 2050)},
        target=3,
    ),
    "video": Job(
        "YOLOX-Nano from a video to boxes, {frames:,} frames of {width:,} × {height}",
        *("yolox", "detect_objects", inputs.video),
        {"frames": (3, 100, 1030), "width": (96, 1280, 1280), "height": (72, 720, 720), "source": "video.mp4"},
        target=3,
    ),
    "denoise-2d": Job(
        "N2V in 2-D, {epochs} epochs on one TIFF file of {shape[0]:,} × {shape[1]:,}, and denoising {files}",
        *("careamics", "denoise", inputs.stacks),
        {"files": (2, 4, 24), "shape": ([96, 96], [600, 520], [1400, 1100]), "patch": ([32, 32], [64, 64], [64, 64])}
        | {"batch": (2, 32, 32), "epochs": (1, 5, 5)},
    ),
    "neighbours": Job(
        "The 16 nearest neighbours of {points:,} points in a file",
        *("pyg", "link_points", inputs.scan),
        {"points": (300, 30_000, 2_000_000)},
        peer="SciPy",
    ),
    "scvi": Job(
        "scVI from an h5ad file to its latent space, {cells:,} × {genes:,}, {epochs} epochs",
        *("scvi", "integrate", inputs.cells, _CELLS),
    ),
    "yolox-demo": _recipe(
        "yolox-demo --weights {inputs}/weights.pth --path {inputs}/photos --batch-size 16",
        "{files} JPEG files",
        *("yolox", "detect_objects", inputs.labelled_photos),
        _PHOTOS | {"files": (3, 50, 750)},
    ),
    "denoise-3d": Job(
        f"N2V in 3-D, one epoch on a TIFF file of {_STACK}, and denoising it",
        *("careamics", "denoise", inputs.stacks, _STACKS | {"files": 1}),
    ),
    "phone-photos": Job(
        "YOLOX-Nano on {files} JPEG files of {width:,} × {height:,}",
        *("yolox", "detect_objects", inputs.labelled_photos),
        {"files": (3, 8, 100), "width": (96, 4032, 4032), "height": (72, 3024, 3024), "source": "photos"},
    ),
    "mapping": Job(
        "cell2location from files to abundances, {spots:,} × {genes:,}, {epochs} epochs and {samples} samples",
        *("scvi", "map_cell_types", inputs.slide, _SLIDE),
    ),
    "yolox-eval": _recipe(
        f"yolox-eval {_COCO_OPTIONS} --val-annotations all.json",
        "{files} JPEG files",
        *("yolox", "yolox_tools", inputs.labelled_photos, _COCO | {"files": (3, 50, 750), "task": "evaluate"}),
    ),
    "yolox-train": _recipe(
        f"yolox-train {_COCO_OPTIONS} --val-annotations few.json --train-images photos --train-annotations all.json "
        "--epochs {epochs} --workers {workers}",
        "{epochs} epochs of Nano on {files} JPEG files",
        *("yolox", "yolox_tools", inputs.labelled_photos),
        _COCO | {"files": (4, 48, 384), "epochs": 2, "task": "train"},
    ),
    "flywing": _recipe(
        _FLYWING, f"one epoch on {_STACK}", *("careamics", "denoise", inputs.stacks, _STACKS | {"files": 1})
    ),
    "flywing-model": _recipe(
        "flywing --model {inputs}/out/model.ckpt --stack {inputs}/stacks",
        f"a trained model on {{files}} stacks of {_STACK}",
        *("careamics", "denoise", inputs.stacks, _STACKS | {"files": 2, "epochs": 0}),
        preparation=_FLYWING,
    ),
    "cell2location": _recipe(
        "cell2location --spatial {inputs}/slide.h5ad --reference {inputs}/cells.h5ad --labels-key label --batch-key "
        "batch --cells-per-location 30 --no-fast --reference-epochs {reference_epochs} --epochs {epochs}",
        "{cells:,} cells for {reference_epochs} epochs and {spots:,} spots for {epochs}, with {genes:,} genes",
        *("scvi", "map_cell_types", inputs.slide, _SLIDE),
    ),
    "scvi-integration": _recipe(
        "scvi-integration --data {inputs}/cells.h5ad --batch-key batch --labels-key label --epochs {epochs}",
        "{cells:,} × {genes:,}, {epochs} epochs",
        *("scvi", "integrate", inputs.cells, _CELLS | {"cells": (2300, 3000, 8000), "epochs": (1, 8, 20)}),
    ),
    "pointnet": Job(
        f"yanx27's PointNet++, {{epochs}} epochs on {_CLOUDS}",
        *("pointnet", "learn_shapes_without_pyg", inputs.shapes),
        _SHAPES | {"points": (600, 1024, 1024), "batch": (4, 24, 24), "epochs": (1, 2, 2)},
        ways=("patch", "run"),
    ),
    "pyg": Job(
        f"PointNet++ in PyG, {{epochs}} epochs on {_CLOUDS}",
        *("pyg", "learn_shapes", inputs.shapes, _SHAPES | {"task": "classify"}),
    ),
    "pointnet-classification": _recipe(
        _CLASSIFY + "{epochs}",
        f"{{epochs}} epochs on {_CLOUDS}",
        *("pyg", "learn_shapes", inputs.shapes, _SHAPES | {"task": "classify"}),
    ),
    "pointnet-segmentation": _recipe(
        "pointnet-segmentation --data {inputs}/parts --category shapes --batch-size {batch} --epochs {epochs}",
        f"{{epochs}} epochs on {_CLOUDS}",
        *("pyg", "learn_shapes", inputs.shapes, _SHAPES | {"task": "segment", "batch": (3, 12, 12)}),
    ),
    "pointnet-predict": _recipe(
        "pointnet-predict --model {inputs}/out/checkpoint.pt --data {inputs}/classes",
        _CLOUDS,
        *("pyg", "learn_shapes", inputs.shapes, _SHAPES | {"task": "predict"}),
        preparation=_CLASSIFY + "1",
    ),
    "yolox-export": _recipe(
        "yolox-export --weights {inputs}/weights.pth --size {size}",
        "Nano at {size} × {size} to ONNX",
        *("yolox", "yolox_tools", inputs.nano, {"size": (64, 416, 1280), "task": "export"}),
    ),
}
