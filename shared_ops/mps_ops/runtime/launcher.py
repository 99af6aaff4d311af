"""Compile a ``.metal`` file once per device, and check each launch against the kernel's signature."""

import functools
import operator
import os
import re
from collections.abc import Callable, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from .cuda import CudaProgram
from .metal import MetalProgram
from .recording import Launch, LaunchMode
from .source import Parameter, Signature, signatures

_PACKAGE_FOLDER = Path(__file__).parents[1]

# The dtype of tensor that each Metal type takes.
_DTYPES = {
    "float": torch.float32,
    "float4": torch.float32,
    "half": torch.float16,
    "long": torch.int64,
    "int": torch.int32,
    "uint": torch.int32,
    "uint4": torch.int32,
    "uchar": torch.uint8,
    "bool": torch.bool,
    "atomic_float": torch.float32,
    "atomic_int": torch.int32,
    "atomic_uint": torch.int32,
}
# A buffer of these types must start at a multiple of four elements, which a slice of a tensor may not.
_VECTORS = {"float4", "uint4"}
_SCALARS: dict[str, type] = {"long": int, "float": float}
# Thread positions have 32 bits, and CUDA allows 65,535 groups along the second and third axes.
_MAX_ELEMENTS = 2**31 - 1
_MAX_GROUPS = (_MAX_ELEMENTS, 65_535, 65_535)


def _scalar(parameter: Parameter, value: Any) -> int | float:
    """Convert a number to the declared type. torch passes an int as 8 bytes and a float as 4, without looking."""
    if parameter.element not in _SCALARS:
        raise TypeError(f"is {parameter.declared}, but scalars must be constant long& or constant float&")
    if not isinstance(value, Real) or (parameter.element == "long" and not hasattr(value, "__index__")):
        raise TypeError(f"is {parameter.declared}, but got {type(value).__name__}")
    return float(value) if parameter.element == "float" else operator.index(value)  # type: ignore[arg-type]


def _buffer(parameter: Parameter, value: Any, device: torch.device) -> torch.Tensor:
    """Check a tensor and make it contiguous. torch passes a bare address, with no dtype, strides or size."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"is {parameter.declared}, but got {type(value).__name__}")
    if value.dtype != _DTYPES.get(parameter.element):
        raise TypeError(f"is {parameter.declared}, but got a tensor of {value.dtype}")
    if value.device != device:
        raise ValueError(f"is on {value.device}, but the first tensor is on {device}")
    if (count := value.numel()) > _MAX_ELEMENTS:
        raise ValueError(f"has {count:,} elements, but one launch takes fewer than 2^31")
    if count == 0:
        return value.new_empty(1)
    if parameter.writable and not value.is_contiguous():
        raise ValueError("is written by the kernel, so it must be contiguous")
    value = value.contiguous()
    if parameter.element in _VECTORS and value.storage_offset() % 4:
        raise ValueError(f"is {parameter.declared}, so it must start at a multiple of 4 elements into its storage")
    return value


class _ArgumentChecker:
    """Checks a launch's arguments. The usual case has a short path, because this is most of a small launch's time."""

    def __init__(self, signature: Signature) -> None:
        self.signature, self._name, self._parameters = signature, signature.name, signature.buffers
        # No number is a NoneType, so a scalar of an unsupported type takes the long path, which explains the fault.
        self._types = tuple(
            _SCALARS.get(parameter.element, type(None)) if parameter.by_reference else torch.Tensor
            for parameter in self._parameters
        )
        self._dtypes = [
            (position, _DTYPES.get(parameter.element))
            for position, parameter in enumerate(self._parameters)
            if not parameter.by_reference
        ]
        self._vectors = [
            position for position, parameter in enumerate(self._parameters) if parameter.element in _VECTORS
        ]

    def _device_if_ready(self, arguments: Sequence[Any]) -> torch.device | None:
        """Return the device if every argument can be passed just as it is, and otherwise None."""
        if not (len(arguments) == len(self._types) and self._dtypes and all(map(isinstance, arguments, self._types))):
            return None
        device = arguments[self._dtypes[0][0]].device
        for position, dtype in self._dtypes:
            tensor = arguments[position]
            if not (tensor.dtype is dtype and tensor.is_contiguous() and 0 < tensor.numel() <= _MAX_ELEMENTS):
                return None
            if tensor.device != device:
                return None
        for position in self._vectors:
            if arguments[position].storage_offset() % 4:
                return None
        return device

    def check(self, arguments: Sequence[Any]) -> tuple[torch.device, Sequence[Any]]:
        """Return the device of the launch, and the arguments as the kernel needs them."""
        if device := self._device_if_ready(arguments):
            return device, arguments
        if len(arguments) != len(self._parameters):
            raise TypeError(f"{self._name} takes {len(self._parameters)} arguments, but got {len(arguments)}.")
        device = next((value.device for value in arguments if isinstance(value, torch.Tensor)), None)
        if device is None:
            raise TypeError(f"{self._name} got no tensor.")
        values: list[object] = []
        for parameter, value in zip(self._parameters, arguments, strict=True):
            try:
                values.append(
                    _scalar(parameter, value) if parameter.by_reference else _buffer(parameter, value, device)
                )
            except (TypeError, ValueError) as error:
                raise type(error)(f"Argument '{parameter.name}' of {self._name} {error}.") from None
        return device, values


def _three_axes(sizes: int | tuple[int, ...]) -> tuple[int, ...]:
    given = (sizes,) if isinstance(sizes, int) else sizes
    return (*given, 1, 1)[:3]


@functools.lru_cache(maxsize=1024)
def _grid(threads: int | tuple[int, ...], group: int | tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the number of threadgroups, and their size, along three axes."""
    counts, sizes = _three_axes(threads), _three_axes(group)
    groups = tuple(max(0, -(-count // size)) for count, size in zip(counts, sizes, strict=True))
    if max(counts) > _MAX_ELEMENTS or any(map(operator.gt, groups, _MAX_GROUPS)):
        raise ValueError(f"{threads} threads are too many for one launch.")
    return groups, sizes


def _read_with_line_directive(path: str | os.PathLike[str]) -> str:
    """Return a file's text, after a directive that makes errors name this file and its own lines."""
    shipped = _PACKAGE_FOLDER / path
    file = shipped if isinstance(path, str) and shipped.is_file() else Path(path)
    label = re.sub(r'["\\\n]', "_", os.fspath(path))
    return f'#line 1 "{label}"\n{file.read_text(encoding="utf-8")}'


class Library:
    """The kernels of one Metal source, compiled on first use for each ``mps`` or ``cuda`` device.

    Args:
        source: Metal source. A kernel takes tensors as ``device`` pointers, and scalars as ``constant long&`` or
            ``constant float&``.
    """

    def __init__(self, source: str) -> None:
        # Some editors start a file with a byte order mark, which a compiler takes only at the very start.
        self.source = source.replace("\ufeff", "")
        self._programs: dict[torch.device, MetalProgram | CudaProgram] = {}

    @classmethod
    def from_files(cls, *names: str | os.PathLike[str], **macros: int) -> "Library":
        """Join Metal files into one library, since ``#include`` cannot reach them. Errors name each file's own lines.

        Args:
            *names: Paths of the files, in order. A string is first looked up inside ``mps_ops``, as in
                ``"special/functions.metal"``.
            **macros: Integers to ``#define`` before the first file.

        Raises:
            FileNotFoundError: If a file does not exist.
        """
        definitions = [f"#define {name} {value:d}" for name, value in macros.items()]
        return cls("\n".join([*definitions, *map(_read_with_line_directive, names)]))

    @functools.cached_property
    def _checkers(self) -> dict[str, _ArgumentChecker]:
        return {name: _ArgumentChecker(signature) for name, signature in signatures(self.source).items()}

    def _compile(self, device: torch.device) -> MetalProgram | CudaProgram:
        if device.type not in ("mps", "cuda"):
            raise ValueError(f"Kernels run on mps or cuda, not on {device}.")
        self._programs[device] = MetalProgram(self.source) if device.type == "mps" else CudaProgram(self.source, device)
        return self._programs[device]

    def launch(
        self, name: str, *arguments: object, threads: int | tuple[int, ...], group: int | tuple[int, ...] = 256
    ) -> None:
        """Queue a kernel on the device of its tensors, and return without waiting for it.

        Args:
            name: The kernel's name.
            *arguments: A tensor or a number for each of the kernel's buffers. Inputs are made contiguous, and tensors
                that the kernel writes must be contiguous already.
            threads: The total number of threads, along one to three axes. It is rounded up to whole threadgroups, so
                the kernel must check its position. Zero launches nothing.
            group: The size of a threadgroup, along one to three axes.

        Raises:
            KeyError: If the source has no such kernel.
            TypeError: If the number, types or dtypes of the arguments differ from the kernel's signature.
            ValueError: If a tensor is on another device or too large, or there are too many threads.
            SyntaxError: If the source does not compile.
        """
        if launch := self.prepare(name, *arguments, threads=threads, group=group):
            if isinstance(mode := _get_current_dispatch_mode(), LaunchMode):
                mode.launch(launch)
            else:
                launch.program.launch(name, launch.arguments, launch.groups, launch.group)

    def prepare(
        self, name: str, *arguments: object, threads: int | tuple[int, ...], group: int | tuple[int, ...] = 256
    ) -> Launch | None:
        """Check and compile what ``launch`` would queue, and return it. With no threads, that is None."""
        try:
            checker = self._checkers[name]
        except KeyError:
            raise KeyError(f"There is no kernel named {name!r}, only: {', '.join(self._checkers)}.") from None
        device, values = checker.check(arguments)
        groups, sizes = _grid(threads, group)
        if 0 in groups:
            return None
        return Launch(self._programs.get(device) or self._compile(device), checker.signature, values, groups, sizes)


class RepeatedLaunch:
    """A launch with fixed numbers, which is called with its tensors. Those must be the kernel's first arguments.

    It takes much less of the host's time than ``Library.launch``, because only its first call on each device checks the
    tensors. In later calls they must have the same dtypes, be on one device, be contiguous and not be empty.

    Args:
        library: The kernel's library.
        name: The kernel's name.
        *scalars: The arguments after the tensors.
        threads: As for ``Library.launch``, but not zero.
        group: As for ``Library.launch``.
    """

    def __init__(self, library: Library, name: str, *scalars: float, threads: int, group: int = 256) -> None:
        self._library, self._name, self._scalars, self._threads, self._group = library, name, scalars, threads, group
        self._by_device: dict[torch.device, Callable[..., None]] = {}

    def __call__(self, *tensors: torch.Tensor) -> None:
        """Queue the kernel on these tensors."""
        queue = self._by_device.get(tensors[0].device)
        # A mode that watches the work, such as a recording, must see the usual launch.
        if queue and not torch._C._len_torch_dispatch_stack():
            return queue(*tensors)
        library, name, arguments = self._library, self._name, (*tensors, *self._scalars)
        library.launch(name, *arguments, threads=self._threads, group=self._group)
        if not queue:
            device, values = library._checkers[name].check(arguments)
            grid = _grid(self._threads, self._group)
            self._by_device[device] = library._programs[device].bind(name, values[len(tensors) :], *grid)
