"""Read YOLO's format: a ``data.yaml`` that names the classes and the images, and a text file for each image."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml

from mps_ports.support import is_named_like_image

from ..._shared.folders import report_skipped, walk
from ..._shared.run import Run
from .table import LabelledImage, Labels, finite_numbers

# Labelling tools round, and let a box reach a little past the edge. A value beyond this is in pixels.
_LARGEST_FRACTION = 1.5


def _lines(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except UnicodeError as error:
        raise ValueError(f"{path} is not text in UTF-8. Save it again in that encoding.") from error


def _label_path(image: Path) -> Path:
    """Return where an image's labels are: under ``labels`` in place of the last ``images``, or else beside it."""
    beside = image.with_suffix(".txt")
    for folder in image.parents:
        if folder.name == "images":
            apart = folder.with_name("labels") / beside.relative_to(folder)
            return beside if beside.exists() and not apart.exists() else apart
    return beside


def _row(line: str, n_classes: int, has_keypoints: bool) -> list[float]:
    """Turn a line with a box, or with an outline's corners, into a row of ``LabelledImage``."""
    numbers = finite_numbers(line.split()[: 5 if has_keypoints else None])
    if len(numbers) < 5 or len(numbers) % 2 == 0:
        raise ValueError("expected a class's number, then centre x, centre y, width and height, with spaces between")
    label, *values = numbers
    if not (label.is_integer() and 0 <= label < n_classes):
        raise ValueError(f"the class must be a whole number from 0 to {n_classes - 1}")
    if max(map(abs, values)) > _LARGEST_FRACTION:
        raise ValueError("the box must be in fractions of the image's width and height, from 0 to 1")
    if len(values) == 4:
        x, y, width, height = values
        return [x - width / 2, y - height / 2, width, height, label, 0]
    xs, ys = values[::2], values[1::2]
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys), label, 0]


def _rows(path: Path, n_classes: int, has_keypoints: bool) -> list[list[float]]:
    rows = []
    for number, line in enumerate(_lines(path), 1):
        try:
            if line and not line.startswith("#"):
                rows.append(_row(line, n_classes, has_keypoints))
        except ValueError as error:
            raise ValueError(f"Line {number} of {path} is {line[:80]!r}: {error}.") from error
    return rows


class YoloSplit(NamedTuple):
    """A dataset in YOLO's format.

    Attributes:
        file: Its ``data.yaml``.
        run: The run, which lists folders and says what it skips.
    """

    file: Path
    run: Run

    def _settings(self) -> dict[str, Any]:
        try:
            # This loader keeps every value as text, where others would turn the class "no" into False.
            settings = yaml.load(self.file.read_bytes(), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise ValueError(f"{self.file} is not valid YAML in UTF-8: {' '.join(str(error).split())}") from error
        return settings if isinstance(settings, dict) else {}

    def _class_names(self, settings: dict[str, Any]) -> list[str]:
        names = settings.get("names")
        if isinstance(names, dict):
            names = [names.get(str(label)) for label in range(len(names))]
        if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
            raise ValueError(f"{self.file} needs 'names': a list of the classes, or their names by number from 0.")
        if finite_numbers([settings.get("nc", len(names))]) != [len(names)]:
            raise ValueError(f"{self.file} has {len(names)} names, but its 'nc' is {settings['nc']}.")
        return names

    def _find(self, root: str, entry: str) -> Path:
        """Return the folder or list that an entry names. Its root is often a folder on the computer that wrote it."""
        here, entry = self.file.parent, entry.replace("\\", "/")
        # Roboflow writes "../train/images" for a folder beside the file.
        for path in (here / root / entry, here / entry.removeprefix("../")):
            if path.exists():
                return path
        raise FileNotFoundError(f"{self.file} names {entry}, but there is no {here / root / entry}.")

    def _images_in(self, path: Path) -> list[Path]:
        """Return the images under a folder, or those that a text file lists. Name the labels that have no image."""
        if path.is_file():
            listed = [Path(line.replace("\\", "/")) for line in _lines(path) if line]
            # Darknet's lists start from the current folder, and not from their own.
            return [
                image if image.exists() and not (path.parent / image).exists() else path.parent / image
                for image in listed
            ]
        files = self.run.files_in(path, lambda file: is_named_like_image(file) or file.suffix == ".txt", "an image")
        images = [file for file in files if file.suffix != ".txt"]
        texts = [file for file in files if file.suffix == ".txt"]
        if (label_folder := _label_path(path / "image").parent) != path and label_folder.is_dir():
            texts += [file for file, _ in walk(label_folder, lambda _: None)]
        used = set(map(_label_path, images))
        report_skipped([file for file in texts if file not in used], "not the labels of any image")
        return images

    def read(self, role: str) -> Labels:
        """Read the labels of the part ``role``, which is ``"train"``, ``"val"`` or ``"test"``.

        Raises:
            FileNotFoundError: If a folder or list that the file names does not exist.
            ValueError: If a file is not in YOLO's format, or no image has labels.
        """
        settings = self._settings()
        names = self._class_names(settings)
        entries = settings.get(role) or (settings.get("valid") or settings.get("validation") if role == "val" else "")
        if not entries:
            raise ValueError(f"{self.file} needs '{role}': the folder with those images.")
        root = str(settings.get("path", ""))
        places = [self._find(root, str(entry)) for entry in (entries if isinstance(entries, list) else [entries])]
        label_paths = {image: _label_path(image) for place in places for image in self._images_in(place)}
        if not label_paths:
            raise ValueError(f"There are no images in {places[0]}.")
        found = {image: path for image, path in label_paths.items() if path.is_file()}
        if unlabelled := [image for image in label_paths if image not in found]:
            example = f"{unlabelled[0]} would have {label_paths[unlabelled[0]]}"
            if not found:
                raise ValueError(f"No image in {places[0]} has a file of labels: {example}.")
            self.run.say(f"Images with no file of labels count as empty: {len(unlabelled):,}. For example, {example}.")
        images = [
            LabelledImage(image, _rows(found[image], len(names), "kpt_shape" in settings) if image in found else [])
            for image in label_paths
        ]
        files = [self.file, *filter(Path.is_file, places), *found.values()]
        return Labels(self.file, names, images, in_fractions=True, files=files, folders=[])
