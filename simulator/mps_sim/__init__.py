"""A strict, CPU-backed ``mps`` device for Linux builds of torch.

It shows that code uses only what a Mac offers. It says nothing about Apple's numerics or speed.
"""

import os

import torch

from . import _operators, _rules, _table
from ._counters import CommandBuffer, command_buffers, count
from ._device import native, set_macos, set_memory
from ._event import Event
from ._refusals import REFUSALS
from ._silent_bugs import SILENT_BUGS, SilentBugError
from .metal.library import KernelError, ShaderLibrary

__all__ = ["CommandBuffer", "KernelError", "SilentBugError", "command_buffers", "count", "install"]


def install(
    release: str | None = None,
    *,
    macos: str | None = None,
    silent_bugs: bool = True,
    fallback: bool | None = None,
    memory_bytes: int | None = None,
) -> None:
    """Give this process an ``mps`` device that behaves as in a macOS release of torch.

    Call it before the process's first backward pass and before importing Lightning. Call it again to change the
    settings. The device cannot be removed.

    Args:
        release: The release to simulate, from "2.7" to "2.16". The default is the installed one.
            ``torch.version.__version__`` then names it.
        macos: The release of macOS, such as "14" or "26.3". By default the device has the bugs of every macOS, and
            reports 15.0.
        silent_bugs: Whether to raise ``SilentBugError`` for calls that are silently wrong in that release.
        fallback: Whether missing operators run on the CPU. By default ``PYTORCH_ENABLE_MPS_FALLBACK`` decides.
        memory_bytes: What ``torch.mps.recommended_max_memory()`` returns, by default 16 GiB. As on a Mac, one tensor
            must be smaller than 0.75 times this, and all of them together may take 1.7 times this. If it is given,
            tensors that exist already no longer count as allocated.

    Raises:
        ValueError: If a release is unknown, that torch does not run on that macOS, or ``memory_bytes`` is not a
            positive integer.
        RuntimeError: If this is not Linux, or there is no C++ compiler.
    """
    minor = _table.minor_of(torch.__version__ if release is None else release)
    system = None if macos is None else _table.macos_of(macos, minor)
    if memory_bytes is not None and not (isinstance(memory_bytes, int) and 0 < memory_bytes < 2**63):
        raise ValueError(f"memory_bytes must be a positive integer, not {memory_bytes!r}.")
    if fallback is None:
        fallback = os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "0") not in ("", "0")
    native()
    set_macos(system or (15, 0))
    set_memory(memory_bytes)
    inspected = _rules.activate(REFUSALS + SILENT_BUGS if silent_bugs else REFUSALS, minor, system)
    _operators.register(minor, fallback=fallback, inspected=inspected)
    # Frameworks read torch.__version__, which stays that of the installed release.
    torch.version.__version__ = str(torch.__version__) if release is None else f"2.{minor}.0"
    vars(torch._C)["_mps_compileShader"] = ShaderLibrary
    vars(torch.mps)["Event"] = vars(torch.mps.event)["Event"] = Event
