"""A matrix product that is right on every Mac. torch's has three faults, given here with their issues' numbers.

- On M1 and M2, it reads past its operands when the inner dimension is 32,767 or more (193487). A weight gradient's
  inner dimension is the batch.
- On macOS 15 to 26.3, it leaves out rows if an operand has a stride of 0 (180236), as the gradient of a sum has.
- On macOS 14, it never writes an ``out`` that has an offset or strides (193385).
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._broadcast import slices
from .._registration import is_traced, is_transformed, registered, save_tensor_inputs

UNSAFE_LENGTH = 32_767
_PIECE_LENGTH = 16_384


def is_broadcast(x: Tensor) -> bool:
    """Return whether a stride of 0 repeats the rows or the columns of a matrix, or of a batch of them."""
    strides = x.stride()[-2:]
    return 0 in strides and any(size > 1 and not step for size, step in zip(x.shape[-2:], strides, strict=True))


def without_broadcast(x: Tensor) -> Tensor:
    """Return an operand that ``mps`` can multiply: the tensor itself, or a copy if it is broadcast."""
    return x.contiguous() if x.is_mps and is_broadcast(x) else x


def is_view(x: Tensor) -> bool:
    """Return whether a tensor has an offset or strides. On macOS 14, some operators cannot write into it."""
    return x.storage_offset() > 0 or not x.is_contiguous()


def matmul_into(out: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Write the product of two matrices into ``out``, which may be a view. The inner dimension must be short."""
    return out.copy_(left @ right) if out.is_mps and is_view(out) else torch.mm(left, right, out=out)


def with_short_sums(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two matrices, or two batches of them, with the inner dimension in pieces."""
    left, right = without_broadcast(left), without_broadcast(right)
    if right.shape[-2] < UNSAFE_LENGTH:
        return left @ right
    first, *others = slices(right.shape[-2], _PIECE_LENGTH)
    out = left[..., first] @ right[..., first, :]
    for piece in others:
        out += left[..., piece] @ right[..., piece, :]
    return out


def _in_blocks(left: Tensor, right: Tensor) -> Tensor:
    """Multiply with all three dimensions in pieces, so that the derivatives which torch takes itself are safe too."""
    if max(left.shape[0], right.shape[1]) < UNSAFE_LENGTH:
        out = with_short_sums(left, right)
    else:
        strips, bands = right.split(_PIECE_LENGTH, 1), left.split(_PIECE_LENGTH)
        out = torch.cat([torch.cat([with_short_sums(rows, strip) for strip in strips], 1) for rows in bands])
    # The derivative of this factor writes out a gradient that is broadcast.
    return out * 1


_operator = registered("matmul", lambda left, right: left.new_empty(left.shape[0], right.shape[1]))(with_short_sums)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    left, right = ctx.saved_tensors
    needs_left, needs_right = ctx.needs_input_grad
    grad = without_broadcast(grad)
    return matmul(grad, right.mH) if needs_left else None, matmul(left.mH, grad) if needs_right else None


torch.library.register_autograd("mps_ops::matmul", _backward, setup_context=save_tensor_inputs)


class _Product(torch.autograd.Function):
    """The same outside ``torch.compile``. It takes less time to call, and torch's tools still see its products."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return with_short_sums(left, right)

    backward = staticmethod(_backward)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Compute ``left @ right`` in a way that is right on every Mac.

    On ``mps``, an inner dimension of 32,767 or more is split into shorter pieces, and an operand of stride 0 is
    copied. Both hold for the gradients too.

    Args:
        left: A tensor of shape ``(..., k)``.
        right: A matrix of shape ``(k, n)``.

    Returns:
        The differentiable product, of shape ``(..., n)``.

    Raises:
        ValueError: If the shapes are not of that form.
    """
    if left.dim() == 0 or right.dim() != 2 or left.shape[-1] != right.shape[0]:
        raise ValueError(f"matmul takes shapes (..., k) and (k, n), not {tuple(left.shape)} and {tuple(right.shape)}.")
    if not left.is_mps:
        return left @ right
    rows = math.prod(left.shape[:-1])
    is_short = max(rows, *right.shape) < UNSAFE_LENGTH
    needs_gradient = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
    if is_short and not (needs_gradient or is_traced()):
        return without_broadcast(left) @ without_broadcast(right)
    if torch.is_autocast_enabled("mps"):
        left, right = (matrix.to(torch.get_autocast_dtype("mps")) for matrix in (left, right))
    multiply: Callable[[Tensor, Tensor], Tensor] = _operator if torch.compiler.is_compiling() else _Product.apply
    if is_transformed() or torch.jit.is_tracing():
        multiply = _in_blocks
    return multiply(left.reshape(rows, right.shape[0]), right).view(*left.shape[:-1], right.shape[1])
