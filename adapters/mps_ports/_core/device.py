"""The device that a port uses when none is named, and what it is called."""

import torch

from .mac import this_mac


def default_device() -> torch.device:
    """Return ``mps`` if there is one, else ``cuda``, else ``cpu``."""
    if torch.backends.mps.is_available():
        return torch.device("mps")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def gpu_name(device: torch.device) -> str | None:
    """Return the GPU's name, such as "Apple M2", or None for the CPU and for a simulated ``mps`` device."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return mac.chip if device.type == "mps" and (mac := this_mac()) else None
