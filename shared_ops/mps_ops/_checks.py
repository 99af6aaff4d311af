"""Checks that several ops share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def same_device(op: str, **tensors: object) -> torch.device:
    """Return the one device that holds all of an op's tensors.

    Args:
        op: The op's name, for the errors.
        **tensors: The tensors, by the names that the user knows them by.

    Raises:
        TypeError: If one of them is not a tensor.
        ValueError: If they are on different devices.
    """
    devices = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, not {type(tensor).__name__}.")
        devices[name] = tensor.device
    if len(set(devices.values())) > 1:
        places = ", ".join(f"{name} is on {device}" for name, device in devices.items())
        raise ValueError(f"{op}: the tensors must be on one device, but {places}.")
    return next(iter(devices.values()))


def require_shapes(op: str, **tensors: tuple[Tensor | None, tuple[int, ...]]) -> None:
    """Raise ``ValueError`` unless each tensor that is given has the shape beside it, which a kernel will rely on."""
    for name, (tensor, shape) in tensors.items():
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{op}: {name} must have the shape {tuple(shape)}, not {tuple(tensor.shape)}.")


def _shapes(tensors: Sequence[Tensor | None]) -> list[torch.Size | None]:
    return [None if tensor is None else tensor.shape for tensor in tensors]


def save_for_kernels(ctx: Any, *tensors: Tensor | None) -> None:
    """Call ``ctx.save_for_backward``, and record the shapes for ``saved_for_kernels``."""
    ctx.save_for_backward(*tensors)
    ctx.saved_shapes = _shapes(tensors)


def saved_for_kernels(ctx: Any) -> tuple[Any, ...]:
    """Return ``ctx.saved_tensors``, or raise ``RuntimeError`` if one has been given another shape since.

    autograd does not notice an assignment to a tensor's ``.data``, and a kernel would then run past its end.
    """
    if _shapes(tensors := ctx.saved_tensors) != ctx.saved_shapes:
        raise RuntimeError("A tensor has changed its shape between the forward pass and the backward pass.")
    return tensors
