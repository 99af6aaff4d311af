"""What the recipes and benchmarks share with the adapters. It is not part of the public API."""

import importlib
from typing import TYPE_CHECKING

from ._core.adam import fuse_adam
from ._core.device import default_device, gpu_name
from ._core.download import fetch
from ._core.extras import require
from ._core.files import staged
from ._core.folders import first_few, is_system_file, walk
from ._core.memory import total_memory

if TYPE_CHECKING:
    from ._core.images.form import TiffForm as TiffForm
    from ._core.images.pictures import is_named_like_image as is_named_like_image
    from ._core.images.pictures import open_pages as open_pages
    from ._core.images.stacks import open_stack as open_stack

__all__ = [
    "default_device",
    "fetch",
    "first_few",
    "fuse_adam",
    "gpu_name",
    "is_system_file",
    "require",
    "staged",
    "total_memory",
    "walk",
]

# The names that need an extra, each with its module.
_IMAGE_NAMES = {"TiffForm": "form", "is_named_like_image": "pictures", "open_pages": "pictures", "open_stack": "stacks"}


def __getattr__(name: str) -> object:
    if name not in _IMAGE_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"._core.images.{_IMAGE_NAMES[name]}", __package__), name)
