"""YOLOX on ``mps``.

``port`` and ``postprocess`` need only torch, so they also work on a copy of YOLOX inside another project.
``Detector`` and its results need the ``yolox`` extra, and import it when they are first used.
"""

import importlib
from typing import TYPE_CHECKING

from .._core.releases import warn_if_untested
from ._compat import require_extra as require_extra
from ._export import require_exporter as require_exporter
from ._heads import is_head as is_head
from ._model import port
from ._postprocess import postprocess

if TYPE_CHECKING:
    from ._detections import Detection, Detections
    from ._detector import Detector
    from ._media.drawing import annotated as annotated
    from ._media.images import letterbox as letterbox
    from ._media.images import read_rgb as read_rgb
    from ._media.images import scaled_to_fit as scaled_to_fit
    from ._media.sources import Frame as Frame
    from ._media.sources import file_frames as file_frames
    from ._media.sources import is_video as is_video
    from ._media.video import Video as Video
    from ._media.video import is_named_like_video as is_named_like_video
    from ._pipeline import Fault as Fault
    from ._pipeline import Pipeline as Pipeline
    from ._pipeline import detect as detect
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
    "_detector": ("Detector",),
    "_media.drawing": ("annotated",),
    "_media.images": ("letterbox", "read_rgb", "scaled_to_fit"),
    "_media.sources": ("Frame", "file_frames", "is_video"),
    "_media.video": ("Video", "is_named_like_video"),
    "_pipeline": ("Fault", "Pipeline", "detect"),
    "_weights": ("build_model", "input_size", "load_weights", "named_config", "read_checkpoint"),
}

warn_if_untested("yolox")


def __getattr__(name: str) -> object:
    for module, names in _LAZY_NAMES.items():
        if name in names:
            require_extra()
            return getattr(importlib.import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
