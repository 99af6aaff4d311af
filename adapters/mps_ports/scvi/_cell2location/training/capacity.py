"""Decide before any long work how the counts are stored, and whether training fits in the device's memory."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from mps_ops import svi

from ...._core.memory import capacity, require_batch_fits
from ..._training.storage import largest_tensor_bytes, warn_of_streaming

# A step through Pyro holds this many float32 matrices of rows by genes at once.
_PYRO_MATRICES = 5


class Storage(NamedTuple):
    """How a run holds its counts, and whether Metal kernels compute on them."""

    kind: type[svi.Counts]
    kernel: bool


def _require_fit(bytes_needed: Callable[[int], float], rows: int, device: torch.device) -> None:
    require_batch_fits(rows, "rows", bytes_needed, device, "train on parts of the data", share=0.9)


def check_pyro_step(rows: int, genes: int, device: torch.device) -> None:
    """Raise a MemoryError if a step through Pyro over this many rows cannot fit."""
    _require_fit(lambda rows: 4 * _PYRO_MATRICES * rows * genes, rows, device)


def choose_storage(model: svi.CountModel, statistics: svi.CountStatistics, rows: int) -> Storage:
    """Return the fastest storage that fits beside steps of this many rows.

    Raises:
        MemoryError: If the model does not fit even with its counts streamed from the host.
    """
    device = model.device
    buffer_limit = largest_tensor_bytes(device)
    if 8 * model.size > buffer_limit:
        raise MemoryError(
            f"The model's parameters take {8 * model.size / 1e9:.3g} GB, and one buffer on {device} holds "
            f"{buffer_limit / 1e9:.3g} GB. Train on parts of the data."
        )

    def bytes_needed(storage: Storage, rows: int) -> int:
        counts = sum(storage.kind.buffer_bytes(statistics, rows, device))
        return counts + svi.Fit.bytes_needed(model, rows, storage.kernel)

    for kind in (svi.SparseCounts, svi.DenseCounts) if statistics.is_sparse else (svi.DenseCounts, svi.SparseCounts):
        if max(kind.buffer_bytes(statistics, rows, device)) > min(buffer_limit, capacity(device)):
            continue
        storage = Storage(kind, model.has_kernels(kind))
        # On a GPU, only kernels can read sparse counts.
        is_readable = storage.kernel or kind is svi.DenseCounts or device.type == "cpu"
        if is_readable and bytes_needed(storage, rows) <= capacity(device):
            return storage

    streamed = Storage(svi.StreamedCounts, model.has_kernels(svi.StreamedCounts))
    _require_fit(lambda rows: bytes_needed(streamed, rows), rows, device)
    warn_of_streaming(device)
    return streamed
