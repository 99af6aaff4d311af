"""Mixed precision: CUDA's ``autocast`` and ``GradScaler`` become those of ``mps``."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mps_ops.runtime import torch_has

from .._core.changes import Change
from .._core.stand_ins import wrap_function
from .._core.wrapping import Method
from . import _upstream
from ._devices import with_mps_devices
from ._emulation import is_user_code


def _init_scaler(stock: Method, scaler: torch.amp.GradScaler, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
    with_mps_devices(stock, scaler, device, *args, **kwargs)


def _ask_about_autocast(stock: Method, device_type: str = "cuda") -> Any:
    """Answer the program's question for ``mps``. The frame between it and this one is that of the wrapper."""
    return with_mps_devices(stock, device_type) if is_user_code(sys._getframe(2)) else stock(device_type)


def _gpu_autocast_dtype(stock: Method) -> torch.dtype:
    return torch.get_autocast_dtype("mps") if is_user_code(sys._getframe(2)) else stock()


def _keep_scale_on_cpu(stock: Method, scaler: torch.amp.GradScaler, _: torch.device) -> None:
    stock(scaler, torch.device("cpu"))


def _unscale(stock: Method, grads: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """Multiply the gradients by ``inverse_scale``, and set ``found_inf`` to 1 if any is not finite."""
    if not found_inf.is_mps:
        stock(grads, found_inf, inverse_scale)
        return
    for grad in grads:
        found_inf.masked_fill_(~grad.isfinite().all(), 1.0)
        grad.mul_(inverse_scale)


def changes() -> Iterator[Change]:
    """Yield the rows for ``torch.amp``. The older names in ``torch.cuda.amp`` lead to the same code."""
    yield wrap_function(torch.amp.autocast, "__init__", with_mps_devices)
    yield wrap_function(torch, "is_autocast_enabled", _ask_about_autocast)
    yield wrap_function(torch, "get_autocast_dtype", _ask_about_autocast)
    if hasattr(torch, "get_autocast_gpu_dtype"):
        yield wrap_function(torch, "get_autocast_gpu_dtype", _gpu_autocast_dtype)
    yield wrap_function(torch.amp, "custom_fwd", with_mps_devices)
    yield wrap_function(torch.amp, "custom_bwd", with_mps_devices)
    yield wrap_function(torch.amp.GradScaler, "__init__", _init_scaler)
    # torch 2.7 has neither of the scaler's operators on mps. One is supplied here, and the other runs on the CPU.
    if not torch_has(torch.device("mps"), "_amp_foreach_non_finite_check_and_unscale_"):
        yield from _upstream.UNSCALE.wrap(_unscale)
        yield from _upstream.INIT_SCALE.wrap(_keep_scale_on_cpu)
