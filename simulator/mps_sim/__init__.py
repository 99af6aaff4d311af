"""A strict, CPU-backed ``mps`` device for Linux builds of torch.

It shows that code uses only what a Mac offers. It says nothing about Apple's numerics or speed.
"""

import os

import torch

from . import _operators, _rules, _table
from ._counters import count
from ._device import native
from ._event import Event
from ._refusals import REFUSALS
from ._silent_bugs import SILENT_BUGS, SilentBugError
from .metal.library import KernelError, ShaderLibrary

__all__ = ["KernelError", "SilentBugError", "count", "install"]


def install(release: str | None = None, *, silent_bugs: bool = True, fallback: bool | None = None) -> None:
    """Make ``mps`` behave as in the macOS wheel of torch ``release``, by default the installed one.

    Call it before the process's first backward pass and before importing Lightning, and again to switch.

    Args:
        release: "2.7" to "2.16".
        silent_bugs: raise ``SilentBugError`` for calls that are silently wrong in that release.
        fallback: run missing operators on the CPU. By default ``PYTORCH_ENABLE_MPS_FALLBACK`` decides.
    """
    minor = _table.minor_of(torch.__version__ if release is None else release)
    if fallback is None:
        fallback = os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "0") not in ("", "0")
    native()
    inspected = _rules.activate(REFUSALS + SILENT_BUGS if silent_bugs else REFUSALS, minor)
    _operators.register(minor, fallback=fallback, inspected=inspected)
    vars(torch._C)["_mps_compileShader"] = ShaderLibrary
    vars(torch.mps)["Event"] = vars(torch.mps.event)["Event"] = Event
