"""A matrix product that is right on M1 and M2.

There, torch's product reads past its operands when the inner dimension is 32,767 or more:
https://github.com/pytorch/pytorch/issues/193487. A weight gradient's inner dimension is the batch.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._broadcast import slices
from .._registration import is_transformed, registered, save_tensor_inputs

UNSAFE_LENGTH = 32_767
_PIECE_LENGTH = 16_384


def with_short_sums(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two matrices, or two batches of them, with the inner dimension in pieces."""
    if right.shape[-2] < UNSAFE_LENGTH:
        return left @ right
    first, *others = slices(right.shape[-2], _PIECE_LENGTH)
    out = left[..., first] @ right[..., first, :]
    for piece in others:
        out += left[..., piece] @ right[..., piece, :]
    return out


def _in_blocks(left: Tensor, right: Tensor) -> Tensor:
    """Multiply with all three dimensions in pieces, so that the derivatives which torch takes itself are safe too."""
    strips = right.split(_PIECE_LENGTH, 1)
    return torch.cat(
        [torch.cat([with_short_sums(rows, strip) for strip in strips], 1) for rows in left.split(_PIECE_LENGTH)]
    )


_operator = registered("matmul", lambda left, right: left.new_empty(left.shape[0], right.shape[1]))(with_short_sums)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    left, right = ctx.saved_tensors
    needs_left, needs_right = ctx.needs_input_grad
    return matmul(grad, right.T) if needs_left else None, matmul(left.T, grad) if needs_right else None


torch.library.register_autograd("mps_ops::matmul", _backward, setup_context=save_tensor_inputs)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Compute ``left @ right`` in a way that is right on M1 and M2 chips.

    On ``mps``, an inner dimension of 32,767 or more is split into shorter pieces, in the gradients too.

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
    rows = math.prod(left.shape[:-1])
    if not left.is_mps or max(rows, *right.shape) < UNSAFE_LENGTH:
        return left @ right
    if torch.is_autocast_enabled("mps"):
        left, right = (matrix.to(torch.get_autocast_dtype("mps")) for matrix in (left, right))
    multiply = _in_blocks if is_transformed() else _operator
    return multiply(left.reshape(rows, right.shape[0]), right).view(*left.shape[:-1], right.shape[1])
