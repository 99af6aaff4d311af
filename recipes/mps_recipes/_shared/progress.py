"""A progress bar for a terminal, which becomes a line now and then when the output goes to a file."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30


class ProgressBar(tqdm):
    """A tqdm bar that prints lines where it cannot draw. ``Run.progress`` describes the arguments."""

    def __init__(
        self, items: Iterable[object] | None, description: str | None, total: int | None, unit: str, leave: bool
    ) -> None:
        super().__init__(items, description, total, leave, unit=unit, dynamic_ncols=True, disable=None)
        self._prints_lines = not sys.stderr.isatty()
        if self._prints_lines:
            # tqdm leaves these out of a bar that does not draw.
            self.desc, self.unit, self.postfix = description or "", unit, None
        self._started = self._last_line = time.monotonic()

    def __iter__(self) -> Iterator[Any]:
        for item in super().__iter__():
            yield item
            if self._prints_lines:
                self.update()

    def update(self, n: float = 1) -> None:
        """Count ``n`` more items as done, and print a line if one is due."""
        if not self._prints_lines:
            super().update(n)
            return
        self.n += n
        if time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            seconds = self._last_line - self._started
            line = self.format_meter(self.n, self.total, seconds, 0, self.desc, unit=self.unit, postfix=self.postfix)
            print(line, flush=True)
