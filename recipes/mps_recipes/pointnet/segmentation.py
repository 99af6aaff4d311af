"""PyG's ``pointnet2_segmentation.py``: learn to which part of its shape each point belongs."""

import functools
import json
from pathlib import Path

import numpy as np
import torch
import torch_geometric
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.datasets import ShapeNet
from torch_geometric.transforms import Compose, FixedPoints, RandomJitter, RandomRotate

from .._shared.digest import digest
from .._shared.folders import report_skipped
from .._shared.limits import MAX_CLASSES, MAX_POINTS, require_at_most, require_memory
from .._shared.run import Run
from . import files, plots, shapes, tables
from .networks import Segmenter
from .training import Settings, Split, checkpoints_of, fit

SHAPENET_URL = ShapeNet.url
EXAMPLE = Settings(epochs=30, batch_size=12)
QUICK = Settings(epochs=10, batch_size=4, anneal=True)
_MAX_TRAINING_POINTS = 2560
_SHAPES_SHOWN = 4
_COLUMNS = (*tables.POSITION, *tables.NORMAL, "part")
# A lower bound on the memory that a batch takes for each of its points.
_TRAINING_BYTES_PER_POINT, _TEST_BYTES_PER_POINT = 12_000, 3_000


def _read_shape(path: Path, columns: tuple[str, ...]) -> Data:
    """Read one of ShapeNet's tables, with the normals in ``x`` and the part numbers in ``y``."""
    table = tables.read_points(path, _COLUMNS, columns)
    if (table[:, 6] % 1).any():
        raise ValueError("each row must hold a position, a normal and a part number, which must be whole")
    normals, parts = torch.tensor(table[:, 3:6], dtype=torch.float32), torch.tensor(table[:, 6]).long()
    return Data(x=normals, pos=files.normalised(table[:, :3]), y=parts)


def _listed_files(root: Path, folder: str, split: str) -> list[Path]:
    """Return the files in ``folder`` that are listed for ``split``, as "FOLDER/NAME". The default suffix is .txt."""
    listing = root / "train_test_split" / f"shuffled_{split}_file_list.json"
    if not listing.is_file():
        raise ValueError(f"--data: {root} is not laid out like ShapeNet's part benchmark: there is no {listing}.")
    try:
        entries = [Path(entry.replace("\\", "/")) for entry in json.loads(listing.read_bytes())]
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"--data: {listing} must be a JSON list of names ({error}).") from error
    names = [entry.name if entry.suffix.lower() in files.TABLES else f"{entry.name}.txt" for entry in entries]
    return [root / folder / name for name, entry in zip(names, entries, strict=True) if entry.parent.name == folder]


def read_folder(root: Path, category: str, run: Run, columns: tuple[str, ...] = ()) -> Split:
    """Read one category of ShapeNet's part benchmark. As in the example, its validation shapes are trained on.

    Args:
        root: The benchmark's folder, or one laid out like it.
        category: The name of a category, such as "Airplane", or of a folder in ``root``.
        run: The run that shows the progress.
        columns: What ``--columns`` lists.

    Returns:
        The part numbers in the files, and the shapes, whose ``y`` numbers those parts from 0.

    Raises:
        ValueError: If the layout is wrong, the category has too few shapes, or a file cannot be used.
    """
    folder = ShapeNet.category_ids.get(category, category)
    training = _listed_files(root, folder, "train") + _listed_files(root, folder, "val")
    held_out = _listed_files(root, folder, "test")
    if len(training) < 2 or not held_out:
        raise ValueError(
            f"--category: {root} lists {len(training)} training and {len(held_out)} test shapes of {category}."
        )
    listed = {*training, *held_out}
    present = run.files_in(root / folder, lambda path: True, "a file") if (root / folder).is_dir() else []
    report_skipped([path for path in present if path not in listed], "not listed in train_test_split")
    all_shapes = files.read_all(training + held_out, functools.partial(_read_shape, columns=columns), run)
    for path, shape in zip(held_out, all_shapes[len(training) :], strict=True):
        require_at_most(f"The number of points in the test shape {path}", shape.num_nodes, MAX_POINTS)
    parts = torch.cat([shape.y.unique() for shape in all_shapes]).unique()
    require_at_most(f"The number of parts of {category}", len(parts), MAX_CLASSES)
    for shape in all_shapes:
        shape.y = torch.searchsorted(parts, shape.y)
    names = [str(part) for part in parts.tolist()]
    return Split(names, all_shapes[: len(training)], all_shapes[len(training) :], digest(training + held_out))


def generate() -> Split:
    """Return the quick run's data: 24 generated planes to train on, and 4 to test on."""
    rng = np.random.default_rng(0)
    planes = [shapes.generate("plane", 384, rng) for _ in range(28)]
    return Split(shapes.PLANE_PARTS, planes[:24], planes[24:])


def _require_memory(run: Run, split: Split, points: int, batch_size: int) -> None:
    """Refuse batches that cannot fit. Training shapes are resampled to ``points``, and test shapes are whole."""
    training_bytes = min(batch_size, len(split.training)) * points * _TRAINING_BYTES_PER_POINT
    sizes = [shape.num_nodes for shape in split.held_out]
    test_points = max(sum(sizes[start : start + batch_size]) for start in range(0, len(sizes), batch_size))
    needed = max(training_bytes, test_points * _TEST_BYTES_PER_POINT)
    require_memory(f"A batch of {batch_size:,} shapes", needed, "Lower --batch-size, or thin the shapes.", run.device)


def _augmentation(points: int) -> Compose:
    """Return the example's jitter and rotations, after a resampling to one number of points.

    With the same number in every batch, ``mps`` compiles each layer once instead of at every step.
    """
    rotations = [RandomRotate(15, axis) for axis in range(3)]
    return Compose([FixedPoints(points, replace=False, allow_duplicates=True), RandomJitter(0.01), *rotations])


def _iou(predicted: Tensor, true: Tensor, num_parts: int) -> Tensor:
    """Return one shape's intersection over union, averaged over the parts. One that is in neither counts as 1."""
    intersection = true[predicted == true].bincount(minlength=num_parts)
    union = torch.cat([predicted, true]).bincount(minlength=num_parts) - intersection
    return (intersection / union).nan_to_num(1).mean()


def _plot_predictions(held_out: list[Data], predictions: tuple[Tensor, ...], num_parts: int) -> None:
    """Open a gallery of the first held-out shapes, with their true parts above and their predicted parts below."""

    def colours(parts: Tensor) -> list[str]:
        return [f"C{part}" for part in parts.tolist()]

    above, below = [], []
    for shape, predicted in zip(held_out[:_SHAPES_SHOWN], predictions[:_SHAPES_SHOWN], strict=True):
        iou = _iou(predicted, shape.y, num_parts)
        above.append(plots.Panel(shape.pos, colours(shape.y), "True parts"))
        below.append(plots.Panel(shape.pos, colours(predicted), f"Predicted, IoU {iou:.2f}"))
    plots.gallery(above + below, columns=len(above))


def main(run: Run, folder: Path | None, category: str, settings: Settings, resume: bool) -> None:
    """Train a segmenter, and write its checkpoint, plots and metrics.

    Args:
        run: The run.
        folder: A local copy of ShapeNet's part benchmark. None means a download, or generated planes in a quick run.
        category: The name of a category, or of a folder in ``folder``.
        settings: How to train.
        resume: Whether to resume from the checkpoint among the results.
    """
    checkpoints = checkpoints_of(run, resume)
    torch_geometric.seed_everything(run.seed)
    with run.step("Read the shapes"):
        if folder is None and category not in ShapeNet.category_ids:
            raise ValueError(f"--category: ShapeNet has no {category}. It has: {', '.join(ShapeNet.category_ids)}.")
        if folder is None and run.quick:
            split = generate()
        else:
            folder = folder or files.download_folder(SHAPENET_URL, Path(SHAPENET_URL).stem)
            split = read_folder(folder, category, run, settings.columns)
    parts, training, held_out, _ = split
    points = min(_MAX_TRAINING_POINTS, max(shape.num_nodes for shape in training))
    _require_memory(run, split, points, settings.batch_size)
    sizes = [shape.num_nodes for shape in held_out]

    def mean_iou(predictions: Tensor) -> float:
        pairs = zip(predictions.split(sizes), held_out, strict=True)
        return torch.stack([_iou(predicted, shape.y, len(parts)) for predicted, shape in pairs]).mean().item()

    with run.step("Train"):
        model = Segmenter(len(parts))
        predictions, history = fit(run, model, split, _augmentation(points), points, mean_iou, settings, checkpoints)

    with run.figures("history"):
        plots.training_curves(history["loss"], history["held_out"], "IoU")
    with run.figures("predictions"):
        _plot_predictions(held_out, predictions.split(sizes), len(parts))
    iou = mean_iou(predictions)
    print(f"Held-out IoU: {iou:.3f}")
    run.finish(["torch-geometric"], settings=settings._asdict(), parts=parts, iou=iou, history=history)
