"""The methods of a whole ported model, which choose for each call between our fused layers and the model's own."""

import inspect
from typing import Any, TypeVar

import torch
from torch import nn

from .._core.networks.inference import Fuser, after_moving, is_on_gpu
from .._core.ported import port_in_place
from .._core.wrapping import Method, wrapped
from ._blocks import fused_blocks
from ._heads import is_head, ported_methods

Model = TypeVar("Model", bound=nn.Module)


def _port_heads(model: nn.Module) -> list[nn.Module]:
    heads = [module for module in model.modules() if is_head(module)]
    for head in heads:
        port_in_place(head, ported_methods)
    return heads


_FUSER = Fuser("yolox", _port_heads)


def _is_model(module: nn.Module) -> bool:
    head = module._modules.get("head")
    return "backbone" in module._modules and head is not None and is_head(head)


def may_be_model(cls: type) -> bool:
    """Return whether a class has a ``forward`` of its own that uses a backbone and a head."""
    forward = inspect.unwrap(vars(cls)["forward"]) if inspect.isfunction(vars(cls).get("forward")) else None
    return inspect.isfunction(forward) and {"backbone", "head"} <= set(forward.__code__.co_names)


def _forward(upstream: Method, model: nn.Module, /, *arguments: Any, **options: Any) -> Any:
    if not (arguments and is_on_gpu(arguments[0]) and _is_model(model)):
        return upstream(model, *arguments, **options)
    if model.training and torch.is_grad_enabled():
        with fused_blocks(model):
            return upstream(model, *arguments, **options)
    return _FUSER.forward(upstream, model, *arguments, **options)


def model_methods(cls: type) -> dict[str, Method]:
    """Return, by name, the ported methods for a class of models that have a backbone and a head."""
    return wrapped(cls, {"forward": _forward, "_apply": after_moving})


def port(model: Model) -> Model:
    """Make each YOLOX head in a model run on ``mps``, and give it the batched loss.

    A whole model, with its ``backbone`` and ``head``, also trains and predicts in fused layers on a GPU.

    The state dict does not change. A deep copy of the model stays ported, and a pickle of it loads as stock YOLOX.

    Args:
        model: A YOLOX model or head, from any distribution or copy of YOLOX. It is changed in place.

    Returns:
        The same model.

    Raises:
        TypeError: If ``model`` is not a ``torch.nn.Module``.
        ValueError: If it holds no YOLOX head.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"port takes a torch.nn.Module, not {type(model).__name__}. For a Yolox, pass its .module.")
    if not _port_heads(model):
        raise ValueError(
            f"This {type(model).__name__} holds no YOLOX head: "
            "none of its modules has decode_outputs, strides, cls_preds, reg_preds and obj_preds."
        )
    for module in filter(_is_model, model.modules()):
        port_in_place(module, model_methods)
    return model
