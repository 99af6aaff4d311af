"""The layout of ``pointnet2_ops``, from erikwijmans/Pointnet2_PyTorch."""

from ..._core.supply import Modules, exported
from . import pointnet2_ext, pointnet2_modules, pointnet2_utils


def modules() -> Modules:
    """Return the stand-in's modules."""
    version = {"__version__": "3.0.0"}
    return {
        "": version,
        "_version": version,
        "_ext": pointnet2_ext.modules()[""],
        "pointnet2_utils": {**exported(pointnet2_utils), "_ext": pointnet2_ext},
        "pointnet2_modules": {**exported(pointnet2_modules), "pointnet2_utils": pointnet2_utils},
    }
