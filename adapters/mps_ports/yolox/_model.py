"""The methods of a whole ported model, which choose for each call between our fused layers and the model's own."""

from typing import Any

import torch
from torch import Tensor, nn

from mps_ops.runtime import is_traced, kernels_enabled

from .._core.wrapping import Method, wrapped
from ._blocks import fused_blocks
from ._inference import prepared


def _may_fuse(x: object) -> bool:
    """Return whether the images are on a GPU, and nothing is recording the single operators."""
    return not is_traced() and type(x) is Tensor and x.device.type in ("mps", "cuda") and kernels_enabled()


def _forward(upstream: Method, model: nn.Module, *arguments: Any, **options: Any) -> Any:
    if arguments and _may_fuse(arguments[0]):
        if model.training and torch.is_grad_enabled():
            with fused_blocks(model):
                return upstream(model, *arguments, **options)
        if not (model.training or torch.is_grad_enabled() or arguments[1:] or options):
            return prepared.predict(upstream, model, arguments[0])
    return upstream(model, *arguments, **options)


def _apply(upstream: Method, model: nn.Module, *arguments: Any, **options: Any) -> Any:
    """``cpu``, ``to`` and ``half`` all call this. A model that leaves the GPU must not keep a recording there."""
    result = upstream(model, *arguments, **options)
    prepared.drop_if_stale(model)
    return result


def _getstate(upstream: Method, model: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in upstream(model).items() if name != prepared.ATTRIBUTE}


def model_methods(cls: type) -> dict[str, Method]:
    """Return, by name, the ported methods for a class of models that have a backbone and a head."""
    return wrapped(cls, {"forward": _forward, "_apply": _apply, "__getstate__": _getstate})
