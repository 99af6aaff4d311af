"""Convolution, normalisation, pooling and upsampling, for batches of 3-D images."""

from .batch_norm3d import is_faster_flat
from .conv3d import conv3d as autotuned_conv3d
from .conv3d import conv3d_with_epilogue
from .conv_transpose3d import conv_transpose3d
from .max_pool3d import max_pool3d
from .upsample_trilinear3d import upsample_trilinear3d
from .upsampled_conv3d import upsample_and_convolve

# Only max_pool3d and upsample_trilinear3d are public. The rest is exported for the adapters.
__all__ = [
    "autotuned_conv3d",
    "conv3d_with_epilogue",
    "conv_transpose3d",
    "is_faster_flat",
    "max_pool3d",
    "upsample_and_convolve",
    "upsample_trilinear3d",
]
