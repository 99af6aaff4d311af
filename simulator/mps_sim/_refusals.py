"""Calls that a Mac refuses although the operator exists.

Each rule holds for the releases whose macOS binaries contain the error's text, or whose own tests expect the error.
"""

from typing import Any

import torch

from ._rules import Rule


def _transposed_3d(call: Any) -> bool:
    return call.transposed and call.input.dim() == 5


def _uneven_pooling(call: Any) -> bool:
    sizes = zip(call.input.shape[-2:], call.output_size, strict=True)
    return any(min(pair) > 0 and max(pair) % min(pair) for pair in sizes)


def _not_float(call: Any) -> bool:
    return not (call.input.is_floating_point() or call.input.is_complex())


REFUSALS = [
    Rule("convolution _convolution", _transposed_3d, "ConvTranspose 3D is not supported on MPS", last=7),
    Rule(
        "convolution _convolution",
        lambda call: _transposed_3d(call) and call.input.dtype in (torch.float16, torch.bfloat16),
        "ConvTranspose 3D with BF16 or FP16 types is not supported on MPS",
        first=8,
    ),
    Rule(
        "scatter_reduce scatter_reduce_",
        lambda call: call.reduce in ("amin", "amax") and call.input.dtype == torch.int64,
        "not supported for torch.int64",
        last=12,
    ),
    Rule(
        "scatter_reduce scatter_reduce_",
        lambda call: call.reduce in ("amin", "amax") and call.input.dtype == torch.int32,
        "not supported for torch.int32 before macOS 15",
        last=12,
        before_macos=(15, 0),
    ),
    Rule(
        "index_reduce index_reduce_",
        lambda call: call.input.dtype == torch.int64,
        "index_reduce for MPS does not support torch.long dtype",
        first=12,
    ),
    Rule(
        "_adaptive_avg_pool2d",
        _uneven_pooling,
        "Adaptive pool MPS: input sizes must be divisible by output sizes.",
        last=15,
    ),
    Rule(
        "grid_sampler_2d",
        lambda call: call.padding_mode == 1,
        "MPS: Unsupported Border padding mode",
        last=10,
    ),
    Rule(
        "grid_sampler_2d",
        lambda call: call.interpolation_mode == 2,
        "MPS: Unsupported Bicubic interpolation",
        last=10,
    ),
    Rule("linear", _not_float, "MPS device does not support linear for non-float inputs"),
    Rule("addmm addmm_", _not_float, "MPS device does not support addmm for non-float input", last=8),
    Rule(
        "addbmm addbmm_ baddbmm baddbmm_",
        _not_float,
        "MPS device does not support addbmm or baddbmm for non-float inputs",
        last=10,
    ),
    Rule("gather", lambda call: call.sparse_grad, "sparse_grad not supported in MPS yet", last=12),
    Rule(
        "copy_",
        lambda call: call.src.is_mps and call.input.dtype == torch.float64,
        "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.",
        first=13,
        last=13,
        error=TypeError,
    ),
    *(
        Rule(
            f"_{op}_backward",
            lambda call: call.grad.dtype == torch.float16,
            f"MPS does not support {op} backward with float16 inputs.",
        )
        for op in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
    ),
]
