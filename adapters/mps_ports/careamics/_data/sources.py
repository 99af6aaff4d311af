"""Turn the folders and stores that a user names into the images in them, where upstream would take too many."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from careamics.config.support import SupportedData

from ..._core.fallback import PortWarning
from ..._core.folders import first_few, is_system_file
from . import ome_zarr

# The arguments of ``train`` and ``predict`` that name images.
_ARGUMENTS = (
    "train_data",
    "train_data_target",
    "val_data",
    "val_data_target",
    "filtering_mask",
    "pred_data",
    "pred_data_target",
)


def as_paths(source: object) -> list[str | Path]:
    """Return one path or several as a list, which is empty if ``source`` is anything else."""
    items = list(source) if isinstance(source, Sequence) and not isinstance(source, str) else [source]
    return items if all(isinstance(item, str | Path) for item in items) else []  # type: ignore[return-value]


def _files(source: object, data_type: str) -> tuple[list[Path], bool]:
    """Return the files that upstream would list, without the system's own, and whether there were any of those."""
    if not (isinstance(source, str | Path) and Path(source).is_dir()):
        return list(map(Path, as_paths(source))), False
    pattern = SupportedData.get_extension_pattern(data_type)
    found = sorted(Path(source).rglob(pattern))
    if capitals := sorted(set(Path(source).rglob(pattern.upper())) - set(found)):
        message = f"CAREamics reads no extension in capitals, so rename these to include them: {first_few(capitals)}"
        warnings.warn(message, PortWarning, stacklevel=2)
    files = [file for file in found if not any(map(is_system_file, file.relative_to(source).parts))]
    return files, 0 < len(files) < len(found)


def files_in(source: object, data_type: str) -> list[Path]:
    """Return the files that a path, a folder or a list of paths stands for."""
    return _files(source, data_type)[0]


def with_images_listed(arguments: dict[str, Any], data_type: str) -> dict[str, Any]:
    """Return a method's arguments without system files such as ``._a.tif``, and without OME-Zarr's smaller levels.

    Upstream wants inputs and targets of one type, so either all become lists, or all stay as they are.
    """
    sources = {name: arguments[name] for name in _ARGUMENTS if arguments.get(name) is not None}
    listed: dict[str, tuple[Sequence[object], bool]] = {}
    if data_type == "zarr":
        listed = {name: ome_zarr.full_levels(as_paths(source)) for name, source in sources.items()}
    elif data_type in ("tiff", "czi"):
        listed = {name: _files(source, data_type) for name, source in sources.items()}
    if any(differs for _, differs in listed.values()) and all(images for images, _ in listed.values()):
        return arguments | {name: images for name, (images, _) in listed.items()}
    return arguments
