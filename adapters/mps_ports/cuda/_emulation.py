"""Decide on which machines ``mps`` emulates CUDA, and for which callers.

An installed library that asks anywhere whether there is ``mps`` has its own path for a Mac. Told that there is CUDA
too, it would mix the two paths. So it gets torch's own answers, and all other code gets the emulation.
"""

import functools
import importlib.metadata
import os
import re
import sys
from pathlib import Path
from types import FrameType

from .._core.views import package_of

# Each holds names of packages, separated by commas, that the user excepts from the rule.
WITH_CUDA, WITHOUT_CUDA = "MPS_PORTS_CUDA_FOR", "MPS_PORTS_NO_CUDA_FOR"

# These are ours, or parts of torch or of a framework that chooses the device for them. They would reach for CUDA's
# libraries if they were told that it is there.
_PACKAGES_WITHOUT_CUDA_EMULATION = frozenset(
    {
        *("torch", "functorch", "torchaudio", "torchvision", "torchmetrics", "triton"),
        *("lightning_utilities", "pytorch_lightning", "pyro", "scvi", "cell2location"),
        *("mps_ops", "mps_ports", "mps_recipes"),
    }
)
_QUESTION_ABOUT_MPS = re.compile(rb"mps\.is_(?:available|built)\(")
# PyG's prefetcher has no code for mps, and would leave each batch on the CPU.
_PREFETCHER = "torch_geometric.loader.prefetch"


def can_emulate_cuda() -> bool:
    """Return whether there is ``mps`` and no CUDA."""
    # Under `mps-ports run`, importing torch leads back to this module, which must be complete by then.
    import torch

    return torch.backends.mps.is_available() and not torch.cuda.is_available()


def _is_installed(package: str, location: Path) -> bool:
    """Tell a library from the program's own files: pip leaves a record beside it, or under its name if editable."""
    return any(location.parent.glob("*.dist-info")) or any(importlib.metadata.distributions(name=package))


def _asks_about_mps(source: Path) -> bool:
    try:
        return _QUESTION_ABOUT_MPS.search(source.read_bytes()) is not None
    except OSError:
        return False


@functools.cache
def _has_path_for_mac(package: str, locations: tuple[str, ...]) -> bool:
    """Read a package's source once, up to the first question about ``mps``."""
    installed = [path for path in map(Path, locations) if _is_installed(package, path)]
    return any(
        _asks_about_mps(file) for path in installed for file in (path.rglob("*.py") if path.is_dir() else [path])
    )


def _is_named_in(variable: str, package: str) -> bool:
    return package in os.environ.get(variable, "").replace(",", " ").split()


def is_user_code(frame: FrameType) -> bool:
    """Return whether a frame runs code for which CUDA is emulated."""
    package = package_of(frame)
    if package in _PACKAGES_WITHOUT_CUDA_EMULATION or _is_named_in(WITHOUT_CUDA, package):
        return False
    if package == "__main__" or _is_named_in(WITH_CUDA, package) or frame.f_globals.get("__name__") == _PREFETCHER:
        return True
    namespace = getattr(sys.modules.get(package), "__dict__", {})
    locations = namespace.get("__path__") or filter(None, [namespace.get("__file__")])
    return not _has_path_for_mac(package, tuple(locations))
