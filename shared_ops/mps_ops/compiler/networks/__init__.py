"""Fuse a convolutional network for inference.

The stages are tracing.py (with kept.py), rewrites.py (with layers.py) and network.py. Unlike a training step, a network
is traced without running, and its pointwise operators go into the epilogues of our convolutions instead of generated
kernels.
"""

from .network import FusedNetwork, fuse_network

__all__ = ["FusedNetwork", "fuse_network"]
