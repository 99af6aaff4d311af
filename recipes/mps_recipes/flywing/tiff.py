"""Read a TIFF stack, and write another like it, with its voxel size."""

from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import tifffile

from .._limits import MAX_VOXELS, require_at_most, require_memory
from .completeness import require_complete
from .intensities import calibrated
from .series import main_image, shaped_metadata

AXES = "TCZYX"
# The metadata that gives the size of a voxel and the time between frames, in each format.
_OME_KEYS = [
    name + unit
    for name in ("PhysicalSizeX", "PhysicalSizeY", "PhysicalSizeZ", "TimeIncrement")
    for unit in ("", "Unit")
]
_IMAGEJ_KEYS = ["spacing", "unit", "yunit", "zunit", "finterval", "tunit", "fps", "vunit"]
# A file that claims more channels than this and no slices has probably mislabelled its slices.
_MAX_LIKELY_CHANNELS = 4
# Beside the stack as it is read, the recipe holds at least its result in float32.
_RESULT_BYTES_PER_VOXEL = 4


class Stack(NamedTuple):
    """An image, and what is needed to write another file like the one it came from.

    Attributes:
        voxels: The values, always of shape ``(T, C, Z, Y, X)``.
        axes: The axes that the file has, in its order.
        kind: The file's format: ``"plain"``, ``"imagej"`` or ``"ome"``.
        metadata: The voxel size and the time step, under that format's keys.
        resolution: The TIFF resolution tags, as arguments of ``tifffile.imwrite``.
        has_alpha: Whether the last channel is the opacity of a colour image.
        colours: How the file stores and shows its channels, as arguments of ``tifffile.imwrite``.
    """

    voxels: np.ndarray
    axes: str = "ZYX"
    kind: str = "plain"
    metadata: dict[str, Any] | None = None
    resolution: dict[str, Any] | None = None
    has_alpha: bool = False
    colours: dict[str, Any] | None = None

    @property
    def suffix(self) -> str:
        """The ending of a file name in this format."""
        return ".ome.tif" if self.kind == "ome" else ".tif"


def _rearranged(voxels: np.ndarray, axes: str, wanted: str) -> np.ndarray:
    """Turn an array with ``axes`` into one with the ``wanted`` axes. Any that are dropped must have length 1."""
    all_axes = axes + "".join(axis for axis in AXES if axis not in axes)
    voxels = voxels.reshape(voxels.shape + (1,) * (len(all_axes) - len(axes)))
    voxels = voxels[tuple(slice(None) if axis in wanted else 0 for axis in all_axes)]
    kept = [axis for axis in all_axes if axis in wanted]
    return voxels.transpose([kept.index(axis) for axis in wanted])


def _are_valid(axes: str) -> bool:
    return len(set(axes)) == len(axes) and {"Y", "X"} <= set(axes) <= set(AXES)


def _choose_axes(name: str, shape: tuple[int, ...], labels: str, given: str | None) -> str:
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
    if labels in ("QYX", "IYX"):
        print(f"{name} does not name its first axis, so it is taken as Z. To change that, give --axes.")
        return "ZYX"
    axes = labels.replace("S", "C")
    if not _are_valid(axes):
        raise ValueError(
            f"The axes of {name} are unclear: its shape is {shape}, labelled {labels}. Name them with --axes."
        )
    if "C" in axes and "Z" not in axes and (channels := shape[axes.index("C")]) > _MAX_LIKELY_CHANNELS:
        print(f"{name} says that it has {channels} channels. If they are slices, give --axes {axes.replace('C', 'Z')}.")
    return axes


def _calibration(file: tifffile.TiffFile, image: tifffile.TiffPageSeries) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return the ``kind``, ``metadata`` and ``resolution`` of a ``Stack``."""
    page, number, resolution = image.keyframe, file.series.index(image), {}
    sizes = [page.tags.valueof(f"{axis}Resolution") for axis in "XY"]
    if all(size and all(size) for size in sizes):
        resolution = {"resolution": tuple(sizes), "resolutionunit": page.resolutionunit}
    if file.is_ome:
        pixels = ElementTree.fromstring(file.ome_metadata).findall(".//{*}Pixels")
        kind, found, keys = "ome", pixels[number].attrib if number < len(pixels) else {}, _OME_KEYS
    elif file.is_imagej:
        kind, found, keys = "imagej", file.imagej_metadata, _IMAGEJ_KEYS
    else:
        kind, found, keys = "plain", shaped_metadata(file, image), _IMAGEJ_KEYS + _OME_KEYS
    return kind, {key: found[key] for key in keys if key in found}, resolution


def _colours(image: tifffile.TiffPageSeries, axes: str) -> dict[str, Any]:
    """Return the ``colours`` of a ``Stack``. Channels that the file holds within each pixel stay there."""
    page = image.keyframe
    is_inverted = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE
    grey = {"photometric": "miniswhite" if is_inverted else "minisblack"}
    is_planar = page.planarconfig == tifffile.PLANARCONFIG.SEPARATE
    # tifffile stores any three slices as planes of colour, so there only the label S shows that they are colours.
    has_samples = "S" in image.axes or (page.samplesperpixel > 1 and not is_planar)
    if not has_samples or not axes.endswith("CYX" if is_planar else "YXC"):
        return grey
    # tifffile turns a JPEG's YCbCr into RGB.
    is_rgb = page.photometric in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)
    return {**({"photometric": "rgb"} if is_rgb else grey), "planarconfig": "separate" if is_planar else "contig"}


def _voxels(parts: list[tifffile.TiffPageSeries]) -> tuple[np.ndarray, str]:
    """Read an image unless its header shows that it is too large, and return it with tifffile's labels of its axes."""
    first = parts[0]
    count = len(parts) * first.size
    require_at_most("its number of voxels", count, MAX_VOXELS)
    needed = count * (first.dtype.itemsize + _RESULT_BYTES_PER_VOXEL)
    require_memory(f"A stack of {count:,} voxels", needed, "Crop it, or split it into several files.")
    if len(parts) == 1:
        return first.asarray(), first.axes
    return np.stack([part.asarray() for part in parts]), "IYX"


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
    try:
        with tifffile.TiffFile(source) as file:
            parts = main_image(file)
            require_complete(file, parts)
            voxels, labels = _voxels(parts)
            voxels = calibrated(voxels, file.imagej_metadata or {})
            calibration, page = _calibration(file, parts[0]), parts[0].keyframe
            has_alpha = page.photometric == tifffile.PHOTOMETRIC.RGB and page.samplesperpixel == 4
    except MemoryError:
        raise
    except Exception as error:  # Each codec raises its own kind of error.
        reason = str(error).rstrip(".") if isinstance(error, ValueError) else repr(error)
        raise ValueError(f"Cannot read {name} as a TIFF file ({reason}).") from error
    if voxels.dtype.kind not in "iuf":
        raise ValueError(f"{name} holds values of the type {voxels.dtype}, but denoising needs integers or floats.")
    axes = _choose_axes(name, voxels.shape, labels, axes)
    print(f"{name}: {voxels.dtype}, with the axes {axes} and the shape {voxels.shape}")
    return Stack(
        _rearranged(voxels, axes, AXES), axes, *calibration, has_alpha and "C" in axes, _colours(parts[0], axes)
    )


def _escaped(value: object) -> object:
    """Escape the characters that ImageJ's ASCII metadata cannot hold, such as the one in micrometres."""
    if not isinstance(value, str):
        return value
    return "".join(character if character.isascii() else f"\\u{ord(character):04X}" for character in value)


def write(path: Path, stack: Stack) -> None:
    """Write a stack to ``path``, with the format, axes, colours and voxel size that it names."""
    metadata, colours = stack.metadata or {}, stack.colours or {"photometric": "minisblack"}
    has_samples = "planarconfig" in colours
    if stack.kind == "imagej":
        # ImageJ has only one order of axes, and no RGB image of floats. It shows a composite of three channels as one.
        axes = "".join(axis for axis in "TZCYX" if axis in stack.axes)
        metadata = {key: _escaped(value) for key, value in metadata.items()}
        if has_samples:
            metadata["mode"], colours, has_samples = "composite", {"photometric": "minisblack"}, False
    elif stack.kind == "ome" and not has_samples:
        # OME wants Y and X last.
        axes = stack.axes.replace("Y", "").replace("X", "") + "YX"
    else:
        axes = stack.axes
    tifffile.imwrite(
        path,
        _rearranged(stack.voxels, AXES, axes),
        imagej=stack.kind == "imagej",
        ome=stack.kind == "ome",
        metadata=metadata | {"axes": axes.replace("C", "S") if has_samples else axes},
        **colours,
        **stack.resolution or {},
    )
