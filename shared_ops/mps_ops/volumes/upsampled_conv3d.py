"""The start of a UNet's decoder block: upsample, concatenate with the skip connection, and convolve.

Upsampling treats each channel alike, so the filters can mix the channels before it, on an eighth of the voxels. That
gives a coarse volume for each of the 27 taps, and one kernel then upsamples, shifts and sums those. The skip connection
is convolved by itself and added in the same kernel, so neither the upsampled volume nor the concatenation is ever made.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._broadcast import slices
from .._checks import require_shapes
from .._registration import registered
from ..images import Epilogue, output_arguments
from ..runtime import Autotuner, KernelGate, Library, is_traced, with_commits
from .conv3d import AUTOTUNER as CONV3D_AUTOTUNER
from .conv3d import conv3d, conv3d_with_epilogue
from .upsample_trilinear3d import AUTOTUNER as UPSAMPLE_AUTOTUNER
from .upsample_trilinear3d import upsample_trilinear3d
from .voxels import MAX_ELEMENTS, probe_values

_LIBRARY = Library.from_files("images/epilogue.metal", "volumes/voxels.metal", "volumes/upsampled_conv3d.metal")
_TAPS, _OUTPUTS_PER_INPUT = 27, 8
_ONES, _ZEROS = (1, 1, 1), (0, 0, 0)
# In inference, a result with more elements than this is computed in pieces of its filters.
_MAX_WHOLE_RESULT, _PIECES = 2**22, 4


def _empty_sums(tap_volumes: Tensor, *_: object) -> Tensor:
    batch, channels, *sides = tap_volumes.shape
    return tap_volumes.new_empty(batch, channels // _TAPS, *(2 * side for side in sides))


def _empty_taps(fine: Tensor) -> Tensor:
    batch, channels, *sides = fine.shape
    return fine.new_empty(batch, channels * _TAPS, *(side // 2 for side in sides))


def _sum_into(tap_volumes: Tensor, skip_term: Tensor | None, epilogue: Epilogue, out: Tensor) -> Tensor:
    """Turn ``(batch, filters * 27, depth, height, width)`` into ``(batch, filters, 2 * depth, 2 * height, ...)``."""
    require_shapes("conv_before_upsample", skip=(skip_term, out.shape))
    epilogue.check("conv_before_upsample", out.shape[1])
    count, tensors = (
        tap_volumes.numel() // _TAPS,
        (*epilogue.kernel_arguments(tap_volumes), *output_arguments(skip_term, out)),
    )
    sizes = count, out.shape[1], *tap_volumes.shape[2:]
    _LIBRARY.launch("upsampled_conv3d_forward", tap_volumes, *tensors, *sizes, threads=count)
    return out


@registered("sum_taps", _empty_sums)
def _sum_taps(tap_volumes: Tensor, skip_term: Tensor | None, bias: Tensor | None) -> Tensor:
    return _sum_into(tap_volumes, skip_term, Epilogue.of_bias(bias), _empty_sums(tap_volumes))


@registered("spread_to_taps", _empty_taps)
def _spread_to_taps(grad: Tensor) -> Tensor:
    """Return the gradient of ``tap_volumes``, given that of ``_sum_taps``."""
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
                _sum_into(tap_volumes, fine, Epilogue("relu", (bias,)), torch.empty_like(fine)),
                _sum_taps(tap_volumes, None, None),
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
    needs_tap_volumes, needs_skip_term, needs_bias = ctx.needs_input_grad
    grad_tap_volumes = _spread_to_taps(grad) if needs_tap_volumes else None
    return (
        grad_tap_volumes,
        grad if needs_skip_term else None,
        grad.reshape(*grad.shape[:2], -1).sum((0, 2)) if needs_bias else None,
    )


# The sum is linear, so each pass is the other's derivative.
torch.library.register_autograd("mps_ops::sum_taps", _gradients)
torch.library.register_autograd("mps_ops::spread_to_taps", lambda _, grad: _sum_taps(grad, None, None))


def _joined(x: Tensor, skip: Tensor | None) -> Tensor:
    upsampled = upsample_trilinear3d(x)
    return upsampled if skip is None else torch.cat([upsampled, skip], 1)


def _upsample_first(x: Tensor, skip: Tensor | None, weight: Tensor, bias: Tensor | None) -> Tensor:
    return conv3d(_joined(x, skip), weight, bias, _ONES, _ONES, 1)


def _check_shapes(x: Tensor, skip: Tensor | None, weight: Tensor) -> None:
    expected = len(x), weight.shape[1] - x.shape[1], *(2 * side for side in x.shape[2:])
    if weight.shape[2:] != (3, 3, 3) or (expected[1] if skip is None else skip.shape != expected):
        raise ValueError(
            f"Filters of {tuple(weight.shape)} cannot convolve features of {tuple(x.shape)}, once those are doubled in "
            f"size, with a skip connection of {None if skip is None else tuple(skip.shape)}."
        )


def _tap_volumes(x: Tensor, weight: Tensor) -> Tensor:
    tap_filters = weight[:, : x.shape[1]].flatten(2).mT.reshape(-1, x.shape[1], 1, 1, 1).contiguous()
    return conv3d(x, tap_filters, None, _ONES, _ZEROS, 1)


def _skip_term(x: Tensor, skip: Tensor | None, weight: Tensor) -> Tensor | None:
    return None if skip is None else conv3d(skip, weight[:, x.shape[1] :].contiguous(), None, _ONES, _ONES, 1)


def conv_before_upsample(x: Tensor, skip: Tensor | None, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve ``cat([upsample_trilinear3d(x), skip], 1)`` with a padding of 1, if ``prefers_conv_before_upsample``.

    Args:
        x: The coarse features, of shape ``(batch, channels, depth, height, width)``.
        skip: The skip connection, of shape ``(batch, skip_channels, 2 * depth, 2 * height, 2 * width)``, or None.
        weight: The filters, of shape ``(out_channels, channels + skip_channels, 3, 3, 3)``.
        bias: One number for each output channel, or None.

    Returns:
        A tensor of shape ``(batch, out_channels, 2 * depth, 2 * height, 2 * width)``. On the CPU, the steps run in
        their usual order.

    Raises:
        ValueError: If the shapes are not those.
    """
    _check_shapes(x, skip, weight)
    if x.is_cpu:
        return _upsample_first(x, skip, weight, bias)
    skip_term = _skip_term(x, skip, weight)
    return _sum_taps(_tap_volumes(x, weight), skip_term, bias)


@torch.no_grad()
def upsample_and_convolve(x: Tensor, skip: Tensor | None, weight: Tensor, epilogue: Epilogue) -> Tensor:
    """Compute ``conv_before_upsample`` for inference, in the faster order. The epilogue has no ``final_relu``."""
    _check_shapes(x, skip, weight)
    if not prefers_conv_before_upsample(x, weight, None):
        return conv3d_with_epilogue(_joined(x, skip), weight, _ONES, _ONES, 1, epilogue)
    skip_term = _skip_term(x, skip, weight)
    shape = len(x), len(weight), *(2 * side for side in x.shape[2:])
    out = x.new_empty(shape) if skip_term is None else skip_term.contiguous()
    # All tap volumes at once would take 3.4 times the result's memory.
    filters_at_once = len(weight) if out.numel() <= _MAX_WHOLE_RESULT else -(-len(weight) // _PIECES)
    for piece in with_commits(slices(len(weight), filters_at_once), x.device):
        own, part = epilogue._replace(tensors=tuple(tensor[piece] for tensor in epilogue.tensors)), out[:, piece]
        _sum_into(_tap_volumes(x, weight[piece]), None if skip is None else part, own, part)
    return out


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
