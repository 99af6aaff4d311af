"""Ports of scientific PyTorch models to Apple GPUs. Each framework has a subpackage."""
