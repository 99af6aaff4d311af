"""Make a YOLOX head run on any device, whichever distribution or copy of YOLOX it comes from.

Upstream builds its grids on the CPU and moves them with ``.type("torch.cuda.FloatTensor")``. No such type name exists
for ``mps``. So we call upstream's own methods with two changes: the inputs' device is torch's default device, and
each type name among the arguments is replaced by its dtype.
"""

import contextlib
import functools
import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .._core.wrapping import Method, wrapped
from ._losses import get_assignments, get_losses


def _type_name_to_dtype(value: object) -> object:
    """Turn a name such as "torch.mps.FloatTensor" into ``torch.float``. Return any other value as it is."""
    match = re.fullmatch(r"torch\.(?:\w+\.)?(\w+)Tensor", value) if isinstance(value, str) else None
    return getattr(torch, match[1].lower()) if match else value


def _on_input_device(upstream: Method, head: nn.Module, *arguments: Any, **options: Any) -> Any:
    """Call upstream's method so that the tensors it creates are on the device of its first tensor argument."""
    tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor)]
    arguments = tuple(map(_type_name_to_dtype, arguments))
    options = {name: _type_name_to_dtype(value) for name, value in options.items()}
    with tensors[0].device if tensors else contextlib.nullcontext():
        return upstream(head, *arguments, **options)


def _get_output_and_grid(upstream: Method, head: Any, output: Tensor, k: int, *arguments: Any, **options: Any) -> Any:
    """Drop the cached grid of level ``k`` if its device or dtype is out of date. Upstream checks only its shape."""
    if hasattr(head, "grids") and (head.grids[k].device, head.grids[k].dtype) != (output.device, output.dtype):
        head.grids[k] = output.new_empty(0)
    return _on_input_device(upstream, head, output, k, *arguments, **options)


def _forward(upstream: Method, head: nn.Module, *arguments: Any, **options: Any) -> Any:
    """In training, create each level's strides on the device. Upstream uploads them, which makes the host wait."""
    if head.training:
        return _on_input_device(upstream, head, *arguments, **options)
    return upstream(head, *arguments, **options)


_WRAPPERS: dict[str, Method] = {
    "forward": _forward,
    "decode_outputs": _on_input_device,
    "get_output_and_grid": _get_output_and_grid,
    "get_losses": get_losses,
    "get_assignments": get_assignments,
}


def _has_method(cls: type, name: str) -> bool:
    """Return whether ``name`` is an ordinary method of the class, and not a static or class method."""
    return inspect.isfunction(inspect.getattr_static(cls, name, None))


def may_be_head(cls: type) -> bool:
    """Return whether instances of this class could be YOLOX heads. Only an instance can settle that."""
    return _has_method(cls, "decode_outputs")


def is_head(module: nn.Module) -> bool:
    """Return whether a module has the parts of a YOLOX head. Its class may have any name."""
    parts = ("strides", "cls_preds", "reg_preds", "obj_preds")
    return may_be_head(type(module)) and all(hasattr(module, part) for part in parts)


def _only_for_heads(wrapper: Method, upstream: Method, module: nn.Module, /, *arguments: Any, **options: Any) -> Any:
    """Skip the wrapper for a module that merely has a method named ``decode_outputs``."""
    if torch.compiler.is_compiling():
        # torch.compile cannot follow a default device. It gets upstream's code wherever that needs none.
        if not module.training and (wrapper is _forward or not next(module.parameters()).is_mps):
            return upstream(module, *arguments, **options)
        return torch.compiler.disable(_only_for_heads)(wrapper, upstream, module, *arguments, **options)
    if is_head(module):
        return wrapper(upstream, module, *arguments, **options)
    return upstream(module, *arguments, **options)


def ported_methods(cls: type) -> dict[str, Method]:
    """Return, by name, the ported version of each method that this class of heads has."""
    wrappers = {
        name: functools.partial(_only_for_heads, wrapper)
        for name, wrapper in _WRAPPERS.items()
        if _has_method(cls, name)
    }
    return wrapped(cls, wrappers)
