"""Download one file, for the ports and recipes whose extras have pooch and tqdm."""

from pathlib import Path

# Some servers, such as that of 10x Genomics, have refused Python's default user agent.
_HEADERS = {"User-Agent": "mps-ports"}


def fetch(url: str, path: str | Path) -> None:
    """Write what ``url`` holds to ``path``, with a progress bar on a terminal, or raise ``OSError``."""
    import pooch
    from tqdm import tqdm

    # pooch would leave a bar of its own open after a failure. It sets the total, but ignores a bar that has none.
    with tqdm(desc=url.rpartition("/")[2], total=1, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        pooch.HTTPDownloader(progressbar=bar, headers=_HEADERS)(url, path, None)
