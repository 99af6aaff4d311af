"""How much memory a device has for us, and whether a batch fits in it."""

import bisect
import math
import os
from collections.abc import Callable

import psutil
import torch

BUDGET = "MPS_PORTS_MEMORY_GB"


def users_budget() -> float | None:
    """Return the bytes that ``MPS_PORTS_MEMORY_GB`` allows, or None if it is not set.

    Raises:
        ValueError: If it is not a positive number.
    """
    if not (text := os.environ.get(BUDGET)):
        return None
    try:
        gigabytes = float(text)
    except ValueError:
        gigabytes = math.nan
    if not 0 < gigabytes < math.inf:
        raise ValueError(f"{BUDGET} must be a positive number of gigabytes, not {text!r}.")
    return gigabytes * 1e9


def total_memory(device: torch.device) -> int:
    """Return the bytes that a device could give if no other program used it."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return torch.mps.recommended_max_memory() if device.type == "mps" else psutil.virtual_memory().total


def capacity(device: torch.device) -> float:
    """Return the user's budget in bytes, or else the device's total memory."""
    return users_budget() or total_memory(device)


def require_batch_fits(
    batch_size: int, items: str, bytes_needed: Callable[[int], float], device: torch.device, advice: str, share: float
) -> None:
    """Refuse a batch that exceeds ``capacity(device)``, before any long work.

    Args:
        batch_size: The number of items in a batch.
        items: What they are, such as "rows".
        bytes_needed: Takes a batch size, and returns a low estimate of a step's bytes.
        device: The device that trains.
        advice: What else the user could do, such as "use a smaller patch_size".
        share: The share of the capacity that the suggested batch may fill, which allows for the estimate's error.

    Raises:
        MemoryError: If the batch cannot fit. The message names a batch size that would.
    """
    available = capacity(device)
    if bytes_needed(batch_size) <= available:
        return
    fitting = bisect.bisect_right(range(1, batch_size), share * available, key=bytes_needed)
    two_digits = fitting - fitting % 10 ** max(0, len(str(fitting)) - 2)
    remedy = (
        f"Pass batch_size={two_digits} or less, or"
        if fitting
        else f"No batch_size would do, as a batch of one needs {bytes_needed(1) / 1e9:.3g} GB, so"
    )
    raise MemoryError(
        f"A batch of {batch_size:,} {items} cannot fit in memory: it needs {bytes_needed(batch_size) / 1e9:.3g} GB, "
        f"and {device} has {available / 1e9:.3g} GB ({BUDGET} sets that). {remedy} {advice}."
    )


def free(device: torch.device) -> int:
    """Return the bytes that the device can give now. What torch has cached counts as free."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    available = psutil.virtual_memory().available
    if device.type != "mps":
        return available
    # A Mac's GPU shares its memory with every other program. macOS compresses idle ones to make room, so half of the
    # GPU's share can always be had.
    share = torch.mps.recommended_max_memory()
    room = min(share, max(share // 2, available + torch.mps.driver_allocated_memory()))
    return room - torch.mps.current_allocated_memory()
