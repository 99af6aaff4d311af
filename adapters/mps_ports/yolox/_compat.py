"""Check for the distribution of YOLOX that ``Detector`` and the recipes build their models with."""

import importlib.util

from .._extras import require

require("yolox", "yolox", "cv2", "PIL", "safetensors")

if importlib.util.find_spec("yolox.config") is None:
    raise ModuleNotFoundError(
        "This part of mps-ports needs pixeltable-yolox, but another package provides yolox here. "
        'Uninstall that one, and in your checkout of mps-ports run: pip install ".[yolox]"',
        name="yolox.config",
    )
