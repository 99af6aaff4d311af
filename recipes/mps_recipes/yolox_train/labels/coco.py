"""Read COCO's format: one JSON file that lists the images, the classes and the boxes."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from ..._shared.limits import require_memory
from .table import LabelledImage, Labels, finite_numbers

# Labelling tools fill in the other fields carelessly or not at all, and all of them follow from these.
_REQUIRED_FIELDS = {
    "images": ("id", "file_name"),
    "annotations": ("image_id", "category_id", "bbox"),
    "categories": ("id", "name"),
}
# Parsed JSON takes at least this many times the file's size.
_PARSED_BYTES_PER_BYTE = 4


def _key(identifier: object) -> str:
    """Return the same text for the ids ``7``, ``7.0`` and ``"7"``."""
    return str(int(identifier) if isinstance(identifier, float) and identifier.is_integer() else identifier)


def _rows(content: object, table: str) -> list[dict[str, Any]]:
    """Return one of the file's three lists, after checking that each entry has the required fields."""
    rows = content.get(table) if isinstance(content, dict) else None
    if not (isinstance(rows, list) and rows):
        raise ValueError(f"it lists no {table}")
    for position, row in enumerate(rows):
        fields = _REQUIRED_FIELDS[table]
        if missing := [field for field in fields if not isinstance(row, dict) or row.get(field) is None]:
            raise ValueError(f"entry {position} of its {table} lacks {', '.join(missing)}")
    if table != "annotations" and len({_key(row["id"]) for row in rows}) < len(rows):
        raise ValueError(f"the ids of its {table} are not distinct")
    return rows


def _parse(content: object, image_folder: Path) -> tuple[list[str], list[LabelledImage]]:
    """Return the class names and the images of a parsed file, or raise a ValueError that names its first fault."""
    images = {}
    for row in _rows(content, "images"):
        sides = finite_numbers([row.get("width"), row.get("height")])
        path = image_folder / str(row["file_name"]).replace("\\", "/")
        images[_key(row["id"])] = LabelledImage(path, [], (sides[0], sides[1]) if sides and all(sides) else None)
    categories = _rows(content, "categories")
    # Upstream numbers the classes by sorted id, whatever their order in the file.
    is_numbered = finite_numbers([row["id"] for row in categories])
    categories.sort(key=lambda row: float(row["id"]) if is_numbered else _key(row["id"]))
    labels = {_key(row["id"]): label for label, row in enumerate(categories)}
    for position, row in enumerate(_rows(content, "annotations")):
        name = f"annotation {row.get('id', position)}"
        if len(box := finite_numbers(row["bbox"])) != 4:
            raise ValueError(f"{name} needs four finite numbers as its bbox, and has {row['bbox']!r}")
        for field, table, known in (("image_id", "images", images), ("category_id", "categories", labels)):
            if _key(row[field]) not in known:
                raise ValueError(f"{name} has {field} {row[field]!r}, which its {table} lack")
        is_crowd = _key(row.get("iscrowd")).lower() in ("1", "true")
        images[_key(row["image_id"])].rows.append([*box, labels[_key(row["category_id"])], is_crowd])
    return [str(row["name"]) for row in categories], list(images.values())


class Split(NamedTuple):
    """The training or validation part of a dataset in COCO's format.

    Attributes:
        folder: The dataset's folder.
        images: The name of the subfolder with this part's images.
        annotations: The path of its JSON file, from the subfolder ``annotations`` or else from ``folder``.
    """

    folder: Path
    images: str
    annotations: str

    @property
    def image_folder(self) -> Path:
        return self.folder / self.images

    @property
    def annotation_file(self) -> Path:
        usual, beside = self.folder / "annotations" / self.annotations, self.folder / self.annotations
        return beside if beside.is_file() and not usual.exists() else usual

    def read(self, role: str) -> Labels:
        """Read the labels. ``role`` is ``"train"`` or ``"val"``, so that an error can name the right option.

        Raises:
            FileNotFoundError: If the annotation file or the image folder does not exist.
            ValueError: If the file is not in COCO's format.
        """
        file = self.annotation_file
        for path, option in ((file, "annotations"), (self.image_folder, "images")):
            if not path.exists():
                raise FileNotFoundError(f"There is no {path}. If it has another name, give --{role}-{option}.")
        require_memory(f"Reading {file}", _PARSED_BYTES_PER_BYTE * file.stat().st_size, "Use a part of the data.")
        try:
            class_names, images = _parse(json.loads(file.read_bytes()), self.image_folder)
        except UnicodeError as error:
            raise ValueError(f"{file} is not text in UTF-8. Save it again in that encoding.") from error
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file} is not in COCO's format: {error}.") from error
        return Labels(file, class_names, images, in_fractions=False, files=[file], folders=[self.image_folder])
