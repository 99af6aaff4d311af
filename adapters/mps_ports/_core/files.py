"""Write files so that a failure leaves the earlier ones whole."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

# A full disk, a full quota, and a limit on the size of one file.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PROBE_BYTES = 2**20


def _no_room(target: Path, code: int | None) -> OSError:
    """Return the one-line error for a file or folder that the disk has no room for."""
    error = OSError(
        f"There is no room to write {target} ({os.strerror(code or errno.ENOSPC)}). "
        "What was written before it is whole. Free some space, or write to another disk."
    )
    error.errno = code
    return error


def _raise_if_no_room(scratch: Path, target: Path, error: Exception) -> None:
    """After a failed write, find out whether the disk was the cause, by trying to lengthen the unfinished files.

    The error itself does not tell: torch, HDF5 and NumPy each report a full disk in words of their own.
    """
    for file in filter(Path.is_file, scratch.iterdir()):
        try:
            with file.open("ab") as stream:
                stream.write(bytes(_PROBE_BYTES))
        except OSError as probe:
            if probe.errno in _NO_ROOM:
                raise _no_room(target / file.name, probe.errno) from error


def _move_in(scratch: Path, target: Path) -> None:
    """Move finished files into place, once they are on the disk, so that a power cut cannot leave an empty one."""
    for file in filter(Path.is_file, scratch.iterdir()):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
    for file in scratch.iterdir():
        file.replace(target / file.name)


@contextlib.contextmanager
def staged(folder: str | os.PathLike[str], name: str = "") -> Iterator[Path]:
    """Yield an empty scratch folder, and move its files into ``folder`` if the block succeeds.

    Each file is replaced atomically. If the block fails, ``folder`` is left as it was.

    Args:
        folder: Where the files go.
        name: The file that the block writes, if there is just one, for the error message.

    Raises:
        OSError: If the disk is full, whichever library was writing. The message is one line that names the file.
    """
    target = Path(folder)
    created = not target.exists()
    try:
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target) as scratch_name:
            scratch = Path(scratch_name)
            try:
                yield scratch
                _move_in(scratch, target)
            except (OSError, RuntimeError) as error:
                _raise_if_no_room(scratch, target, error)
                raise
    except OSError as error:
        # Only the system's own errors have a ``strerror``.
        if error.errno in _NO_ROOM and error.strerror:
            raise _no_room(target / name, error.errno) from error
        raise
    finally:
        if created and target.is_dir() and not any(target.iterdir()):
            target.rmdir()
