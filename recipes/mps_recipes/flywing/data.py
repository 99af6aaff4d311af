"""The stack to denoise: the tutorial's, the user's, or a generated one."""

import io
import zipfile
import zlib
from pathlib import Path, PurePath

import numpy as np

from .._shared.download import download
from .._shared.folders import is_system_file, report_skipped
from .._shared.limits import MAX_CHANNELS, require_at_most, require_memory
from . import tiff

# A fly's wing, from Buchholz et al. 2020, under CC BY 4.0.
URL = "https://download.fht.org/jug/n2v/flywing-data.zip"
SHA256 = "01106b6dc096c423babfca47ef27059a01c2ca053769da06e8649381089a559f"


def generated() -> tuple[np.ndarray, np.ndarray]:
    """Return a TCZYX stack of bright cell walls, with noise and without."""
    rng, shape, cell_count = np.random.default_rng(0), (21, 110, 130), 30
    coordinates = np.indices(shape, np.float32).reshape(3, -1, 1)
    centres = (rng.random((3, 1, cell_count)) * np.reshape(shape, (3, 1, 1))).astype(np.float32)
    squared_distances = sum((coordinates[axis] - centres[axis]) ** 2 for axis in range(3))
    distances = np.sort(np.sqrt(squared_distances))
    # A wall lies where the two nearest centres are equally far away.
    wall_distance = distances[:, 1] - distances[:, 0]
    truth = (20 + 100 * np.exp(-((wall_distance / 3) ** 2))).reshape(1, 1, *shape)
    noisy = truth + rng.normal(0, 30, truth.shape)
    return noisy.astype(np.float32), truth


def is_named_like_tiff(path: PurePath) -> bool:
    """Return whether a file has one of TIFF's extensions, and is not hidden."""
    return path.suffix.lower() in (".tif", ".tiff", ".btf", ".tf8") and not path.name.startswith(".")


def _from_zip(path: Path, axes: str | None) -> tiff.Stack:
    """Read the one TIFF file in a zip file, and name the other files in it."""
    try:
        with zipfile.ZipFile(path) as archive:
            files = [name for name in archive.namelist() if not any(map(is_system_file, PurePath(name).parts))]
            names = [name for name in files if is_named_like_tiff(PurePath(name))]
            report_skipped([name for name in files if name not in names and not name.endswith("/")], "not a TIFF file")
            if len(names) != 1:
                raise ValueError(f"{path} holds {len(names)} TIFF files, but --stack takes one.")
            require_memory(f"Unpacking {path}", 2 * archive.getinfo(names[0]).file_size, "Unpack it first.")
            content = archive.read(names[0])
    except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise ValueError(f"Cannot read {path} as a zip file ({error}).") from error
    return tiff.read(io.BytesIO(content), names[0], axes)


def load(path: Path | None, axes: str | None, *, quick: bool) -> tuple[tiff.Stack, np.ndarray | None]:
    """Read the stack to denoise.

    Args:
        path: The user's TIFF or zip file. None means the tutorial's stack or, with ``quick``, a generated one.
        axes: The axes of the user's file, or None to take them from its metadata.
        quick: Whether this is a short offline run.

    Returns:
        The stack and, if it was generated, its TCZYX voxels without noise.

    Raises:
        ValueError: If the file cannot be read, or its axes are unclear.
        OSError: If the tutorial's stack cannot be downloaded.
    """
    if path is None and axes is not None:
        raise ValueError("--axes describes the file of --stack, but none is given.")
    if path is None and quick:
        noisy, truth = generated()
        return tiff.Stack(noisy), truth
    if path is None:
        path, axes = download(URL, "--stack", sha256=SHA256), "ZYX"
    if path.suffix.lower() == ".zip":
        return _from_zip(path, axes), None
    return tiff.read(path, str(path), axes), None


def choose_channels(stack: tiff.Stack, named: list[int]) -> list[int]:
    """Return the channels to denoise, counted from 0, and say which are copied as they are.

    Args:
        stack: The stack.
        named: The values of ``--channel``, counted from 1. With none, all but blank channels and opacity are chosen.

    Raises:
        ValueError: If the stack lacks a named channel, a named one is blank or all are, or there are too many.
    """
    count = stack.voxels.shape[1]
    if named and max(named) > count:
        raise ValueError(f"--channel {max(named)}: with the axes {stack.axes}, the last channel is number {count}.")
    wanted = sorted({number - 1 for number in named}) or range(count - stack.has_alpha)
    require_at_most("The number of channels to denoise (see --axes and --channel)", len(wanted), MAX_CHANNELS)
    chosen = []
    for channel in wanted:
        low, high = stack.voxels[:, channel].min(), stack.voxels[:, channel].max()
        if not np.isfinite([low, high]).all():
            raise ValueError(f"Channel {channel + 1} of the stack has NaN or infinite values. Replace them first.")
        if low < high:
            chosen.append(channel)
        elif named:
            raise ValueError(f"--channel {channel + 1} is constant: each value is {low:g}.")
    if not chosen:
        raise ValueError("The stack is constant, so there is nothing to denoise.")
    if copied := [str(channel + 1) for channel in range(count) if channel not in chosen]:
        reason = "not chosen" if named else "blank, or opacity"
        print(f"Channels that are copied as they are ({reason}): {', '.join(copied)}")
    return chosen
