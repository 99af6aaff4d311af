"""Make a YOLOX head run on any device, whichever distribution or copy it comes from.

Upstream builds its grids on the CPU and moves them with ``.type("torch.cuda.FloatTensor")``, for which ``mps`` has no
name. Here its own methods run with the device as torch's default and a dtype for that name, so they stay as they are.
"""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .._ported import port_in_place
from . import _losses

Method = Callable[..., Any]
Model = TypeVar("Model", bound=nn.Module)


def _as_dtype(value: Any) -> Any:
    name = re.fullmatch(r"torch\.(?:\w+\.)?(\w+)Tensor", value) if isinstance(value, str) else None
    return getattr(torch, name[1].lower()) if name else value


def _on_device(upstream: Method, head: nn.Module, *arguments: Any, **options: Any) -> Any:
    leaves = tree_leaves((arguments, options))
    with next((leaf.device for leaf in leaves if isinstance(leaf, Tensor)), contextlib.nullcontext()):
        return upstream(head, *map(_as_dtype, arguments), **{key: _as_dtype(value) for key, value in options.items()})


def _get_output_and_grid(upstream: Method, head: Any, output: Tensor, k: int, *arguments: Any, **options: Any) -> Any:
    """Upstream rebuilds a cached grid only if its shape is wrong."""
    if hasattr(head, "grids") and (head.grids[k].device, head.grids[k].dtype) != (output.device, output.dtype):
        head.grids[k] = output.new_empty(0)
    return _on_device(upstream, head, output, k, *arguments, **options)


def _forward(upstream: Method, head: nn.Module, *arguments: Any, **options: Any) -> Any:
    """In training, upstream would upload each level's strides, and the host would wait for that."""
    return _on_device(upstream, head, *arguments, **options) if head.training else upstream(head, *arguments, **options)


_WRAPPERS: dict[str, Method] = {
    "forward": _forward,
    "decode_outputs": _on_device,
    "get_output_and_grid": _get_output_and_grid,
    "get_losses": _losses.get_losses,
    "get_assignments": _losses.on_cpu,
}


def may_be_head(kind: type) -> bool:
    return callable(getattr(kind, "decode_outputs", None))


def is_head(module: nn.Module) -> bool:
    parts = ("strides", "cls_preds", "reg_preds", "obj_preds")
    return may_be_head(type(module)) and all(hasattr(module, part) for part in parts)


def _wrap(upstream: Method, wrapper: Method) -> Method:
    upstream = getattr(upstream, "_upstream", upstream)

    @functools.wraps(upstream)
    def method(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        if not is_head(self):
            return upstream(self, *arguments, **options)
        return wrapper(upstream, self, *arguments, **options)

    vars(method)["_upstream"] = upstream
    return method


def overrides(kind: type) -> dict[str, Method]:
    """The ported version of each method that this class of heads has."""
    return {name: _wrap(getattr(kind, name), wrapper) for name, wrapper in _WRAPPERS.items() if hasattr(kind, name)}


def port(model: Model) -> Model:
    """Make each YOLOX head in ``model`` run on ``mps``, and give it the batched loss. It works in place."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"port takes a torch.nn.Module, not {type(model).__name__}. For a Yolox, pass its .module.")
    heads = [module for module in model.modules() if is_head(module)]
    if not heads:
        raise ValueError(
            f"This {type(model).__name__} holds no YOLOX head: "
            "none of its modules has decode_outputs, strides, cls_preds, reg_preds and obj_preds."
        )
    for head in heads:
        port_in_place(head, overrides)
    return model
