"""Download a tutorial's data once."""

from collections.abc import Callable
from pathlib import Path

import pooch

# pooch calls a processor with the file's path, the action that it took, and the Pooch object, if there is one.
Processor = Callable[[str, str, pooch.Pooch | None], object]


def download(url: str, option: str, *, sha256: str | None = None, processor: Processor | None = None) -> Path:
    """Download a file into the cache, unless it is already there. ``MPS_PORTS_CACHE`` moves the cache.

    Args:
        url: The file's address. Its last part names the cached file.
        option: The command-line option with which the user can give a local copy, for the error message.
        sha256: The file's checksum, if it is known.
        processor: A pooch processor to run on the file, such as ``pooch.Unzip()``.

    Returns:
        The path of the cached file.

    Raises:
        OSError: If the download fails.
        ValueError: If the downloaded file has another checksum.
    """
    name = url.rpartition("/")[2]
    cache = pooch.create(pooch.os_cache("mps-ports"), "", env="MPS_PORTS_CACHE").abspath
    try:
        pooch.retrieve(url, sha256, name, cache, processor, progressbar=True)
    except OSError as error:
        raise OSError(
            f"Could not download {url} ({type(error).__name__}). "
            f"Fetch it another way and pass it with {option}, or try --quick, which needs no network."
        ) from error
    return Path(cache) / name
