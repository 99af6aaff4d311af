"""Our versions of the hooks of CAREamics' Lightning modules, from careamics 0.2 on.

Each function here and in the subfolders' ``hooks.py`` takes upstream's method, the module, and the hook's arguments.
"""

import torch
from careamics.dataset.image_region_data import ImageRegionData
from careamics.lightning.data import CareamicsDataModule
from careamics.lightning.modules import CAREamicsModule

from .._core.fallback import NotCovered, report_fallback, report_fast_path
from .._core.guard import is_original
from .._core.wrapping import Method, wrapped
from ._compat import LIGHTNING_MODULES
from ._data.checks import check_images
from ._data.upload import hide_upload_override
from ._prediction import hooks as prediction
from ._training import hooks as training
from ._training import masking, step_logs

# The base class of CAREamics' modules, which its releases take from two packages of Lightning.
_LIGHTNING_MODULE = next(base for base in LIGHTNING_MODULES[0].__mro__ if base.__name__ == "LightningModule")


def _careamics_datamodule(module: CAREamicsModule) -> CareamicsDataModule | None:
    """Return the trainer's data module, or None if the user brings their own data loading."""
    datamodule = getattr(training.trainer_of(module), "datamodule", None)
    return datamodule if isinstance(datamodule, CareamicsDataModule) else None


def _prepare_data(upstream: Method, module: CAREamicsModule) -> None:
    upstream(module)
    if datamodule := _careamics_datamodule(module):
        try:
            check_images(datamodule, supervised=not hasattr(module, "n2v_manipulate"))
        except NotCovered as reason:
            report_fallback("careamics", "Checking the images", reason)


def _setup(upstream: Method, module: CAREamicsModule, stage: str) -> None:
    upstream(module, stage)
    if stage == "fit" and (datamodule := _careamics_datamodule(module)):
        training.prepare_to_fit(module, datamodule)


def _transfer_batch_to_device(
    upstream: Method, module: CAREamicsModule, batch: object, device: torch.device, dataloader_idx: int
) -> object:
    """Upload only the images. Lightning would also upload each number of their metadata, and wait for every copy."""
    if device.type == "cpu":
        return upstream(module, batch, device, dataloader_idx)
    if not is_original(_LIGHTNING_MODULE, "transfer_batch_to_device", upstream):
        report_fallback("careamics", "Uploading a batch", "the module has its own transfer_batch_to_device")
        return upstream(module, batch, device, dataloader_idx)
    if not (isinstance(batch, tuple | list) and all(isinstance(region, ImageRegionData) for region in batch)):
        report_fallback("careamics", "Uploading a batch", "it does not come from a CAREamics dataset")
        return upstream(module, batch, device, dataloader_idx)

    report_fast_path("careamics", "Uploading a batch", "only the images, without their metadata")
    predicting = getattr(training.trainer_of(module), "predicting", False)
    if predicting and prediction.predicts_in_tiles(module):
        return batch  # The predictor uploads one tile at a time.
    masker = None if predicting else masking.ported_masker(module)
    uploaded = []
    for position, region in enumerate(batch):
        # The first region is the input, and the second is the target, if there is one.
        if masker is not None and position == 0:
            data = masking.upload_with_mask(masker, region.data, device)
        else:
            data = upstream(module, region.data, device, dataloader_idx)
        uploaded.append(region._replace(data=data))
    return uploaded


def overrides(module_class: type) -> dict[str, Method]:
    """Return the new methods for one of CAREamics' Lightning module classes, or for a user's subclass."""
    wrappers: dict[str, Method] = {
        "prepare_data": _prepare_data,
        "setup": _setup,
        "transfer_batch_to_device": _transfer_batch_to_device,
        "log": step_logs.log,
        "on_train_epoch_start": step_logs.on_train_epoch_start,
        "backward": training.backward,
        "on_after_backward": step_logs.on_after_backward,
        "configure_optimizers": training.configure_optimizers,
        "predict_step": prediction.predict_step,
        "on_predict_end": prediction.on_predict_end,
    }
    return hide_upload_override(wrapped(module_class, wrappers))
