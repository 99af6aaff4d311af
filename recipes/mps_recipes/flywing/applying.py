"""Denoise further stacks with a model that an earlier run trained."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from careamics.careamist import load_config_from_checkpoint

from mps_ports.careamics import CAREamistMPS
from mps_ports.support import first_few

from .._shared.run import Run
from . import brightness, data, plots, tiff, tutorial

OUTPUTS = (tutorial.DENOISED_FOLDER,)
_PLOT = "before_and_after"
_MAX_SCALE_FACTOR = 10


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


def _denoise_file(
    run: Run, denoiser: Denoiser, name: Path, stack: tiff.Stack, named_channels: list[int], *, is_first: bool
) -> dict[str, object]:
    """Write the result of one stack, and return its entry for ``metrics.json``."""
    channels = denoiser.choose_channels(stack, named_channels)
    brightness.replace_hot_pixels(stack.voxels, channels)
    denoiser.require_same_scale(stack, channels)
    denoised = denoiser.denoise(stack, channels)
    if is_first:
        run.folder.set_aside_results(OUTPUTS)
    with run.file(tutorial.DENOISED_FOLDER / name) as path:
        tiff.write(path, stack._replace(voxels=denoised))
    if is_first:
        with run.figures(f"{tutorial.DENOISED_FOLDER}/{_PLOT}"):
            plots.before_and_after(stack.voxels[0], denoised[0], channels)
    contrasts = brightness.contrasts(stack.voxels, denoised, channels)
    numbers = [channel + 1 for channel in channels]
    entry: dict[str, object] = {"axes": stack.axes, "denoised_channels": numbers, "contrast": contrasts}
    if fault := brightness.fault(contrasts, channels):
        return entry | {"error": f"{fault} Train a model on a stack like this one, or for more --epochs."}
    return entry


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
    # The files of an OME set hold one image, which is denoised once.
    read_files: set[Path] = set()
    with tempfile.TemporaryDirectory() as work_dir, tutorial.without_advice(), run.step("Denoise"):
        denoiser = Denoiser(run, model, Path(work_dir))
        for name, file in run.progress(inputs.items(), "Denoising", unit="stack"):
            if file.resolve() in read_files:
                continue
            is_first = not any("axes" in entry for entry in entries.values())
            try:
                stack, _ = data.load(file, axes, quick=False)
                read_files |= stack.files
                entry = _denoise_file(run, denoiser, name, stack, named_channels, is_first=is_first)
            except (ValueError, MemoryError, FloatingPointError) as error:
                if len(inputs) == 1:
                    raise
                entry = {"error": str(error)}
            entries[name.as_posix()] = entry
            if "error" in entry:
                run.say(f"{name}: {entry['error']}")
    if not any("axes" in entry for entry in entries.values()):
        raise ValueError(f"None of the stacks in {path} could be denoised.")
    failed = [name for name, entry in entries.items() if "error" in entry]
    failure = f"These stacks have no result, or one that is not to be trusted: {first_few(failed)}." if failed else None
    run.finish(["careamics"], failure, model=str(model), stacks=entries)
