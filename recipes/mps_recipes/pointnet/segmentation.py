"""The segmentation example."""

import json
from pathlib import Path

import numpy as np
import torch
import torch_geometric
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.datasets import ShapeNet
from torch_geometric.transforms import Compose, FixedPoints, RandomJitter, RandomRotate
from torchmetrics.functional.classification import multiclass_jaccard_index

from .._run import Run
from . import files, plots, shapes
from .networks import Segmenter
from .training import Settings, Split, fit, plot_history

SHAPENET_URL = ShapeNet.url
_MOST_POINTS = 2560
EXAMPLE = Settings(epochs=30, batch_size=12)
QUICK = Settings(epochs=10, batch_size=4, anneal=True)


def _read_shape(path: Path) -> Data:
    table = files.read_table(path)
    if table.shape[1] != 7 or not np.isfinite(table).all() or (table[:, 6] % 1).any():
        raise ValueError("each row must hold seven finite numbers: a position, a normal and a whole part number")
    normals, parts = torch.tensor(table[:, 3:6], dtype=torch.float32), torch.tensor(table[:, 6]).long()
    return Data(normals, pos=files.normalised(table[:, :3]), y=parts)


def _listed(root: Path, folder: str, *splits: str) -> list[Path]:
    names = []
    for split in splits:
        path = root / "train_test_split" / f"shuffled_{split}_file_list.json"
        if not path.is_file():
            raise ValueError(f"--data: {root} is not laid out like ShapeNet's part benchmark: there is no {path}.")
        names += [name.split("/") for name in json.loads(path.read_text())]
    return [root / folder / f"{name[-1]}.txt" for name in names if name[-2] == folder]


def read_folder(root: Path, category: str) -> Split:
    folder = ShapeNet.category_ids.get(category, category)
    training, held_out = _listed(root, folder, "train", "val"), _listed(root, folder, "test")
    if len(training) < 2 or not held_out:
        raise ValueError(
            f"--category: {root} lists {len(training)} training and {len(held_out)} test shapes of {category}."
        )
    every = files.read_all(training + held_out, _read_shape)
    parts = torch.cat([shape.y for shape in every]).unique()
    for shape in every:
        shape.y = torch.searchsorted(parts, shape.y)
    return [str(part) for part in parts.tolist()], every[: len(training)], every[len(training) :]


def generate() -> Split:
    rng = np.random.default_rng(0)
    planes = [shapes.generate("plane", 384, rng) for _ in range(28)]
    return shapes.PLANE_PARTS, planes[:24], planes[24:]


def main(run: Run, folder: Path | None, category: str, settings: Settings) -> None:
    torch_geometric.seed_everything(run.seed)
    with run.step("Read the shapes"):
        if folder is None and category not in ShapeNet.category_ids:
            raise ValueError(f"--category: ShapeNet has no {category}. It has: {', '.join(ShapeNet.category_ids)}.")
        if folder is None and run.quick:
            parts, training, held_out = generate()
        else:
            folder = folder or files.download_folder(SHAPENET_URL, Path(SHAPENET_URL).stem)
            parts, training, held_out = read_folder(folder, category)
    sizes = [shape.num_nodes for shape in held_out]

    def ious(predictions: Tensor) -> Tensor:
        """Each shape's mean over the parts. A part that is neither present nor predicted counts as 1."""
        pairs = zip(predictions.split(sizes), held_out, strict=True)
        scores = [
            multiclass_jaccard_index(found, s.y, max(len(parts), 2), "none", zero_division=1) for found, s in pairs
        ]
        return torch.stack(scores).mean(1)

    with run.step("Train"):
        # With one number of points in all shapes, mps compiles each layer once instead of for every batch.
        points = min(_MOST_POINTS, max(shape.num_nodes for shape in training))
        resample = FixedPoints(points, replace=False, allow_duplicates=True)
        augment = Compose([resample, RandomJitter(0.01), *(RandomRotate(15, axis) for axis in range(3))])
        model = Segmenter(len(parts))
        predictions, history = fit(
            run, model, training, augment, held_out, lambda p: ious(p).mean().item(), settings, parts
        )

    with run.figures("history"):
        plot_history(history, "IoU")
    shown = list(zip(held_out, predictions.split(sizes), ious(predictions), strict=True))[:4]
    true = [(shape.pos, [f"C{part}" for part in shape.y.tolist()], "True parts") for shape, _, _ in shown]
    found = [(shape.pos, [f"C{part}" for part in p.tolist()], f"Predicted, IoU {iou:.2f}") for shape, p, iou in shown]
    with run.figures("predictions"):
        plots.gallery(true + found, columns=len(shown))
    print(f"Held-out IoU: {history['held_out'][-1]:.3f}")
    run.finish(
        ["torch-geometric"], settings=settings._asdict(), parts=parts, iou=history["held_out"][-1], history=history
    )
