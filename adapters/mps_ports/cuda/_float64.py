"""What happens to float64, which ``mps`` lacks: an error that names ``--float32``, or with that flag, rounding."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from .._core.changes import Change, replace
from .._core.wrapping import Method

ADVICE = "mps has no float64. Use float32, or let `mps-ports run --cuda --float32` round it"
_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}

is_rounding = False
# While a checkpoint of the old format is loaded, what must be done once its bytes have been read.
_after_loading: ContextVar[list[Callable[[], object]] | None] = ContextVar("after_loading", default=None)


def round_float64() -> Change:
    """Return the change that ``--float32`` makes."""
    return replace(sys.modules[__name__], "is_rounding", True)


def _narrowed(value: Any) -> Any:
    """Return a dtype or a tensor in single precision, and any other value as it is."""
    if value is float:
        return torch.float32
    if isinstance(value, torch.dtype):
        return _NARROWER.get(value, value)
    if isinstance(value, Tensor):
        return value.to(_NARROWER.get(value.dtype, value.dtype))
    return value


def _holds_complex(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return any(map(_holds_complex, data))
    dtype = getattr(data, "dtype", None)
    return isinstance(data, complex) or getattr(dtype, "kind", None) == "c" or getattr(dtype, "is_complex", False)


def rounding(call: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that puts a tensor on ``mps``. If torch refuses float64, round or name the flag."""
    try:
        return call(*args, **kwargs)
    except TypeError as error:
        if "float64" not in str(error) or "MPS" not in str(error):
            raise
        if not is_rounding:
            raise TypeError(f"This tensor cannot go to the Mac's GPU, because {ADVICE}.") from None
    args, kwargs = tuple(map(_narrowed, args)), {name: _narrowed(value) for name, value in kwargs.items()}
    try:
        return call(*args, **kwargs)
    except TypeError:
        # torch has taken the dtype from data that is no tensor, such as a NumPy array, or from the default.
        is_complex = _holds_complex([*args, *kwargs.values()])
        return call(*args, **kwargs | {"dtype": torch.complex64 if is_complex else torch.float32})


def rebuild_tensor(stock: Method, storage: Any, *args: Any) -> Tensor:
    """``torch.load`` would put a tensor over the raw bytes on ``mps``, so float64 must be read on the CPU."""
    if storage.dtype not in _NARROWER or storage._untyped_storage.device.type != "mps":
        return stock(storage, *args)
    offset, size, stride = args

    def read() -> Tensor:
        # Only the tensor's own elements are kept, so it no longer shares memory with others in the file.
        raw = torch.empty(0, dtype=torch.uint8, device="mps").set_(storage._untyped_storage)
        return raw.cpu().view(storage.dtype).as_strided(size, stride, offset).contiguous().to("mps")

    tensor = read()
    if (steps := _after_loading.get()) is not None:
        steps.append(lambda: tensor.detach().copy_(read()))
    return tensor


def load_old_format(stock: Method, /, *args: Any, **kwargs: Any) -> Any:
    """The format from before torch 1.6 builds its tensors first, and only then reads their bytes."""
    steps: list[Callable[[], object]] = []
    token = _after_loading.set(steps)
    try:
        loaded = stock(*args, **kwargs)
    finally:
        _after_loading.reset(token)
    for step in steps:
        step()
    return loaded
