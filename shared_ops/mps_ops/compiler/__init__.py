"""Trace a function of torch, fuse its operators into generated Metal kernels, and replay the launches.

The stages are tracing.py (with decompositions.py and lowering.py), fusion.py, codegen.py and program.py. To see the
generated text, set the level of the logger ``mps_ops.compiler`` to ``DEBUG``. The folder ``networks`` fuses
convolutional networks for inference.
"""

from .graph import NotTraceable
from .networks import FusedNetwork, SweptNetwork, fuse_network
from .program import Program, compile

__all__ = ["FusedNetwork", "NotTraceable", "Program", "SweptNetwork", "compile", "fuse_network"]
