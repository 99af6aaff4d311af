"""Compile and launch Metal kernels on Apple and NVIDIA GPUs, check them on first use, and autotune ops.

``Library`` and ``KernelGate`` are all that a kernel of your own needs.
"""

from .._broadcast import slices
from .._registration import is_traced, never_traced
from . import cache, registry
from .autotuner import Autotuner
from .cuda import CudaProgram
from .device import (
    commit,
    empty_cache,
    is_out_of_memory,
    largest_buffer_bytes,
    substituted_operators,
    torch_has,
    with_commits,
)
from .first_use import KernelFallbackWarning, KernelGate, hidden_from_the_caller, kernels_enabled
from .launcher import Library, RepeatedLaunch
from .recording import Launch, LaunchMode, Recording
from .source import (
    FLOAT_WITHOUT_SUFFIX,
    SOURCE_NAME,
    STDLIB_FOLDER,
    Parameter,
    Signature,
    entry_call,
    signatures,
    to_cpp,
    with_file_names,
    without_comments,
)
from .threads import MAX_THREADS, iterate_ahead, map_ahead

__all__ = [
    "FLOAT_WITHOUT_SUFFIX",
    "MAX_THREADS",
    "SOURCE_NAME",
    "STDLIB_FOLDER",
    "Autotuner",
    "CudaProgram",
    "KernelFallbackWarning",
    "KernelGate",
    "Launch",
    "LaunchMode",
    "Library",
    "Parameter",
    "Recording",
    "RepeatedLaunch",
    "Signature",
    "cache",
    "commit",
    "empty_cache",
    "entry_call",
    "hidden_from_the_caller",
    "is_out_of_memory",
    "is_traced",
    "iterate_ahead",
    "kernels_enabled",
    "largest_buffer_bytes",
    "map_ahead",
    "never_traced",
    "registry",
    "signatures",
    "slices",
    "substituted_operators",
    "to_cpp",
    "torch_has",
    "with_commits",
    "with_file_names",
    "without_comments",
]
