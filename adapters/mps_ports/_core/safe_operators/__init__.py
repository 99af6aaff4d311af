"""Serve all code on ``mps`` with our version of each operator that its torch release lacks or gets silently wrong.

table.py lists the cures, and dispatcher.py gives them to torch's dispatcher. So they serve autograd's own calls and
compiled extensions too, and an operator without a cure gets no slower.
"""

import torch

from ..changes import Change, together
from ..on_import import when_imported
from .dispatcher import Registration
from .table import TORCH_CURES, TORCHVISION_CURES

_OF_TORCH, _OF_TORCHVISION = Registration("aten", TORCH_CURES), Registration("torchvision", TORCHVISION_CURES)


def safe_operators() -> Change:
    """Return the change that puts the cures in force. They stay until the last such change is undone."""
    if not torch.backends.mps.is_available():
        return together([])
    return together([_OF_TORCH.hold(), when_imported("torchvision.ops", lambda _: [_OF_TORCHVISION.hold()])])
