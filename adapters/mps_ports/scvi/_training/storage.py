"""Choose how a run keeps the counts on the device."""

import logging

import torch

from mps_ops import svi
from mps_ops.runtime import largest_buffer_bytes

from ..._core.memory import capacity

logger = logging.getLogger(__name__)


def largest_tensor_bytes(device: torch.device) -> float:
    """Return the size of the largest tensor that fits in one buffer and has under 2^31 elements, as kernels need."""
    return min(4 * (2**31 - 1), largest_buffer_bytes(device))


def warn_of_streaming(device: torch.device) -> None:
    """Tell the user that the counts stay on the host."""
    logger.warning("The counts do not fit on %s, so each step reads its rows anew, which is much slower.", device)


def smallest_storage(statistics: svi.CountStatistics, rows: int, device: torch.device) -> type[svi.Counts] | None:
    """Return the storage for a model that reads sparse counts as quickly as dense ones, in steps of this many rows.

    The counts may take half of the device's memory. If they need more, there is none.
    """
    kinds: list[type[svi.Counts]] = [svi.DenseCounts, svi.SparseCounts]
    # The first buffer holds the counts themselves.
    sizes = {kind: kind.buffer_bytes(statistics, rows, device)[0] for kind in kinds}
    smallest = min(sizes, key=sizes.__getitem__)
    return smallest if sizes[smallest] <= min(largest_tensor_bytes(device), capacity(device) / 2) else None
