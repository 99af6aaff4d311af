"""The start of a UNet's decoder block, for inference: upsample, concatenate with the skip connection, and convolve.

Upsampling treats each channel alike, so the filters can mix the channels before it, on an eighth of the voxels. That
gives a coarse volume for each of the 27 taps, and one kernel then upsamples, shifts and sums those. The skip connection
is convolved by itself and added in the same kernel, so neither the upsampled volume nor the concatenation is ever made.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .._broadcast import slices
from ..images import Epilogue, output_arguments
from ..runtime import Autotuner, KernelGate, Library, with_commits
from .conv3d import AUTOTUNER as CONV3D_AUTOTUNER
from .conv3d import conv3d, conv3d_with_epilogue
from .upsample_trilinear3d import AUTOTUNER as UPSAMPLE_AUTOTUNER
from .upsample_trilinear3d import upsample_trilinear3d
from .voxels import MAX_ELEMENTS, probe_values

_LIBRARY = Library.from_files("images/epilogue.metal", "volumes/voxels.metal", "volumes/upsampled_conv3d.metal")
_TAPS, _OUTPUTS_PER_INPUT = 27, 8
_ONES, _ZEROS = (1, 1, 1), (0, 0, 0)
# A result with more elements than this is computed in pieces of its filters.
_MAX_WHOLE_RESULT, _PIECES = 2**22, 4


def _sum_into(tap_volumes: Tensor, skip_term: Tensor | None, epilogue: Epilogue, out: Tensor) -> Tensor:
    """Turn ``(batch, filters * 27, depth, height, width)`` into ``(batch, filters, 2 * depth, 2 * height, ...)``."""
    tensors = tap_volumes, *epilogue.kernel_arguments(tap_volumes), *output_arguments(skip_term, out)
    count = tap_volumes.numel() // _TAPS
    _LIBRARY.launch("upsampled_conv3d", *tensors, count, out.shape[1], *tap_volumes.shape[2:], threads=count)
    return out


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Return results from the kernel or from torch, whose filters then pick one tap of each volume."""
    results = []
    for sides in ((3, 2, 4), (1, 3, 1)):
        tap_volumes, bias = probe_values(2, 2 * _TAPS, *sides), probe_values(2)
        fine = probe_values(2, 2, *(2 * side for side in sides))
        if kernel:
            tap_volumes, fine, bias = tap_volumes.to(device), fine.to(device), bias.to(device)
            results.append(_sum_into(tap_volumes, fine, Epilogue("relu", (bias,)), torch.empty_like(fine)))
            results.append(_sum_into(tap_volumes, None, Epilogue(), torch.empty_like(fine)))
            continue
        picks = torch.eye(_TAPS, dtype=torch.float32).view(1, _TAPS, 3, 3, 3).repeat(2, 1, 1, 1, 1)
        upsampled = functional.interpolate(tap_volumes, scale_factor=2.0, mode="trilinear")
        sums = functional.conv3d(upsampled, picks, None, 1, 1, 1, 2)
        results += [(sums + fine + bias.view(-1, 1, 1, 1)).relu(), sums]
    return results


GATE = KernelGate("upsampled_conv3d", _probe, tolerance=1e-6)


def _doubled(x: Tensor, channels: int) -> tuple[int, ...]:
    """Return the shape of a volume with twice the sides of ``x``."""
    return len(x), channels, *(2 * side for side in x.shape[2:])


def _upsample_first(x: Tensor, skip: Tensor | None, weight: Tensor, epilogue: Epilogue) -> Tensor:
    joined = upsample_trilinear3d(x) if skip is None else torch.cat([upsample_trilinear3d(x), skip], 1)
    return conv3d_with_epilogue(joined, weight, _ONES, _ONES, 1, epilogue)


def _mix_first(x: Tensor, skip: Tensor | None, weight: Tensor, epilogue: Epilogue) -> Tensor:
    channels, filters = x.shape[1], len(weight)
    if skip is None:
        out = x.new_empty(_doubled(x, filters))
    else:
        out = conv3d(skip, weight[:, channels:].contiguous(), None, _ONES, _ONES, 1).contiguous()
    # All tap volumes at once would take 3.4 times the result's memory.
    filters_at_once = filters if out.numel() <= _MAX_WHOLE_RESULT else -(-filters // _PIECES)
    for piece in with_commits(slices(filters, filters_at_once), x.device):
        own, part = epilogue._replace(tensors=tuple(tensor[piece] for tensor in epilogue.tensors)), out[:, piece]
        taps = weight[piece, :channels].flatten(2).mT.reshape(-1, channels, 1, 1, 1).contiguous()
        _sum_into(conv3d(x, taps, None, _ONES, _ZEROS, 1), None if skip is None else part, own, part)
    return out


_IMPLEMENTATIONS = {"torch": _upsample_first, "mixed": _mix_first}


@torch.no_grad()
def _trial(implementation: Callable[..., Tensor], x: Tensor, weight: Tensor) -> Tensor:
    shape = _doubled(x, weight.shape[1] - x.shape[1])
    return implementation(x, x.new_ones(shape) if shape[1] else None, weight, Epilogue())


# cuDNN rounds the operands to 10 bits by default.
AUTOTUNER = Autotuner(
    "upsampled_conv3d",
    {name: functools.partial(_trial, implementation) for name, implementation in _IMPLEMENTATIONS.items()},
    tolerance=1e-4,
    cuda_tolerance=5e-3,
    save_choices=True,
)


def _fastest(x: Tensor, weight: Tensor) -> str:
    is_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled(x.device.type)
    if x.is_cpu or not (is_float32 and x.numel() and 0 < x.numel() // x.shape[1] * len(weight) * _TAPS <= MAX_ELEMENTS):
        return "torch"
    # Both sides are made of those two ops, so a choice that was timed with one of them fixed serves no other run.
    variant = CONV3D_AUTOTUNER.fixed(), UPSAMPLE_AUTOTUNER.fixed()
    growth = _OUTPUTS_PER_INPUT * weight.shape[1] / x.shape[1]
    return AUTOTUNER.pick(x, weight, growth=growth, variant=variant, gates={"mixed": GATE})


@torch.no_grad()
def upsample_and_convolve(x: Tensor, skip: Tensor | None, weight: Tensor, epilogue: Epilogue) -> Tensor:
    """Convolve ``cat([upsample_trilinear3d(x), skip], 1)`` with a padding of 1, in the faster order of the steps.

    Args:
        x: The coarse features, of shape ``(batch, channels, depth, height, width)``.
        skip: The skip connection, of shape ``(batch, skip_channels, 2 * depth, 2 * height, 2 * width)``, or None.
        weight: The filters, of shape ``(out_channels, channels + skip_channels, 3, 3, 3)``.
        epilogue: The norm or bias, and the activation. It has no ``final_relu``.

    Returns:
        A tensor of shape ``(batch, out_channels, 2 * depth, 2 * height, 2 * width)``, without a gradient.

    Raises:
        ValueError: If the shapes are not those.
    """
    expected = _doubled(x, weight.shape[1] - x.shape[1])
    if x.dim() != 5 or weight.shape[2:] != (3, 3, 3) or (expected[1] if skip is None else skip.shape != expected):
        raise ValueError(
            f"Filters of {tuple(weight.shape)} cannot convolve features of {tuple(x.shape)}, once those are doubled in "
            f"size, with a skip connection of {None if skip is None else tuple(skip.shape)}."
        )
    epilogue.check("upsample_and_convolve", len(weight))
    return _IMPLEMENTATIONS[_fastest(x, weight)](x, skip, weight, epilogue)
