"""Fuse a convolutional network for inference.

The stages are tracing.py (with kept.py), rewrites.py (with layers.py) and network.py. Unlike a training step, a network
is traced without running, and its pointwise operators go into the epilogues of our convolutions instead of generated
kernels. sweep.py (with feature_maps.py) runs a 3-D network in slabs instead.
"""

from .network import FusedNetwork, fuse_network
from .sweep import SweptNetwork

__all__ = ["FusedNetwork", "SweptNetwork", "fuse_network"]
