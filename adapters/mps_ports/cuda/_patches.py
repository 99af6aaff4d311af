"""What ``patch("cuda")`` changes."""

from .._core.changes import Change
from .._core.safe_operators import safe_operators
from .._core.workers import in_spawned_processes
from . import _amp, _data_parallel, _distributed, _lightning, _namespace, _tensor_types, _tensors
from ._emulation import can_emulate_cuda


def table() -> list[Change]:
    """Return every change, none of them applied yet. Where there is CUDA, or no ``mps``, there are none."""
    if not can_emulate_cuda():
        return []
    parts = (_tensors, _tensor_types, _amp, _namespace, _data_parallel, _distributed, _lightning)
    return [safe_operators(), *(change for part in parts for change in part.changes()), in_spawned_processes("cuda")]
