"""The steps of YOLOX's demo, with its settings."""

import collections
import contextlib
import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
from tqdm import tqdm

from mps_ops.runtime import map_ahead
from mps_ports.support import first_few, is_named_like_image, open_pages
from mps_ports.yolox import (
    Detections,
    Detector,
    Fault,
    Frame,
    Pipeline,
    Video,
    annotated,
    file_frames,
    is_named_like_video,
    is_video,
)

from .._shared.download import download
from .._shared.run import Run
from .._shared.text import distinct, drawing_font, require_names
from ..yolox_train import shapes
from ..yolox_train import tutorial as training
from ..yolox_train.memory import require_room

OUTPUTS = ("annotated", "detections.json")
DOG_URL = "https://raw.githubusercontent.com/Megvii-BaseDetection/YOLOX/main/assets/dog.jpg"
DOG_SHA256 = "5a9522051c3cec2bbd2f6323fccba32e8fbf3ddcc2b3e2fd46b04c720bc6f866"
_QUICK_IMAGES = 12
# The drawing of a small image is enlarged up to this side.
_ENLARGED_SIDE = 256
_PHOTO_SUFFIXES = (".jpg", ".jpeg", ".heic", ".heif")
_DRAWING_SUFFIXES = (".jpeg", ".jpg", ".png", ".mp4")
_MAX_JPEG_SIDE = 65_500
# File systems allow 255 bytes, which must also hold a page's number and an extension.
_MAX_NAME_BYTES = 225
# The images that are being drawn or written have at most about this many pixels together.
_MAX_PIXELS_DRAWN = 32_000_000

# One entry of detections.json, for an image or a frame.
Record = dict[str, Any]
# A frame's result, with its drawing if that is yet to be written.
_Drawn = tuple[Detections | Fault, np.ndarray | None]
# Finding and loading a font takes longer than drawing an image's objects.
_font = functools.lru_cache(maxsize=256)(drawing_font)


class ModelOptions(NamedTuple):
    """The command's options that choose the model. None stands for an option that was left out."""

    name: str | None
    weights: Path | None
    class_names: list[str] | None
    size: int | None


class DetectionOptions(NamedTuple):
    """The command's options that are passed on to ``Pipeline``."""

    confidence: float
    nms: float
    class_agnostic: bool
    batch_size: int


class _Input(NamedTuple):
    """A file's name in the results, its path, and the name of its drawing without the extension."""

    name: Path
    path: Path
    drawing: str


def _share(result: Detections | Fault) -> float:
    """Return the part of the budget for drawing that a result takes."""
    height, width = getattr(result, "image_size", (0, 0))
    return height * width / _MAX_PIXELS_DRAWN


def _drawn(
    pipeline: Pipeline, frames: Iterable[Frame], draw: Callable[[Detections, np.ndarray], np.ndarray | None]
) -> Generator[_Drawn, None, None]:
    """Detect objects, and call ``draw`` in threads with each result and its pixels. The results come in order."""

    def work(result: Detections | Fault) -> _Drawn:
        if isinstance(result, Fault):
            return result, None
        return dataclasses.replace(result, image=None), draw(result, np.asarray(result.image))

    # Unlike a loop's variable, map lets go of a frame before it asks for the next.
    with contextlib.closing(pipeline(map(lambda frame: frame._replace(keeps_pixels=True), frames))) as results:  # noqa: C417
        yield from map_ahead(work, results, pipeline.batch_size, share=_share)


class _Records:
    """Writes the list in ``detections.json`` as it grows, so that a long video needs no more memory than a short one.

    Attributes:
        images: The number of images, pages and frames that are done.
        skipped: The files that could not be read, or not to their end.
        objects: How many objects of each class were found, summed over all images and frames.
        most_at_once: The highest number of each class in one image or frame.
    """

    def __init__(self, file: TextIO) -> None:
        self._file, self._separator = file, "["
        self.images = 0
        self.skipped: list[str] = []
        self.objects: collections.Counter[str] = collections.Counter()
        self.most_at_once: collections.Counter[str] = collections.Counter()

    def _write(self, record: Record) -> None:
        self._file.write(f"{self._separator}\n{json.dumps(record)}")
        self._separator = ","

    def add(self, name: Path, found: Detections | Fault, unit: str) -> None:
        """Record an image's objects or its fault. ``unit`` is ``"page"`` or ``"frame"``, for a file with several."""
        if isinstance(found, Fault):
            if not found.may_skip:
                raise found.error
            self.add_fault(name, found.error)
            return
        position = {} if found.frame is None else {unit: found.frame}
        objects = [
            {"name": class_name, "label": label, "score": round(score, 4), "box": [round(value, 2) for value in box]}
            for box, score, label, class_name in found
        ]
        height, width = found.image_size or (0, 0)
        self._write({"file": name.as_posix(), **position, "width": width, "height": height, "objects": objects})
        self.images += 1
        self.objects.update(found.names)
        self.most_at_once |= collections.Counter(found.names)

    def add_fault(self, name: Path, error: Exception) -> None:
        """Record and say that a file cannot be read."""
        tqdm.write(f"Skipped: {error}", sys.stderr)
        self._write({"file": name.as_posix(), "error": str(error)})
        self.skipped.append(name.as_posix())

    def close(self) -> None:
        """End the list."""
        self._file.write("\n]\n")


def _drawing_suffix(name: Path) -> str:
    return ".jpg" if name.suffix.lower() in _PHOTO_SUFFIXES else ".mp4" if is_named_like_video(name) else ".png"


def _drawing_names(names: list[Path]) -> dict[Path, str]:
    """Return the path of each input's drawing, to which an extension is added. No two are the same file."""

    def stem(name: Path) -> str:
        # A new extension follows the old one, so that the drawings of a.png and a.tif do not collide.
        kept = name.stem if name.suffix.lower() in _DRAWING_SUFFIXES else name.name
        return (name.parent / os.fsencode(kept)[:_MAX_NAME_BYTES].decode(errors="ignore")).as_posix()

    # Only drawings of one format can collide.
    by_format = collections.defaultdict(list)
    for name in names:
        by_format[_drawing_suffix(name)].append(name)
    return {
        name: f"annotated/{unique}"
        for alike in by_format.values()
        for name, unique in zip(alike, distinct(map(stem, alike)), strict=True)
    }


def _detect_in_images(run: Run, pipeline: Pipeline, inputs: list[_Input], records: _Records) -> None:
    """Save a drawing of each image and page, and record its objects."""
    by_path: dict[Path | None, _Input] = {source.path: source for source in inputs}

    def save(found: Detections, image: np.ndarray) -> None:
        name, _, drawing = by_path[found.path]
        suffix = ".jpg" if _drawing_suffix(name) == ".jpg" else ".png"
        if suffix == ".jpg" and max(image.shape) > _MAX_JPEG_SIDE:
            suffix = ".jpg.png"
        if found.frame is not None:
            # A file's pages get a folder with its whole name.
            drawing += f"{name.suffix if name.suffix.lower() in _DRAWING_SUFFIXES else ''}/{found.frame:04}"
        with run.file(drawing + suffix) as path:
            annotated(image, list(found), _ENLARGED_SIDE, _font).save(path, quality=90)

    frames = file_frames(run.progress([source.path for source in inputs], unit="image"), may_skip=True)
    with contextlib.closing(_drawn(pipeline, frames, save)) as results:
        for found, _ in results:
            records.add(by_path[found.path].name, found, "page")


def _detect_in_video(run: Run, pipeline: Pipeline, source: _Input, records: _Records) -> None:
    """Save a copy of a video with the detections drawn in, and record each frame's objects."""
    try:
        video = Video(source.path)
    except ValueError as error:
        records.add_fault(source.name, error)
        return

    def draw(found: Detections, frame: np.ndarray) -> np.ndarray:
        return np.asarray(annotated(frame, list(found), font_for=_font))

    def append(drawn: _Drawn) -> Detections | Fault:
        found, drawing = drawn
        if drawing is not None:
            write(drawing)
        return found

    frames = run.progress(file_frames([source.path], may_skip=True), total=video.length or None, unit="frame")
    with (
        run.file(f"{source.drawing}.mp4") as path,
        video.writer(path) as write,
        contextlib.closing(_drawn(pipeline, frames, draw)) as drawings,
        # One thread encodes the frames, in order.
        contextlib.closing(
            map_ahead(append, drawings, pipeline.batch_size, share=lambda drawn: _share(drawn[0]), threads=1)
        ) as results,
    ):
        for found in results:
            records.add(source.name, found, "frame")


def _find_inputs(run: Run, path: Path) -> tuple[list[_Input], list[_Input]]:
    """Return the image files and the videos at ``path``. A single file that is neither is refused."""
    if path.is_dir():
        found = run.files_in(path, lambda file: is_named_like_image(file) or is_named_like_video(file), "an image")
        if not found:
            raise ValueError(f"There are no images in {path}.")
        files = {file.relative_to(path): file for file in found}
    else:
        # Opening the file raises an error if it cannot be read.
        with contextlib.nullcontext(Video(path)) if is_video(path) else open_pages(path):
            files = {Path(path.name): path}
    videos = set(filter(is_video, files.values()))
    drawings = _drawing_names(list(files))
    inputs = [_Input(name, file, drawings[name]) for name, file in files.items()]
    return [each for each in inputs if each.path not in videos], [each for each in inputs if each.path in videos]


def main(run: Run, path: Path | None, model: ModelOptions, options: DetectionOptions) -> None:
    """Detect objects, and write the drawings, ``detections.json`` and ``metrics.json``.

    Args:
        run: The run. A quick one that is given no weights first trains a small model on generated shapes.
        path: An image, a folder or a video. None means upstream's dog.jpg, or generated shapes in a quick run.
        model: Which model to use.
        options: The thresholds and the batch size.

    Raises:
        OSError: If a download fails, or a result cannot be written.
        ValueError: If the weights do not fit the options, or a file cannot be read. The results of the other files
            are written first.
    """
    if path is None and run.quick:
        path = shapes.write(run.out / "shapes", "demo", _QUICK_IMAGES, run.seed).image_folder
    path = path or download(DOG_URL, "--path", sha256=DOG_SHA256)
    images, videos = _find_inputs(run, path)
    require_names(model.class_names or [], "--class-name")
    if run.quick and model.weights is None:
        training.main(run, None, training.Options(model=model.name, size=model.size))
        model = model._replace(weights=run.out / training.BEST)

    with run.step("Detect"):
        name, weights = training.model_and_weights(model.name, model.weights)
        detector = Detector(name, weights=weights, class_names=model.class_names, size=model.size, device=run.device)
        # The stem of a model of width 1 has 64 filters.
        width = len(next(detector.model.parameters())) / 64
        batch = options.batch_size if videos else min(options.batch_size, len(images))
        require_room(batch, detector.size, width, run.device, training=False)
        pipeline = Pipeline(detector.model, detector.size, detector.class_names, **options._asdict())
        run.folder.set_aside_results(OUTPUTS)
        with run.file("detections.json") as json_path, json_path.open("w") as file:
            records = _Records(file)
            if images:
                _detect_in_images(run, pipeline, images, records)
            for video in videos:
                _detect_in_video(run, pipeline, video, records)
            if not records.images:
                raise ValueError(
                    f"None of the images in {path} could be read." if path.is_dir() else f"{path} is damaged."
                )
            records.close()
    # One object is in many frames of a video, so a sum would say little.
    heading, found = ("Most in one frame", records.most_at_once) if videos else ("Found", records.objects)
    summary = ", ".join(f"{count} {class_name}" for class_name, count in found.most_common())
    print(f"{heading}: {summary or 'nothing'}")
    counts = {"images": records.images, "skipped": records.skipped}
    counts |= {"objects": dict(records.objects), "most_at_once": dict(records.most_at_once)}
    failure = f"These files could not be read, or not to their end: {first_few(records.skipped)}."
    run.finish(["pixeltable-yolox"], failure if records.skipped else None, **counts, **options._asdict())
