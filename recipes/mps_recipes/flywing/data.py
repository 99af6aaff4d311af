"""The stack to denoise: the tutorial's, the user's, or a generated one."""

import io
import zipfile
from pathlib import Path, PurePath

import numpy as np

from .._download import download
from . import tiff

# A fly's wing, from Buchholz et al. 2020, under CC BY 4.0.
URL = "https://download.fht.org/jug/n2v/flywing-data.zip"
SHA256 = "01106b6dc096c423babfca47ef27059a01c2ca053769da06e8649381089a559f"


def generated() -> tuple[np.ndarray, np.ndarray]:
    """The walls of cells, with and without noise."""
    rng, shape = np.random.default_rng(0), (21, 110, 130)
    places = np.indices(shape, np.float32).reshape(3, -1, 1)
    centres = (rng.random((3, 1, 30)) * np.reshape(shape, (3, 1, 1))).astype(np.float32)
    nearest = np.sort(np.sqrt(sum((place - centre) ** 2 for place, centre in zip(places, centres, strict=True))))
    truth = (20 + 100 * np.exp(-(((nearest[:, 1] - nearest[:, 0]) / 3) ** 2))).reshape(1, 1, *shape)
    return (truth + rng.normal(0, 30, truth.shape)).astype(np.float32), truth


def _from_zip(path: Path, axes: str | None) -> tiff.Stack:
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if PurePath(name.lower()).match("[!.]*.tif*")]
            if len(names) != 1:
                raise ValueError(f"{path} holds {len(names)} TIFF files, but --stack takes one.")
            content = archive.read(names[0])
    except zipfile.BadZipFile as error:
        raise ValueError(f"Cannot read {path} as a zip file ({error}).") from error
    return tiff.read(io.BytesIO(content), names[0], axes)


def load(path: Path | None, axes: str | None, *, quick: bool) -> tuple[tiff.Stack, np.ndarray | None]:
    """The stack and, if it is generated, its voxels without noise."""
    if path is None and axes is not None:
        raise ValueError("--axes describes the file of --stack, but none is given.")
    if path is None and quick:
        noisy, truth = generated()
        return tiff.Stack(noisy), truth
    if path is None:
        path, axes = download(URL, "--stack", sha256=SHA256), "ZYX"
    return _from_zip(path, axes) if path.suffix.lower() == ".zip" else tiff.read(path, str(path), axes), None
