"""Checks that several ops share."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def same_device(op: str, **tensors: object) -> torch.device:
    """The one device that holds all of ``tensors``."""
    devices = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, not {type(tensor).__name__}.")
        devices[name] = tensor.device
    if len(set(devices.values())) > 1:
        places = ", ".join(f"{name} is on {device}" for name, device in devices.items())
        raise ValueError(f"{op}: the tensors must be on one device, but {places}.")
    return next(iter(devices.values()))


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """torch's ``once_differentiable`` lets ``autograd.grad`` return a wrong second derivative without a word."""

    @functools.wraps(backward)
    def checked(ctx: Any, *grads: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            op = backward.__module__.rpartition(".")[2].strip("_")
            raise NotImplementedError(f"The op {op} of mps_ops has no second derivative, so create_graph must be off.")
        return backward(ctx, *grads)

    return checked
