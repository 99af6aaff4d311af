"""A transposed 3-D convolution computed as a transposed 2-D one.

``mps`` refuses the 3-D one in torch 2.7, and in half precision in later releases. Along the depth it equals an
ordinary convolution, with the taps reversed, of a volume that has ``stride - 1`` empty slices between its own. So the
slices are stacked as in ``conv3d.py``, and only the height and the width are left to transpose.
"""

import torch
from torch import Tensor
from torch.nn import functional

from .conv3d import UNSAFE_CONV2D_SIZE, StackLayout, Triple, stack_slices


def _spread_slices(x: Tensor, stride: int) -> Tensor:
    """Put ``stride - 1`` slices of zeros after each slice, and return a contiguous tensor."""
    if stride > 1:
        x = torch.stack([x, *[torch.zeros_like(x)] * (stride - 1)], 3).flatten(2, 3)
    return x.contiguous()


def conv_transpose3d(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Triple, padding: Triple, output_padding: Triple, groups: int
) -> Tensor:
    """Compute torch's ``conv_transpose3d``, which on ``mps`` is done with ``conv_transpose2d``.

    Args:
        x: The input, of shape ``(batch, channels, depth, height, width)``, or without the batch.
        weight: The filters, of shape ``(channels, out_channels / groups, taps, filter_height, filter_width)``.
        bias: One number for each output channel, or None.
        stride: The step in the output along the depth, the height and the width.
        padding: The voxels cut from both ends of each of the output's axes.
        output_padding: The voxels added at the far end of each.
        groups: The number of groups of channels that are convolved separately.

    Returns:
        A tensor of shape ``(batch, out_channels, out_depth, out_height, out_width)``, or without the batch.

    Raises:
        ValueError: If, on ``mps``, ``x`` does not suit the filters or the output would have no slices.
    """
    if not x.is_mps:
        return functional.conv_transpose3d(x, weight, bias, stride, padding, output_padding, groups)
    channels, _, taps, _, _ = weight.shape
    if x.dim() not in (4, 5) or x.shape[-4] != channels or 0 in x.shape[-3:]:
        raise ValueError(
            f"This transposed convolution takes a shape (batch, {channels}, depth, height, width) with no empty side, "
            f"not {tuple(x.shape)}."
        )
    if x.dim() == 4:
        return conv_transpose3d(x[None], weight, bias, stride, padding, output_padding, groups)[0]
    planes = (x.shape[2] - 1) * stride[0] + taps - 2 * padding[0] + output_padding[0]
    if planes < 1:
        raise ValueError(f"A padding of {padding[0]} leaves no output from a depth of {x.shape[2]}.")
    layout = StackLayout(planes, taps, stride=1, offset=padding[0] - (taps - 1))
    weight_2d = weight.flip(2).transpose(1, 2).flatten(0, 1).contiguous()

    def convolve(volumes: Tensor) -> Tensor:
        images = stack_slices(_spread_slices(volumes, stride[0]), layout)
        out = functional.conv_transpose2d(images, weight_2d, bias, stride[1:], padding[1:], output_padding[1:], groups)
        return out.unflatten(0, (len(volumes), planes)).transpose(1, 2)

    safe_batch = max(1, (UNSAFE_CONV2D_SIZE - 1) // planes)
    out = convolve(x) if len(x) <= safe_batch else torch.cat([convolve(part) for part in x.split(safe_batch)])
    return out.contiguous()
