"""The steps of YOLOX's demo, with its settings."""

import collections
import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeVar

import numpy as np
from tqdm import tqdm

from mps_ports.support import first_few, is_named_like_image, open_pages
from mps_ports.yolox import (
    Detections,
    Detector,
    Video,
    annotated,
    detect,
    is_named_like_video,
    is_video,
    read_pages,
)

from .._shared.download import download
from .._shared.run import Run
from .._shared.text import distinct, drawing_font, require_names
from ..yolox_train import shapes
from ..yolox_train import tutorial as training
from ..yolox_train.memory import MANY_PIXELS, require_room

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

# One entry of detections.json, for an image or a frame.
Record = dict[str, Any]
Key = TypeVar("Key")


class ModelOptions(NamedTuple):
    """The command's options that choose the model. None stands for an option that was left out."""

    name: str | None
    weights: Path | None
    class_names: list[str] | None
    size: int | None


class DetectionOptions(NamedTuple):
    """The command's options that are passed on to ``detect``."""

    confidence: float
    nms: float
    class_agnostic: bool
    batch_size: int


class _Input(NamedTuple):
    """A file's name in the results, its path, and the name of its drawing without the extension."""

    name: Path
    path: Path
    drawing: str


def _for_each_result(
    detector: Detector,
    keyed_images: Iterable[tuple[Key, np.ndarray]],
    options: DetectionOptions,
    use: Callable[[Key, np.ndarray, Detections], None],
) -> None:
    """Call ``use`` with each key, image and its detections. A batch waits in memory, so large images end it early."""
    batch: list[tuple[Key, np.ndarray]] = []

    def finish_batch() -> None:
        images = (image for _, image in batch)
        results = list(detect(detector.model, images, detector.size, detector.class_names, **options._asdict()))
        for found in results:
            use(*batch.pop(0), found)

    for keyed_image in keyed_images:
        batch.append(keyed_image)
        del keyed_image
        if len(batch) == options.batch_size or sum(image.size // 3 for _, image in batch) > MANY_PIXELS:
            finish_batch()
    finish_batch()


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

    def add(self, name: Path, position: dict[str, int], image: np.ndarray, found: Detections) -> None:
        """Record an image's objects. ``position`` has its ``"page"`` or ``"frame"``, if its file has several."""
        objects = [
            {"name": class_name, "label": label, "score": round(score, 4), "box": [round(value, 2) for value in box]}
            for box, score, label, class_name in found
        ]
        height, width = image.shape[:2]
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


def _detect_in_images(
    run: Run, detector: Detector, inputs: list[_Input], options: DetectionOptions, records: _Records
) -> None:
    """Save a drawing of each image and page, and record its objects."""
    # The images are read a batch ahead of their results, so an error is queued here to keep the records in order.
    faults: collections.deque[tuple[int, Exception]] = collections.deque()

    def readable_pages() -> Iterator[tuple[tuple[int, int | None], np.ndarray]]:
        for number, source in enumerate(run.progress(inputs, unit="image")):
            try:
                for page, image in read_pages(source.path):
                    yield (number, page), image
                    del image
            except (OSError, ValueError) as error:
                faults.append((number, error))

    def save(key: tuple[int, int | None], image: np.ndarray, found: Detections) -> None:
        number, page = key
        while faults and faults[0][0] < number:
            faulty, error = faults.popleft()
            records.add_fault(inputs[faulty].name, error)
        name, _, drawing = inputs[number]
        suffix = ".jpg" if _drawing_suffix(name) == ".jpg" else ".png"
        if suffix == ".jpg" and max(image.shape) > _MAX_JPEG_SIDE:
            suffix = ".jpg.png"
        if page is not None:
            # A file's pages get a folder with its whole name.
            drawing += f"{name.suffix if name.suffix.lower() in _DRAWING_SUFFIXES else ''}/{page:04}"
        with run.file(drawing + suffix) as path:
            annotated(image, list(found), _ENLARGED_SIDE, drawing_font).save(path, quality=90)
        records.add(name, {} if page is None else {"page": page}, image, found)

    _for_each_result(detector, readable_pages(), options, save)
    for faulty, error in faults:
        records.add_fault(inputs[faulty].name, error)


def _detect_in_video(
    run: Run, detector: Detector, source: _Input, options: DetectionOptions, records: _Records
) -> None:
    """Save a copy of a video with the detections drawn in, and record each frame's objects."""
    try:
        video = Video(source.path)
    except ValueError as error:
        records.add_fault(source.name, error)
        return
    faults: list[ValueError] = []

    def readable_frames() -> Iterator[np.ndarray]:
        try:
            yield from run.progress(video.frames(), total=video.length or None, unit="frame")
        except ValueError as error:
            faults.append(error)

    with run.file(f"{source.drawing}.mp4") as path, video.writer(path) as write:

        def save(number: int, frame: np.ndarray, found: Detections) -> None:
            write(np.asarray(annotated(frame, list(found), font_for=drawing_font)))
            records.add(source.name, {"frame": number}, frame, found)

        _for_each_result(detector, enumerate(readable_frames()), options, save)
    for fault in faults:
        records.add_fault(source.name, fault)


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
        run.folder.set_aside_results(OUTPUTS)
        with run.file("detections.json") as json_path, json_path.open("w") as file:
            records = _Records(file)
            if images:
                _detect_in_images(run, detector, images, options, records)
            for video in videos:
                _detect_in_video(run, detector, video, options, records)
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
