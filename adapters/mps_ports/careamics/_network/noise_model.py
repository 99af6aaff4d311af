"""The Gaussian-mixture noise model on ``mps``.

A noise model takes its dtype from its file or its configuration, which often gives float64, and ``mps`` has none.
Upstream computes the likelihood of float32 images in float32 all the same, so little changes by rounding the model.
"""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..._core.device import default_device
from ..._core.wrapping import Method, wrapped

if TYPE_CHECKING:
    from careamics.models.lvae.noise_models import GaussianMixtureNoiseModel

# The models whose ``fit`` is running on mps.
_fitting: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _round_to_float32(model: nn.Module) -> None:
    """Round the model's float64 tensors in place, so that an optimiser keeps its parameters."""
    if any(tensor.dtype == torch.float64 for tensor in (*model.parameters(), *model.buffers())):
        model.float()


def _apply(
    upstream: Method, model: nn.Module, convert: Callable[[Tensor], Tensor], *arguments: object, **options: object
) -> nn.Module:
    """Round the model before it moves to ``mps``. torch calls this for each ``to`` of it or of a module around it."""
    if convert(torch.empty(0, dtype=torch.float32, device="cpu")).is_mps:
        _round_to_float32(model)
    return upstream(model, convert, *arguments, **options)


def _get_gaussian_parameters(upstream: Method, model: nn.Module, signals: Tensor) -> list[Tensor]:
    """Round a model that was left on the CPU, whose tensors upstream sends to the signals' device one by one."""
    if signals.is_mps:
        _round_to_float32(model)
    return upstream(model, signals)


def _fit(upstream: Method, model: "GaussianMixtureNoiseModel", *arguments: object, **options: object) -> list[float]:
    """Fit on ``mps``, where upstream looks only for CUDA. As upstream does, leave the model on the CPU."""
    if default_device().type != "mps":
        return upstream(model, *arguments, **options)
    _fitting.add(model)
    try:
        return upstream(model, *arguments, **options)
    finally:
        _fitting.discard(model)
        model.to_device(torch.device("cpu"))


def _to_device(upstream: Method, model: nn.Module, device: torch.device) -> None:
    upstream(model, torch.device("mps") if model in _fitting else device)


def overrides(model_class: type) -> dict[str, Method]:
    """Return the new methods for the noise model's class. The first releases of CAREamics lack some of them."""
    wrappers: dict[str, Method] = {
        "_apply": _apply,
        "get_gaussian_parameters": _get_gaussian_parameters,
        "fit": _fit,
        "to_device": _to_device,
    }
    return wrapped(model_class, {name: wrapper for name, wrapper in wrappers.items() if hasattr(model_class, name)})
