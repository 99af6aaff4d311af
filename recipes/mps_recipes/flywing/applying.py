"""Denoise further stacks with a model that an earlier run trained."""

import contextlib
import functools
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from careamics.careamist import load_config_from_checkpoint

from mps_ops.runtime import map_ahead
from mps_ports.careamics import CAREamistMPS
from mps_ports.support import first_few

from .._shared.run import Run
from . import brightness, data, plots, tiff, tutorial

OUTPUTS = (tutorial.DENOISED_FOLDER,)
_PLOT = "before_and_after"
_MAX_SCALE_FACTOR = 10
# While one stack is denoised, the next is read and the last is written, unless two would have more bytes than this.
_MAX_BYTES_IN_TURN = 2**28
# What fails one stack, and not the others.
_FAULTS = (ValueError, MemoryError, FloatingPointError)


def _is_on_another_scale(sample: np.ndarray, mean: float, deviation: float) -> bool:
    """Return whether values lie many deviations from the training data's mean, or are many times smaller than it."""
    is_far = max(abs(sample.mean() - mean), sample.std()) > _MAX_SCALE_FACTOR * deviation
    return bool(is_far or _MAX_SCALE_FACTOR * np.hypot(sample.mean(), sample.std()) < np.hypot(mean, deviation))


class Denoiser:
    """A trained model, which is read without running any code from its file.

    Args:
        run: The run, with its device.
        path: The ``model.ckpt`` of a run of this recipe.
        work_dir: An empty folder for CAREamics.

    Raises:
        ValueError: If the file is no such model.
    """

    def __init__(self, run: Run, path: Path, work_dir: Path) -> None:
        try:
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
            config = load_config_from_checkpoint(path)
            # The file's settings for Lightning may name a device, folders and loggers, so none of them is used.
            config.training_config = type(config.training_config)(trainer_params=tutorial.trainer_options(run))
            self._careamist = CAREamistMPS(config, work_dir=work_dir, enable_progress_bar=False)
            self._careamist.model.load_state_dict(checkpoint["state_dict"])
            normalization = config.data_config.normalization
            self._scales = list(zip(normalization.input_means, normalization.input_stds, strict=True))
        except Exception as error:  # Another file can fail in the zip reader, in pickle, in torch or in CAREamics.
            raise ValueError(f"Cannot read {path}: it is damaged, or is not a model that flywing trained.") from error
        self._dimensions = len(config.data_config.patching.patch_size)
        self._input_count = config.algorithm_config.model.in_channels
        # Earlier releases stored fewer settings, or none.
        self._settings = checkpoint.get("mps_recipes", {}).get("settings", {})

    def choose_channels(self, stack: tiff.Stack, named: list[int]) -> list[int]:
        """Return the channels to denoise, from 0. In a stack with as many as the model's had, they are the same ones.

        Raises:
            ValueError: If the stack does not suit the model.
        """
        _, count, depth, *_ = stack.voxels.shape
        if not named and count == self._settings.get("number of channels"):
            named = self._settings["--channel"]
        channels = data.choose_channels(stack, named)
        if len(channels) != self._input_count:
            raise ValueError(
                f"The number of channels to denoise is {len(channels)}, and the model takes {self._input_count}. "
                "Check --axes, or choose with --channel."
            )
        if self._dimensions == 3 and depth == 1:
            raise ValueError(f"The model takes stacks of slices, but the axes {stack.axes} give one. Check --axes.")
        return channels

    def require_same_scale(self, stack: tiff.Stack, channels: list[int]) -> None:
        """Raise ``ValueError`` if these channels' values are unlike those that the model learnt from."""
        for channel, (mean, deviation) in zip(channels, self._scales, strict=False):
            sample = brightness.sample(stack.voxels[:, channel])
            if _is_on_another_scale(sample, mean, deviation):
                raise ValueError(
                    f"The values are about {sample.mean():.4g} ± {sample.std():.4g}, but the model learnt from "
                    f"{mean:.4g} ± {deviation:.4g}. Train a model on a stack like this one."
                )

    def denoise(self, stack: tiff.Stack, channels: list[int]) -> np.ndarray:
        """Return the stack's TCZYX voxels with these channels denoised."""
        return tutorial.denoise(self._careamist, stack, channels, self._dimensions)


def _find_stacks(run: Run, path: Path) -> dict[Path, Path]:
    """Return each input by the name of its result."""
    if not path.is_dir():
        return {Path(path.name if data.is_named_like_tiff(path) else f"{path.stem}.tif"): path}
    if files := run.files_in(path, data.is_named_like_tiff, "a TIFF file"):
        return {file.relative_to(path): file for file in files}
    raise ValueError(f"There are no TIFF files in {path}.")


class _Work(NamedTuple):
    """A stack on its way through the steps, with the channels to denoise and then their result."""

    stack: tiff.Stack
    channels: list[int]
    denoised: np.ndarray = np.empty(0)


# The name of a result, with its work so far or with what has ended it.
_Named = tuple[Path, _Work | Exception]


def _read(denoiser: Denoiser, inputs: dict[Path, Path], axes: str | None, channels: list[int]) -> Iterator[_Named]:
    """Yield the checked stacks, which a thread reads one ahead."""
    # The files of an OME set hold one image, which is denoised once.
    read_files: set[Path] = set()

    def read(name: Path) -> _Named | None:
        if inputs[name].resolve() in read_files:
            return None
        try:
            stack, _ = data.load(inputs[name], axes, quick=False)
            read_files.update(stack.files)
            chosen = denoiser.choose_channels(stack, channels)
            brightness.replace_hot_pixels(stack.voxels, chosen)
            denoiser.require_same_scale(stack, chosen)
        except _FAULTS as error:
            return name, error
        return name, _Work(stack, chosen)

    def share(name: Path) -> float:
        return inputs[name].stat().st_size / _MAX_BYTES_IN_TURN if inputs[name].exists() else 0

    return filter(None, map_ahead(read, inputs, share=share, threads=1))


def _denoise(run: Run, denoiser: Denoiser, stacks: Iterable[_Named]) -> Iterator[_Named]:
    """Yield the stacks with their results. The first sets earlier results aside, and is plotted."""
    is_first = True
    for name, work in stacks:
        if isinstance(work, _Work):
            try:
                work = work._replace(denoised=denoiser.denoise(work.stack, work.channels))
            except _FAULTS as error:
                work = error
        if is_first and isinstance(work, _Work):
            is_first = False
            run.folder.set_aside_results(OUTPUTS)
            with run.figures(f"{tutorial.DENOISED_FOLDER}/{_PLOT}"):
                plots.before_and_after(work.stack.voxels[0], work.denoised[0], work.channels)
        yield name, work
        del work


def _share(named: _Named) -> float:
    return named[1].denoised.nbytes / _MAX_BYTES_IN_TURN if isinstance(named[1], _Work) else 0


def _write(run: Run, named: _Named) -> tuple[Path, dict[str, object] | Exception]:
    """Write the result of one stack, and return its entry for ``metrics.json``."""
    name, work = named
    if isinstance(work, Exception):
        return name, work
    stack, channels, denoised = work
    try:
        with run.file(tutorial.DENOISED_FOLDER / name) as path:
            tiff.write(path, stack._replace(voxels=denoised))
    except _FAULTS as error:
        return name, error
    contrasts = brightness.contrasts(stack.voxels, denoised, channels)
    numbers = [channel + 1 for channel in channels]
    entry: dict[str, object] = {"axes": stack.axes, "denoised_channels": numbers, "contrast": contrasts}
    if fault := brightness.fault(contrasts, channels):
        entry["error"] = f"{fault} Train a model on a stack like this one, or for more --epochs."
    return name, entry


def main(run: Run, model: Path, path: Path, axes: str | None, named_channels: list[int]) -> None:
    """Denoise a stack or each one in a folder, and write the results under their inputs' names.

    Args:
        run: The run, with its device and its folder.
        model: The checkpoint.
        path: A TIFF file, a zip file with one, or a folder.
        axes: The axes of every file, or None to take them from its metadata.
        named_channels: The values of ``--channel``.

    Raises:
        ValueError: If the model cannot be read, or a stack fails. The results of the others are written first.
    """
    inputs = _find_stacks(run, path)
    entries: dict[str, dict[str, object]] = {}
    with tempfile.TemporaryDirectory() as work_dir, tutorial.without_advice(), run.step("Denoise"):
        denoiser = Denoiser(run, model, Path(work_dir))
        denoised = _denoise(run, denoiser, _read(denoiser, inputs, axes, named_channels))
        written = map_ahead(functools.partial(_write, run), denoised, 2, share=_share, threads=1)
        with contextlib.closing(written):
            for name, result in run.progress(written, "Denoising", total=len(inputs), unit="stack"):
                if isinstance(result, Exception) and len(inputs) == 1:
                    raise result
                entry = entries[name.as_posix()] = {"error": str(result)} if isinstance(result, Exception) else result
                if "error" in entry:
                    run.say(f"{name}: {entry['error']}")
    if not any("axes" in entry for entry in entries.values()):
        raise ValueError(f"None of the stacks in {path} could be denoised.")
    failed = [name for name, entry in entries.items() if "error" in entry]
    failure = f"These stacks have no result, or one that is not to be trusted: {first_few(failed)}." if failed else None
    run.finish(["careamics"], failure, model=str(model), stacks=entries)
