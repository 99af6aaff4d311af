"""The private names of CAREamics, Lightning and torch that the port uses.

Each function raises ``NotCovered`` if this release lacks its name, which costs a fast path and not the import.
"""

from typing import Any

from .._core.private import require_attributes

# The methods through which a CAREamist is given our tiles.
_TILING_METHODS = ("_build_predict_datamodule", "_get_default_ckpt")


def _read(target: object, name: str) -> Any:
    require_attributes(target, name)
    return getattr(target, name)


def running_hook(module: object) -> str | None:
    """Return the name of the hook that Lightning is running on a module."""
    return _read(module, "_current_fx_name")


def image_sources(datamodule: object) -> object:
    """Return the object in which a data module keeps its arrays or paths, such as ``train_data``."""
    return _read(datamodule, "_data")


def array_in_memory(image_stack: object) -> object:
    """Return an image's array, or None if it is not known to be in memory. Nothing is raised."""
    return getattr(image_stack, "_data", None)


def require_tiling_methods(careamist: object) -> None:
    """Check for the private methods that ``CAREamistMPS`` overrides or calls, on a ``super()`` of it."""
    require_attributes(careamist, *_TILING_METHODS)
