"""Convolutions, norms, activations and pooling, for batches of 2-D images. Some take volumes too."""

from . import winograd
from .conv2d import Conv, conv2d
from .conv_block import batch_norm_activation, conv_block
from .epilogue import Epilogue, apply_epilogue, finish_sums, output_arguments, plain_epilogue
from .group_norm import GroupNorm, group_norm
from .kernels import MAX_PRODUCTS, as_buffer, checked_output
from .pyramid_pool import pyramid_pool
from .resample import max_pool2d, upsample
from .separable_conv2d import separable_conv2d
from .trained_conv2d import prefers_winograd

# These are for the adapters, the compiler and the ops on volumes, and are not public. Only batch_norm_activation,
# conv_block and winograd.winograd_conv have gradients.
__all__ = [
    "MAX_PRODUCTS",
    "Conv",
    "Epilogue",
    "GroupNorm",
    "apply_epilogue",
    "as_buffer",
    "batch_norm_activation",
    "checked_output",
    "conv2d",
    "conv_block",
    "finish_sums",
    "group_norm",
    "max_pool2d",
    "output_arguments",
    "plain_epilogue",
    "prefers_winograd",
    "pyramid_pool",
    "separable_conv2d",
    "upsample",
    "winograd",
]
