"""Find the full-size images in OME-Zarr stores, and describe their results in the same way."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import zarr

# Upstream names an array within a store by such an address.
_SCHEME = "file://"


def _split(source: str | Path) -> tuple[Path, str] | None:
    """Return the store that a path or an address leads to and the path within it, or None if it is not on the disk."""
    path = Path(str(source).removeprefix(_SCHEME)).absolute()
    store = next((folder for folder in (*reversed(path.parents), path) if folder.suffix == ".zarr"), None)
    return (store, "/".join(path.relative_to(store).parts)) if store and store.is_dir() else None


def _description(group: zarr.Group) -> dict[str, Any]:
    """Return OME's attributes of a group. From version 0.5 on, they are under a key of their own."""
    attributes = group.attrs.asdict()
    return attributes.get("ome", attributes)


def _full_levels_under(group: zarr.Group) -> list[str]:
    """Return the path of each pyramid's first level, in this group or else in those below it, as in a plate."""
    if pyramids := _description(group).get("multiscales"):
        return [group[pyramid["datasets"][0]["path"]].path for pyramid in pyramids]
    # The group "labels" holds segmentations.
    below = sorted(name for name in group.group_keys() if name != "labels")
    return [path for name in below for path in _full_levels_under(group[name])]


def _with_folders_listed(sources: Sequence[str | Path]) -> Iterator[str | Path]:
    for source in sources:
        is_folder = not _split(source) and Path(source).is_dir()
        yield from sorted(filter(Path.is_dir, Path(source).rglob("*.zarr"))) if is_folder else [source]


def full_levels(sources: Sequence[str | Path]) -> tuple[list[str], bool]:
    """Return the address of each image in some folders, stores, groups or arrays, and whether any is a pyramid."""
    addresses, has_pyramid = [], False
    for source in _with_folders_listed(sources):
        if not (place := _split(source)):
            return [], False
        store, path = place
        node = zarr.open(store, path=path, mode="r")
        paths = [path]
        if isinstance(node, zarr.Group):
            levels = _full_levels_under(node)
            has_pyramid |= bool(levels)
            paths = levels or sorted(array.path for array in node.array_values())
        addresses += [f"{_SCHEME}{store}/{each}" for each in paths]
    return addresses, has_pyramid


def _groups_above(store: Path, path: str) -> list[zarr.Group]:
    parts = path.split("/")
    return [zarr.open_group(store, path="/".join(parts[:depth]), mode="r") for depth in range(len(parts))]


def _for_result(group: zarr.Group, before: zarr.Array, after: zarr.Array) -> dict[str, Any]:
    """Return a group's attributes, for a result that has only the level ``before``, and perhaps other channels."""
    attributes = json.loads(json.dumps(group.attrs.asdict()))
    description = attributes.get("ome", attributes)
    level = before.path.removeprefix(group.path).lstrip("/")
    for pyramid in description.get("multiscales", []):
        pyramid["datasets"] = [each for each in pyramid["datasets"] if each["path"] == level] or pyramid["datasets"][:1]
    if after.shape != before.shape:
        description.pop("omero", None)
    if after.ndim != before.ndim:
        description.pop("multiscales", None)
    return attributes


@contextlib.contextmanager
def described_like(address: str | Path, folder: Path) -> Iterator[None]:
    """Give the result that the block writes into ``folder`` the format and attributes of its OME-Zarr input."""
    place = _split(address)
    groups = _groups_above(*place) if place and place[1] else []
    if not (place and any("multiscales" in _description(group) for group in groups)):
        yield
        return
    store, path = place
    # This is upstream's name for the result. It writes into a store that exists, in that store's format.
    result_store = folder / f"{store.stem}_output.zarr"
    result = zarr.open_group(
        result_store, mode="a", zarr_format=None if result_store.exists() else groups[0].metadata.zarr_format
    )
    yield
    before, after = groups[0][path], result[path]
    for group in groups:
        (result[group.path] if group.path else result).attrs.update(_for_result(group, before, after))
    if (
        (names := getattr(before.metadata, "dimension_names", None))
        and after.metadata.zarr_format == 3
        and len(names) == after.ndim
    ):
        # OME-Zarr 0.5 asks for these, and zarr has no call that adds them to an array.
        file = result_store / path / "zarr.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"dimension_names": names}, indent=2))
