"""What a device can do and hold, and how to keep its queue of work short."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch

Piece = TypeVar("Piece")

# Metal's limit is about 0.75 of the recommended memory. torch does not report it, so this stays a little below.
_LARGEST_BUFFER_SHARE = 0.7

# Only CUDA's allocator has an exception class for a shortage. The others raise a RuntimeError with these words.
_OUT_OF_MEMORY_MESSAGES = (
    "out of memory",  # the allocator of mps, and the CUDA driver
    "Invalid buffer size",  # one tensor is larger than a Metal buffer can be
    "can't allocate memory",  # the allocator of the CPU
    "_STATUS_ALLOC_FAILED",  # cuBLAS and cuDNN
)

# The ATen operators that torch lacks on mps, and for which an adapter has registered a substitute.
substituted_operators: set[str] = set()


def torch_has(device: torch.device, *operators: str) -> bool:
    """Return whether torch runs these operators on the device itself.

    It asks the dispatcher, because a trial call could succeed through torch's CPU fallback.

    Args:
        device: The device. Only ``mps`` lacks operators.
        *operators: Names of ATen operators, such as ``"max_pool3d_with_indices"``.
    """
    return device.type != "mps" or all(
        torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", "MPS")
        and operator not in substituted_operators
        for operator in operators
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether ``error`` reports a shortage of memory, so that smaller work may succeed.

    On ``mps`` a shortage is a plain ``RuntimeError``, which ``except torch.OutOfMemoryError`` does not catch.

    Args:
        error: An exception from any device.
    """
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY_MESSAGES)


def largest_buffer_bytes(device: torch.device) -> int:
    """Return the size of the largest single tensor that the device accepts, however much memory is free.

    Args:
        device: The device. Only ``mps`` has such a limit, and any other gives ``sys.maxsize``.
    """
    if device.type != "mps":
        return sys.maxsize
    return int(_LARGEST_BUFFER_SHARE * torch.mps.recommended_max_memory())


def empty_cache(device: torch.device) -> None:
    """Give back the memory that torch has cached on a GPU. On a Mac, the host cannot use it until then.

    Args:
        device: The device. On the CPU this does nothing.
    """
    if device.type != "cpu":
        getattr(torch, device.type).empty_cache()


def commit(device: torch.device) -> None:
    """Send the work queued so far to the GPU, without waiting for it.

    On ``mps``, launches collect in one command buffer until something commits it, and macOS kills a command buffer
    that runs for some seconds. So call this between the pieces of long work.

    Args:
        device: The device. On any but ``mps`` this does nothing.
    """
    if device.type == "mps":
        torch.mps.Event().record()


def with_commits(pieces: Iterable[Piece], device: torch.device) -> Iterator[Piece]:
    """Yield the pieces of long work, and ``commit`` between them. Work of one piece commits nothing.

    Args:
        pieces: Anything that a loop runs over, such as slices.
        device: The device that does the work.
    """
    for number, piece in enumerate(pieces):
        if number:
            commit(device)
        yield piece
