"""Prepare work on the host in threads, ahead of the code that hands it to the device."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

# Every Apple-silicon Mac has this many fast cores.
MAX_THREADS = 4


def map_ahead(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    ahead: int = 0,
    *,
    share: Callable[[Item], float] = lambda _: 0,
    threads: int = MAX_THREADS,
) -> Generator[Result, None, None]:
    """Yield ``function(item)`` for each item in order, while threads compute the next few.

    An error is raised in its item's turn. Closing the generator waits for the calls that have begun.

    Args:
        function: Work that releases the GIL, as NumPy, SciPy and image decoders do. It must not use ``mps``.
        items: They are drawn in the caller's thread, and no earlier than there is room for their results.
        ahead: The most results that are waiting or in the making. It is at least the number of threads.
        share: The part of the caller's budget of memory that an item takes, until the result after its own is asked
            for. No item is drawn while another like the latest would pass 1, so those above a half go one at a time.
        threads: The most threads. There are never more than torch may use. With one, the calls run in order.
    """
    threads = min(torch.get_num_threads(), threads)
    pool, remaining = ThreadPoolExecutor(threads, "mps-ports"), iter(items)
    pending, shares = collections.deque[Future[Result]](), collections.deque[float]()

    def fill() -> None:
        while len(pending) < max(ahead, threads) and not (shares and sum(shares) + shares[-1] > 1):
            if not (drawn := list(itertools.islice(remaining, 1))):
                return
            shares.append(share(drawn[0]))
            pending.append(pool.submit(function, drawn.pop()))

    def take() -> Result:
        result = pending.popleft().result()
        fill()
        return result

    try:
        fill()
        while pending:
            yield take()
            shares.popleft()
            fill()
    finally:
        pool.shutdown(cancel_futures=True)


def iterate_ahead(items: Iterable[Item], ahead: int) -> Generator[Item, None, None]:
    """Yield the items while one thread draws up to ``ahead`` more. It suits work in sequence, such as decoding a video.

    An error is raised in its turn. Drawing an item must not use ``mps``.
    """
    remaining = iter(items)
    drawn = map_ahead(lambda _: list(itertools.islice(remaining, 1)), itertools.repeat(None), ahead, threads=1)
    with contextlib.closing(drawn):
        while item := next(drawn):
            yield item.pop()
