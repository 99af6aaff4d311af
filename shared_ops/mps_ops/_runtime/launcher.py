"""Compile a ``.metal`` file once per device, and check each launch against the kernel's signature."""

import functools
import operator
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from .cuda import CudaProgram
from .metal import MetalProgram
from .source import Parameter, signatures

_DTYPES = {
    "float": torch.float32,
    "half": torch.float16,
    "long": torch.int64,
    "int": torch.int32,
    "uint": torch.int32,
    "uchar": torch.uint8,
    "bool": torch.bool,
    "atomic_float": torch.float32,
    "atomic_int": torch.int32,
    "atomic_uint": torch.int32,
}
_SCALARS = {"long": int, "float": float}
# Thread positions have 32 bits, and CUDA allows 65,535 groups along the second and third axes.
_MOST_ELEMENTS = 2**31 - 1
_MOST_GROUPS = (_MOST_ELEMENTS, 65_535, 65_535)


def _scalar(parameter: Parameter, value: Any) -> int | float:
    """torch passes an int as 8 bytes and a float as 4, whatever the kernel declares."""
    if parameter.element not in _SCALARS:
        raise TypeError(f"is {parameter.declared}, but scalars must be constant long& or constant float&")
    if not isinstance(value, Real) or (parameter.element == "long" and not hasattr(value, "__index__")):
        raise TypeError(f"is {parameter.declared}, but got {type(value).__name__}")
    return float(value) if parameter.element == "float" else operator.index(value)  # type: ignore[arg-type]


def _buffer(parameter: Parameter, value: Any, device: torch.device) -> torch.Tensor:
    """torch passes a bare address, without the tensor's dtype, strides or size."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"is {parameter.declared}, but got {type(value).__name__}")
    if value.dtype != _DTYPES.get(parameter.element):
        raise TypeError(f"is {parameter.declared}, but got a tensor of {value.dtype}")
    if value.device != device:
        raise ValueError(f"is on {value.device}, but the first tensor is on {device}")
    if (count := value.numel()) > _MOST_ELEMENTS:
        raise ValueError(f"has {count:,} elements, but one launch takes fewer than 2^31")
    if count == 0:
        return value.new_empty(1)
    if value.is_contiguous() and not value.is_neg():
        return value
    if parameter.writable:
        raise ValueError("is written by the kernel, so it must be contiguous")
    return value.resolve_neg().contiguous()


def _three_axes(sizes: int | Sequence[int]) -> tuple[int, ...]:
    return (*((sizes,) if isinstance(sizes, int) else sizes), 1, 1)[:3]


class Library:
    """The kernels of one Metal source."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._programs: dict[torch.device, MetalProgram | CudaProgram] = {}

    @classmethod
    def from_files(cls, *names: str) -> "Library":
        """Join files of this package: Metal cannot include them."""
        return cls("\n".join((Path(__file__).parents[1] / name).read_text() for name in names))

    @functools.cached_property
    def _buffers(self) -> dict[str, list[Parameter]]:
        return {name: kernel.buffers for name, kernel in signatures(self.source).items()}

    def _program(self, device: torch.device) -> MetalProgram | CudaProgram:
        if device not in self._programs:
            if device.type not in ("mps", "cuda"):
                raise ValueError(f"Kernels run on mps or cuda, not on {device}.")
            on_mps = device.type == "mps"
            self._programs[device] = MetalProgram(self.source) if on_mps else CudaProgram(self.source, device)
        return self._programs[device]

    def launch(
        self, name: str, *arguments: Any, threads: int | Sequence[int], group: int | Sequence[int] = 256
    ) -> None:
        """Queue kernel ``name``. ``threads`` is rounded up to whole groups, so kernels check their position."""
        parameters = self._buffers[name]
        if len(arguments) != len(parameters):
            raise TypeError(f"{name} takes {len(parameters)} arguments, but got {len(arguments)}.")
        device = next((value.device for value in arguments if isinstance(value, torch.Tensor)), None)
        if device is None:
            raise TypeError(f"{name} got no tensor.")
        checked = list(arguments)
        try:
            for position, parameter in enumerate(parameters):
                if not parameter.by_reference:
                    checked[position] = _buffer(parameter, checked[position], device)
                elif type(checked[position]) is not _SCALARS.get(parameter.element):
                    checked[position] = _scalar(parameter, checked[position])
        except (TypeError, ValueError) as error:
            raise type(error)(f"Argument '{parameter.name}' of {name} {error}.") from None

        threads, group = _three_axes(threads), _three_axes(group)
        groups = [-(-count // size) for count, size in zip(threads, group, strict=True)]
        if max(threads) > _MOST_ELEMENTS or any(map(operator.gt, groups, _MOST_GROUPS)):
            raise ValueError(f"{threads} threads are too many for one launch of {name}.")
        if min(groups) > 0:
            self._program(device).launch(name, checked, groups, group)
