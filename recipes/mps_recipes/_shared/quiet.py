"""Keep the frameworks' tips, banners and progress bars from burying a recipe's own output."""

import contextlib
import logging
import warnings
import weakref
from collections.abc import Iterator
from typing import Any
from unittest import mock

from tqdm import tqdm


@contextlib.contextmanager
def quiet_frameworks() -> Iterator[None]:
    """Hide the frameworks' log messages and progress bars inside the block, and restore every setting afterwards.

    Errors and warnings still show, including those about a fallback. The exceptions are about what the user of a
    recipe cannot change: Lightning's advice on data loaders and loggers, and scanpy's new names for its arguments.
    """
    with _without_info_logs(), _one_bar_on_a_terminal(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(pytorch_)?lightning")
        # scanpy 1.13 asks for names that 1.12 lacks.
        warnings.filterwarnings("ignore", r"The argument \w+ is deprecated", FutureWarning, r"mps_recipes\.")
        yield


@contextlib.contextmanager
def _without_info_logs() -> Iterator[None]:
    """Drop log records up to INFO, the level of the frameworks' tips, banners and seeds.

    Setting the levels of their loggers would not last, since each framework sets its own as it is imported.
    """
    previous_level = logging.root.manager.disable
    logging.disable(max(previous_level, logging.INFO))
    try:
        yield
    finally:
        logging.disable(previous_level)


@contextlib.contextmanager
def _one_bar_on_a_terminal() -> Iterator[None]:
    """Let a tqdm bar draw only if it writes to a terminal and no other bar is open, whoever creates it."""
    bars: weakref.WeakSet[tqdm] = weakref.WeakSet()
    upstream_init = tqdm.__init__

    def init(bar: tqdm, *arguments: Any, disable: bool | None = None, **options: Any) -> None:
        # tqdm marks a closed bar as disabled, and takes None to mean "disabled unless on a terminal".
        another_is_open = any(not other.disable for other in bars)
        upstream_init(bar, *arguments, disable=True if disable or another_is_open else None, **options)
        bars.add(bar)

    with mock.patch.object(tqdm, "__init__", init):
        yield
