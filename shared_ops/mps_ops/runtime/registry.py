"""Find every kernel gate and autotuner, for the doctor. Each registers itself when its module is imported."""

import functools
import importlib
import pkgutil
from pathlib import Path

from .autotuner import Autotuner
from .first_use import KernelGate


@functools.cache
def import_ops() -> dict[str, str]:
    """Import all of ``mps_ops``, and return the package that each folder lacks, such as NumPy in the base install."""
    missing = {}
    for folder in pkgutil.iter_modules([str(Path(__file__).parents[1])], "mps_ops."):
        try:
            path = getattr(importlib.import_module(folder.name), "__path__", [])
            for module in pkgutil.walk_packages(path, f"{folder.name}."):
                importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            missing[folder.name] = str(error.name)
    return missing


def gates() -> dict[str, KernelGate]:
    """Return every gate by name, including users' own and those made for a kernel's variants."""
    import_ops()
    return KernelGate.instances.copy()


def autotuners() -> dict[str, Autotuner]:
    """Return every autotuner by name, including users' own."""
    import_ops()
    return Autotuner.instances.copy()
