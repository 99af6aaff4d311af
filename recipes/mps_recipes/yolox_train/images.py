"""Check labelled images, and offer them as upstream's augmentation expects."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np
from yolox.data.datasets import Dataset

from mps_ops.runtime import map_ahead
from mps_ports.support import is_named_like_image, open_pages
from mps_ports.yolox import Frame, file_frames, read_rgb, scaled_to_fit

from .._shared.folders import report_skipped
from .._shared.limits import MAX_CLASSES, MAX_FILES, require_at_most
from .._shared.run import Run
from .._shared.text import require_names
from .cache import PixelCache
from .labels import LabelledImage, Labels, Split, YoloSplit

MAX_BOXES_IN_AN_IMAGE = 5000
_MAX_FAULTS_SHOWN = 10
# A box may reach this share of a side past the image's edge without a remark.
_OVERHANG = 0.05
_CORNER_AND_SIDES, _CENTRE_AND_SIDES = "left, top, width and height", "centre x, centre y, width and height"
# An image that is not trained on is read again only once or twice. It is kept if it shrinks by this factor in area.
_SHRINKAGE_WORTH_KEEPING = 4
# An image's height and width, and its pixels at the network's size.
_Scaled = tuple[tuple[int, int], np.ndarray]


def _opened(image: LabelledImage) -> tuple[LabelledImage, Frame | str]:
    """Return an image with its frame, or with why it cannot be used."""
    try:
        with open_pages(image.path) as pages:
            if len(pages) > 1:
                raise ValueError(
                    f"it has {len(pages)} pages, and its labels do not say which is meant. Save that alone"
                )
    except (OSError, ValueError) as error:
        return image, str(error)
    (frame,) = file_frames([image.path], only_one=True)
    return image, frame


def _share(opened: tuple[LabelledImage, Frame | str]) -> float:
    return opened[1].share() if isinstance(opened[1], Frame) else 0


def _scaled_or_fault(opened: tuple[LabelledImage, Frame | str], size: tuple[int, int]) -> _Scaled | str:
    """Decode and scale an image, or return why it cannot be used with its labels."""
    image, frame = opened
    if isinstance(frame, str):
        return frame
    try:
        rgb = frame.read()
    except (OSError, ValueError) as error:
        return str(error)
    path, (height, width) = image.path, rgb.shape[:2]
    if image.size and image.size != (width, height):
        return f"{path} is {width} × {height} when upright, but annotated as {image.size[0]:g} × {image.size[1]:g}."
    # Mixup can halve an image, and OpenCV refuses a side of no pixels.
    if min(width, height) * min(size[0] / height, size[1] / width) < 2:
        return f"{path} is too thin for an input of {size[1]} × {size[0]}."
    return (height, width), scaled_to_fit(rgb, size)


def _check_labels(labels: Labels) -> None:
    """Refuse labels that are past a limit or on the wrong scale, before any image is read."""
    require_at_most(f"The number of classes in {labels.source}", len(labels.class_names), MAX_CLASSES)
    require_at_most(f"The number of images in {labels.source}", len(labels.images), MAX_FILES)
    require_names(labels.class_names, f"class in {labels.source}")
    fullest = max(labels.images, key=lambda image: len(image.rows))
    require_at_most(f"The number of boxes in {fullest.path}", len(fullest.rows), MAX_BOXES_IN_AN_IMAGE)
    if not labels.in_fractions and all(max(row[:4]) < 1.5 for image in labels.images for row in image.rows):
        raise ValueError(
            f"The boxes in {labels.source} seem to be scaled from 0 to 1. "
            "COCO's format needs left, top, width and height in pixels."
        )


def _refuse_other_form(labels: Labels, shapes: list[tuple[int, int]]) -> None:
    """Refuse boxes that reach past their images, if all would fit with their four numbers read in another way."""
    numbers = np.array([row[:4] for image in labels.images for row in image.rows])
    sides = np.repeat(shapes, [len(image.rows) for image in labels.images], axis=0)[:, ::-1]
    first, last = numbers[:, :2], numbers[:, 2:]
    name, own_form = "COCO", _CORNER_AND_SIDES
    if labels.in_fractions:
        # This gives back the centres that the files hold.
        first, last, name, own_form = (first + last / 2) * sides, last * sides, "YOLO", _CENTRE_AND_SIDES
    corners_by_form = {
        "left, top, right and bottom": (first, last),
        _CORNER_AND_SIDES: (first, first + last),
        _CENTRE_AND_SIDES: (first - last / 2, first + last / 2),
    }
    for form, (start, end) in corners_by_form.items():
        # Rounding may take a box one pixel past the edge.
        if form != own_form and ((start >= -1) & (start < end) & (end <= sides + 1)).all():
            raise ValueError(
                f"The boxes in {labels.source} seem to be {form}. {name}'s format needs {own_form}. "
                "If they are that, clip those that reach past their image's edge."
            )


def _corners(rows: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the left, top, right and bottom of boxes that are given by a corner and sides, clipped to the image."""
    height, width = shape
    return np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]]).clip(0, [width, height, width, height])


class Images(Dataset):
    """Labelled images, each checked at the start and read as ``Detector`` reads it.

    Args:
        split: Where the images and labels are.
        size: The height and width of the network's input.
        role: ``"train"``, ``"val"`` or ``"test"``.
        run: The run, to show progress and to say what is left out.

    Attributes:
        paths: The file of each image.
        shapes: The height and width of each image.
        rows: For each image, shape ``(boxes, 6)``: left, top, width and height in pixels, class, and 1 for a crowd.
        class_names: The name of each class, in the order of the model's outputs. Categories of one name are one class.
        source: The file that describes the dataset.
        label_files: Every label file that was read.
        folders: The folders in which each image is expected to be listed.

    Raises:
        FileNotFoundError: If a label file or an image folder does not exist.
        ValueError: If the labels are not valid, hold no usable box, or do not fit the images.
    """

    def __init__(self, split: Split | YoloSplit, size: tuple[int, int], role: str, run: Run | None = None) -> None:
        super().__init__(size)
        labels = split.read(role)
        _check_labels(labels)
        self.size, self.class_names, self.source = size, labels.class_names, labels.source
        self.label_files, self.folders = labels.files, labels.folders
        self.paths = [image.path for image in labels.images]
        self._cache = PixelCache()
        self.shapes = self._read_shapes(labels, run, keep_all=role == "train")
        self.rows: list[np.ndarray] = []
        unusable, overhanging = [], []
        for image, (height, width) in zip(labels.images, self.shapes, strict=True):
            rows = np.array(image.rows, float).reshape(-1, 6)
            if labels.in_fractions:
                rows[:, :4] *= [width, height, width, height]
            corners = _corners(rows, (height, width))
            is_usable = (corners[:, 2:] > corners[:, :2]).all(axis=1)
            unusable += [image.path] * int((~is_usable).sum())
            cut = abs(np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]]) - corners) / [width, height, width, height]
            overhanging += [image.path] * int((cut[is_usable] > _OVERHANG).any(axis=1).sum())
            self.rows.append(rows[is_usable])
        if overhanging:
            _refuse_other_form(labels, self.shapes)
        # Roboflow, for one, adds a parent category without boxes under the name of a class.
        self.renumber(list(dict.fromkeys(self.class_names)))
        if not any((rows[:, 5] == 0).any() for rows in self.rows):
            raise ValueError(f"{labels.source} has no usable box: all are crowds, empty or outside the image.")
        if run and unusable:
            run.say(
                f"Boxes that are empty or outside their image are left out: {len(unusable):,}, as in {unusable[0]}."
            )
        if run and overhanging:
            run.say(f"Boxes that reach well past their image's edge: {len(overhanging):,}, as in {overhanging[0]}.")

    def _read_shapes(self, labels: Labels, run: Run | None, keep_all: bool) -> list[tuple[int, int]]:
        """Decode every image, and return their heights and widths, or raise an error that lists the faults."""
        check = functools.partial(_scaled_or_fault, size=self.size)
        results: Iterable[_Scaled | str] = map_ahead(check, map(_opened, labels.images), 8, share=_share)
        if run is not None:
            results = run.progress(results, "Checking images", total=len(self), unit="image", leave=False)
        shapes, faults = [], []
        for index, result in enumerate(results):
            if isinstance(result, str):
                faults.append(result)
                continue
            (height, width), scaled = result
            shapes.append((height, width))
            if keep_all or 3 * height * width >= _SHRINKAGE_WORTH_KEEPING * scaled.size:
                self._cache.offer(index, scaled)
        if faults:
            heading = f"{len(faults)} of {len(self)} images cannot be used:"
            raise ValueError("\n".join([heading, *faults[:_MAX_FAULTS_SHOWN]]))
        return shapes

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def most_boxes(self) -> int:
        """The largest number of boxes in one image."""
        return max(map(len, self.rows))

    def renumber(self, class_names: list[str]) -> None:
        """Number the classes by their place in ``class_names``, which must have each of them."""
        if class_names != self.class_names:
            positions = {name: label for label, name in enumerate(class_names)}
            new_labels = np.array([positions[name] for name in self.class_names])
            for rows in self.rows:
                rows[:, 4] = new_labels[rows[:, 4].astype(int)]
            self.class_names = class_names

    def frames(self, indices: Iterable[int] | None = None) -> Iterator[Frame]:
        """Yield some of the images, or else all, for a network whose input has the dataset's ``size``."""
        for index in range(len(self)) if indices is None else indices:
            if index in self._cache:
                read = functools.partial(self._cache.__getitem__, index)
                yield Frame(read, self.size[0] * self.size[1], self.paths[index], full_size=self.shapes[index])
            else:
                yield from file_frames([self.paths[index]], only_one=True)

    def _ratio(self, index: int) -> float:
        height, width = self.shapes[index]
        return min(self.size[0] / height, self.size[1] / width)

    def load_anno(self, index: int) -> np.ndarray:
        """Return shape ``(boxes, 5)``: the corners at the network's scale, and the class. Crowds are left out."""
        rows = self.rows[index][self.rows[index][:, 5] == 0]
        return np.hstack([self._ratio(index) * _corners(rows, self.shapes[index]), rows[:, 4:5]])

    def pull_item(self, index: int) -> tuple[np.ndarray, np.ndarray, tuple[int, int], np.ndarray]:
        """Return what upstream's datasets do: a BGR image scaled to fit the input, its boxes, its size and an id."""
        rgb = self._cache[index] if index in self._cache else scaled_to_fit(read_rgb(self.paths[index]), self.size)
        return cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), self.load_anno(index), self.shapes[index], np.array([index])


def account_for_files(run: Run, *datasets: Images) -> None:
    """Protect a user's images and labels from the run's results, and name the images that no label file lists."""
    listed: set[Path] = {path for images in datasets for path in images.paths}
    run.protect(*listed, *(file for images in datasets for file in images.label_files))
    label_files = {file for images in datasets for file in images.label_files}
    for folder in dict.fromkeys(folder for images in datasets for folder in images.folders):
        files = run.files_in(folder, lambda file: is_named_like_image(file) or file in label_files, "an image")
        report_skipped([file for file in files if file not in listed and file not in label_files], "not in the labels")
