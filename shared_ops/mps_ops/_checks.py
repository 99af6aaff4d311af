"""Checks of arguments that several ops share."""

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
