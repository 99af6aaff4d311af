"""Let a script that was written for Linux's forked workers use its data loaders on macOS.

macOS spawns workers. A spawned worker imports the script again, so without ``if __name__ == "__main__"`` it starts the
training anew, and fails. It also gets its dataset as a pickle, which cannot hold a lambda or an open file. In either
case the loader gets no workers.
"""

import functools
import multiprocessing
import sys
import traceback
from multiprocessing import reduction
from typing import Any

from torch.utils.data import DataLoader

from ..._core.changes import Change
from ..._core.wrapping import Method, wrapping_changes


def _workers_would_rerun_the_script(loader: DataLoader[Any]) -> bool:
    # Asking for the default method outright would fix it, and the script could no longer set its own.
    context = loader.multiprocessing_context or multiprocessing
    if (context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]) == "fork":
        return False
    main = sys.modules["__main__"]
    if main.__spec__ and main.__spec__.name.endswith(".__main__"):
        return False  # A worker never imports a package's __main__.py.
    # The script's outermost frame runs its top level, unless this is another thread.
    running = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_globals is vars(main)]
    return any(code.co_name == "<module>" and "__main__" not in code.co_consts for code in running[-1:])


def _failed_to_pickle_a_worker(error: Exception) -> bool:
    return any(frame.f_code is reduction.dump.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))


@functools.cache
def _say_once(reason: str) -> None:
    print(f"mps-ports: loading data without workers, because {reason}.", file=sys.stderr)


def _remove_workers(loader: DataLoader[Any], reason: str) -> None:
    _say_once(reason)
    # DataLoader refuses ordinary assignment to some of these.
    vars(loader).update(num_workers=0, persistent_workers=False, prefetch_factor=None, timeout=0)


def _iterate(upstream: Method, loader: DataLoader[Any]) -> Any:
    if loader.num_workers and _workers_would_rerun_the_script(loader):
        _remove_workers(loader, 'each would rerun this script, which has no `if __name__ == "__main__":`')
    try:
        return upstream(loader)
    except Exception as error:
        if not _failed_to_pickle_a_worker(error):
            raise
        _remove_workers(loader, f"the dataset or one of the loader's functions cannot be pickled ({error})")
    return upstream(loader)


def table() -> list[Change]:
    """Return the change to ``DataLoader``, not applied yet."""
    return wrapping_changes(DataLoader, {"__iter__": _iterate})
