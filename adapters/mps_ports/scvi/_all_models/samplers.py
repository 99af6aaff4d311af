"""Draw scVI's predictive samples on ``mps`` without registering the samplers that it lacks for the whole process."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import torch
from scvi.module import VAE
from torch.overrides import TorchFunctionMode

from mps_ops.runtime import torch_has
from mps_ops.special import draw_poisson, sample_gamma

from ..._core.changes import Change
from ..._core.private import find_private, is_missing
from ..._core.wrapping import Method, wrapping_changes
from .._upstream import scvi_tools

_SAMPLERS: dict[Callable[..., Any], Method] = {torch.poisson: draw_poisson, torch._standard_gamma: sample_gamma}
_is_sampling = contextvars.ContextVar("is_sampling", default=False)


class _OurSamplers(TorchFunctionMode):
    def __torch_function__(
        self, func: Method, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _SAMPLERS and not torch_has(args[0].device, func.__name__):
            func = _SAMPLERS[func]
        return func(*args, **(kwargs or {}))


def _with_our_samplers(upstream: Method, *args: Any, **kwargs: Any) -> Any:
    token = _is_sampling.set(True)
    try:
        with _OurSamplers():
            return upstream(*args, **kwargs)
    finally:
        _is_sampling.reset(token)


def _needs_cpu_detour(upstream: Method, *args: Any, **kwargs: Any) -> bool:
    """Keep upstream from probing our samplers, since it would remember the answer for stock models too."""
    return not _is_sampling.get() and upstream(*args, **kwargs)


def table() -> list[Change]:
    if not torch.backends.mps.is_available():
        return []
    wrappers: dict[str, Method] = {scvi_tools.DENOISED_SAMPLES: _with_our_samplers}
    if not is_missing(find_private(scvi_tools.NEEDS_CPU_DETOUR)):
        wrappers[scvi_tools.NEEDS_CPU_DETOUR] = _needs_cpu_detour
    return [*wrapping_changes(VAE, {"sample": _with_our_samplers}), *scvi_tools.wrapping("Sampling", wrappers)]
