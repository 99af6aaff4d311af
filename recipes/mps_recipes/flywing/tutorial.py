"""The steps of CAREamics' flywing tutorial, with its settings."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from careamics.config import create_advanced_n2v_config
from careamics.config.configuration import Configuration
from skimage.metrics import peak_signal_noise_ratio

from mps_ports.careamics import CAREamistMPS

from .._shared.checkpoints import Checkpoints
from .._shared.digest import CONTENT, digest
from .._shared.run import Run
from . import brightness, plots, tiff
from .progress import Progress
from .saving import SaveEachEpoch

# Where a run with --model writes. If that is beside the model, further training outdates it.
DENOISED_FOLDER = "denoised"
# The first name must be the checkpoint's. In the folder "training", CAREamics numbers its runs and replaces nothing.
OUTPUTS = ("model.ckpt", "denoised.tif", "denoised.ome.tif", "loss.png", "before_and_after.png", DENOISED_FOLDER)
# The smallest side at which every 2-D patch has a masked pixel.
_MIN_PATCH_SIDE = 24
# A stack must hold this many patches, so that one is left to validate on.
_MIN_PATCHES = 4
# A patch is sure to have a masked voxel if it spans this many cells of the masking grid, or if it has this many
# blind spots on average.
_MIN_GRID_CELLS, _MIN_BLIND_SPOTS = 4, 20


class Settings(NamedTuple):
    """The settings of a run. The defaults are the tutorial's.

    Attributes:
        patch_size: The ZYX of a training patch, or its YX to denoise slice by slice.
        batch_size: The number of patches in a step.
        epochs: The number of passes over the stack.
        steps: The most steps in an epoch, or None for all of the stack.
        validation_patches: The most patches to hold out.
        channels: The number of feature channels at the UNet's top level.
        masked_percent: The share of each patch's voxels that Noise2Void masks, in percent.
        learning_rate: Adam's initial learning rate.
        n2v2: Whether to use N2V2.
        freeze_batch_norm: Whether to freeze BatchNorm for the last third of the epochs. See ``brightness.py``.
    """

    patch_size: tuple[int, ...] = (16, 64, 64)
    batch_size: int = 2
    epochs: int = 50
    steps: int | None = None
    validation_patches: int = 10
    channels: int = 32
    masked_percent: float = 0.2
    learning_rate: float = 1e-3
    n2v2: bool = False
    freeze_batch_norm: bool = False


QUICK = Settings(
    (8, 32, 32), epochs=12, steps=20, validation_patches=4, channels=8, masked_percent=3, learning_rate=5e-3
)


def _count_patches(stack: tiff.Stack, patch_size: tuple[int, ...]) -> int:
    """Return how many patches fit in the stack without overlapping."""
    frames, _, *shape = stack.voxels.shape
    patch_zyx = patch_size if len(patch_size) == 3 else (1, *patch_size)
    return frames * math.prod(length // side for length, side in zip(shape, patch_zyx, strict=True))


def fitting_patch_size(stack: tiff.Stack, largest: tuple[int, ...]) -> tuple[int, ...]:
    """Shrink the ZYX patch size ``largest`` until the stack holds enough patches.

    Returns:
        A ZYX size or, for a stack of fewer than four slices, a YX size.

    Raises:
        ValueError: If the stack is too small to learn from.
    """
    depth, height, width = stack.voxels.shape[2:]
    slices = [min(largest[0], depth // 4 * 4)] if depth >= 4 else []
    for side in range(largest[-1], _MIN_PATCH_SIDE - 1, -4):
        patch_size = (*slices, side, side)
        if _count_patches(stack, patch_size) >= _MIN_PATCHES:
            return patch_size
    raise ValueError(
        f"With the axes {stack.axes}, the stack's ZYX is {(depth, height, width)}. That is too small to learn from: "
        f"it must hold {_MIN_PATCHES} patches of {_MIN_PATCH_SIDE} × {_MIN_PATCH_SIDE} pixels. Check --axes."
    )


def _only(stack: tiff.Stack, channels: list[int]) -> tiff.Stack:
    """Return the stack with only these channels, which are sorted. Neighbouring ones need no copy."""
    are_neighbours = channels[-1] - channels[0] == len(channels) - 1
    return stack._replace(voxels=stack.voxels[:, slice(channels[0], channels[-1] + 1) if are_neighbours else channels])


def as_samples(stack: tiff.Stack, dimensions: int) -> np.ndarray:
    """Return the voxels as SCZYX or, for 2-D patches, as SCYX with a sample for each slice."""
    if dimensions == 3:
        return stack.voxels
    return stack.voxels.swapaxes(1, 2).reshape(-1, stack.voxels.shape[1], *stack.voxels.shape[3:])


def _masked_percent(settings: Settings) -> float:
    """Raise the share of masked voxels for small patches, since a batch without any has a loss of NaN.

    CAREamics masks one voxel in each cell of a grid. One cell in a patch is too few: through careamics 0.3.2, a
    voxel that draws its own value does not count as masked.
    """
    patch_size, voxels = settings.patch_size, math.prod(settings.patch_size)
    max_cell_voxels = min(min(patch_size) ** len(patch_size), voxels / _MIN_GRID_CELLS)
    percent_for_whole_cells = 101 / max_cell_voxels  # 101 leaves a margin for rounding.
    percent_for_many_spots = 100 * _MIN_BLIND_SPOTS / voxels
    return max(settings.masked_percent, min(percent_for_whole_cells, percent_for_many_spots))


def configuration(stack: tiff.Stack, settings: Settings, seed: int, trainer: dict[str, object]) -> Configuration:
    """Return CAREamics' configuration for a run.

    Args:
        stack: The stack to learn from.
        settings: The run's settings.
        seed: The run's random seed.
        trainer: Arguments for Lightning's ``Trainer``.

    Raises:
        ValueError: If the stack holds only one patch.
    """
    patches = _count_patches(stack, settings.patch_size)
    if patches == 1:
        raise ValueError(
            f"The stack has one patch of {settings.patch_size}, and none to validate on. Lower --patch-size."
        )
    return create_advanced_n2v_config(
        experiment_name="flywing",
        data_type="array",
        axes="SCZYX" if len(settings.patch_size) == 3 else "SCYX",
        n_channels=stack.voxels.shape[1],
        patch_size=settings.patch_size,
        batch_size=settings.batch_size,
        num_epochs=settings.epochs,
        num_steps=settings.steps,
        augmentations=[],
        n_val_patches=max(1, min(settings.validation_patches, patches // 5)),
        use_n2v2=settings.n2v2,
        masked_pixel_percentage=_masked_percent(settings),
        model_params={"num_channels_init": settings.channels},
        optimizer_params={"lr": settings.learning_rate},
        trainer_params=trainer,
        num_workers=0,
        seed=seed + 1,  # CAREamics refuses a seed of 0.
    )


def trainer_options(run: Run) -> dict[str, object]:
    """Return the arguments for Lightning's ``Trainer`` on the run's device."""
    devices = [run.device.index] if run.device.index else 1
    return {"accelerator": run.device.type, "devices": devices, "enable_model_summary": False}


@contextlib.contextmanager
def without_advice() -> Iterator[None]:
    """Hide CAREamics' warning about the tutorial's own batch size."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Batch normalization is used with batch size")
        yield


def train(
    run: Run, stack: tiff.Stack, channels: list[int], settings: Settings, progress: Progress, checkpoints: Checkpoints
) -> tuple[CAREamistMPS, dict[str, list[float | None]]]:
    """Train Noise2Void on some channels of the stack, and return it with each epoch's losses."""
    channel_count, stack = stack.voxels.shape[1], _only(stack, channels)
    config = configuration(stack, settings, run.seed, trainer_options(run))
    # A resumed run must have the same settings. Checkpoints store these keys, so they cannot be renamed.
    fixed = {"--seed": run.seed, "--quick": run.quick, "--n2v2": settings.n2v2, "--patch-size": settings.patch_size}
    fixed |= {"--batch-size": settings.batch_size, "--channel": [channel + 1 for channel in channels]}
    fixed |= {"number of channels": channel_count}
    planes = (stack.voxels[index] for index in np.ndindex(stack.voxels.shape[:3]))
    saver = SaveEachEpoch(checkpoints, fixed | {"shape of the stack": stack.voxels.shape, CONTENT: digest(planes)})
    callbacks = [progress, saver, brightness.FreezeBatchNorm()] if settings.freeze_batch_norm else [progress, saver]
    careamist = CAREamistMPS(config, work_dir=run.out / "training", callbacks=callbacks, enable_progress_bar=False)
    # The trainer has its device now. Checkpoints store these settings, and must serve on any other device too.
    careamist.config.training_config.trainer_params.update(accelerator="auto", devices=1)
    if earlier := checkpoints.load():
        saver.resume_from(earlier, careamist.model, settings.epochs)
        # CAREamics hands this to Lightning, which restores the optimiser and the epoch.
        careamist.checkpoint_path = checkpoints.path
    print(f"Patches of {settings.patch_size}, {settings.batch_size} to a batch, for {settings.epochs} epochs")
    with progress.bar("Training", unit="step"):
        careamist.train(train_data=as_samples(stack, len(settings.patch_size)))
    return careamist, saver.history


def denoise(
    careamist: CAREamistMPS, stack: tiff.Stack, channels: list[int], dimensions: int, checkpoint: Path | None = None
) -> np.ndarray:
    """Denoise some channels with a network of 2 or 3 ``dimensions``, and return the whole stack's TCZYX voxels.

    Raises:
        FloatingPointError: If the result is not finite.
    """
    (voxels,), _ = careamist.predict(as_samples(_only(stack, channels), dimensions), checkpoint=checkpoint)
    if not np.isfinite(voxels).all():
        raise FloatingPointError("The training diverged, so the result is not finite. Try another --seed.")
    if dimensions == 2:
        voxels = voxels.reshape(len(stack.voxels), -1, *voxels.shape[1:]).swapaxes(1, 2)
    if len(channels) < stack.voxels.shape[1]:
        denoised, voxels = voxels, stack.voxels.astype(np.float32)
        voxels[:, channels] = denoised
    return voxels


def _psnr_db(truth: np.ndarray, image: np.ndarray) -> float:
    return round(float(peak_signal_noise_ratio(truth, image, data_range=np.ptp(truth))), 2)


def main(
    run: Run,
    stack: tiff.Stack,
    channels: list[int],
    truth: np.ndarray | None,
    settings: Settings,
    checkpoints: Checkpoints,
) -> None:
    """Train, denoise, and write the plots and metrics.

    Args:
        run: The run, with its device and its folder.
        stack: The noisy stack.
        channels: The channels to denoise, sorted and counted from 0. The others are copied.
        truth: Its TCZYX voxels without noise, if they are known.
        settings: The run's settings.
        checkpoints: Where to save the model, and perhaps to resume from.

    Raises:
        ValueError: If the result of a full run has the wrong contrast. All files are written first.
    """
    progress = Progress(run)
    with without_advice():
        with run.step("Train"):
            careamist, history = train(run, stack, channels, settings, progress, checkpoints)
        with run.figures("loss"):
            plots.losses(history)
        with run.step("Denoise"), progress.bar("Denoising", unit="batch"):
            denoised = denoise(careamist, stack, channels, len(settings.patch_size), checkpoints.path)
            with run.file(f"denoised{stack.suffix}") as path:
                tiff.write(path, stack._replace(voxels=denoised))
    with run.figures("before_and_after"):
        plots.before_and_after(stack.voxels[0], denoised[0], channels)
    contrasts = brightness.contrasts(stack.voxels, denoised, channels)
    metrics: dict[str, object] = {
        "axes": stack.axes,
        "shape": dict(zip(tiff.AXES, denoised.shape, strict=True)),
        "denoised_channels": [channel + 1 for channel in channels],
        "loss": history,
        "contrast": contrasts,
    }
    if truth is not None:
        before, after = _psnr_db(truth, stack.voxels), _psnr_db(truth, denoised)
        metrics["psnr_db"] = {"input": before, "denoised": after}
        print(f"PSNR: {before} dB before, {after} dB after")
    failure = None
    if (fault := brightness.fault(contrasts, channels)) and run.quick:
        print(f"{fault} --quick only tries the steps: leave it out for a result to use.")
    elif fault:
        failure = f"{fault} Resume with more --epochs, or train with a larger --batch-size."
    run.finish(["careamics"], failure, settings=settings._asdict(), **metrics)
