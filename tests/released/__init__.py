"""What users stored with each release, in a folder for each version of our formats. ``store.py`` writes it."""

import importlib.metadata
import lzma
import tarfile
from pathlib import Path

import numpy as np
import pytest
from packaging.version import Version

EACH_VERSION = pytest.mark.parametrize("version", [1, 2])

# The input and the options for which YOLOX's detections were stored.
RGB = (np.arange(50 * 80 * 3).reshape(50, 80, 3) * 7 % 256).astype(np.uint8)
YOLOX_OPTIONS = {"confidence": 0.0, "nms": 0.0, "class_agnostic": True}

# The options with which each recipe's results folder was written, beside its inputs.
COMMANDS = {
    "flywing": "--quick --stack in.tif --axes ZYX --patch-size 4,8,8",
    "lymph-node": "--quick --spatial slide.h5ad --reference cells.h5ad --labels-key kind --reference-epochs 1",
    "pointnet-classification": "--data shapes --points 16",
    "scvi-integration": "--data cells.h5ad --batch-key kind --genes 0",
    "yolox-train": "--quick --data data --batch-size 2",
}


def path(version, name):
    return Path(__file__).parent / f"version_{version}" / name


def unpack(version, recipe):
    """Unpack a recipe's inputs and results into the working folder, and return the command that wrote them."""
    with tarfile.open(path(version, f"recipes/{recipe}.tar.xz")) as archive:
        archive.extractall(filter="data")
    return (recipe, *COMMANDS[recipe].split(), "--out=out", "--device=cpu")


def skip_before(distribution, release):
    """Skip a test whose fixture holds objects that an older release of a framework cannot read."""
    if Version(importlib.metadata.version(distribution)) < Version(release):
        pytest.skip(f"the run was stored with {distribution} {release}")


def read(version, name):
    """Return the bytes of a compressed fixture."""
    return lzma.decompress(path(version, name).read_bytes())
