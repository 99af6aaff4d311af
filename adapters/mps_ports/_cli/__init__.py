"""The commands ``mps-ports run`` and ``mps-ports doctor``."""
