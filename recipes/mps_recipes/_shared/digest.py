"""Sum up what a model is trained on, so that a checkpoint can tell its own data from other data of the same size."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

# The name of the digest among a checkpoint's settings.
CONTENT = "digest of the data"


def digest(parts: Iterable[Path | np.ndarray]) -> str:
    """Return a hash of the content of files and arrays, in their order. A file's name and place do not count."""
    whole = hashlib.sha256()
    for part in parts:
        if isinstance(part, Path):
            with part.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        else:
            whole.update(hashlib.sha256(np.ascontiguousarray(part).data).digest())
    return whole.hexdigest()
