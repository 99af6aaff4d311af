"""Download a tutorial's data once."""

from collections.abc import Callable, Sequence
from pathlib import Path

import pooch

from mps_ports.support import fetch

# pooch calls a processor with the file's path, the action that it took, and the Pooch object, if there is one.
Processor = Callable[[str, str, pooch.Pooch | None], object]


class _WebPageError(OSError):
    """A server answered with a web page, such as a network's login form, in place of the file."""


def _fetch(url: str, path: str, _: pooch.Pooch | None) -> None:
    """Download to pooch's temporary file. With no checksum, whatever passes here stays in the cache for good."""
    fetch(url, path)
    with Path(path).open("rb") as file:
        if file.read(256).lstrip().lower().startswith((b"<!doctype html", b"<html")):
            raise _WebPageError


def _cause(error: OSError) -> str:
    if isinstance(error, _WebPageError):
        return "the answer was a web page"
    response = getattr(error, "response", None)
    return type(error).__name__ if response is None else f"HTTP {response.status_code}"


def download(
    url: str,
    option: str,
    *,
    sha256: str | None = None,
    processor: Processor | None = None,
    fallbacks: Sequence[str] = (),
) -> Path:
    """Download a file into the cache, unless it is already there. ``MPS_PORTS_CACHE`` moves the cache.

    Args:
        url: The file's address. Its last part names the cached file.
        option: The command-line option with which the user can give a local copy, for the error message.
        sha256: The file's checksum, if it is known.
        processor: A pooch processor to run on the file, such as ``pooch.Unzip()``.
        fallbacks: Other addresses of the same file, which are tried in turn if the download fails.

    Returns:
        The path of the cached file.

    Raises:
        OSError: If the download fails.
        ValueError: If the downloaded file has another checksum.
    """
    name = url.rpartition("/")[2]
    cache = pooch.create(pooch.os_cache("mps-ports"), "", env="MPS_PORTS_CACHE").abspath
    addresses, failures = [url, *fallbacks], []
    for address in addresses:
        try:
            pooch.retrieve(address, sha256, name, cache, processor, _fetch)
        except OSError as error:
            failures.append(error)
        else:
            return Path(cache) / name
    tried = " or ".join(f"{address} ({_cause(error)})" for address, error in zip(addresses, failures, strict=True))
    raise OSError(
        f"Could not download {tried}. "
        f"Fetch it another way and pass it with {option}, or try --quick, which needs no network."
    ) from failures[0]
