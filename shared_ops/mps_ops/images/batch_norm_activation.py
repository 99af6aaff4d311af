"""A BatchNorm with its activation for training. It neither writes nor keeps the tensor between the two.

Forward and backward together pass over a tensor of the batch's size 8 times, where torch's two layers need 13.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._registration import differentiable_gradients, needs_plain_backward
from ..runtime import Autotuner, KernelGate
from .epilogue import ACTIVATION_NUMBERS, ACTIVATIONS
from .kernels import as_buffer, probe_tensors
from .strips import can_train_with_kernels, strips_of


class Norm(NamedTuple):
    """A BatchNorm's buffers and settings. With ``from_batch``, it uses the batch's statistics and updates its own."""

    mean: Tensor
    variance: Tensor
    batches_seen: Tensor
    from_batch: bool
    momentum: float
    eps: float


def new_norm(weight: Tensor, from_batch: bool) -> Norm:
    """Return the state of an untrained BatchNorm, for a trial or a check."""
    zeros = weight.new_zeros(weight.shape)
    return Norm(zeros, zeros + 1, weight.new_zeros((), dtype=torch.int64), from_batch, 0.25, 1e-3)


def plain_norm(x: Tensor, weight: Tensor, bias: Tensor, norm: Norm, activation: str) -> Tensor:
    """Compute the norm and the activation with torch's own operators."""
    if norm.from_batch:
        norm.batches_seen.add_(1)
    x = functional.batch_norm(x, norm.mean, norm.variance, weight, bias, norm.from_batch, norm.momentum, norm.eps)
    return ACTIVATIONS[activation](x)


def plain_again(x: Tensor, weight: Tensor, bias: Tensor, norm: Norm, activation: str) -> Tensor:
    """Repeat the forward pass in plain torch. Copies of the buffers keep the batch from being counted twice."""
    copied = Norm(norm.mean.clone(), norm.variance.clone(), norm.batches_seen.clone(), *norm[3:])
    return plain_norm(x, weight, bias, copied, activation)


def norm_forward(x: Tensor, weight: Tensor, bias: Tensor, norm: Norm, activation: str) -> tuple[Tensor, Tensor]:
    """Return the result, and each channel's mean and reciprocal standard deviation, of shape ``(channels, 2)``."""
    strips = strips_of(*x.shape)
    partials = x.new_empty(strips.channels, strips.per_channel, 2)
    out, statistics = torch.empty_like(x), x.new_empty(strips.channels, 2)
    if norm.from_batch:
        strips.launch("norm_moments", x, partials)
    settings = int(norm.from_batch), norm.momentum, norm.eps, ACTIVATION_NUMBERS[activation], strips.per_channel
    strips.launch("norm_forward", x, partials, weight, bias, *norm[:3], statistics, out, *settings)
    return out, statistics


def norm_backward(
    x: Tensor, weight: Tensor, bias: Tensor, statistics: Tensor, grad: Tensor, from_batch: bool, activation: str
) -> tuple[Tensor, ...]:
    """Return the gradients of ``x``, the weight and the bias."""
    strips = strips_of(*x.shape)
    partials = x.new_empty(strips.channels, strips.per_channel, 2)
    gradients = torch.empty_like(x), x.new_empty(strips.channels), x.new_empty(strips.channels)
    # The gradient of a part of a concatenation is a slice of the channels, which the kernels read in place.
    arguments = x, *as_buffer(grad), weight, bias, statistics, ACTIVATION_NUMBERS[activation], partials
    strips.launch("norm_gradient_sums", *arguments)
    strips.launch("norm_backward", *arguments, *gradients, int(from_batch), strips.per_channel)
    return gradients


class _NormActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Norm, activation: str) -> Tensor:
        out, statistics = norm_forward(x, weight, bias, norm, activation)
        ctx.save_for_backward(x, weight, bias, statistics)
        ctx.norm, ctx.activation = norm, activation
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, bias, statistics), norm = ctx.saved_tensors, ctx.norm
        if not needs_plain_backward(grad):
            return *norm_backward(x, weight, bias, statistics, grad, norm.from_batch, ctx.activation), None, None
        plain = functools.partial(plain_again, norm=norm, activation=ctx.activation)
        return *differentiable_gradients(plain, (x, weight, bias), grad), None, None


@torch.inference_mode(False)
@torch.enable_grad()
def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Cover each activation, both kinds of statistics, more strips than lanes, and a slice of the channels."""
    draw, results = probe_tensors(torch.float32, device, kernel), []
    small = [(activation, activation != "relu", (2, 3, 5, 9)) for activation in ACTIVATIONS]
    for activation, from_batch, (samples, channels, *sides) in [*small, ("silu", True, (17, 2, 25, 41))]:
        x = 4 * draw(samples, channels, *sides) + draw(samples, channels, 1, 1) + 1
        weight, bias, grad = 4 * draw(channels), draw(channels), (draw(samples, channels + 1, *sides) / 8)[:, 1:]
        norm = new_norm(weight, from_batch)
        if kernel:
            out, statistics = norm_forward(x, weight, bias, norm, activation)
            gradients = norm_backward(x, weight, bias, statistics, grad, from_batch, activation)
        else:
            leaves = x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
            out = plain_norm(*leaves, norm, activation)
            gradients = torch.autograd.grad(out, leaves, grad)
        results += [out.detach(), *gradients, norm.mean, norm.variance, norm.batches_seen]
    return results


def _trial_of_torch(x: Tensor, weight: Tensor, bias: Tensor, from_batch: bool) -> Tensor:
    return plain_norm(x, weight, bias, new_norm(weight, from_batch), "silu")


def _trial_of_kernel(x: Tensor, weight: Tensor, bias: Tensor, from_batch: bool) -> Tensor:
    return _NormActivation.apply(x, weight, bias, new_norm(weight, from_batch), "silu")


GATE = KernelGate("batch_norm_activation", _probe, tolerance=2e-5)
AUTOTUNER = Autotuner(
    "batch_norm_activation", {"torch": _trial_of_torch, "kernel": _trial_of_kernel}, tolerance=1e-4, save_choices=True
)


def read_norm(layer: nn.BatchNorm2d, channels: int) -> tuple[Tensor, Tensor, Norm] | None:
    """Return a layer's weight, its bias and the rest of its state, or None if the kernels do not cover its settings."""
    # This skips getattr, which is slow on a module.
    learned, running = layer._parameters, layer._buffers
    tensors: list[Any] = [
        learned.get("weight"),
        learned.get("bias"),
        *map(running.get, ("running_mean", "running_var")),
    ]
    if layer.momentum is None or not layer.track_running_stats:
        return None
    for tensor in tensors:
        if tensor is None or tensor.shape != (channels,) or tensor.dtype is not torch.float32:
            return None
    weight, bias, mean, variance, batches_seen = *tensors, running["num_batches_tracked"]
    return weight, bias, Norm(mean, variance, batches_seen, layer.training, layer.momentum, layer.eps)


def batch_norm_activation(x: Tensor, layer: nn.BatchNorm2d, activation: str) -> Tensor:
    """Apply a BatchNorm and an activation, with our kernels where they cover the layer and are faster.

    They cover a layer in float32 that has weights, running statistics and a momentum. They update the layer's buffers
    as it would itself, but do not run its hooks.

    Args:
        x: The input, of shape ``(batch, channels, height, width)``.
        layer: The BatchNorm, in training or in eval mode.
        activation: The name of an activation, as for ``Epilogue``.
    """
    state = read_norm(layer, x.shape[1]) if x.dim() == 4 and x.numel() > x.shape[1] else None
    if (
        state
        and can_train_with_kernels(x, x.shape[1], state[0], GATE)
        and AUTOTUNER.pick(x, *state[:2], options=(layer.training,), variant=len(x).bit_length()) == "kernel"
    ):
        return _NormActivation.apply(x.contiguous(), *state, activation)
    return ACTIVATIONS[activation](layer(x))
