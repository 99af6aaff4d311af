"""YOLOX on ``mps``.

``port`` and ``postprocess`` need only torch, so they also work on a copy of YOLOX inside another project.
``Detector`` and its results need the ``yolox`` extra, and import it when they are first used.
"""

import importlib
from typing import TYPE_CHECKING

from .._core.releases import warn_if_untested
from ._compat import require_extra as require_extra
from ._export import require_exporter as require_exporter
from ._head import port
from ._postprocess import postprocess

if TYPE_CHECKING:
    from ._detections import Detection, Detections
    from ._detector import Detector
    from ._detector import detect as detect
    from ._media.drawing import annotated as annotated
    from ._media.images import letterbox as letterbox
    from ._media.images import read_pages as read_pages
    from ._media.images import read_rgb as read_rgb
    from ._media.sources import is_video as is_video
    from ._media.video import Video as Video
    from ._media.video import is_named_like_video as is_named_like_video
    from ._weights import build_model as build_model
    from ._weights import input_size as input_size
    from ._weights import load_weights as load_weights
    from ._weights import named_config as named_config
    from ._weights import read_checkpoint as read_checkpoint

# The public API. The other names here are exported for our recipes and benchmarks only.
__all__ = ["Detection", "Detections", "Detector", "port", "postprocess"]

# The names that need the extra, by the module that defines them.
_LAZY_NAMES = {
    "_detections": ("Detection", "Detections"),
    "_detector": ("Detector", "detect"),
    "_media.drawing": ("annotated",),
    "_media.images": ("letterbox", "read_pages", "read_rgb"),
    "_media.sources": ("is_video",),
    "_media.video": ("Video", "is_named_like_video"),
    "_weights": ("build_model", "input_size", "load_weights", "named_config", "read_checkpoint"),
}

warn_if_untested("yolox")


def __getattr__(name: str) -> object:
    for module, names in _LAZY_NAMES.items():
        if name in names:
            require_extra()
            return getattr(importlib.import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
