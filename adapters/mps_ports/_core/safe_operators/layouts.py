"""Cures that change only the layout, the dtype or the route of a call, and leave the work to torch's operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from mps_ops import special

from .dispatcher import Kernel


def any_is_strided(*args: object, **_: object) -> bool:
    for value in args:  # noqa: SIM110 (A generator would take three times as long, on every call.)
        if isinstance(value, Tensor) and not value.is_contiguous():
            return True
    return False


def on_contiguous(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return op(*(value.contiguous() if isinstance(value, Tensor) else value for value in args), **kwargs)


def is_strided(x: Tensor, *_: object, **__: object) -> bool:
    return not x.is_contiguous()


def has_strided_input(grad: Tensor, x: Tensor, *_: object) -> bool:
    return not x.is_contiguous()


def is_view(x: Tensor, *_: object, **__: object) -> bool:
    return special.is_view(x)


def into_new_memory(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Let the operator allocate its result. The dispatcher then copies that into the tensor that was to be written."""
    return op(*args, **kwargs)


def is_unaligned(x: Tensor, *_: object, **__: object) -> bool:
    return x.storage_offset() % 4 > 0 and x.element_size() == 1


def fill_a_copy(op: OpOverload, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Let the operator fill a new tensor, and copy that."""
    return x.copy_(op(x.new_empty(x.shape), *args, **kwargs))


def is_half(x: Tensor, *_: object) -> bool:
    return x.dtype == torch.float16


def in_float32(op: Kernel, x: Tensor, *args: Any) -> Any:
    """Widen the floating-point arguments, and give the results the dtype of the first."""
    wide = (value.float() if isinstance(value, Tensor) and value.is_floating_point() else value for value in args)
    result = op(x.float(), *wide)
    if isinstance(result, Tensor):
        return result.to(x.dtype)
    return tuple(None if each is None else each.to(x.dtype) for each in result)


def is_unsafe_copy(target: Tensor, source: Tensor | float, non_blocking: bool = False) -> bool:
    if target.is_mps:
        return non_blocking and isinstance(source, Tensor) and not source.is_mps
    return target.dtype != source.dtype  # type: ignore[union-attr]


def blocking_copy(op: OpOverload, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Upload with a blocking copy, or download first and then cast on the CPU."""
    return op(target, source.cpu())


def by(function: Callable[..., Any]) -> Kernel:
    """Return a cure that is one function of the operator's arguments."""
    return lambda _, /, *args, **kwargs: function(*args, **kwargs)
