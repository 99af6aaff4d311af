"""Say how to install a framework that is missing or cannot load."""

import importlib.util
from types import ModuleType


def exists(package: str) -> bool:
    """Return whether a package is installed. A plain folder of that name, such as one of data, does not count."""
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None


def require(extra: str, *modules: str) -> None:
    """Check that the packages of one of our extras are installed, without importing them.

    Args:
        extra: The extra that installs them.
        *modules: Their import names.

    Raises:
        ModuleNotFoundError: If any is missing. The message gives the install command.
    """
    missing = [module for module in modules if not exists(module)]
    if missing:
        raise ModuleNotFoundError(
            f"This part of mps-ports needs {' and '.join(missing)}. "
            f'In your checkout of mps-ports, run: pip install ".[{extra}]"',
            name=missing[0],
        )


def import_framework(name: str) -> ModuleType:
    """Import a framework, and raise a clear ``ImportError`` if it needs TorchScript, which torch 2.16 removed."""
    try:
        return importlib.import_module(name)
    except AttributeError as error:
        if "torch.jit" not in str(error):
            raise
        raise ImportError(
            f"This release of {name.partition('.')[0]} needs TorchScript, which this torch no longer has. "
            'Run: pip install "torch<2.16"'
        ) from error
