"""Check a folder in COCO's format, and feed it to upstream's augmentation."""

import contextlib
import io
import json
import math
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm
from yolox.config import YoloxConfig
from yolox.data import CocoDataset

from mps_ports.yolox._images import read_rgb

_FIELDS = {
    "images": ("id", "file_name", "width", "height"),
    "annotations": ("id", "image_id", "category_id", "bbox", "area", "iscrowd"),
    "categories": ("id", "name"),
}


class Split(NamedTuple):
    folder: Path
    images: str
    annotations: str

    @property
    def image_folder(self) -> Path:
        return self.folder / self.images

    @property
    def annotation_file(self) -> Path:
        return self.folder / "annotations" / self.annotations


def _check_annotations(content: Any) -> None:
    ids = {}
    for table, fields in _FIELDS.items():
        rows = content.get(table) if isinstance(content, dict) else None
        if not (isinstance(rows, list) and rows):
            raise ValueError(f"it lists no {table}")
        for position, row in enumerate(rows):
            if missing := [field for field in fields if not isinstance(row, dict) or field not in row]:
                raise ValueError(f"entry {position} of its {table} lacks {', '.join(missing)}")
        ids[table] = {row["id"] for row in rows if isinstance(row["id"], int)}
        if len(ids[table]) < len(rows):
            raise ValueError(f"the ids of its {table} are not distinct whole numbers")
    for row in content["annotations"]:
        numbers = [*row["bbox"], row["area"]] if isinstance(row["bbox"], list) else []
        if len(numbers) != 5 or not all(isinstance(value, int | float) and math.isfinite(value) for value in numbers):
            raise ValueError(f"annotation {row['id']} needs four finite numbers as its bbox, and one as its area")
        for field, table in (("image_id", "images"), ("category_id", "categories")):
            if row[field] not in ids[table]:
                raise ValueError(f"annotation {row['id']} has {field} {row[field]!r}, which its {table} lack")


def _image_fault(path: Path, entry: dict[str, Any], size: tuple[int, int]) -> str | None:
    try:
        height, width = read_rgb(path).shape[:2]
    except (OSError, ValueError) as error:
        return str(error)
    if (width, height) != (entry["width"], entry["height"]):
        return f"{path} is {width} × {height} when upright, but annotated as {entry['width']} × {entry['height']}."
    # Mixup can halve an image, and OpenCV refuses a side of no pixels.
    if min(width, height) * min(size[0] / height, size[1] / width) < 2:
        return f"{path} is too thin for an input of {size[1]} × {size[0]}."
    return None


class Images(CocoDataset):
    """Upstream's dataset. Every file is checked first, and read as ``Detector`` reads it."""

    def __init__(self, split: Split, size: tuple[int, int], role: str) -> None:
        for path, option in ((split.annotation_file, "annotations"), (split.image_folder, "images")):
            if not path.exists():
                raise FileNotFoundError(f"There is no {path}. If it has another name, give --{role}-{option}.")
        try:
            content = json.loads(split.annotation_file.read_bytes())
            _check_annotations(content)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{split.annotation_file} is not in COCO's format: {error}.") from error
        entries = content["images"]
        with ThreadPoolExecutor() as pool:
            checks = pool.map(lambda row: _image_fault(split.image_folder / str(row["file_name"]), row, size), entries)
            faults = list(filter(None, tqdm(checks, f"Checking {split.images}", len(entries), disable=None)))
        if faults:
            raise ValueError("\n".join([f"{len(faults)} of {len(entries)} images cannot be used:", *faults[:10]]))
        with contextlib.redirect_stdout(io.StringIO()):
            super().__init__(str(split.folder), split.annotations, split.images, size)
        if not any(len(boxes) for boxes, *_ in self.annotations):
            raise ValueError(f"{split.annotation_file} has no usable box: all are crowds, empty or outside the image.")
        self.paths = [split.image_folder / name for *_, name in self.annotations]
        # Upstream numbers the classes by sorted id, whatever their order in the file.
        self.class_names = [str(self.coco.cats[category]["name"]) for category in self.class_ids]

    def load_image(self, index: int) -> np.ndarray:
        return np.ascontiguousarray(read_rgb(self.paths[index])[..., ::-1])


class _Augmented(Dataset):
    """Upstream's mosaic, mixup, colour and flips. Each sample has a seed, so a resumed run sees the same ones."""

    def __init__(self, images: Images, config: YoloxConfig) -> None:
        config.dataset, config.data_num_workers = images, 0
        self._samples = config.get_data_loader(batch_size=1, is_distributed=False).dataset

    def __getitem__(self, key: tuple[bool, int, int]) -> tuple[np.ndarray, np.ndarray]:
        mosaic, index, seed = key
        random.seed(seed)
        np.random.seed(seed)
        image, labels, *_ = self._samples[mosaic, index]
        return image.astype(np.uint8), labels

    def __len__(self) -> int:
        return len(self._samples)


class Batches:
    """Full batches, so that shapes stay steady: an epoch's last one starts on the images again."""

    def __init__(self, images: Images, config: YoloxConfig, batch_size: int, workers: int = 0) -> None:
        self.steps, self._batch_size = math.ceil(len(images) / batch_size), batch_size
        self._samples = _Augmented(images, config)
        self._keys: list[tuple[bool, int, int]] = []
        # The workers stay, because on macOS each new one has to import torch.
        self._loader = DataLoader(
            self._samples, batch_size, sampler=self._keys, num_workers=workers, persistent_workers=workers > 0
        )

    def epoch(self, seed: tuple[int, int], mosaic: bool) -> DataLoader:
        generator = np.random.default_rng(seed)
        order = np.resize(generator.permutation(len(self._samples)), self.steps * self._batch_size).tolist()
        seeds = generator.integers(2**32, size=len(order)).tolist()
        self._keys[:] = [(mosaic, *pair) for pair in zip(order, seeds, strict=True)]
        return self._loader
