"""Launch the kernels that train a BatchNorm with its activation, and any depthwise 3 × 3 convolution before them.

They neither write nor keep the tensor between the norm and the activation. For a small layer, each pass is one launch.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..runtime import KernelGate, Library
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


class Norm(NamedTuple):
    """A BatchNorm's buffers and settings. With ``from_batch``, it uses the batch's statistics and updates its own."""

    mean: Tensor
    variance: Tensor
    batches_seen: Tensor
    momentum: float
    eps: float
    from_batch: bool
    activation: str

    @classmethod
    def untrained(cls, weight: Tensor, from_batch: bool, activation: str) -> "Norm":
        """Return a new layer's state, for a trial or a check."""
        zeros = weight.new_zeros(weight.shape)
        return cls(zeros, zeros + 1, weight.new_zeros((), dtype=torch.int64), 0.25, 1e-3, from_batch, activation)

    def copy(self) -> "Norm":
        """Return a copy with buffers of its own, with which a batch can be repeated without being counted twice."""
        return Norm(self.mean.clone(), self.variance.clone(), self.batches_seen.clone(), *self[3:])


def read_norm(layer: nn.BatchNorm2d, channels: int, activation: str) -> tuple[Tensor, Tensor, Norm] | None:
    """Return a layer's weight, its bias and the rest of its state, or None if the kernels do not cover its settings."""
    # This skips getattr, which is slow on a module.
    learned, running = layer._parameters, layer._buffers
    tensors: Any = learned.get("weight"), learned.get("bias"), running.get("running_mean"), running.get("running_var")
    if layer.momentum is None or not layer.track_running_stats:
        return None
    for tensor in tensors:
        if tensor is None or tensor.shape != (channels,) or tensor.dtype is not torch.float32:
            return None
    weight, bias, mean, variance, seen = *tensors, running["num_batches_tracked"]
    return weight, bias, Norm(mean, variance, seen, layer.momentum, layer.eps, layer.training, activation)


class _Layout(NamedTuple):
    """How the kernels share out a batch: the result's shape, their last arguments, and the phases of each launch."""

    out_shape: tuple[int, ...]
    notes: int
    sizes: tuple[int, ...]
    threads: int
    forward_phases: tuple[int, ...]
    backward_phases: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def _layout(shape: tuple[int, ...], stride: int) -> _Layout:
    """Cut a batch of this shape, which is not empty, into strips of nearly equal length."""
    samples, channels, height, width = shape
    sides = [-(-side // (stride or 1)) for side in (height, width)]
    area = sides[0] * sides[1]
    in_plane = min(-(-area // _USUAL_STRIP_PIXELS), max(1, _MAX_STRIPS_PER_CHANNEL // samples))
    strip_pixels = -(-area // (in_plane * _LANES)) * _LANES
    strips = samples * -(-area // strip_pixels)
    is_small = samples * height * width <= _MAX_VALUES_PER_GROUP
    groups, notes = 1 if is_small else -(-strips // _SIMD_GROUPS), 2 + strips * (_TAPS if stride else 2)
    phases = ((3,), (15,)) if groups == 1 else ((1, 2), (1, 2, 4, 8) if stride else (1, 2))
    sizes, threads = (*shape, stride, strip_pixels, notes, groups), channels * groups * _SIMD_GROUPS * _LANES
    return _Layout((samples, channels, *sides), channels * notes, sizes, threads, *phases)


def forward(x: Tensor, taps: Tensor | None, weight: Tensor, bias: Tensor, norm: Norm, stride: int) -> list[Tensor]:
    """Return the result, and then the norm's input and the notes, which ``backward`` needs.

    Args:
        x: A contiguous batch.
        taps: The convolution's filters, of shape ``(channels, 1, 3, 3)``, or None. Its padding is 1.
        weight: The norm's weight.
        bias: The norm's bias.
        norm: The rest of its state.
        stride: The convolution's stride, 1 or 2, or 0 if there is none.
    """
    layout = _layout(x.shape, stride)
    sums = x.new_empty(layout.out_shape) if stride else x
    out, notes = torch.empty_like(sums), x.new_empty(layout.notes)
    arguments = x, x if taps is None else taps, sums, weight, bias, *norm[:3], notes, out, norm.momentum, norm.eps
    settings = int(norm.from_batch), ACTIVATION_NUMBERS[norm.activation]
    for phases in layout.forward_phases:
        _LIBRARY.launch("channel_layers_forward", *arguments, *settings, phases, *layout.sizes, threads=layout.threads)
    return [out, sums, notes]


def backward(
    grad: Tensor, x: Tensor, taps: Tensor | None, weight: Tensor, bias: Tensor, *kept: Tensor, norm: Norm, stride: int
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """Return the gradients of ``x``, ``taps``, ``weight`` and ``bias``. ``kept`` is the rest of ``forward``'s list."""
    layout, (sums, notes) = _layout(x.shape, stride), kept
    grad_sums, grad_weight, grad_bias = torch.empty_like(sums), torch.empty_like(weight), torch.empty_like(bias)
    of_convolution = (grad_sums, grad_sums) if taps is None else (torch.empty_like(x), x.new_empty(taps.shape))
    # The gradient of a part of a concatenation is a slice of the channels, which the kernels read in place.
    inputs = x, x if taps is None else taps, sums, weight, bias, notes, *as_buffer(grad)
    settings = int(norm.from_batch), ACTIVATION_NUMBERS[norm.activation]
    arguments = *inputs, *of_convolution, grad_sums, grad_weight, grad_bias, *settings
    for phases in layout.backward_phases:
        _LIBRARY.launch("channel_layers_backward", *arguments, phases, *layout.sizes, threads=layout.threads)
    return of_convolution[0], None if taps is None else of_convolution[1], grad_weight, grad_bias


def plain(x: Tensor, taps: Tensor | None, weight: Tensor, bias: Tensor, norm: Norm, stride: int) -> Tensor:
    """Compute the result of ``forward`` with torch's own operators."""
    if taps is not None:
        x = functional.conv2d(x, taps, None, stride, 1, 1, len(taps))
    if norm.from_batch:
        norm.batches_seen.add_(1)
    x = functional.batch_norm(x, norm.mean, norm.variance, weight, bias, norm.from_batch, norm.momentum, norm.eps)
    return ACTIVATIONS[norm.activation](x)


@torch.inference_mode(False)
@torch.enable_grad()
def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Cover each activation and stride, both kinds of statistics, one launch and several, and a slice of channels."""
    draw, results = probe_tensors(torch.float32, device, kernel), []
    small = [(activation, activation != "relu", 0, (2, 3, 5, 9)) for activation in ACTIVATIONS]
    others = [("silu", True, 1, (5, 2, 81, 13)), ("silu", True, 2, (33, 1, 15, 70))]
    for activation, from_batch, stride, (samples, channels, *sides) in small + others:
        x = 4 * draw(samples, channels, *sides) + draw(samples, channels, 1, 1) + 1
        tensors = x, 4 * draw(channels, 1, 3, 3) if stride else None, 4 * draw(channels), draw(channels)
        grad = (draw(samples, channels + 1, *_layout(x.shape, stride).out_shape[2:]) / 8)[:, 1:]
        norm = Norm.untrained(tensors[2], from_batch, activation)
        if kernel:
            out, *kept = forward(*tensors, norm, stride)
            found = backward(grad, *tensors, *kept, norm=norm, stride=stride)
            gradients = tuple(each for each in found if each is not None)
        else:
            leaves = [tensor.requires_grad_() for tensor in tensors if tensor is not None]
            gradients = torch.autograd.grad(out := plain(*tensors, norm, stride), leaves, grad)
        results += [out.detach(), *gradients, *norm[:3]]
    return results


GATE = KernelGate("batch_norm_activation", _probe, tolerance=2e-5)
