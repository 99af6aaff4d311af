"""Read a TIFF stack, and write another like it, with its voxel size."""

from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import tifffile

AXES = "TCZYX"
_OME_KEYS = [
    name + unit
    for name in ("PhysicalSizeX", "PhysicalSizeY", "PhysicalSizeZ", "TimeIncrement")
    for unit in ("", "Unit")
]
_IMAGEJ_KEYS = ["spacing", "unit", "yunit", "zunit", "finterval", "tunit", "fps"]
_MOST_LIKELY_CHANNELS = 4


class Stack(NamedTuple):
    voxels: np.ndarray  # with all of AXES, in that order
    axes: str = "ZYX"  # those that the file has, in its order
    kind: str = "plain"  # or "imagej" or "ome"
    metadata: dict[str, Any] | None = None
    resolution: dict[str, Any] | None = None

    @property
    def suffix(self) -> str:
        return ".ome.tif" if self.kind == "ome" else ".tif"


def _arranged(voxels: np.ndarray, axes: str, wanted: str) -> np.ndarray:
    """Add, drop and reorder axes. Those that are dropped must have length 1."""
    full = axes + "".join(axis for axis in AXES if axis not in axes)
    voxels = voxels.reshape(voxels.shape + (1,) * (len(full) - len(axes)))
    voxels = voxels[tuple(slice(None) if axis in wanted else 0 for axis in full)]
    kept = [axis for axis in full if axis in wanted]
    return voxels.transpose([kept.index(axis) for axis in wanted])


def _axes(name: str, shape: tuple[int, ...], labels: str, given: str | None) -> str:
    """To tifffile, S is the colours of an RGB image, and Q and I are axes that the file does not name."""
    if given is not None:
        axes = given.upper()
        if len(set(axes)) != len(axes) or not {"Y", "X"} <= set(axes) <= set(AXES):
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
    if len(set(axes)) != len(axes) or not {"Y", "X"} <= set(axes) <= set(AXES):
        raise ValueError(
            f"The axes of {name} are unclear: its shape is {shape}, labelled {labels}. Name them with --axes."
        )
    if "C" in axes and "Z" not in axes and (channels := shape[axes.index("C")]) > _MOST_LIKELY_CHANNELS:
        print(f"{name} says that it has {channels} channels. If they are slices, give --axes {axes.replace('C', 'Z')}.")
    return axes


def _calibration(file: tifffile.TiffFile) -> tuple[str, dict[str, Any], dict[str, Any]]:
    page, resolution = file.pages.first, {}
    sizes = [page.tags.valueof(f"{axis}Resolution") for axis in "XY"]
    if all(size and all(size) for size in sizes):
        resolution = {"resolution": tuple(sizes), "resolutionunit": page.resolutionunit}
    kind, found, keys = "plain", (file.shaped_metadata or [{}])[0], _IMAGEJ_KEYS + _OME_KEYS
    if file.is_ome:
        pixels = ElementTree.fromstring(file.ome_metadata).find(".//{*}Pixels")
        kind, found, keys = "ome", {} if pixels is None else pixels.attrib, _OME_KEYS
    elif file.is_imagej:
        kind, found, keys = "imagej", file.imagej_metadata, _IMAGEJ_KEYS
    return kind, {key: found[key] for key in keys if key in found}, resolution


def _image(file: tifffile.TiffFile) -> tuple[np.ndarray, str, int]:
    """The first image, its axes and the number of images. Planes that were appended one by one are one image."""
    first, kinds = file.series[0], {(series.axes, series.shape, series.dtype) for series in file.series}
    if len(file.series) > 1 and len(kinds) == 1 and first.axes == "YX" and not file.is_ome:
        return np.stack([series.asarray() for series in file.series]), "IYX", 1
    return first.asarray(), first.axes, len(file.series)


def read(source: Path | IO[bytes], name: str, axes: str | None) -> Stack:
    try:
        with tifffile.TiffFile(source) as file:
            (voxels, labels, count), calibration = _image(file), _calibration(file)
    except Exception as error:  # Each codec has its own kind.
        raise ValueError(f"Cannot read {name} as a TIFF file ({type(error).__name__}: {error}).") from error
    if voxels.dtype.kind not in "iuf":
        raise ValueError(f"{name} holds values of the type {voxels.dtype}, but denoising needs integers or floats.")
    if count > 1:
        print(f"{name} holds {count} images. The first is denoised.")
    axes = _axes(name, voxels.shape, labels, axes)
    print(f"{name}: {voxels.dtype}, with the axes {axes} and the shape {voxels.shape}")
    return Stack(_arranged(voxels, axes, AXES), axes, *calibration)


def _escaped(value: Any) -> Any:
    """ImageJ's metadata is ASCII, with escapes for the rest, as in the unit of micrometres."""
    return "".join(c if c.isascii() else f"\\u{ord(c):04X}" for c in value) if isinstance(value, str) else value


def write(path: Path, stack: Stack) -> None:
    """ImageJ has one order of axes, and OME wants Y and X last."""
    orders = {"plain": stack.axes, "imagej": "TZCYX", "ome": stack.axes.replace("Y", "").replace("X", "") + "YX"}
    axes = "".join(axis for axis in orders[stack.kind] if axis in stack.axes)
    metadata = stack.metadata or {}
    if stack.kind == "imagej":
        metadata = {key: _escaped(value) for key, value in metadata.items()}
    tifffile.imwrite(
        path,
        _arranged(stack.voxels, AXES, axes),
        imagej=stack.kind == "imagej",
        ome=stack.kind == "ome",
        photometric="minisblack",
        metadata=metadata | {"axes": axes},
        **stack.resolution or {},
    )
