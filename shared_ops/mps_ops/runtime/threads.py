"""Prepare work on the host in threads, ahead of the code that hands it to the device."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

Item, Result = TypeVar("Item"), TypeVar("Result")

# Every Apple-silicon Mac has this many fast cores.
_MAX_THREADS = 4


def map_ahead(function: Callable[[Item], Result], items: Iterable[Item], ahead: int = 0) -> Iterator[Result]:
    """Yield ``function(item)`` for each item in order, while threads compute the next few.

    There are as many threads as torch may use, and at most four. An error is raised in its item's turn.

    Args:
        function: Work that releases the GIL, as NumPy, SciPy and image decoders do. It must not use ``mps``.
        items: They are drawn in the caller's thread, and no earlier than there is room for their results.
        ahead: The most results that are waiting or in the making. It is at least the number of threads.
    """
    threads = min(torch.get_num_threads(), _MAX_THREADS)
    pool, remaining = ThreadPoolExecutor(threads, "mps-ports"), iter(items)
    pending = collections.deque[Future[Result]]()
    try:
        pending.extend(pool.submit(function, item) for item in itertools.islice(remaining, max(ahead, threads)))
        while pending:
            result = pending.popleft().result()
            pending.extend(pool.submit(function, item) for item in itertools.islice(remaining, 1))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)
