"""The layout of the part of ``pytorch3d`` that has a stand-in."""

from ..._core.fallback import report_fast_path
from ..._core.supply import Modules, exported
from .._fused import PORT
from . import pytorch3d_loss, pytorch3d_ops


def modules() -> Modules:
    """Return the stand-in's modules. Each file of a subpackage gets all the functions of its kind."""
    report_fast_path(PORT, "pytorch3d", "our stand-in for its sampling, search, gathering and Chamfer distance")
    ops = "ops", "ops.ball_query", "ops.knn", "ops.sample_farthest_points", "ops.utils"
    return {
        "": {"__version__": "0.7.9"},
        **dict.fromkeys(ops, exported(pytorch3d_ops)),
        **dict.fromkeys(("loss", "loss.chamfer"), exported(pytorch3d_loss)),
    }
