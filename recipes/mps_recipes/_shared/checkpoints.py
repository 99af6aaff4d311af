"""Save a training run after each epoch, resume it, and never destroy an earlier run's checkpoint."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .digest import CONTENT
from .run import Run


def on_cpu(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint with its tensors on the CPU, so that its file opens on a machine without this device."""
    return dict(tree_map_only(torch.Tensor, torch.Tensor.cpu, dict(checkpoint)))


class Checkpoints:
    """The checkpoints of a run, among its results.

    Without ``resume``, the first checkpoint that is written moves those of an earlier run, with its ``metrics.json``,
    to ``earlier-runs/1``, or the next free number. With ``resume``, it moves the results that it outdates. So a run
    that fails before then leaves the folder as it was.

    Example::

        checkpoints = Checkpoints(run, "latest.pt", ["best.pt"], resume=resume)
        if earlier := checkpoints.load():
            require_same(earlier["settings"], settings)
        for epoch in range(earlier["epoch"] if earlier else 0, epochs):
            ...
            checkpoints.save({"epoch": epoch + 1, "settings": settings, ...})

    Args:
        run: The run, whose ``outputs`` should have these names too.
        latest: The name of the file that ``--resume`` resumes from.
        others: The names of other files and folders that belong to the trained model, and are set aside with it.
            They may have wildcards.
        resume: The value of ``--resume``.
        kept: Those of ``others`` that stay when the run is resumed.

    Raises:
        FileNotFoundError: If ``resume`` is set and there is nothing to resume.
    """

    def __init__(
        self, run: Run, latest: str, others: Iterable[str] = (), *, resume: bool, kept: Iterable[str] = ()
    ) -> None:
        self.path = run.out / latest
        self.resume = resume
        self._run = run
        self._latest = latest
        self._names = [latest, *others]
        self._outdated_names = sorted({*self._names} - {latest, *kept})
        self._is_first = True
        if resume and not self.path.exists():
            raise FileNotFoundError(f"There is nothing to resume: {self.path} does not exist.")
        run.can_resume = resume

    def load(self) -> dict[str, Any] | None:
        """Return the checkpoint to resume from, on the CPU, or None for a new run. It runs no code from the file.

        Raises:
            ValueError: If the file is no checkpoint of plain values and tensors.
        """
        if not self.resume:
            return None
        try:
            return dict(torch.load(self.path, map_location="cpu", weights_only=True))
        except Exception as error:  # A damaged file can fail in the zip reader, in pickle or in torch.
            raise ValueError(
                f"Cannot resume: {self.path} is damaged, or is not a checkpoint of this recipe. "
                "Without --resume, a new run sets it aside."
            ) from error

    def save(self, checkpoint: Mapping[str, Any], name: str | None = None) -> None:
        """Write ``checkpoint`` with its tensors on the CPU, as ``name`` or else as the latest one. See ``file``."""
        with self.file(name) as path:
            torch.save(on_cpu(checkpoint), path)

    @contextlib.contextmanager
    def file(self, name: str | None = None) -> Iterator[Path]:
        """Yield a path for a framework to write a checkpoint to. The one before stays until this one is complete.

        Args:
            name: The file's name among the results. None means the latest checkpoint.

        Raises:
            OSError: If the disk is full.
        """
        with self._run.file(name or self._latest) as path:
            yield path
            if self._is_first and self.resume:
                self._run.folder.set_aside_outdated(self._outdated_names)
            elif self._is_first:
                self._run.folder.set_aside_run(self._names)
            self._is_first = False
        self._run.can_resume = self.path.exists()


def require_same(earlier: Mapping[str, object], current: Mapping[str, object]) -> None:
    """Refuse to resume with other settings or other data.

    Args:
        earlier: The settings that the checkpoint stores. One that it lacks, being older, is not compared.
        current: This run's, under names that a user understands. Leave out the number of epochs, which may grow.
            Put the digest of the data last, under the name ``CONTENT``, so that a more telling difference comes first.

    Raises:
        ValueError: If any differs.
    """
    for name, value in current.items():
        if name not in earlier or earlier[name] == value:
            continue
        if name == CONTENT:
            raise ValueError(
                "Cannot resume: the data has changed since the checkpoint was written. "
                "Give the earlier data, or leave out --resume to start a new run."
            )
        raise ValueError(f"Cannot resume with another {name}: it was {earlier[name]}, and is {value}.")


def require_epochs_left(done: int, epochs: int) -> None:
    """Say where a resumed run continues, or raise ``ValueError`` if it has done more than the ``epochs`` asked for."""
    if done > epochs:
        raise ValueError(f"The run to resume has finished {done} epochs, so --epochs must be at least {done}.")
    print(f"Resuming after epoch {done} of {epochs}." + " To train further, raise --epochs." * (done == epochs))
