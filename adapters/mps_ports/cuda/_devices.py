"""Turn the name of a CUDA device into ``mps``."""

import re
from typing import Any

import torch

from .._core.wrapping import Method

_CUDA_NAME = re.compile(r"cuda(?::(\d+))?")


def is_cuda(value: object) -> bool:
    """Return whether a value is a CUDA device, or the name of one."""
    if isinstance(value, str):
        return _CUDA_NAME.fullmatch(value) is not None
    return isinstance(value, torch.device) and value.type == "cuda"


def check_only_gpu(call: str, device: torch.device | str | int | None) -> None:
    """Raise ``RuntimeError`` if a device or an index asks for a second GPU. The message names ``call``."""
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    if index is not None and index > 0:
        raise RuntimeError(f"{call} asks for cuda:{index}, but a Mac has one GPU, which stands in for cuda:0.")


def to_mps(call: str, value: Any) -> Any:
    """Return ``mps`` for a CUDA device, as a name if it came as a name. Return any other value as it is."""
    if not is_cuda(value):
        return value
    check_only_gpu(call, value)
    return "mps" if isinstance(value, str) else torch.device("mps", 0)


def with_mps_devices(stock: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Call one of torch's functions with ``mps`` in place of each CUDA device among the arguments."""
    call = f"{stock.__name__}()"
    return stock(*[to_mps(call, arg) for arg in args], **{name: to_mps(call, arg) for name, arg in kwargs.items()})


def cannot_map(call: str, reason: str = "mps has nothing like it") -> NotImplementedError:
    """Return the error for a call that only CUDA can serve."""
    return NotImplementedError(f"mps-ports cannot map {call} from CUDA to the Mac's GPU, because {reason}.")
