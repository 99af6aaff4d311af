"""Download a tutorial's data once."""

from pathlib import Path
from typing import Any

import pooch


def download(url: str, option: str, *, sha256: str | None = None, processor: Any = None) -> Path:
    """Return the cached file. ``option`` is how the user gives a local copy instead."""
    name = url.rpartition("/")[2]
    cache = pooch.create(pooch.os_cache("mps-ports"), "", env="MPS_PORTS_CACHE").abspath
    pooch.get_logger().setLevel("WARNING")
    try:
        pooch.retrieve(url, sha256, name, cache, processor, progressbar=True)
    except OSError as error:
        raise OSError(
            f"Could not download {url} ({type(error).__name__}). "
            f"Fetch it another way and pass it with {option}, or try --quick, which needs no network."
        ) from error
    return Path(cache) / name
