"""Noise2Void's masking, on the host.

On a GPU, upstream's code waits for the host some twenty times a step, and its shapes change with each draw.
It touches a few hundred voxels, so here that very code runs on the batch before it is uploaded.
"""

from typing import Any

import torch
from torch import Tensor

from ._wrapping import Method, wrapped

_READY = "_mps_ports_masked"


def _host_generator(masker: Any) -> torch.Generator:
    """Upstream binds its generator to the GPU that it finds, whichever the trainer uses."""
    if masker.rng.device.type == "cpu":
        return masker.rng
    seed = masker.rng.initial_seed()
    if "_host_rng" not in vars(masker) or masker._host_rng.initial_seed() != seed:
        masker._host_rng = torch.Generator().manual_seed(seed)
    return masker._host_rng


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _mask(upstream: Method, masker: Any, batch: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    owner, version, masked, mask = vars(batch).pop(_READY, (None,) * 4)
    if owner is masker and version == _version(batch):
        return masked, batch, mask
    own, masker.rng = masker.rng, _host_generator(masker)
    try:
        masked, _, mask = upstream(masker, batch.cpu(), *arguments, **options)
    finally:
        masker.rng = own
    return masked.to(batch.device), batch, mask.to(batch.device)


def upload_with_mask(masker: Any, batch: Tensor, device: torch.device) -> Tensor:
    """Move a batch to the device in one copy, together with the answer to the masker's next call on it."""
    masked, _, mask = masker(batch)
    moved, masked, mask_as_float = torch.stack([batch, masked, mask.to(batch.dtype)]).to(device).unbind()
    vars(moved)[_READY] = masker, _version(moved), masked, mask_as_float.to(mask.dtype)
    return moved


def overrides(kind: type) -> dict[str, Method]:
    return wrapped(kind, {"__call__": _mask})
