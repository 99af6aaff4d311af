"""Say how to install a framework that is missing or cannot load."""

import importlib.util
from types import ModuleType


def require(extra: str, *modules: str) -> None:
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    if missing:
        raise ModuleNotFoundError(
            f"This part of mps-ports needs {' and '.join(missing)}. "
            f'In your checkout of mps-ports, run: pip install ".[{extra}]"',
            name=missing[0],
        )


def import_framework(name: str) -> ModuleType:
    """Import a framework that may need TorchScript, which torch 2.16 removed."""
    try:
        return importlib.import_module(name)
    except AttributeError as error:
        if "torch.jit" not in str(error):
            raise
        raise ImportError(
            f"This release of {name.partition('.')[0]} needs TorchScript, which this torch no longer has. "
            'Run: pip install "torch<2.16"'
        ) from error
