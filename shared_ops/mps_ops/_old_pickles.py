"""Let the pickles of format version 1 load. A model that holds one of our ops names it by its module of that time."""

import sys
import types
from collections.abc import Mapping
from typing import Any

# The public names that each of those modules defined.
_OLD_NAMES = {
    "_runtime": [],
    "_runtime.first_use": ["KernelFallbackWarning"],
    "gamma": ["digamma", "lgamma", "sample_gamma"],
    "negative_binomial": ["negative_binomial_log_prob"],
    "neighbors": ["knn", "nearest", "radius"],
    **{op: [op] for op in ("fps", "matmul", "max_pool3d", "nms", "segment_max", "softplus", "upsample_trilinear3d")},
}


def register_old_names(public: Mapping[str, Any]) -> None:
    """Put the objects in ``public`` where pickle looks for them, which is in ``sys.modules``."""
    for name, members in _OLD_NAMES.items():
        module = sys.modules[f"mps_ops.{name}"] = types.ModuleType(f"mps_ops.{name}")
        vars(module).update({member: public[member] for member in members})
