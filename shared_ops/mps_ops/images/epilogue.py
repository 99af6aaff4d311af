"""What follows a convolution in inference, in one pass: a BatchNorm or a bias, an activation, and a shortcut.

The kernels fold the BatchNorm as they run, from the layer's own tensors. So there is no folded copy of the weights that
could go out of date.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .kernels import LIBRARIES, as_buffer, checked_output, gates, has_kernel, probe_tensors

# In the order in which epilogue.metal numbers them.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": functional.silu,
    "relu": functional.relu,
    "leaky_relu": functools.partial(functional.leaky_relu, negative_slope=0.1),
    "sigmoid": torch.sigmoid,
}
ACTIVATION_NUMBERS = {name: number for number, name in enumerate(ACTIVATIONS)}
_FINAL_RELU, _PIXELS_PER_THREAD = 8, 16


class Epilogue(NamedTuple):
    """A BatchNorm with running statistics, or a bias, or neither, and then an activation.

    Attributes:
        activation: "none", "silu", "relu", "sigmoid", or "leaky_relu".
        tensors: Nothing, or a bias, or a BatchNorm's weight, bias, running mean and running variance. Each has the
            shape ``(channels,)``.
        eps: What the BatchNorm adds to the variance.
        slope: That of a "leaky_relu" below zero.
        final_relu: Whether a ReLU follows the sum with the shortcut, as in a ResNet.
    """

    activation: str = "none"
    tensors: tuple[Tensor, ...] = ()
    eps: float = 0.0
    slope: float = 0.1
    final_relu: bool = False

    @classmethod
    def of_bias(cls, bias: Tensor | None) -> "Epilogue":
        """Return the epilogue that only adds a convolution's bias, if it has one."""
        return cls("none", () if bias is None else (bias,))

    def check(self, op: str, channels: int) -> None:
        """Raise ``ValueError`` unless this epilogue suits a result with that many channels."""
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"{op}: the activation must be one of {', '.join(ACTIVATIONS)}, not {self.activation!r}.")
        shapes: list[tuple[int, ...]] = [tensor.shape for tensor in self.tensors]
        if len(shapes) not in (0, 1, 4) or shapes.count((channels,)) != len(shapes):
            raise ValueError(f"{op}: the epilogue takes 0, 1 or 4 tensors of shape ({channels},), not {shapes}.")

    def activation_arguments(self) -> tuple[int, float]:
        """Return a kernel's arguments ``activation`` and ``slope``."""
        return ACTIVATION_NUMBERS[self.activation] + _FINAL_RELU * self.final_relu, float(self.slope)

    def kernel_arguments(self, placeholder: Tensor) -> tuple[object, ...]:
        """Return a kernel's arguments from ``scale`` to ``slope``, with ``placeholder`` for unused tensors."""
        activation = self.activation_arguments()
        if len(self.tensors) == 4:
            return *self.tensors, 2, float(self.eps), *activation
        shift = self.tensors[0] if self.tensors else placeholder
        return placeholder, shift, placeholder, placeholder, len(self.tensors), 0.0, *activation


def output_arguments(residual: Tensor | None, out: Tensor) -> tuple[object, ...]:
    """Return a kernel's arguments from ``residual`` to ``out_step``."""
    out_buffer, out_step = as_buffer(out)
    return *((out_buffer, -1) if residual is None else as_buffer(residual)), out_buffer, out_step


def plain_epilogue(x: Tensor, epilogue: Epilogue, residual: Tensor | None) -> Tensor:
    """Compute the epilogue with torch's own operators."""
    if len(epilogue.tensors) == 4:
        weight, bias, mean, variance = epilogue.tensors
        x = functional.batch_norm(x, mean, variance, weight, bias, eps=epilogue.eps)
    elif epilogue.tensors:
        x = x + epilogue.tensors[0].view(-1, *[1] * (x.dim() - 2))
    is_leaky = epilogue.activation == "leaky_relu"
    x = functional.leaky_relu(x, epilogue.slope) if is_leaky else ACTIVATIONS[epilogue.activation](x)
    x = x if residual is None else x + residual
    return x.relu() if epilogue.final_relu else x


def lanes_for(area: int) -> int:
    """Return how many threads share a plane of this many pixels."""
    return -(-area // _PIXELS_PER_THREAD)


def _launch(x: Tensor, epilogue: Epilogue, residual: Tensor | None, out: Tensor) -> Tensor:
    samples, channels = x.shape[:2]
    area = x.shape[2:].numel()
    lanes = lanes_for(area)
    buffer, step = as_buffer(x)
    arguments = buffer, step, *epilogue.kernel_arguments(buffer), *output_arguments(residual, out)
    LIBRARIES[x.dtype].launch(
        "epilogue", *arguments, samples, channels, area, lanes, threads=samples * channels * lanes
    )
    return out


def probe_norm(draw: Callable[..., Tensor], channels: int, activation: str = "silu") -> Epilogue:
    """Return a BatchNorm and an activation for a first-use check."""
    return Epilogue(activation, (draw(channels), draw(channels), draw(channels), draw(channels).abs()), 0.1)


def _probe(dtype: torch.dtype, device: torch.device, kernel: bool) -> list[Tensor]:
    draw = probe_tensors(dtype, device, kernel)
    x, residual = 8 * draw(2, 5, 7, 19)[:, 1:4], draw(2, 3, 7, 19)
    cases = [(probe_norm(draw, 3, activation), residual) for activation in ACTIVATIONS]
    results = []
    cases.append((Epilogue("leaky_relu", slope=0.3, final_relu=True), residual))
    for epilogue, shortcut in [*cases, (Epilogue("relu", (draw(3),)), None), (Epilogue("silu"), None)]:
        out = draw(2, 4, 7, 19)[:, 1:]
        results.append(_launch(x, epilogue, shortcut, out) if kernel else plain_epilogue(x, epilogue, shortcut))
    return [result.float() for result in results]


GATES = gates("epilogue", _probe)


def apply_epilogue(x: Tensor, epilogue: Epilogue, residual: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Normalise ``x``, apply the activation and add ``residual``. The result has no gradient.

    Args:
        x: A convolution's result, of shape ``(batch, channels, *spatial)``.
        epilogue: The norm or bias, and the activation.
        residual: A tensor of the same shape, or None.
        out: Where the result goes. It may be ``x`` itself, or a slice of the channels of a contiguous tensor.

    Returns:
        ``out``, or a new tensor if that is None.

    Raises:
        ValueError: If the shapes do not fit together.
    """
    epilogue.check("apply_epilogue", x.shape[1])
    out = checked_output("apply_epilogue", x, x.shape, out, residual)
    if has_kernel(GATES, x, residual, out):
        return _launch(x, epilogue, residual, out)
    with torch.no_grad():
        return out.copy_(plain_epilogue(x, epilogue, residual))


def finish_sums(sums: Tensor, epilogue: Epilogue, residual: Tensor | None, out: Tensor | None) -> Tensor:
    """Apply the epilogue to what one of torch's convolutions has just made, in place unless there is an ``out``."""
    sums = sums.contiguous()
    is_empty = not (epilogue.tensors or epilogue.final_relu) and epilogue.activation == "none"
    if is_empty and residual is None and out is None:
        return sums
    return apply_epilogue(sums, epilogue, residual, sums if out is None else out)
