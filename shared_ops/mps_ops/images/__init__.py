"""Convolutions, norms, activations and pooling, for batches of 2-D images."""

from .conv2d import AUTOTUNER as _CONV2D_AUTOTUNER
from .conv2d import GATES as _CONV2D_GATES
from .conv2d import Conv, conv2d
from .conv_block import BLOCK_AUTOTUNER as _BLOCK_AUTOTUNER
from .conv_block import GATE as _BLOCK_GATE
from .conv_block import NORM_AUTOTUNER as _NORM_AUTOTUNER
from .conv_block import batch_norm_activation, conv_block
from .epilogue import GATES as _EPILOGUE_GATES
from .epilogue import Epilogue, apply_epilogue, can_fuse_epilogue
from .pyramid_pool import GATES as _PYRAMID_POOL_GATES
from .pyramid_pool import pyramid_pool
from .separable_conv2d import AUTOTUNER as _SEPARABLE_CONV2D_AUTOTUNER
from .separable_conv2d import GATES as _SEPARABLE_CONV2D_GATES
from .separable_conv2d import separable_conv2d
from .winograd_conv2d import GATE as _WINOGRAD_GATE
from .winograd_conv2d import filter_transform

# What mps_ops.runtime.registry lists for this folder.
GATES = (
    *_EPILOGUE_GATES.values(),
    *_CONV2D_GATES.values(),
    *_SEPARABLE_CONV2D_GATES.values(),
    *_PYRAMID_POOL_GATES.values(),
    _WINOGRAD_GATE,
    _BLOCK_GATE,
)
AUTOTUNERS = (_CONV2D_AUTOTUNER, _SEPARABLE_CONV2D_AUTOTUNER, _NORM_AUTOTUNER, _BLOCK_AUTOTUNER)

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
