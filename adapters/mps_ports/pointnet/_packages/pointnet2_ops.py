"""The layout of ``pointnet2_ops``, from erikwijmans/Pointnet2_PyTorch."""

from ..._core.supply import Modules
from . import pointnet2_ext, pointnet2_modules, pointnet2_utils


def modules() -> Modules:
    """Return the stand-in's modules."""
    pointnet2_ext.report_use()
    version = {"__version__": "3.0.0"}
    return {
        "": version,
        "_version": version,
        "_ext": pointnet2_ext,
        "pointnet2_utils": pointnet2_utils,
        "pointnet2_modules": pointnet2_modules,
    }
