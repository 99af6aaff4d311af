"""The older way to name a device: ``torch.cuda.FloatTensor`` and its kin."""

import re
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from .._core.changes import Change, change, replace
from .._core.stand_ins import stand_in_class, wrap_function
from .._core.wrapping import Method
from . import _float64
from ._devices import cannot_map, check_only_gpu

TENSOR_TYPES = [f"{kind}Tensor" for kind in "BFloat16 Bool Byte Char Double Float Half Int Long Short".split()]  # noqa: SIM905
_GPU_TYPE_NAME = re.compile(r"torch\.(?:cuda|mps)\.(\w+Tensor)")


def _gpu_dtype(tensor_type: object) -> torch.dtype | None:
    """Return the dtype of a GPU's tensor type, such as ``torch.cuda.FloatTensor`` or its name, or else None."""
    name = f"{tensor_type.__module__}.{tensor_type.__name__}" if isinstance(tensor_type, type) else tensor_type
    match = _GPU_TYPE_NAME.fullmatch(name) if isinstance(name, str) else None
    if match and match[1] == "DoubleTensor":
        if _float64.is_rounding:
            return torch.float32
        raise cannot_map("torch.cuda.DoubleTensor", _float64.ADVICE)
    return getattr(torch, match[1]).dtype if match else None


def _type(stock: Method, tensor: Tensor, dtype: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    gpu_dtype = dtype if tensor.is_mps and isinstance(dtype, torch.dtype) else _gpu_dtype(dtype)
    return tensor.to("mps", gpu_dtype, **options) if gpu_dtype else stock(tensor, dtype, **options)


def tensor_type(name: str) -> type:
    """Return the stand-in for a class such as ``torch.cuda.FloatTensor``, by its last name."""
    on_cpu = getattr(torch, name)

    def build(*args: Any, device: Any = None, **kwargs: Any) -> Tensor:
        check_only_gpu(f"torch.cuda.{name}()", device)
        is_tensor = len(args) == 1 and isinstance(args[0], Tensor)
        return (args[0] if is_tensor else on_cpu(*args, **kwargs)).to("mps", _gpu_dtype(f"torch.cuda.{name}"))

    def is_instance(value: object) -> bool:
        return isinstance(value, Tensor) and value.is_mps and value.dtype == on_cpu.dtype

    return stand_in_class(getattr(torch.cuda, name), build, is_instance)


def _new_on_gpu(cls: type[Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Build ``torch.Tensor(...)`` on ``mps``. A subclass, or a tensor made from another, keeps torch's own way."""
    tensor: Tensor = super(Tensor, cls).__new__(cls, *args, **kwargs)
    return tensor if cls is not Tensor or any(isinstance(arg, Tensor) for arg in args) else tensor.to("mps")


@change
def _gpu_as_default(undo: ExitStack) -> None:
    """A default tensor type also decides where ``torch.Tensor(...)`` builds, which the default device does not."""
    torch.set_default_device("mps")
    # torch 2.7 keeps a None there, on which its get_default_device fails.
    if context := getattr(torch, "_GLOBAL_DEVICE_CONTEXT", None):
        undo.callback(vars(context).pop, "device_context", None)
    undo.callback(torch.set_default_device, None)
    undo.enter_context(replace(Tensor, "__new__", staticmethod(_new_on_gpu)))


@change
def _default_tensor_type(undo: ExitStack) -> None:
    """Let ``torch.set_default_tensor_type`` make ``mps`` the default device, if it is given a GPU's type."""
    default = undo.enter_context(ExitStack())

    def set_type(stock: Method, t: Any) -> None:
        if gpu_dtype := _gpu_dtype(t):
            torch.set_default_dtype(gpu_dtype)
            default.close()
            default.enter_context(_gpu_as_default())
        else:
            stock(t)
            default.close()

    undo.enter_context(wrap_function(torch, "set_default_tensor_type", set_type))


def changes() -> list[Change]:
    """Return the rows for the functions that take a tensor type."""
    return [wrap_function(Tensor, "type", _type), _default_tensor_type()]
