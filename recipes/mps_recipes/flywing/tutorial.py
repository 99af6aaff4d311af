"""The steps of CAREamics' flywing tutorial, with its settings."""

import csv
import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from careamics.config import create_advanced_n2v_config
from skimage.metrics import peak_signal_noise_ratio

from mps_ports.careamics import CAREamistMPS

from .._run import Run
from . import brightness, plots, tiff

# The smallest side at which each 2-D patch has a hidden pixel, and the fewest patches that leave one to validate on.
_LEAST_SIDE, _LEAST_PATCHES = 24, 4
_SAFE_CELLS, _SAFE_SPOTS = 4, 20


class Settings(NamedTuple):
    patch_size: tuple[int, ...] = (16, 64, 64)
    batch_size: int = 2
    epochs: int = 50
    steps: int | None = None
    validation_patches: int = 10
    channels: int = 32
    hidden_percent: float = 0.2
    learning_rate: float = 1e-3
    n2v2: bool = False
    settle: bool = False


QUICK = Settings(
    (8, 32, 32), epochs=12, steps=20, validation_patches=4, channels=8, hidden_percent=3, learning_rate=5e-3
)


def _patches(stack: tiff.Stack, patch: tuple[int, ...]) -> int:
    times, _, *shape = stack.voxels.shape
    return times * math.prod(length // size for length, size in zip(shape, (1, *patch)[-3:], strict=True))


def fitting_patch(stack: tiff.Stack, largest: tuple[int, ...]) -> tuple[int, ...]:
    """A stack of fewer than 4 slices is denoised slice by slice."""
    depth, height, width = stack.voxels.shape[2:]
    slices = [min(largest[0], depth // 4 * 4)] if depth >= 4 else []
    for side in range(largest[-1], _LEAST_SIDE - 1, -4):
        if _patches(stack, patch := (*slices, side, side)) >= _LEAST_PATCHES:
            return patch
    raise ValueError(
        f"With the axes {stack.axes}, the stack's ZYX is {(depth, height, width)}. That is too small to learn from: "
        f"it must hold {_LEAST_PATCHES} patches of {_LEAST_SIDE} × {_LEAST_SIDE} pixels. Check --axes."
    )


def as_samples(stack: tiff.Stack, settings: Settings) -> np.ndarray:
    """SCZYX or, for 2-D patches, SCYX with a sample for each slice."""
    if len(settings.patch_size) == 3:
        return stack.voxels
    return stack.voxels.swapaxes(1, 2).reshape(-1, stack.voxels.shape[1], *stack.voxels.shape[3:])


def _hidden_percent(settings: Settings) -> float:
    """A batch with no hidden voxel has a loss of NaN. A patch has one if it spans cells of the grid, or holds many.

    One cell is too few: through careamics 0.3.2, a voxel that draws its own value does not count as hidden.
    """
    patch, voxels = settings.patch_size, math.prod(settings.patch_size)
    spanning = 101 * max(1 / min(patch) ** len(patch), _SAFE_CELLS / voxels)
    return max(settings.hidden_percent, min(spanning, 100 * _SAFE_SPOTS / voxels))


def configuration(stack: tiff.Stack, settings: Settings, seed: int, trainer: dict[str, Any]) -> Any:
    patches = _patches(stack, settings.patch_size)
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
        masked_pixel_percentage=_hidden_percent(settings),
        model_params={"num_channels_init": settings.channels},
        optimizer_params={"lr": settings.learning_rate},
        trainer_params=trainer,
        num_workers=0,
        seed=seed + 1,  # CAREamics refuses 0
    )


def _history(careamist: Any) -> dict[str, list[float]]:
    """``get_losses`` returns something else in each release, but the file is the same."""
    with (Path(careamist.trainer.logger.log_dir) / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    columns = {"training": "train_loss_epoch", "validation": "val_loss"}
    return {name: [float(row[column]) for row in rows if row.get(column)] for name, column in columns.items()}


def train(run: Run, stack: tiff.Stack, settings: Settings) -> Any:
    trainer = {
        "accelerator": run.device.type,
        "devices": [run.device.index] if run.device.index else 1,
        "enable_model_summary": False,
    }
    config = configuration(stack, settings, run.seed, trainer)
    callbacks = [brightness.Settle()] if settings.settle else []
    careamist = CAREamistMPS(config, work_dir=run.out / "training", callbacks=callbacks)
    print(f"Patches of {settings.patch_size}, {settings.batch_size} to a batch, for {settings.epochs} epochs")
    careamist.train(train_data=as_samples(stack, settings))
    with run.file("model.ckpt") as path:
        careamist.trainer.save_checkpoint(path)
    return careamist


def denoise(run: Run, careamist: Any, stack: tiff.Stack, settings: Settings) -> np.ndarray:
    (voxels,), _ = careamist.predict(as_samples(stack, settings), checkpoint=run.out / "model.ckpt")
    if not np.isfinite(voxels).all():
        raise FloatingPointError("The training diverged, so the result is not finite. Try another --seed.")
    if len(settings.patch_size) == 2:
        voxels = voxels.reshape(len(stack.voxels), -1, *voxels.shape[1:]).swapaxes(1, 2)
    with run.file(f"denoised{stack.suffix}") as path:
        tiff.write(path, stack._replace(voxels=voxels))
    return voxels


def main(run: Run, stack: tiff.Stack, truth: np.ndarray | None, settings: Settings) -> None:
    with warnings.catch_warnings():
        # Lightning's advice on data loaders and logging, none of which a user of this recipe can act on.
        warnings.filterwarnings("ignore", module=".*lightning")
        warnings.filterwarnings("ignore", ".*Batch normalization is used with batch size")  # the tutorial's own
        with run.step("Train"):
            careamist = train(run, stack, settings)
            history = _history(careamist)
        with run.figures("loss"):
            plots.losses(history)
        with run.step("Denoise"):
            denoised = denoise(run, careamist, stack, settings)
    with run.figures("before_and_after"):
        plots.before_and_after(stack.voxels[0], denoised[0])
    metrics: dict[str, Any] = {
        "axes": stack.axes,
        "shape": dict(zip(tiff.AXES, denoised.shape, strict=True)),
        "loss": history,
        "contrast": brightness.check(stack.voxels, denoised),
    }
    if truth is not None:
        images = {"input": stack.voxels, "denoised": denoised}
        ratios = {name: peak_signal_noise_ratio(truth, x, data_range=np.ptp(truth)) for name, x in images.items()}
        metrics["psnr_db"] = {name: round(float(ratio), 2) for name, ratio in ratios.items()}
        print("PSNR: {input} dB before, {denoised} dB after".format(**metrics["psnr_db"]))
    run.finish(["careamics"], settings=settings._asdict(), **metrics)
