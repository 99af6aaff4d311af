"""Keep the autotuner's choices on disk, so that only the first process on a machine pays for the trials."""

import contextlib
import functools
import json
import os
import platform
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import torch

from . import cache
from .first_use import kernels_enabled

_KIND = "autotuner"


class Choice(NamedTuple):
    """The implementation that won a trial, and the best time of each one that was timed."""

    winner: str
    seconds: dict[str, float]


def cache_folder() -> Path:
    """Return the folder of the choices."""
    return cache.folder(_KIND)


@functools.cache
def _chip(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps" and hasattr(torch.backends.mps, "get_core_count"):
        return f"{torch.backends.mps.get_name()} with {torch.backends.mps.get_core_count()} cores"
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return platform.machine()


def _file_name(device: torch.device, call: str) -> str:
    """Name the file for a kind of call. That depends on all that could change the outcome of a trial."""
    # The release of the system stands for that of Apple's compiler and libraries.
    setting = [device.type, _chip(device), platform.release(), torch.__version__, cache.ops_digest(), kernels_enabled()]
    if device.type == "mps":
        setting += [os.environ.get(name) for name in ("PYTORCH_MPS_FAST_MATH", "PYTORCH_MPS_PREFER_METAL")]
    if device.type == "cuda":
        setting += [torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32]
    return cache.name_for((setting, call), ".json")


def load(device: torch.device, call: str, names: Collection[str]) -> Choice | None:
    """Return the choice that was saved for a kind of call, or None if there is no sound one.

    Args:
        device: The device of the call.
        call: Text that names the op and the kind of call.
        names: The op's implementations.

    Raises:
        ValueError: If ``MPS_PORTS_SAVE_CHOICES`` is set to anything but 0 or 1.
    """
    if not cache.is_enabled():
        return None
    with contextlib.suppress(ValueError, TypeError, KeyError):
        saved = json.loads(cache.read(_KIND, _file_name(device, call)))
        if saved["call"] == call and saved["winner"] in names:
            return Choice(saved["winner"], {name: float(time) for name, time in dict(saved["seconds"]).items()})
    return None


def save(device: torch.device, call: str, choice: Choice) -> None:
    """Save a choice for ``load``."""
    if cache.is_enabled():
        cache.write(_KIND, _file_name(device, call), json.dumps({"call": call, **choice._asdict()}).encode())
