"""PointNet++ outside PyG: stand-ins for its CUDA extensions, and our ops in place of a program's own slow loops.

There is nothing to import from here. ``mps_ports.patch("pointnet")`` and ``mps-ports run`` apply it.
"""
