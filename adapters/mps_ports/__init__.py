"""Ports of scientific PyTorch models to Apple GPUs. Each framework has a subpackage."""

from ._patching import patch, unpatch
from ._status import status

__all__ = ["patch", "status", "unpatch"]
