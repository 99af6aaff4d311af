"""Launch the kernels that train a BatchNorm with its activation, and any depthwise 3 × 3 convolution before them.

They neither write nor keep the tensor between the norm and the activation. For a small layer, each pass is one launch.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._batch_norm import BatchNormState
from ..runtime import Library, RepeatedLaunch
from .epilogue import ACTIVATION_NUMBERS, ACTIVATIONS
from .kernels import as_buffer, probe_tensors

_FILES = "epilogue", "strips", "batch_norm_activation", "depthwise_conv2d", "channel_layers"
_LIBRARY = Library.from_files(*(f"images/{name}.metal" for name in _FILES))
# These follow the Metal files.
_LANES, _SIMD_GROUPS, _TAPS = 32, 8, 9
_USUAL_STRIP_PIXELS = 1024
# Each SIMD group reads the partial sums of its whole channel. So in a large batch the strips grow longer, not more.
_MAX_STRIPS_PER_CHANNEL = 256
# One threadgroup takes a whole channel of up to this many values. They then stay in the cache between the phases.
_MAX_VALUES_PER_GROUP = 2**15
# A launch over a larger batch could run for over 0.1 s on an M1.
MAX_ELEMENTS = 2**28


def untrained_norm(weight: Tensor, bias: Tensor, use_batch_stats: bool) -> BatchNormState:
    """Return a new layer's state, for a trial or a check."""
    return BatchNormState.with_defaults(weight[None], use_batch_stats, 0.25, 1e-3, weight=weight, bias=bias)


def suits_kernels(tensor: Tensor | None, shape: tuple[int, ...], device: torch.device) -> bool:
    """Return whether a layer has this tensor, and in a form that a kernel can take as it is."""
    if tensor is None or tensor.dtype is not torch.float32:
        return False
    return tensor.shape == shape and tensor.device == device and tensor.is_contiguous()


def read_norm(layer: nn.BatchNorm2d, channels: int, device: torch.device) -> BatchNormState | None:
    """Return a layer's state, or None if the kernels do not cover the layer."""
    # This skips getattr, which is slow on a module.
    learned, running = layer._parameters, layer._buffers
    tensors: Any = learned.get("weight"), learned.get("bias"), running.get("running_mean"), running.get("running_var")
    num_batches = running.get("num_batches_tracked")
    if layer.momentum is None or not layer.track_running_stats or num_batches is None:
        return None
    for tensor in tensors:
        if not suits_kernels(tensor, (channels,), device):
            return None
    if num_batches.dtype is not torch.int64 or num_batches.device != device or num_batches.numel() != 1:
        return None
    return BatchNormState._make((*tensors, num_batches, layer.momentum, layer.eps, layer.training))


class _Plan(NamedTuple):
    """The result's shape, the length of ``saved_stats``, and the launches of one pass over a batch."""

    out_shape: tuple[int, ...]
    saved_stats: int
    launches: list[RepeatedLaunch]


@functools.lru_cache(maxsize=4096)
def _plan(is_forward: bool, shape: tuple[int, ...], stride: int, *settings: float) -> _Plan:
    """Cut a batch that is not empty into nearly equal strips. ``settings`` are the kernel's first scalars."""
    samples, channels, height, width = shape
    sides = [-(-side // (stride or 1)) for side in (height, width)]
    area = sides[0] * sides[1]
    in_plane = min(-(-area // _USUAL_STRIP_PIXELS), max(1, _MAX_STRIPS_PER_CHANNEL // samples))
    strip_pixels = -(-area // (in_plane * _LANES)) * _LANES
    strips = samples * -(-area // strip_pixels)
    groups = 1 if samples * height * width <= _MAX_VALUES_PER_GROUP else -(-strips // _SIMD_GROUPS)
    saved_stats = 2 + strips * (_TAPS if stride else 2)
    phases = [1, 2, 4, 8] if stride and not is_forward else [1, 2]
    name = "channel_layers_forward" if is_forward else "channel_layers_backward"
    sizes, threads = (*shape, stride, strip_pixels, saved_stats, groups), channels * groups * _SIMD_GROUPS * _LANES
    launches = [
        RepeatedLaunch(_LIBRARY, name, *settings, phase_mask, *sizes, threads=threads)
        for phase_mask in ([sum(phases)] if groups == 1 else phases)
    ]
    return _Plan((samples, channels, *sides), channels * saved_stats, launches)


def forward(x: Tensor, taps: Tensor | None, norm: BatchNormState, activation: str, stride: int) -> list[Tensor]:
    """Return the result, and then the norm's input and the saved statistics, which ``backward`` needs.

    Args:
        x: A contiguous batch.
        taps: The convolution's filters, of shape ``(channels, 1, 3, 3)``, or None. Its padding is 1.
        norm: The BatchNorm.
        activation: The name of the activation.
        stride: The convolution's stride, 1 or 2, or 0 if there is none.
    """
    plan = _plan(True, x.shape, stride, norm.momentum, norm.eps, norm.use_batch_stats, ACTIVATION_NUMBERS[activation])
    sums = x.new_empty(plan.out_shape) if stride else x
    out, saved_stats = torch.empty_like(sums), x.new_empty(plan.saved_stats)
    for launch in plan.launches:
        launch(x, x if taps is None else taps, sums, *norm[:5], saved_stats, out)
    return [out, sums, saved_stats]


def backward(
    grad: Tensor,
    x: Tensor,
    taps: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    sums: Tensor,
    saved_stats: Tensor,
    use_batch_stats: bool,
    activation: str,
    stride: int,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """Return the gradients of ``x``, ``taps`` and the norm's weight and bias."""
    # The gradient of a part of a concatenation is a slice of the channels, which the kernels read in place.
    grad, grad_step = as_buffer(grad)
    grad_sums, grad_weight, grad_bias = torch.empty_like(sums), torch.empty_like(weight), torch.empty_like(bias)
    conv_grads = (grad_sums, grad_sums) if taps is None else (torch.empty_like(x), torch.empty_like(taps))
    inputs = x, x if taps is None else taps, sums, weight, bias, saved_stats, grad
    plan = _plan(False, x.shape, stride, grad_step, use_batch_stats, ACTIVATION_NUMBERS[activation])
    for launch in plan.launches:
        launch(*inputs, *conv_grads, grad_sums, grad_weight, grad_bias)
    return conv_grads[0], None if taps is None else conv_grads[1], grad_weight, grad_bias


def plain(x: Tensor, taps: Tensor | None, norm: BatchNormState, activation: str, stride: int) -> Tensor:
    """Compute the result of ``forward`` with torch's own operators."""
    if taps is not None:
        x = functional.conv2d(x, taps, None, stride, 1, 1, len(taps))
    if norm.use_batch_stats:
        norm.num_batches.add_(1)
    tensors = norm.running_mean, norm.running_var, norm.weight, norm.bias
    x = functional.batch_norm(x, *tensors, norm.use_batch_stats, norm.momentum, norm.eps)
    return ACTIVATIONS[activation](x)


@torch.inference_mode(False)
@torch.enable_grad()
def probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Cover each activation and stride, both kinds of statistics, one launch and several, and a slice of channels."""
    draw, results = probe_tensors(torch.float32, device, kernel), []
    small = [(activation, activation != "relu", 0, (2, 3, 5, 9)) for activation in ACTIVATIONS]
    others = [("silu", True, 1, (5, 2, 81, 13)), ("silu", True, 2, (33, 1, 15, 70))]
    for activation, use_batch_stats, stride, (samples, channels, *sides) in small + others:
        x = 4 * draw(samples, channels, *sides) + draw(samples, channels, 1, 1) + 1
        tensors = x, 4 * draw(channels, 1, 3, 3) if stride else None, 4 * draw(channels), draw(channels)
        grad = (draw(samples, channels + 1, *(-(-side // (stride or 1)) for side in sides)) / 8)[:, 1:]
        norm = untrained_norm(*tensors[2:], use_batch_stats)
        if kernel:
            out, sums, saved_stats = forward(*tensors[:2], norm, activation, stride)
            found = backward(grad, *tensors, sums, saved_stats, use_batch_stats, activation, stride)
            gradients = tuple(each for each in found if each is not None)
        else:
            leaves = [tensor.requires_grad_() for tensor in tensors if tensor is not None]
            gradients = torch.autograd.grad(out := plain(*tensors[:2], norm, activation, stride), leaves, grad)
        results += [out.detach(), *gradients, *norm.buffers()]
    return results
