"""Check for the distribution of YOLOX that ``Detector`` and the recipes build their models with."""

import importlib.util

from .._core.extras import require


def require_extra() -> None:
    """Check that the ``yolox`` extra is installed.

    Raises:
        ModuleNotFoundError: If a package is missing, or if ``yolox`` comes from another distribution than
            pixeltable-yolox. The message gives the install command.
    """
    require("yolox", "yolox", "cv2", "matplotlib", "pooch", "safetensors", "tqdm", "yaml")
    require("yolox", "imagecodecs", "PIL", "pillow_heif", "tifffile")
    if importlib.util.find_spec("yolox.config") is None:
        raise ModuleNotFoundError(
            "This part of mps-ports needs pixeltable-yolox, but another package provides yolox here. "
            'Uninstall that one, and in your checkout of mps-ports run: pip install ".[yolox]"',
            name="yolox.config",
        )
