"""The runtime for NVIDIA GPUs: the same Metal text, compiled by the NVRTC library that comes with torch.

It calls the driver and NVRTC through ctypes, because torch installs NVIDIA's cuda-bindings only from release 2.10 on.
"""

import contextlib
import ctypes
import functools
import re
import struct
import threading
import zlib
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

from . import cache
from .source import STDLIB_FOLDER, Parameter, Signature, entry_call, signatures, to_cpp, with_file_names

_HEADERS = {
    "metal_stdlib": STDLIB_FOLDER / "metal_stdlib",
    "metal_backend": Path(__file__).parent / "cuda_backend.h",
}


@functools.cache
def _nvrtc() -> ctypes.CDLL:
    if torch.version.cuda is None:
        raise RuntimeError("This build of torch has no CUDA compiler.")
    return ctypes.CDLL(f"libnvrtc.so.{torch.version.cuda.split('.')[0]}")


@functools.cache
def _driver() -> ctypes.CDLL:
    # Its calls return at once, so giving up the interpreter lock for them would only cost time.
    return ctypes.PyDLL("libcuda.so.1")


def _call_driver(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"{function} failed: {(text.value or b'unknown error').decode()}")


def _c_strings(texts: Sequence[str]) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(texts))(*(text.encode() for text in texts))


def _read_output(program: c_void_p, kind: str) -> bytes:
    """Return a result of compiling. ``kind`` is "ProgramLog" or "CUBIN"."""
    size = c_size_t()
    getattr(_nvrtc(), f"nvrtcGet{kind}Size")(program, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(_nvrtc(), f"nvrtcGet{kind}")(program, buffer)
    return buffer.raw


def _entry_point(kernel: Signature) -> str:
    """Return the CUDA kernel that calls the C++ version of a Metal kernel."""

    def declare(parameter: Parameter) -> str:
        return f"{parameter.element}{'' if parameter.by_reference else '*'} {parameter.name}"

    call = entry_call(kernel, lambda parameter: parameter.name)
    parameters = ", ".join(map(declare, kernel.buffers))
    return f'extern "C" __global__ void {kernel.name}_entry({parameters}) {{ {call} }}'


def compile_cubin(source: str, capability: tuple[int, int]) -> bytes:
    """Compile Metal source to machine code for an NVIDIA GPU. This needs no GPU.

    Args:
        source: The Metal source.
        capability: The GPU's compute capability, such as ``(9, 0)``.

    Raises:
        SyntaxError: If the source does not compile.
    """
    entries = "\n".join(map(_entry_point, signatures(source).values()))
    # Inside namespace metal, Metal's min, log and float3 hide CUDA's own.
    body = to_cpp(source, lambda kernel: "__shared__")
    text = f"#include <metal_stdlib>\nnamespace metal {{ namespace program {{{body}{entries}\n}}}}"
    # As Metal does, flush subnormals to zero, and fuse a * b + c unless the source forbids it.
    fuse = "false" if re.search(r"#\s*pragma\s+\w+\s+fp\s+contract\s*\(\s*off", source) else "true"
    target = "--gpu-architecture=sm_{}{}".format(*capability)
    options = [target, "--std=c++17", "-default-device", "-lineinfo", "--ftz=true", f"--fmad={fuse}"]

    program, headers = c_void_p(), _c_strings([path.read_text() for path in _HEADERS.values()])
    _nvrtc().nvrtcCreateProgram(byref(program), text.encode(), b"program.cu", 2, headers, _c_strings([*_HEADERS]))
    try:
        if _nvrtc().nvrtcCompileProgram(program, len(options), _c_strings(options)):
            log = _read_output(program, "ProgramLog").rstrip(b"\0").decode()
            raise SyntaxError(with_file_names(log, source))
        return _read_output(program, "CUBIN")
    finally:
        _nvrtc().nvrtcDestroyProgram(byref(program))


def cached_cubin(source: str, capability: tuple[int, int]) -> bytes:
    """Return ``compile_cubin(source, capability)`` from an earlier process if possible, since it can take seconds."""
    if not cache.is_enabled():
        return compile_cubin(source, capability)
    ours = [path.read_bytes() for path in (*_HEADERS.values(), Path(__file__), Path(__file__).with_name("source.py"))]
    name = cache.name_for((source, capability, torch.__version__, torch.version.cuda, ours), ".cubin.z")
    # zlib's checksum shows a damaged file.
    with contextlib.suppress(zlib.error):
        return zlib.decompress(cache.read("kernels", name))
    cubin = compile_cubin(source, capability)
    cache.write("kernels", name, zlib.compress(cubin, 1))
    return cubin


def _struct_code(parameter: Parameter) -> str:
    """Return how ``struct`` packs an argument into 8 bytes: as an address, a padded float or a long."""
    if not parameter.by_reference:
        return "Q"
    return "f4x" if parameter.element == "float" else "q"


class _Function:
    """A loaded kernel, and the block of memory through which it gets its arguments, 8 bytes each."""

    def __init__(self, kernel: Signature, handle: c_void_p) -> None:
        self.kernel, self.handle = kernel, handle
        self._layout = struct.Struct("=" + "".join(map(_struct_code, kernel.buffers)))
        self._tensor_positions = [i for i, parameter in enumerate(kernel.buffers) if not parameter.by_reference]
        self.values = ctypes.create_string_buffer(self._layout.size)
        start = ctypes.addressof(self.values)
        self.pointers = (c_void_p * len(kernel.buffers))(*range(start, start + self._layout.size, 8))

    def set_arguments(self, arguments: Sequence[Any]) -> None:
        values = list(arguments)
        for position in self._tensor_positions:
            values[position] = values[position].data_ptr()
        self._layout.pack_into(self.values, 0, *values)


class CudaProgram:
    """Metal source, compiled and loaded for one NVIDIA GPU."""

    def __init__(self, source: str, device: torch.device) -> None:
        self._index = device.index
        self._lock = threading.Lock()
        cubin = cached_cubin(source, torch.cuda.get_device_capability(device))
        handle, module, self._context = c_int(), c_void_p(), c_void_p()
        _call_driver("cuDeviceGet", byref(handle), device.index)
        _call_driver("cuDevicePrimaryCtxRetain", byref(self._context), handle)
        self._in_context("cuModuleLoadData", byref(module), cubin)
        self._functions = {name: _Function(kernel, c_void_p()) for name, kernel in signatures(source).items()}
        for name, function in self._functions.items():
            self._in_context("cuModuleGetFunction", byref(function.handle), module, f"{name}_entry".encode())

    def _in_context(self, function: str, *arguments: object) -> None:
        """Call the driver in this GPU's context, since the thread may have none, or that of another GPU."""
        _call_driver("cuCtxPushCurrent_v2", self._context)
        try:
            _call_driver(function, *arguments)
        finally:
            _driver().cuCtxPopCurrent_v2(None)

    def _queue(self, function: _Function, grid: Sequence[int]) -> None:
        stream = c_void_p(torch._C._cuda_getCurrentRawStream(self._index))
        arguments = function.handle, *grid, 0, stream, function.pointers, None
        # The thread nearly always has the right context already. If not, the driver refuses and queues nothing.
        if _driver().cuLaunchKernel(*arguments):
            self._in_context("cuLaunchKernel", *arguments)

    def launch(self, name: str, arguments: Sequence[Any], groups: Sequence[int], group: Sequence[int]) -> None:
        """Queue a kernel on torch's current stream, with ``groups`` blocks of ``group`` threads along three axes."""
        function = self._functions[name]
        with self._lock:
            function.set_arguments(arguments)
            self._queue(function, (*groups, *group))

    def bind(
        self, name: str, arguments: Sequence[Any], groups: Sequence[int], group: Sequence[int]
    ) -> Callable[..., None]:
        """Return a function that launches a kernel. It takes the tensors, if any, that come before ``arguments``.

        Tensors among ``arguments`` must keep their memory.
        """
        function, grid = _Function(self._functions[name].kernel, self._functions[name].handle), (*groups, *group)
        missing = len(function.pointers) - len(arguments)
        function.set_arguments([*[torch.empty(0, device="cpu")] * missing, *arguments])
        addresses = struct.Struct(f"={missing}Q")

        def launch(*tensors: torch.Tensor, _kept_alive: object = arguments) -> None:
            with self._lock:
                addresses.pack_into(function.values, 0, *map(torch.Tensor.data_ptr, tensors))
                self._queue(function, grid)

        return launch
