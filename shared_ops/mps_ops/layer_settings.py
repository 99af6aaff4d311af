"""Read a layer's settings in any of torch's spellings, and decide which ones our poolings and upsamplings cover.

The ported layers, the safe operators and the fuser all ask here. It is not part of the public API.
"""

from collections.abc import Sequence
from typing import Any


def per_axis(setting: Any, axes: int = 3) -> tuple[Any, ...]:
    """Return a value for each spatial axis. The setting has one for all, bare or in a sequence, or one for each."""
    # In torch 2.7, torch.compile cannot follow a union of types.
    values = tuple(setting) if isinstance(setting, (tuple, list)) else (setting,)
    return values * axes if len(values) == 1 else values


def common_size(setting: Any) -> Any:
    """Return the one number that a size, stride or scale has along all axes, or None if they differ."""
    values = set(per_axis(setting))
    return values.pop() if len(values) == 1 else None


def square_pooling(
    axes: int, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> tuple[int, int, int] | None:
    """Return the window, stride and padding of a max pooling that our kernels cover, or else None.

    Those treat all of the 2 or 3 spatial ``axes`` alike, and pad only in 2-D. The other arguments are torch's.
    """
    steps = kernel_size if stride is None or not per_axis(stride) else stride
    settings = [per_axis(each, axes) for each in (kernel_size, steps, padding, dilation)]
    if ceil_mode or any(len(each) != axes or common_size(each) is None for each in settings):
        return None
    window, step, margin, gap = [int(each[0]) for each in settings]
    return (window, step, margin) if step > 0 and gap == 1 and (axes == 2 or margin == 0) else None


def is_doubling(size: Any, scale_factor: Any, align_corners: bool | None, sides: Sequence[int] = ()) -> bool:
    """Return whether an upsampling doubles each side, as our kernels do.

    The first three arguments are those of ``interpolate``. A ``size`` counts only beside the input's spatial ``sides``.
    """
    if align_corners or (scale_factor is not None and common_size(scale_factor) != 2):
        return False
    if size is None:
        return scale_factor is not None
    return len(sides) > 0 and per_axis(size, len(sides)) == tuple(2 * side for side in sides)
