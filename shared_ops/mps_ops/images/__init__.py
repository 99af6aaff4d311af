"""Convolutions, norms, activations and pooling, for batches of 2-D images."""

from .conv2d import Conv, conv2d
from .conv_block import batch_norm_activation, conv_block
from .epilogue import Epilogue, apply_epilogue, can_fuse_epilogue
from .pyramid_pool import pyramid_pool
from .separable_conv2d import separable_conv2d
from .winograd_conv2d import filter_transform

# These are for the adapters and the ops on volumes, and are not public. Only batch_norm_activation and
# conv_block have gradients.
__all__ = [
    "Conv",
    "Epilogue",
    "apply_epilogue",
    "batch_norm_activation",
    "can_fuse_epilogue",
    "conv2d",
    "conv_block",
    "filter_transform",
    "pyramid_pool",
    "separable_conv2d",
]
