"""CAREamics' 3-D UNet. It is trained by CARE, because Noise2Void's random masks differ from one device to another."""

import tempfile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import NoTrial, Steps, Timing, Work, training

_SHAPE, _PATCH, _STEPS = (16, 32, 32), (8, 16, 16), 4
WORK = f"the 3-D UNet's gradients, {_STEPS} steps of CARE, and a prediction of {' × '.join(map(str, _SHAPE))} voxels"
TOLERANCE = 1e-3


def _config(device: torch.device, channels: int) -> Any:
    from careamics.config import create_advanced_care_config

    return create_advanced_care_config(
        experiment_name="doctor",
        data_type="array",
        axes="ZYX",
        patch_size=_PATCH,
        batch_size=2,
        num_epochs=1,
        num_steps=_STEPS,
        n_val_patches=2,
        num_workers=0,
        seed=1,
        # Adam would take full steps on the rounding noise that is the gradient of a bias before BatchNorm.
        optimizer="SGD",
        optimizer_params={"lr": 0.05},
        trainer_params={"accelerator": device.type, "devices": 1, "enable_model_summary": False},
        model_params={"num_channels_init": channels},
    )


def _classes() -> tuple[Any, Any]:
    """Return stock's class and the port's."""
    from careamics import CAREamist

    from .... import careamics as ported

    if not ported.IS_CURRENT:
        raise NoTrial("the trial needs careamics 0.2 or later")
    return CAREamist, ported.CAREamistMPS


def _denoise(cls: Any, device: torch.device, noisy: np.ndarray, clean: np.ndarray) -> list[Tensor]:
    config = _config(device, 8)
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        careamist = cls(config, work_dir=folder, enable_progress_bar=False)
        unet = careamist.model.model.to(device)
        x, target = (torch.from_numpy(volume)[None, None].to(device) for volume in (noisy, clean))
        gradients = torch.autograd.grad((unet(x) - target).square().mean(), list(unet.parameters()))
        careamist.train(train_data=noisy, train_data_target=clean)
        (denoised,), _ = careamist.predict(noisy)
    return [torch.cat([gradient.flatten() for gradient in gradients]), torch.tensor(denoised)]


def prepare(device: torch.device) -> tuple[Work, Work]:
    """Return stock's work on the CPU, and the port's on ``device``."""
    stock, ported = _classes()
    clean = np.sin(np.indices(_SHAPE) / 3).sum(0, dtype="float32")
    noisy = clean + np.random.default_rng(0).standard_normal(_SHAPE, "float32")
    return lambda: _denoise(stock, torch.device("cpu"), noisy, clean), lambda: _denoise(ported, device, noisy, clean)


def steps(device: torch.device, tiny: bool) -> Timing:
    """Train the 3-D UNet at its default width."""
    shape, channels = (_PATCH, 8) if tiny else ((16, 64, 64), 32)

    def on(cls: Any, place: torch.device) -> Steps:
        with tempfile.TemporaryDirectory() as folder:
            unet = cls(_config(place, channels), work_dir=folder, enable_progress_bar=False).model.model.to(place)
        patches = torch.randn(2, 1, *shape).to(place)
        return training(unet, lambda: unet(patches))

    stock, ported = _classes()
    work = f"training the 3-D UNet on two patches of {' × '.join(map(str, shape))} voxels"
    return work, on(stock, torch.device("cpu")), on(ported, device)
