"""The classification example."""

import functools
from pathlib import Path

import numpy as np
import torch
import torch_geometric
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import FixedPoints, SamplePoints

from .._run import Run
from . import files, plots, shapes
from .networks import Classifier
from .training import Settings, Split, fit, plot_history

MODELNET_URL = "http://3dvision.princeton.edu/projects/2014/3DShapeNets/ModelNet10.zip"
EXAMPLE = Settings(epochs=200, batch_size=32, points=1024)
QUICK = Settings(epochs=10, batch_size=8, points=192, anneal=True)


def _shape_files(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.suffix.lower() in files.MESHES + files.TABLES)
    return sorted(path for path in found if not path.name.startswith(".") and path.stem.lower() != "readme")


def _split_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """By the folders train and test if there are those, and else a fifth is held out."""
    if (folder / "train").is_dir() and (folder / "test").is_dir():
        return _shape_files(folder / "train"), _shape_files(folder / "test")
    paths = _shape_files(folder)
    paths = [paths[i] for i in np.random.default_rng(0).permutation(len(paths))]
    held_out = max(1, round(len(paths) / 5))
    return paths[held_out:], paths[:held_out]


def read_folder(root: Path) -> Split:
    folders = [path for path in sorted(root.iterdir()) if path.is_dir() and not path.name.startswith((".", "__"))]
    if len(folders) < 2 or {folder.name for folder in folders} <= {"train", "val", "test"}:
        raise ValueError(f"--data: {root} must hold a folder for each of at least two classes, named after the class.")
    listed = []
    for label, folder in enumerate(folders):
        split = _split_files(folder)
        if not all(split):
            kinds = ", ".join(files.MESHES + files.TABLES)
            raise ValueError(f"--data: {folder} needs at least one shape to train on and one to test ({kinds}).")
        listed += [(path, label, held_out) for held_out, paths in enumerate(split) for path in paths]
    sets: tuple[list[Data], list[Data]] = [], []
    for shape, (_, label, held_out) in zip(
        files.read_all([row[0] for row in listed], files.read_shape), listed, strict=True
    ):
        sets[held_out].append(shape.update({"y": torch.tensor([label])}))
    return [folder.name for folder in folders], *sets


def generate() -> Split:
    rng = np.random.default_rng(0)

    def some(each: int) -> list[Data]:
        kinds = list(enumerate(shapes.CLASSES)) * each
        return [Data(pos=shapes.generate(kind, 1024, rng).pos, y=torch.tensor([label])) for label, kind in kinds]

    return shapes.CLASSES, some(12), some(4)


def sample(shape: Data, points: int) -> Data:
    """Fresh points from a mesh's surface, or from a cloud."""
    if "face" in shape:
        return Data(pos=SamplePoints(points)(Data(pos=shape.pos, face=shape.face.long())).pos, y=shape.y)
    return Data(pos=FixedPoints(points, replace=False, allow_duplicates=True)(Data(pos=shape.pos)).pos, y=shape.y)


def main(run: Run, folder: Path | None, settings: Settings) -> None:
    torch_geometric.seed_everything(run.seed)
    resample = functools.partial(sample, points=settings.points or 1024)
    with run.step("Read the shapes"):
        if folder is None and run.quick:
            classes, training, held_out = generate()
        else:
            classes, training, held_out = read_folder(folder or files.download_folder(MODELNET_URL, "ModelNet10"))
        held_out = list(map(resample, held_out))
        truth = torch.cat([shape.y for shape in held_out])

    def accuracy(predictions: Tensor) -> float:
        return predictions.eq(truth).float().mean().item()

    with run.step("Train"):
        model = Classifier(len(classes))
        predictions, history = fit(run, model, training, resample, held_out, accuracy, settings, classes)

    with run.figures("history"):
        plot_history(history, "accuracy")
    panels = []
    for i in torch.randperm(len(truth))[:12].tolist():
        right, name = predictions[i] == truth[i], classes[predictions[i]]
        title = name if right else f"{name} (truly {classes[truth[i]]})"
        panels.append((held_out[i].pos, "tab:blue" if right else "tab:red", title))
    with run.figures("predictions"):
        plots.gallery(panels)
    majority = truth.bincount().max().item() / len(truth)
    print(f"Held-out accuracy: {history['held_out'][-1]:.3f} (always guessing the largest class: {majority:.3f})")
    figures = {"accuracy": history["held_out"][-1], "majority_accuracy": majority, "history": history}
    run.finish(["torch-geometric"], settings=settings._asdict(), classes=classes, **figures)
