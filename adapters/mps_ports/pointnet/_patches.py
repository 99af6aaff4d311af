"""What ``patch("pointnet")`` changes. Every program under ``mps-ports run`` imports this, so it imports no torch."""

import functools
import importlib
import sys

from .._core.changes import Change
from .._core.on_import import when_imported
from .._core.supply import Modules, supply
from .._core.workers import in_spawned_processes
from ._watch import is_library, watch_for_copies

# Each package, and the module of ``_packages`` whose ``modules()`` stands in for it.
_STAND_INS = {
    "pointnet2_ops": "pointnet2_ops",
    "pointnet2_ops._ext": "pointnet2_ext",
    "knn_cuda": "knn_cuda",
    **dict.fromkeys(("chamfer", "chamfer_2D", "chamfer_3D", "chamfer_5D", "chamfer_6D"), "chamfer"),
}


def _build(module: str) -> Modules:
    return importlib.import_module(f"{__package__}._packages.{module}").modules()


def _program_asks() -> bool:
    """Return whether the import that is under way comes from a program, and not from an installed library.

    Libraries test for PyTorch3D to switch on features such as rendering, which the stand-in lacks.
    """
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("importlib", "_frozen", "mps_ports")):
        frame = frame.f_back
    return not is_library(frame.f_code.co_filename)


def _safe_operators(_: object) -> list[Change]:
    from .._core.safe_operators import safe_operators

    return [safe_operators()]


def table() -> list[Change]:
    """Return every change of the PointNet++ port, none of them applied yet."""
    return [
        *(supply(name, functools.partial(_build, module)) for name, module in _STAND_INS.items()),
        supply("pytorch3d", functools.partial(_build, "pytorch3d"), is_wanted=_program_asks),
        # Every stand-in and every replaced copy imports this module. The rest of such a program needs the cures.
        when_imported(f"{__package__}._fused", _safe_operators),
        watch_for_copies(),
        in_spawned_processes("pointnet"),
    ]
