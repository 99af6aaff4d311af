"""Files that spare a later process some work: the autotuner's choices, passed checks, and kernels for NVIDIA GPUs.

Each is a small file of its own, so processes that write at the same time lose nothing. One that cannot be read counts
as missing, and one that cannot be written is left out.
"""

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
from pathlib import Path

from .first_use import is_switched_on


def folder(kind: str) -> Path:
    """Return the folder for one kind of file, which lies beside the recipes' downloads."""
    if chosen := os.environ.get("MPS_PORTS_CACHE"):
        return Path(chosen).expanduser() / kind
    caches = "~/Library/Caches" if sys.platform == "darwin" else os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(caches).expanduser() / "mps-ports" / kind


def name_for(key: object, suffix: str) -> str:
    """Return a file's name, given all that its content depends on."""
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32] + suffix


@functools.cache
def source_digest(package: Path) -> str:
    """Return a digest of the source in a package's folder. Unlike a version number, it also tells two commits apart."""
    files = (path for path in package.rglob("*") if path.suffix in (".py", ".metal"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()


def ops_digest() -> str:
    """Return the digest of the ops' source."""
    return source_digest(Path(__file__).parents[1])


def is_enabled() -> bool:
    """Return whether such files are used.

    Raises:
        ValueError: If ``MPS_PORTS_SAVE_CHOICES`` is set to anything but 0 or 1.
    """
    return is_switched_on("MPS_PORTS_SAVE_CHOICES")


def read(kind: str, name: str) -> bytes:
    """Return a file's content, which is empty if there is none."""
    # pathlib raises a RuntimeError if the user has no home folder.
    with contextlib.suppress(OSError, RuntimeError):
        return (folder(kind) / name).read_bytes()
    return b""


def write(kind: str, name: str, content: bytes) -> None:
    """Save a file, if the disk allows. No reader ever sees a part of it."""
    with contextlib.suppress(OSError, RuntimeError):
        (target := folder(kind)).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target) as scratch:
            (unfinished := Path(scratch) / name).write_bytes(content)
            unfinished.replace(target / name)
