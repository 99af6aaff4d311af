"""``torch.mps.compile_shader`` on the CPU, with torch's calling convention."""

import contextlib
import ctypes
import itertools
import math
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from mps_ops.runtime import SOURCE_NAME, Signature, signatures, with_file_names

from .._counters import record_kernel
from ._arguments import extent, inline_bytes
from ._compile import compile_for_cpu, runtime
from .lint import MAX_BUFFERS

_MAX_THREADGROUP_BYTES = 32_768
_CHARACTER_NAME = re.compile(r"\\(?:u(?!00[0-9]|[dD][89a-fA-F])|U00(?:0[1-9a-fA-F]|10))[0-9a-fA-F]{4}")
_one_launch_at_a_time = threading.Lock()
# Fault injection for tests: this says for each launch whether the writes of one threadgroup are dropped.
_losses: Iterator[bool] = itertools.repeat(False)


@contextlib.contextmanager
def losing_writes(every: int) -> Iterator[None]:
    """Make one launch in ``every`` skip its last threadgroup, as some Macs are reported to do under load."""
    global _losses
    _losses = itertools.cycle([False] * (every - 1) + [True])
    try:
        yield
    finally:
        _losses = itertools.repeat(False)


class KernelError(RuntimeError):
    """A kernel did something that on a GPU would corrupt memory, hang or give garbage."""


class _Region(ctypes.Structure):
    """A range of memory that a kernel may touch. It mirrors ``Region`` in cpu/bounds.h."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("start", ctypes.c_void_p),
        ("bytes", ctypes.c_size_t),
        ("writable", ctypes.c_bool),
    )


def _exported_region(library: ctypes.CDLL, symbol: str, name: bytes, *, writable: bool) -> _Region:
    start, stop = (ctypes.c_size_t * 2).in_dll(library, symbol)
    return _Region(name, start, stop - start, writable)


def _axes(sizes: int | Sequence[int]) -> list[int]:
    return [sizes] if isinstance(sizes, int) else list(sizes)


class Kernel:
    """One kernel of a ``ShaderLibrary``. Calling it launches it."""

    max_threads_per_threadgroup = 1024
    thread_execution_width = 32

    def __init__(self, library: ctypes.CDLL, signature: Signature, source: str) -> None:
        self._source = source
        self._name = signature.name
        self._buffers = signature.buffers
        self._entry = getattr(library, f"{self._name}_entry")
        self._constants = _exported_region(library, "image_bounds", b"the constants", writable=False)
        # C++ notes here that it has constructed a threadgroup array of vectors.
        self._flags = _exported_region(library, "flag_bounds", b"the compiler's flags", writable=True)
        self._shared = _exported_region(library, f"{self._name}_shared", b"threadgroup memory", writable=True)
        self.static_thread_group_memory_length = self._shared.bytes
        if self._shared.bytes > _MAX_THREADGROUP_BYTES:
            raise RuntimeError(
                f"Failed to created pipeline state object, error: {self._name} needs {self._shared.bytes} bytes "
                f"of threadgroup memory, and the most is {_MAX_THREADGROUP_BYTES}."
            )

    def _grid(self, arguments: Sequence[Any], threads: Any, group_size: Any) -> tuple[list[int], list[int]]:
        """Return the threads and the size of a threadgroup along three axes, with torch's defaults and errors."""
        if threads is None:
            threads = next((value.numel() for value in arguments if isinstance(value, torch.Tensor)), [])
        threads = _axes(threads)
        if not 1 <= len(threads) <= 3:
            raise RuntimeError("Number of threads is undefined or has wrong dimension")
        if group_size is None:
            group_size = [self.max_threads_per_threadgroup, 1, 1][: len(threads)]
        group_size = _axes(group_size)
        if len(group_size) != len(threads):
            raise RuntimeError("threads and group_size must have the same number of dimensions")
        if math.prod(group_size) > self.max_threads_per_threadgroup:
            raise ValueError(f"Threadgroup size exceeds {self.max_threads_per_threadgroup} limit")
        if not all(0 < size < 2**32 for size in threads + group_size):
            raise KernelError(f"{self._name}: each axis needs 1 to 2^32 - 1 threads, not {threads}, {group_size}.")
        return [*threads, 1, 1][:3], [*group_size, 1, 1][:3]

    def __call__(
        self,
        *arguments: Any,
        threads: int | Sequence[int] | None = None,
        group_size: int | Sequence[int] | None = None,
        arg_casts: Mapping[int, str] | str | None = None,
    ) -> None:
        """Run the kernel. As in torch, no argument is compared with the signature, so a wrong type arrives as bits."""
        if len(arguments) > MAX_BUFFERS:
            raise KernelError(f"{self._name}: Metal binds at most {MAX_BUFFERS} arguments.")
        threads, group_size = self._grid(arguments, threads, group_size)
        grid = [(ctypes.c_uint * 3)(*sizes) for sizes in (threads, group_size)]
        # The address and size of each argument, and the buffers that keep the scalars alive.
        bound, inline = {}, []
        for index, value in enumerate(arguments):
            if isinstance(value, torch.Tensor) and value.is_mps:
                bound[index] = (value.data_ptr(), extent(value))
            else:
                data = inline_bytes(value, arg_casts.get(index) if isinstance(arg_casts, Mapping) else arg_casts)
                inline.append(ctypes.create_string_buffer(data, len(data) + 64))
                bound[index] = (ctypes.addressof(inline[-1]), len(data))

        pointers, regions = (ctypes.c_void_p * MAX_BUFFERS)(), [self._shared]
        for parameter in self._buffers:
            if parameter.index not in bound:
                raise KernelError(f"{self._name}: nothing was passed for '{parameter.name}'.")
            pointers[parameter.index], size = bound[parameter.index]
            name = f"'{parameter.name}'".encode()
            # Each access is looked up in this list, so arrays go before scalars.
            place = len(regions) if parameter.by_reference else 1
            regions.insert(place, _Region(name, pointers[parameter.index], size, parameter.writable))
        regions += [
            _Region(b"the arguments", ctypes.addressof(pointers), ctypes.sizeof(pointers)),
            self._constants,
            self._flags,
        ]

        record_kernel(self._name, math.prod(threads))
        memory = (_Region * len(regions))(*regions)
        with _one_launch_at_a_time:
            fault = runtime().mps_sim_launch(
                self._entry, pointers, memory, ctypes.c_size_t(len(memory)), *grid, next(_losses)
            )
        if fault:
            raise KernelError(f"{self._name}: {with_file_names(fault.decode(), self._source)}.")


def _as_the_compiler_reads(source: str) -> str:
    """Refuse what torch cannot pass on, and put characters in place of their universal character names.

    torch makes an NSString of the text with ``NSASCIIStringEncoding``, for which Apple defines no other character.
    """
    if foreign := re.search(r"[^\x01-\x7f]", source):
        line = source.count("\n", 0, foreign.start()) + 1
        message = f"{SOURCE_NAME}:{line}: torch reads Metal source as an ASCII C string, which has no {foreign[0]!r}."
        raise SyntaxError(with_file_names(message, source))
    return _CHARACTER_NAME.sub(lambda name: chr(int(name[0][2:], 16)), source)


class ShaderLibrary:
    """What ``torch.mps.compile_shader`` returns. Each kernel is an attribute."""

    def __init__(self, source: str) -> None:
        self._source = source = _as_the_compiler_reads(source)
        self._library = compile_for_cpu(source)
        self._signatures = signatures(source)

    def __getattr__(self, name: str) -> Kernel:
        if name.startswith("__"):
            raise AttributeError(name)
        if name not in self._signatures:
            raise RuntimeError(f"Failed to create function state object for: {name}")
        return Kernel(self._library, self._signatures[name], self._source)

    def __dir__(self) -> list[str]:
        return list(self._signatures)
