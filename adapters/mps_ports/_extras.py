"""Say how to install a framework that is missing."""

import importlib.util


def require(extra: str, *modules: str) -> None:
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    if missing:
        raise ModuleNotFoundError(
            f"This part of mps-ports needs {' and '.join(missing)}. "
            f'In your checkout of mps-ports, run: pip install ".[{extra}]"',
            name=missing[0],
        )
