"""List a user's folder, so that nothing in it is skipped without a word."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

# What macOS, Windows and Jupyter leave in folders, and what a run of ours does. All is in lower case.
_SYSTEM_FILES = {
    "$recycle.bin",
    ".ds_store",
    ".fseventsd",
    ".ipynb_checkpoints",
    ".localized",
    ".mps-recipes.lock",
    ".spotlight-v100",
    ".temporaryitems",
    ".trashes",
    "__macosx",
    "desktop.ini",
    "icon\r",
    "system volume information",
    "thumbs.db",
}
_SYSTEM_FILE_PREFIXES = ("._", ".partial-")
_MAX_NAMES_SHOWN = 5


def is_system_file(name: str) -> bool:
    """Return whether a file or folder of this name is the system's own, such as ``.DS_Store``."""
    return name.lower() in _SYSTEM_FILES or name.startswith(_SYSTEM_FILE_PREFIXES)


def first_few(paths: Sequence[object]) -> str:
    """Return text that names the first few of ``paths``, and counts the others."""
    more = f" and {len(paths) - _MAX_NAMES_SHOWN:,} more" if len(paths) > _MAX_NAMES_SHOWN else ""
    return ", ".join(map(str, paths[:_MAX_NAMES_SHOWN])) + more


def walk(
    folder: Path, reason_to_skip: Callable[[Path], str | None] = lambda _: None
) -> Iterator[tuple[Path, str | None]]:
    """Go through everything under ``folder`` but system files, in the order of the names, following links.

    Args:
        folder: Where to start.
        reason_to_skip: What says why a file or folder is not to be used, or gives None if it is.

    Returns:
        Each file with None, and each file or folder that is skipped with the reason. That includes hidden ones,
        folders that may not be read, and links that are broken or lead back to a folder above them.

    Raises:
        OSError: If ``folder`` cannot be read.
    """

    def visit(current: Path, above: frozenset[Path]) -> Iterator[tuple[Path, str | None]]:
        for name in sorted(name for name in os.listdir(current) if not is_system_file(name)):  # noqa: PTH208
            path = current / name
            if name.startswith("."):
                yield path, "hidden"
            elif reason := reason_to_skip(path):
                yield path, reason
            elif path.is_file():
                yield path, None
            elif not path.is_dir():
                yield path, "a broken link, or not an ordinary file"
            elif not os.access(path, os.R_OK | os.X_OK):
                yield path, "no permission to read it"
            elif (real := path.resolve()) in above:
                yield path, "a link to a folder above it"
            else:
                yield from visit(path, above | {real})

    return visit(folder, frozenset({folder.resolve()}))
