"""Refuse a batch that cannot fit in memory."""

import torch

from .._shared.limits import require_memory

# Low estimates of the bytes for each pixel of the input, in a model of width 1. They grow with the width.
_BYTES_TO_TRAIN = 3000
_BYTES_TO_DETECT = 300


def require_room(images: int, size: tuple[int, int], width: float, device: torch.device, *, training: bool) -> None:
    """Raise ``MemoryError`` if ``device`` is too small for a batch of ``images`` in a model of this ``width``."""
    needed = images * size[0] * size[1] * width * (_BYTES_TO_TRAIN if training else _BYTES_TO_DETECT)
    require_memory(f"A batch of {images:,} at {size[1]} × {size[0]}", needed, "Lower --batch-size or --size.", device)
