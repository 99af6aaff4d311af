"""Compile and launch ``.metal`` text, on Apple GPUs and on NVIDIA GPUs."""
