"""List a user's folder up to the limit, and say what is skipped."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mps_ports import support
from mps_ports.support import is_system_file as is_system_file

from .limits import MAX_FILES, require_at_most


def report_skipped(paths: Sequence[object], reason: str) -> None:
    """Print one line that counts ``paths`` and names the first few, unless there are none.

    Args:
        paths: The files or folders that are not used.
        reason: Why not, in a few words such as ``"not an image"``.
    """
    if paths:
        print(f"Skipped ({reason}): {support.first_few(paths)}", flush=True)


def walk(folder: Path, reason_to_skip: Callable[[Path], str | None]) -> Iterator[tuple[Path, str | None]]:
    """Yield what ``mps_ports.support.walk`` does, but raise ``ValueError`` past ``MAX_FILES`` entries."""
    for count, entry in enumerate(support.walk(folder, reason_to_skip), 1):
        require_at_most(f"The number of files in {folder}", count, MAX_FILES)
        yield entry
