"""Read a TIFF stack, and write another like it, with its metadata."""

import math
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from mps_ports.support import TiffForm, open_stack

from .._shared.limits import MAX_VOXELS, require_at_most, require_memory

AXES = "TCZYX"
# Up to this many planes may well be channels. More are probably slices, even if the file calls them channels.
_MAX_LIKELY_CHANNELS = 4
# Beside the stack as it is read, the recipe holds at least its result in float32.
_RESULT_BYTES_PER_VOXEL = 4
_UNNAMED_PLANES = ("QYX", "IYX")


class Stack(NamedTuple):
    """An image, and what is needed to write another file like the one it came from.

    Attributes:
        voxels: The values, always of shape ``(T, C, Z, Y, X)``.
        axes: The axes that the file has, in its order.
        form: The file's format and metadata.
        names_axes: Whether the file or the user named all axes. If not, the result does not name them either.
        files: The files of the OME set that it was read from, if any.
    """

    voxels: np.ndarray
    axes: str = "ZYX"
    form: TiffForm = TiffForm()
    names_axes: bool = True
    files: frozenset[Path] = frozenset()

    @property
    def suffix(self) -> str:
        """The ending of a file name in this format."""
        return ".ome.tif" if self.form.kind == "ome" else ".tif"

    @property
    def has_alpha(self) -> bool:
        """Whether the last channel is the opacity of a picture."""
        return self.form.has_alpha and self.voxels.shape[1] in (2, 4)


def _rearranged(voxels: np.ndarray, axes: str, wanted: str) -> np.ndarray:
    """Turn an array with ``axes`` into one with the ``wanted`` axes. Any that are dropped must have length 1."""
    all_axes = axes + "".join(axis for axis in AXES if axis not in axes)
    voxels = voxels.reshape(voxels.shape + (1,) * (len(all_axes) - len(axes)))
    voxels = voxels[tuple(slice(None) if axis in wanted else 0 for axis in all_axes)]
    kept = [axis for axis in all_axes if axis in wanted]
    return voxels.transpose([kept.index(axis) for axis in wanted])


def _are_valid(axes: str) -> bool:
    return len(set(axes)) == len(axes) and {"Y", "X"} <= set(axes) <= set(AXES)


def _choose_axes(name: str, shape: tuple[int, ...], labels: str, form: TiffForm, given: str | None) -> str:
    """Return the axes that the user gave, or else those that tifffile's ``labels`` stand for.

    To tifffile, S is the colours of an RGB image, and Q and I are axes that the file does not name.
    """
    if given is not None:
        axes = given.upper()
        if not _are_valid(axes):
            raise ValueError(f"--axes takes Y, X and any of T, Z and C, each once, not {given!r}.")
        if len(axes) != len(shape):
            raise ValueError(
                f"--axes {axes} names {len(axes)} axes, but {name} has {len(shape)}: its shape is {shape}."
            )
        return axes
    # Noise2Void learns from the stack how much neighbouring planes share, so slices and frames need not be told apart.
    if labels in _UNNAMED_PLANES and shape[0] > _MAX_LIKELY_CHANNELS:
        return "ZYX"
    axes = labels.replace("S", "C")
    if not _are_valid(axes):
        raise ValueError(
            f"The axes of {name} are unclear: its shape is {shape}, labelled {labels}. Name them with --axes."
        )
    channels = shape[axes.index("C")] if "C" in labels and "Z" not in labels else 0
    if channels > _MAX_LIKELY_CHANNELS and not form.names_channels:
        raise ValueError(
            f"{name} says that it has {channels} channels and no slices, which is often a mistake. "
            f"Give --axes {axes.replace('C', 'Z')} if they are slices, or --axes {axes} if they are channels."
        )
    return axes


def read(source: Path | IO[bytes], name: str, axes: str | None) -> Stack:
    """Read the image in a TIFF file, and print what was found.

    Args:
        source: The file's path or its content.
        name: What messages call the file.
        axes: The file's axes, such as ``"ZYX"``, or None to take them from its metadata.

    Raises:
        ValueError: If the file is unreadable, cut short, holds several images or no numbers, or its axes
            are unclear or do not fit.
        MemoryError: If the stack cannot fit in memory.
    """
    with open_stack(source, name) as image:
        count = math.prod(image.shape)
        require_at_most("its number of voxels", count, MAX_VOXELS)
        needed = count * (image.dtype.itemsize + _RESULT_BYTES_PER_VOXEL)
        require_memory(f"A stack of {count:,} voxels", needed, "Crop it, or split it into several files.")
        voxels = image.read()
    if voxels.dtype.kind not in "iuf":
        raise ValueError(f"{name} holds values of the type {voxels.dtype}, but denoising needs integers or floats.")
    names_axes = axes is not None or image.axes not in _UNNAMED_PLANES or image.form.kind != "plain"
    axes = _choose_axes(name, voxels.shape, image.axes, image.form, axes)
    print(f"{name}: {voxels.dtype}, with the axes {axes} and the shape {voxels.shape}")
    return Stack(_rearranged(voxels, axes, AXES), axes, image.form, names_axes, frozenset(image.files))


def write(path: Path, stack: Stack) -> None:
    """Write a stack to ``path``, with the format, axes and metadata of its input."""
    stack.form.write(path, _rearranged(stack.voxels, AXES, stack.axes), stack.axes if stack.names_axes else "QYX")
