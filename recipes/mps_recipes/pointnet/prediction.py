"""Apply a trained PointNet++ to new shapes, prepared as the shapes that it was trained on."""

import collections
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data

import mps_ports
from mps_ports.support import default_device

from .._shared.limits import MAX_POINTS
from .._shared.old_checkpoints import upgrade_pointnet
from .._shared.run import Run
from .._shared.tables import write_table
from .._shared.text import listed
from . import files, tables
from .classification import sample
from .networks import Classifier, Segmenter
from .training import PREDICTIONS

__all__ = ["Predictor"]

_POINTS_IN_A_BATCH = 32_768
# A shape's scores are the mean over this many samples of its points, since those of one sample vary widely.
_SAMPLES = 4


def _load(path: Path) -> tuple[Classifier | Segmenter, dict[str, Any]]:
    """Return a checkpoint's network, and the checkpoint. It runs no code from the file."""
    with path.open("rb") as file:
        try:
            checkpoint = upgrade_pointnet(torch.load(file, map_location="cpu", weights_only=True))
            kind = Segmenter if any(name.startswith("decoder.") for name in checkpoint["model"]) else Classifier
            # A new network draws its first weights, which must not change the user's random numbers.
            with torch.random.fork_rng(devices=[]):
                network = kind(len(checkpoint["labels"]))
            network.load_state_dict(checkpoint["model"])
        except Exception as error:  # A damaged file can fail in the zip reader, in pickle or in torch.
            raise ValueError(
                f"{path} is damaged, or is not the checkpoint.pt of pointnet-classification or pointnet-segmentation."
            ) from error
    # The sampled points are in a random order already, and each kind of device would draw another start.
    network.encoder.fine.random_start = network.encoder.coarse.random_start = False
    return network, checkpoint


def _number_of_points(path: Path, checkpoint: dict[str, Any], given: int | None) -> int:
    """Return the number of points that a network was trained with. It predicts badly at any other."""
    stored = checkpoint.get("points") or checkpoint["settings"].get("--points")
    if stored and given not in (None, stored):
        raise ValueError(f"{path} was trained with {stored:,} points a shape, so leave out --points.")
    if not stored and given is None:
        raise ValueError(
            f"{path} is from an earlier release, which did not store the number of points that it was trained with. "
            "Give that as --points. A classifier's is in its metrics.json. A segmenter's is that of the largest "
            "training shape, but at most 2560."
        )
    if not 1 <= (points := stored or given or 0) <= MAX_POINTS:
        raise ValueError(f"The number of points must be from 1 to {MAX_POINTS:,}, but is {points}.")
    return points


class Predictor:
    """A classifier or segmenter that one of the PointNet++ recipes has trained.

    Args:
        model: The run's ``checkpoint.pt``.
        device: Where to predict. None picks ``mps``, then ``cuda``, then ``cpu``.
        points: The number of points that it was trained with, for an older checkpoint that does not say.
        columns: The names or numbers of a table's columns with x, y and z and, to segment, with the normal. None means
            those that ``--columns`` gave the training, in each table that has them.
        seed: The seed for sampling points. A shape's result depends on it, but not on the shapes before.

    Attributes:
        labels: The names of the classes or parts.
        points: The number of points that the network sees at once.
        segments: Whether it predicts each point's part, and not each shape's class.

    Raises:
        ValueError: If the file is no such checkpoint, or if its number of points is unknown or is not ``points``.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        device: str | torch.device | None = None,
        *,
        points: int | None = None,
        columns: str | Sequence[str] | None = None,
        seed: int = 0,
    ) -> None:
        network, checkpoint = _load(Path(model))
        self.labels: list[str] = checkpoint["labels"]
        self.points = _number_of_points(Path(model), checkpoint, points)
        self.segments = isinstance(network, Segmenter)
        self._columns = listed(columns) if isinstance(columns, str) else tuple(map(str, columns or ()))
        self._trained_with = checkpoint["settings"].get("--columns", ()) if columns is None else ()
        self._wanted = (*tables.POSITION, *tables.NORMAL) if self.segments else tables.POSITION
        self._device = torch.device(device or default_device())
        self._network, self._seed = network.to(self._device).eval(), seed

    def __call__(self, shape: str | os.PathLike[str] | pd.DataFrame | np.ndarray | Tensor) -> pd.DataFrame:
        """Predict one shape.

        Args:
            shape: A file, a DataFrame whose columns are chosen as a file's are, or positions of shape (points, 3). A
                segmenter needs the normals too, as (points, 6).

        Returns:
            From a classifier, one row with the ``class`` and a ``score_NAME`` for each class, which sum to 1. From a
            segmenter, a row for each point, in order, with its ``x``, ``y``, ``z``, ``part`` and that part's ``score``.

        Raises:
            ValueError: If the shape cannot be used.
        """
        try:
            is_file = isinstance(shape, str | os.PathLike)
            prepared = self._read(Path(str(shape))) if is_file else self._from_array(shape)
        except ValueError as error:
            raise ValueError(f"Cannot use {shape if is_file else 'the array'}: {str(error).strip()}.") from error
        return self._predict([prepared])

    def _from_array(self, array: Any) -> Data:
        if isinstance(array, pd.DataFrame):
            return self._from_table(array)
        values = np.asarray(array.detach().cpu() if isinstance(array, Tensor) else array, "float64")
        if values.ndim != 2 or values.shape[1] != len(self._wanted):
            raise ValueError(f"it must have the columns {', '.join(self._wanted)}, but its shape is {values.shape}")
        shape = Data(pos=files.normalised(values[:, :3]))
        if self.segments:
            shape.x, shape.given = torch.tensor(values[:, 3:], dtype=torch.float32), values[:, :3]
            if not shape.x.isfinite().all():
                raise ValueError("it has NaN or infinite normals")
        return shape

    def _from_table(self, source: Path | pd.DataFrame) -> Data:
        return self._from_array(tables.read_points(source, self._wanted, self._columns, self._trained_with))

    def _read(self, path: Path) -> Data:
        if path.suffix.lower() not in (suffixes := files.TABLES if self.segments else files.MESHES + files.TABLES):
            needs = "a table of points with their normals" if self.segments else "a mesh or a table of points"
            raise ValueError(f"it must be {needs} ({', '.join(suffixes)})")
        return self._from_table(path) if path.suffix.lower() in files.TABLES else files.read_shape(path)

    def _samples(self, shape: Data) -> list[Data]:
        """Return clouds of the training's size. A segmenter's cover all points, whose numbers they have in ``rows``."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._seed)
            if not self.segments:
                return [sample(shape, self.points) for _ in range(_SAMPLES)]
            order = torch.randperm(count := len(shape.pos))
        # The last is filled up from the start.
        samples = order[torch.arange(math.ceil(count / self.points) * self.points) % count].split(self.points)
        return [Data(x=shape.x[rows], pos=shape.pos[rows], rows=rows) for rows in samples]

    def _scores(self, clouds: Iterator[Data]) -> Iterator[Tensor]:
        """Yield each cloud's probabilities on the CPU, of shape (1, classes) or (points, parts)."""
        size, running = max(1, _POINTS_IN_A_BATCH // self.points), None
        while (group := list(itertools.islice(clouds, size))) or running is not None:
            # The device works on the batch before while this one is sampled and joined.
            batch = Batch.from_data_list(group, exclude_keys=["rows"]) if group else None
            finished = () if running is None else running.cpu().split(self.points if self.segments else 1)
            running = None if batch is None else self._network(batch.to(self._device)).softmax(1)
            yield from finished

    def _scores_by_shape(self, shapes: Iterable[Data]) -> Iterator[tuple[Data, list[Data], Tensor]]:
        """Yield each shape with its samples and their scores. Shapes share batches, as one leaves a GPU mostly idle."""
        waiting = collections.deque[tuple[Data, list[Data]]]()

        def clouds() -> Iterator[Data]:
            for shape in shapes:
                waiting.append((shape, samples := self._samples(shape)))
                yield from samples

        for first in (scores := self._scores(clouds())):
            shape, samples = waiting.popleft()
            yield shape, samples, torch.cat([first, *itertools.islice(scores, len(samples) - 1)])

    def _parts(self, shape: Data, samples: list[Data], scores: Tensor) -> pd.DataFrame:
        order = torch.cat([each.rows for each in samples])[: len(shape.pos)]
        best, parts = scores[order.argsort()].max(1)
        table = pd.DataFrame(shape.given, columns=tables.POSITION)
        return table.assign(part=np.array(self.labels, object)[parts.numpy()], score=best.numpy())

    @torch.no_grad()
    def _predict(self, shapes: Iterable[Data]) -> pd.DataFrame:
        """Return the rows of all shapes in order."""
        found = self._scores_by_shape(shapes)
        with mps_ports.patch("pyg"):
            if self.segments:
                return pd.concat(itertools.starmap(self._parts, found), ignore_index=True)
            means = torch.stack([each.mean(0) for *_, each in found]).numpy()
        table = pd.DataFrame(means, columns=[f"score_{label}" for label in self.labels])
        table.insert(0, "class", np.array(self.labels, object)[means.argmax(1)])
        return table


def main(run: Run, model: Path, data: Path, points: int | None, columns: str | None) -> None:
    """Predict the file ``data``, or every shape under that folder, and write ``predictions.csv``."""
    with run.step("Read the model and the shapes"):
        predictor = Predictor(model, run.device, points=points, columns=columns, seed=run.seed)
        paths = run.files_in(data, files.is_shape, "a shape") if data.is_dir() else [data]
        if not paths:
            raise ValueError(f"--data: {data} holds no shapes ({', '.join(files.MESHES + files.TABLES)}).")
        shapes = files.read_all(paths, predictor._read, run)
    with run.step("Predict"):
        names = [path.relative_to(data).as_posix() if data.is_dir() else path.name for path in paths]
        # The bytes of a file's name that are not UTF-8 become escapes.
        names = [os.fsencode(name).decode(errors="backslashreplace") for name in names]
        table = predictor._predict(run.progress(shapes, "Predicting", unit="shape"))
        rows = [len(shape.pos) if predictor.segments else 1 for shape in shapes]
        table.insert(0, "file", np.repeat(np.array(names, object), rows))
    run.folder.set_aside_results([PREDICTIONS])
    write_table(run, PREDICTIONS, table)
    counts = table["part" if predictor.segments else "class"].value_counts().to_dict()
    for label, count in counts.items():
        run.say(f"{count:9,}  {label}")
    run.finish(["torch-geometric"], model=str(model), points=predictor.points, files=len(paths), predicted=counts)
