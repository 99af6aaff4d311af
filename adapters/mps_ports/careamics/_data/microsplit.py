"""Round MicroSplit's targets to float32. From integer images its datasets give float64, which ``mps`` lacks.

``patch`` rounds in the datasets, which serves any training loop. ``port`` is given no dataset, so it rounds each
batch as the Lightning module uploads it.
"""

import numpy as np
import torch
from torch import Tensor, nn

from ..._core.device import default_device
from ..._core.wrapping import Method, wrapped
from .upload import hide_upload_override


def _get_item(upstream: Method, dataset: object, index: object) -> tuple[object, ...]:
    sample = upstream(dataset, index)
    if default_device().type != "mps":
        return sample
    return tuple(
        item.astype(np.float32) if isinstance(item, np.ndarray) and item.dtype == np.float64 else item
        for item in sample
    )


def _transfer_batch_to_device(
    upstream: Method, module: nn.Module, batch: object, device: torch.device, dataloader_idx: int
) -> object:
    if device.type == "mps" and isinstance(batch, list):  # This is what a data loader makes of a dataset's tuples.
        batch = [item.float() if isinstance(item, Tensor) and item.dtype == torch.float64 else item for item in batch]
    return upstream(module, batch, device, dataloader_idx)


def dataset_overrides(dataset_class: type) -> dict[str, Method]:
    """Return the new methods for one of MicroSplit's dataset classes."""
    return wrapped(dataset_class, {"__getitem__": _get_item})


def module_overrides(module_class: type) -> dict[str, Method]:
    """Return the new methods for a Lightning module that holds a LadderVAE, be it upstream's or the user's."""
    return hide_upload_override(wrapped(module_class, {"transfer_batch_to_device": _transfer_batch_to_device}))
