"""Let SIGTERM stop a run as Ctrl-C does, and never let a stopped run look like a finished one."""

import contextlib
import signal
from collections.abc import Iterator


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """Raise ``KeyboardInterrupt`` in the block on SIGTERM, and then exit with the status that a shell would report."""
    is_terminated = False

    def interrupt(_number: int, _frame: object) -> None:
        nonlocal is_terminated
        # A job's manager may send the signal twice, and the second must not cut the last checkpoint short.
        if not is_terminated:
            is_terminated = True
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    # Lightning turns both signals into SystemExit, and SIGTERM into one with the status of a success.
    except (KeyboardInterrupt, SystemExit):
        if is_terminated:
            raise SystemExit(128 + signal.SIGTERM) from None
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
