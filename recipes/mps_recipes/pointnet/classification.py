"""PyG's ``pointnet2_classification.py``: learn the class of each shape."""

import collections
import functools
from pathlib import Path

import numpy as np
import torch
import torch_geometric
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import FixedPoints, SamplePoints

from .._shared.digest import digest
from .._shared.folders import is_system_file, report_skipped
from .._shared.limits import MAX_CLASSES, require_at_most, require_memory
from .._shared.run import Run
from .._shared.text import require_names
from . import files, plots, shapes
from .networks import Classifier
from .training import Settings, Split, checkpoints_of, fit

MODELNET_URL = "http://3dvision.princeton.edu/projects/2014/3DShapeNets/ModelNet10.zip"
_EXAMPLE_POINTS = 1024
EXAMPLE = Settings(epochs=200, batch_size=32, points=_EXAMPLE_POINTS)
QUICK = Settings(epochs=10, batch_size=8, points=192, anneal=True)
_SUFFIXES = files.MESHES + files.TABLES
# The split that a folder's name, in lower case, stands for.
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_SHAPES_SHOWN = 12
# A training step takes about 39 kB for each point of the example's shapes, and less for sparser ones.
_TRAINING_BYTES_PER_POINT = 30_000


def _files_by_class(root: Path, run: Run) -> dict[str, dict[str, list[Path]]]:
    """Return each class's files by their split, which is "" for those that are in no folder train, val or test."""
    listed = [(path.relative_to(root).parts[:-1], path) for path in run.files_in(root, files.is_shape, "a shape")]
    top_splits = {_SPLITS.get(folders[0].lower()) for folders, _ in listed if folders}
    # Beside other folders, a lone "train" is a class: ShapeNet has one.
    splits_come_first = None not in top_splits or len(top_splits - {None}) > 1
    classes: dict[str, dict[str, list[Path]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    strays = []
    for folders, path in listed:
        first, second = (*folders, "", "")[:2]
        name, split = (second, first) if splits_come_first else (first, second)
        split = _SPLITS.get(split.lower(), "")
        if name and not name.startswith("__") and (split or not splits_come_first):
            classes[name][split].append(path)
        else:
            strays.append(path)
    report_skipped(strays, "not in a class's folder" + " in train, val or test" * splits_come_first)
    # A folder without shapes is a class that lacks its files, unless it is there to hold the results.
    for folder in () if splits_come_first else root.iterdir():
        is_ordinary = folder.is_dir() and not folder.name.startswith((".", "__")) and not is_system_file(folder.name)
        if is_ordinary and not run.holds_results(folder):
            classes.setdefault(folder.name, {})
    return dict(sorted(classes.items()))


def _split_files(by_split: dict[str, list[Path]]) -> tuple[list[Path], list[Path]]:
    """Return a class's training and test files: those in train and in test or val, or else a random fifth to test."""
    held_out = "test" if "test" in by_split else "val"
    if "train" in by_split and held_out in by_split:
        unused = [path for split, paths in by_split.items() if split not in ("train", held_out) for path in paths]
        report_skipped(unused, f"in neither train nor {held_out}")
        return by_split["train"], by_split[held_out]
    paths = sorted(path for paths in by_split.values() for path in paths)
    shuffled = [paths[i] for i in np.random.default_rng(0).permutation(len(paths))]
    num_held_out = max(1, round(len(paths) / 5))
    return shuffled[num_held_out:], shuffled[:num_held_out]


def read_folder(root: Path, run: Run, columns: tuple[str, ...] = ()) -> Split:
    """Read shapes that are sorted into a folder for each class.

    Args:
        root: The folder that holds the classes' folders, or folders train and test that hold them.
        run: The run, whose results are left out.
        columns: What ``--columns`` lists.

    Returns:
        The classes and the shapes, each with its class's number in ``y``.

    Raises:
        ValueError: If there are fewer than two classes, a class has too few shapes, or a file cannot be used.
    """
    files_by_class = _files_by_class(root, run)
    classes = list(files_by_class)
    require_names(classes, f"class's folder in {root}")
    require_at_most(f"The number of classes in {root}", len(classes), MAX_CLASSES)
    if len(classes) < 2:
        raise ValueError(f"--data: {root} must hold a folder for each of at least two classes, named after the class.")
    training_labels: dict[Path, int] = {}
    held_out_labels: dict[Path, int] = {}
    for label, (name, by_split) in enumerate(files_by_class.items()):
        training_paths, held_out_paths = _split_files(by_split)
        if not training_paths or not held_out_paths:
            kinds = ", ".join(_SUFFIXES)
            raise ValueError(
                f"--data: the class {name} needs at least one shape to train on and one to test ({kinds})."
            )
        training_labels |= dict.fromkeys(training_paths, label)
        held_out_labels |= dict.fromkeys(held_out_paths, label)
    run.say(
        f"{len(classes):,} classes, with {len(training_labels):,} shapes to train on, {len(held_out_labels):,} to test"
    )
    labels = training_labels | held_out_labels
    all_shapes = files.read_all(list(labels), functools.partial(files.read_shape, columns=columns), run)
    for shape, label in zip(all_shapes, labels.values(), strict=True):
        shape.y = torch.tensor([label])
    content = digest([*labels, np.array(list(labels.values()))])
    return Split(classes, all_shapes[: len(training_labels)], all_shapes[len(training_labels) :], content)


def generate() -> Split:
    """Return the quick run's data: of each generated class, 12 clouds to train on and 4 to test on."""
    rng = np.random.default_rng(0)

    def clouds(per_class: int) -> list[Data]:
        return [
            Data(pos=shapes.generate(kind, _EXAMPLE_POINTS, rng).pos, y=torch.tensor([label]))
            for _ in range(per_class)
            for label, kind in enumerate(shapes.CLASSES)
        ]

    return Split(shapes.CLASSES, clouds(12), clouds(4))


def sample(shape: Data, points: int) -> Data:
    """Return a cloud of ``points`` fresh points from a mesh's surface or from a cloud, with the same label."""
    if "face" in shape:
        sampled = SamplePoints(points)(Data(pos=shape.pos, face=shape.face.long()))
    else:
        sampled = FixedPoints(points, replace=False, allow_duplicates=True)(Data(pos=shape.pos))
    return Data(pos=sampled.pos, y=shape.y)


def _plot_predictions(held_out: list[Data], predictions: Tensor, classes: list[str]) -> None:
    """Open a gallery of random held-out shapes, in which the misclassified ones are red."""
    panels = []
    for i in torch.randperm(len(held_out))[:_SHAPES_SHOWN].tolist():
        predicted, true = classes[predictions[i]], classes[held_out[i].y]
        if predicted == true:
            panels.append(plots.Panel(held_out[i].pos, "tab:blue", predicted))
        else:
            panels.append(plots.Panel(held_out[i].pos, "tab:red", f"{predicted} (truly {true})"))
    plots.gallery(panels)


def main(run: Run, folder: Path | None, settings: Settings, resume: bool) -> None:
    """Train a classifier, and write its checkpoint, plots and metrics.

    Args:
        run: The run.
        folder: The user's shapes. None means ModelNet10, or generated shapes in a quick run.
        settings: How to train.
        resume: Whether to resume from the checkpoint among the results.
    """
    checkpoints = checkpoints_of(run, resume)
    torch_geometric.seed_everything(run.seed)
    points = settings.points or _EXAMPLE_POINTS
    resample = functools.partial(sample, points=points)
    with run.step("Read the shapes"):
        if folder is None and run.quick:
            classes, training, held_out, content = generate()
        else:
            folder = folder or files.download_folder(MODELNET_URL, "ModelNet10")
            classes, training, held_out, content = read_folder(folder, run, settings.columns)
        batch_size = min(settings.batch_size, len(training))
        job, needed = (
            f"A batch of {batch_size:,} shapes of {points:,} points",
            batch_size * points * _TRAINING_BYTES_PER_POINT,
        )
        require_memory(job, needed, "Lower --batch-size or --points.", run.device)
        # The held-out shapes are sampled once, so that every epoch is scored on the same points.
        held_out = list(map(resample, held_out))
        truth = torch.cat([shape.y for shape in held_out])

    def accuracy_of(predictions: Tensor) -> float:
        return predictions.eq(truth).float().mean().item()

    with run.step("Train"):
        model = Classifier(len(classes))
        split = Split(classes, training, held_out, content)
        predictions, history = fit(run, model, split, resample, points, accuracy_of, settings, checkpoints)

    with run.figures("history"):
        plots.training_curves(history["loss"], history["held_out"], "accuracy")
    with run.figures("predictions"):
        _plot_predictions(held_out, predictions, classes)
    accuracy = accuracy_of(predictions)
    majority_accuracy = truth.bincount().max().item() / len(truth)
    print(f"Held-out accuracy: {accuracy:.3f} (always guessing the largest class: {majority_accuracy:.3f})")
    run.finish(
        ["torch-geometric"],
        settings=settings._asdict(),
        classes=classes,
        accuracy=accuracy,
        majority_accuracy=majority_accuracy,
        history=history,
    )
