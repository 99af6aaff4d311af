"""The fused layers that a rewritten graph calls. Each takes ``out``, which may be a slice of a concatenation."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...images import Conv, Epilogue, conv2d, finish_sums, separable_conv2d
from ...volumes import conv3d_with_epilogue, conv_transpose3d

Sizes = tuple[int, ...]


class Geometry(NamedTuple):
    """A convolution's settings, with a number for each spatial axis. Only a transposed one has ``output_padding``."""

    window: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int
    output_padding: Sizes | None

    @property
    def is_plain(self) -> bool:
        """Whether it is neither dilated nor transposed."""
        return set(self.dilation) == {1} and self.output_padding is None

    @property
    def is_square(self) -> bool:
        """Whether it is a plain 2-D one that treats both axes alike."""
        return self.is_plain and len(self.window) == 2 and all(len(set(sizes)) == 1 for sizes in self[:3])


class Convolution(NamedTuple):
    """A convolution with what follows it. ``plans`` is a dictionary in which the 2-D ops keep their plan for it."""

    weight: Tensor
    geometry: Geometry
    epilogue: Epilogue
    plans: dict[Any, Any]

    def as_square(self) -> Conv:
        stride, padding, _, groups, _ = self.geometry[1:]
        return Conv(self.weight, stride[0], padding[0], groups, self.epilogue, self.plans)


def convolve(x: Tensor, layer: Convolution, residual: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Apply any 2-D or 3-D convolution with its epilogue."""
    weight, (window, stride, padding, dilation, groups, output_padding), epilogue, _ = layer
    if layer.geometry.is_square:
        return conv2d(x, layer.as_square(), residual, out)
    if len(window) == 3 and layer.geometry.is_plain:
        return conv3d_with_epilogue(x, weight, stride, padding, groups, epilogue, residual, out)
    # mps is wrong on a slice of the channels and with strided filters: pytorch's issues 169342 and 192212.
    x, weight = x.contiguous(), weight.contiguous()
    if output_padding is not None and dilation == (1, 1, 1):
        sums = conv_transpose3d(x, weight, None, stride, padding, output_padding, groups)
    else:
        extra = output_padding or (0,) * len(window)
        sums = torch.convolution(x, weight, None, stride, padding, dilation, output_padding is not None, extra, groups)
    return finish_sums(sums, epilogue, residual, out)


def convolve_separable(
    x: Tensor, depthwise: Convolution, pointwise: Convolution, residual: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Apply two square convolutions, of which the first has groups."""
    return separable_conv2d(x, depthwise.as_square(), pointwise.as_square(), residual, out)
