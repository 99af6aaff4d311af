"""The start of a UNet's decoder block: upsample, concatenate with the skip connection, and convolve.

Upsampling treats each channel alike, so the filters can mix the channels before it, on an eighth of the voxels. That
gives a coarse volume for each of the 27 taps, and one kernel then upsamples, shifts and sums those. The skip connection
is convolved by itself and added in the same kernel, so neither the upsampled volume nor the concatenation is ever made.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._checks import require_shapes
from .._registration import registered
from ..runtime import Autotuner, KernelGate, Library, is_traced
from .conv3d import AUTOTUNER as CONV3D_AUTOTUNER
from .conv3d import conv3d
from .upsample_trilinear3d import AUTOTUNER as UPSAMPLE_AUTOTUNER
from .upsample_trilinear3d import upsample_trilinear3d
from .voxels import MAX_ELEMENTS, probe_values

_LIBRARY = Library.from_files("volumes/voxels.metal", "volumes/upsampled_conv3d.metal")
_TAPS, _OUTPUTS_PER_INPUT = 27, 8
_ONES, _ZEROS = (1, 1, 1), (0, 0, 0)


def _empty_sums(tap_volumes: Tensor, *_: object) -> Tensor:
    batch, channels, *sides = tap_volumes.shape
    return tap_volumes.new_empty(batch, channels // _TAPS, *(2 * side for side in sides))


def _empty_taps(fine: Tensor) -> Tensor:
    batch, channels, *sides = fine.shape
    return fine.new_empty(batch, channels * _TAPS, *(side // 2 for side in sides))


@registered("sum_taps", _empty_sums)
def _sum_taps(tap_volumes: Tensor, skip_term: Tensor | None, bias: Tensor | None, relu: bool) -> Tensor:
    """Turn ``(batch, filters * 27, depth, height, width)`` into ``(batch, filters, 2 * depth, 2 * height, ...)``."""
    out, count, sides = _empty_sums(tap_volumes), tap_volumes.numel() // _TAPS, tap_volumes.shape[2:]
    require_shapes("conv_before_upsample", skip=(skip_term, out.shape), bias=(bias, out.shape[1:2]))
    tensors = tap_volumes, out if skip_term is None else skip_term, out if bias is None else bias, out
    settings = int(skip_term is not None), int(bias is not None), int(relu)
    _LIBRARY.launch("upsampled_conv3d_forward", *tensors, count, out.shape[1], *sides, *settings, threads=count)
    return out


@registered("spread_to_taps", _empty_taps)
def _spread_to_taps(grad: Tensor) -> Tensor:
    """Return the gradient of ``tap_volumes``, given that of ``_sum_taps`` without its ReLU."""
    grad_tap_volumes, count = _empty_taps(grad), grad.numel() // _OUTPUTS_PER_INPUT
    _LIBRARY.launch(
        "upsampled_conv3d_backward", grad, grad_tap_volumes, count, *grad_tap_volumes.shape[2:], threads=count
    )
    return grad_tap_volumes


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Return results and gradients, from the kernels or from torch, whose filters then pick one tap of each volume."""
    results = []
    for sides in ((3, 2, 4), (1, 3, 1)):
        tap_volumes, bias = probe_values(2, 2 * _TAPS, *sides), probe_values(2)
        fine = probe_values(2, 2, *(2 * side for side in sides))
        if kernel:
            tap_volumes, fine, bias = tap_volumes.to(device), fine.to(device), bias.to(device)
            results += [
                _sum_taps(tap_volumes, fine, bias, True),
                _sum_taps(tap_volumes, None, None, False),
                _spread_to_taps(fine),
            ]
            continue
        picks = torch.eye(_TAPS, dtype=torch.float32).view(1, _TAPS, 3, 3, 3).repeat(2, 1, 1, 1, 1)
        sums = functional.conv3d(
            functional.interpolate(tap_volumes, scale_factor=2.0, mode="trilinear"), picks, None, 1, 1, 1, 2
        )
        spread = functional.conv_transpose3d(fine, picks, padding=1, groups=2)
        grad_tap_volumes = torch.ops.aten.upsample_trilinear3d_backward(
            spread, fine.shape[2:], tap_volumes.shape, False
        )
        results += [(sums + fine + bias.view(-1, 1, 1, 1)).relu(), sums, grad_tap_volumes]
    return results


GATE = KernelGate("upsampled_conv3d", _probe, tolerance=1e-6)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs_tap_volumes, needs_skip_term, needs_bias, _ = ctx.needs_input_grad
    grad_tap_volumes = _spread_to_taps(grad) if needs_tap_volumes else None
    return (
        grad_tap_volumes,
        grad if needs_skip_term else None,
        grad.reshape(*grad.shape[:2], -1).sum((0, 2)) if needs_bias else None,
        None,
    )


# The sum is linear, so each pass is the other's derivative.
torch.library.register_autograd("mps_ops::sum_taps", _gradients)
torch.library.register_autograd("mps_ops::spread_to_taps", lambda _, grad: _sum_taps(grad, None, None, False))


def _upsample_first(x: Tensor, skip: Tensor | None, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
    upsampled = upsample_trilinear3d(x)
    return conv3d(upsampled if skip is None else torch.cat([upsampled, skip], 1), weight, bias, _ONES, _ONES, 1, relu)


def conv_before_upsample(
    x: Tensor, skip: Tensor | None, weight: Tensor, bias: Tensor | None, relu: bool = False
) -> Tensor:
    """Convolve ``cat([upsample_trilinear3d(x), skip], 1)`` with a padding of 1, if ``prefers_conv_before_upsample``.

    Args:
        x: The coarse features, of shape ``(batch, channels, depth, height, width)``.
        skip: The skip connection, of shape ``(batch, skip_channels, 2 * depth, 2 * height, 2 * width)``, or None.
        weight: The filters, of shape ``(out_channels, channels + skip_channels, 3, 3, 3)``.
        bias: One number for each output channel, or None.
        relu: Whether to apply a ReLU. Without gradients, that costs no pass of its own.

    Returns:
        A tensor of shape ``(batch, out_channels, 2 * depth, 2 * height, 2 * width)``. On the CPU, the steps run in
        their usual order.

    Raises:
        ValueError: If the shapes are not those.
    """
    channels = x.shape[1]
    expected = len(x), weight.shape[1] - channels, *(2 * side for side in x.shape[2:])
    if weight.shape[2:] != (3, 3, 3) or (expected[1] if skip is None else skip.shape != expected):
        raise ValueError(
            f"Filters of {tuple(weight.shape)} cannot convolve features of {tuple(x.shape)}, once those are doubled in "
            f"size, with a skip connection of {None if skip is None else tuple(skip.shape)}."
        )
    if x.is_cpu:
        return _upsample_first(x, skip, weight, bias, relu)
    skip_term = None if skip is None else conv3d(skip, weight[:, channels:].contiguous(), None, _ONES, _ONES, 1)
    tap_filters = weight[:, :channels].flatten(2).mT.reshape(-1, channels, 1, 1, 1).contiguous()
    tap_volumes = conv3d(x, tap_filters, None, _ONES, _ZEROS, 1)
    if not torch.is_grad_enabled():
        return _sum_taps(tap_volumes, skip_term, bias, relu)
    out = _sum_taps(tap_volumes, skip_term, bias, False)
    return out.relu_() if relu else out


def _trial_skip(x: Tensor, weight: Tensor) -> Tensor | None:
    """Return a skip connection for a trial. It is made from ``x``, so that its gradient is computed too."""
    shape = len(x), weight.shape[1] - x.shape[1], *(2 * side for side in x.shape[2:])
    return x.mean().expand(shape).contiguous() if shape[1] else None


def _trial_of_torch(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _upsample_first(x, _trial_skip(x, weight), weight, bias)


def _trial_of_conv_first(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return conv_before_upsample(x, _trial_skip(x, weight), weight, bias)


# cuDNN rounds the operands to 10 bits by default.
AUTOTUNER = Autotuner(
    "upsampled_conv3d",
    {"torch": _trial_of_torch, "mixed": _trial_of_conv_first},
    tolerance=1e-4,
    cuda_tolerance=5e-3,
    save_choices=True,
)


def prefers_conv_before_upsample(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Return whether ``conv_before_upsample`` covers these arguments, and is faster than the usual order."""
    if x.is_cpu or is_traced() or x.dim() != 5 or x.dtype != torch.float32 or torch.is_autocast_enabled(x.device.type):
        return False
    filters, channels = weight.shape[:2]
    fits = channels >= x.shape[1] > 0 and 0 < x.numel() // x.shape[1] * filters * _TAPS <= MAX_ELEMENTS
    if (
        not fits
        or (bias is not None and bias.shape != (filters,))
        or AUTOTUNER.fixed() == "torch"
        or not GATE.is_open(x.device)
    ):
        return False
    # Both sides are made of those two ops, so a choice that was timed with one of them fixed serves no other run.
    variant, growth = (CONV3D_AUTOTUNER.fixed(), UPSAMPLE_AUTOTUNER.fixed()), _OUTPUTS_PER_INPUT * channels / x.shape[1]
    return AUTOTUNER.pick(x, weight, bias, growth=growth, variant=variant) == "mixed"
