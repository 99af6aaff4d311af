"""The Lightning hooks that prepare training, overlap loading with the backward pass, and fuse Adam."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from careamics.dataset.image_region_data import ImageRegionData
from careamics.lightning.data import CareamicsDataModule
from careamics.lightning.modules import CAREamicsModule

from ..._core.adam import fuse_adam
from ..._core.fallback import report_fallback
from ..._core.wrapping import Method
from .._data.prefetch import allow_prefetching, prefetching
from .._network import memory
from .._network.geometry import has_known_geometry
from . import masking


def trainer_of(module: CAREamicsModule) -> Any:
    """Return the module's trainer, or None if it has none."""
    try:
        return module.trainer
    except RuntimeError:
        return None


def prepare_to_fit(module: CAREamicsModule, datamodule: CareamicsDataModule) -> None:
    """Turn prefetching on, and raise ``MemoryError`` if a batch cannot fit on the device."""
    if module.trainer.world_size == 1:
        allow_prefetching(datamodule)
    else:
        report_fallback("careamics", "Loading a batch", "the trainer has several processes")
    if has_known_geometry(module.model):
        memory.check_batch_fits(
            module.model,
            batch_size=min(datamodule.batch_size, len(datamodule.train_dataset)),
            patch_size=datamodule.config.patching.patch_size,
            device=module.trainer.strategy.root_device,
            bytes_per_value=2 if "16" in str(module.trainer.precision) else 4,
        )


def _mask_input(module: CAREamicsModule, batch: Sequence[ImageRegionData]) -> None:
    masker = masking.ported_masker(module)
    if masker is not None and isinstance(batch[0], ImageRegionData):
        masking.mask_ahead(masker, batch[0].data)


def backward(upstream: Method, module: CAREamicsModule, *arguments: object, **options: object) -> None:
    """Load and mask the next batch during the backward pass."""
    trainer, loader = trainer_of(module), None
    # Loading beyond the epoch's last batch would use up random numbers that upstream does not.
    if trainer and trainer.training and trainer.fit_loop.epoch_loop.batch_idx + 1 < trainer.num_training_batches:
        loader = trainer.train_dataloader
    with (
        # With one device, autograd's second thread only adds the time to hand the work over.
        torch.autograd.set_multithreading_enabled(False),
        prefetching(loader, module.device, prepare=functools.partial(_mask_input, module)),
    ):
        upstream(module, *arguments, **options)


def configure_optimizers(upstream: Method, module: CAREamicsModule) -> object:
    """Fuse Adam unless the user chose an implementation."""
    configuration = upstream(module)
    if isinstance(configuration, dict):
        fuse_adam(configuration.get("optimizer"))
    return configuration
