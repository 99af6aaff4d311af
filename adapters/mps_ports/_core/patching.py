"""Make upstream's own names use the ports, and undo that."""

import functools
import importlib
import logging
from collections.abc import Container
from contextlib import ExitStack

from .changes import LOCK, Change, together
from .extras import exists
from .on_import import catch_up, on_import
from .releases import installed

# Each port, and the packages of which it needs one. ``mps_ports.PORT._patches.table()`` lists its changes.
# A port that needs none imports nothing, not even torch, until a program uses it.
PORTS: dict[str, tuple[str, ...]] = {
    "scvi": ("scvi", "cell2location"),
    "careamics": ("careamics",),
    "pyg": ("torch_geometric",),
    "yolox": ("yolox", "peekingduck"),
    "pointnet": (),
}

# The packages that a port's patch makes importable.
_SUPPLIED = {"pyg": ("torch_cluster", "torch_scatter")}

# This patch ports no framework, and is made only when it is named.
CUDA = "cuda"

# What undoes each port that is in force.
applied: dict[str, ExitStack] = {}
# What cancels each port that waits for the program to import its framework.
waiting: dict[str, ExitStack] = {}
# The ``with patch(...)`` blocks that are open for each port, and the ports to unpatch when their last one ends.
_open_blocks: set[tuple[str, "Patched"]] = set()
_expiring: set[str] = set()

logger = logging.getLogger("mps_ports")


def is_installed(port: str) -> bool:
    """Return whether the port's framework is installed, without importing it."""
    return not PORTS[port] or any(map(exists, PORTS[port]))


def _check_names(names: tuple[str, ...]) -> None:
    for name in names:
        if not isinstance(name, str) or name not in (*PORTS, CUDA):
            raise ValueError(f"There is no port named {name!r}. The names are: {', '.join(PORTS)} and {CUDA}.")


def _enter(stacks: dict[str, ExitStack], port: str, changes: Change) -> bool:
    """Make a port's changes unless it has an entry in ``stacks`` already, and return whether this call made them."""
    with LOCK:
        if port in stacks:
            return False
        stack = ExitStack()
        stack.enter_context(changes)
        stacks[port] = stack
        return True


def _undo(stacks: dict[str, ExitStack], ports: Container[str]) -> None:
    """Undo these ports' entries in ``stacks``, the last one first. If one raises, the others are still undone."""
    with LOCK, ExitStack() as stack:
        for port in [port for port in stacks if port in ports]:
            stack.push(stacks.pop(port))


def _table(port: str) -> Change:
    """Import the port and its framework, and return its changes, none of them made yet."""
    return together(importlib.import_module(f"mps_ports.{port}._patches").table())


class Patched:
    """What ``patch()`` returns. As a context manager, it unpatches on exit the ports which that call patched.

    A port stays in force until the blocks that other threads have open for it have ended too.
    """

    def __init__(self, ports: list[str], added: set[str]) -> None:
        self._ports, self._added = ports, added

    def __enter__(self) -> None:
        while True:
            with LOCK:
                if not (missing := [port for port in self._ports if port not in applied]):
                    _open_blocks.update((port, self) for port in self._ports)
                    return
            # Another thread's block has ended since patch() returned.
            self._added |= patch(*missing)._added

    def __exit__(self, *_: object) -> None:
        with LOCK:
            _open_blocks.difference_update((port, self) for port in self._ports)
            _expiring.update(self._added & applied.keys())
            if unused := _expiring - {port for port, _ in _open_blocks}:
                unpatch(*unused)

    def __repr__(self) -> str:
        return f"<mps_ports: patched {', '.join(applied) or 'nothing'}>"


def patch(*names: str) -> Patched:
    """Make unchanged upstream code use the ports. Patching twice changes nothing.

    It patches all of the named ports or none: if anything fails, the changes made so far are undone.

    Args:
        *names: Any of ``"scvi"``, ``"careamics"``, ``"pyg"``, ``"yolox"`` and ``"pointnet"``. With no name, it
            patches the last and every framework that is installed. The name ``"cuda"``, which is never implied, makes
            the program's "cuda" mean ``mps`` where there is ``mps`` and no CUDA.

    Returns:
        A context manager, which may be ignored. On exit it unpatches the ports that this call patched.

    Raises:
        ValueError: If a name is not that of a port.
        ImportError: If a named framework is not installed, or cannot be imported.
        AttributeError: If the installed release of a framework lacks something that its port replaces.
    """
    _check_names(names)
    ports = list(dict.fromkeys(names or filter(is_installed, PORTS)))
    with LOCK:
        # A port that was waiting counts as patched already, so the context manager leaves it in force.
        were_waiting = waiting.keys() & ports
        _undo(waiting, ports)
    added, tables = set[str](), {}
    try:
        for port in ports:
            if port not in applied:
                tables[port] = _table(port)
        with ExitStack() as rollback:
            for port in ports:
                if port not in applied and _enter(applied, port, tables.get(port) or _table(port)):
                    added.add(port)
                    rollback.callback(unpatch, port)
                catch_up()
            rollback.pop_all()
    except Exception as error:
        releases = ", ".join(f"{name} {release}" for name, release in installed(port).items())
        error.add_note(f"mps-ports cannot patch {releases or port}, and has changed nothing.")
        raise
    with LOCK:
        # This call takes over a port that only other threads' blocks were keeping in force.
        added |= _expiring.intersection(ports)
        _expiring.difference_update(ports)
    return Patched(ports, added - were_waiting)


def patch_if_waiting(port: str) -> list[Change]:
    """Patch a waiting port now, or else warn. The port has its own undo stack, so no further changes are returned."""
    try:
        if port in waiting:
            patch(port)
    except Exception as error:
        logger.warning("mps-ports: going on without the %s port, which cannot be patched (%r).", port, error)
    return []


def patch_on_import(port: str) -> None:
    """Patch a port when the program imports its framework or the port itself. A failure then only gives a warning."""
    if PORTS.get(port) == ():
        patch(port)
    elif port not in applied:
        names = ["torch"] if port == CUDA else [*PORTS[port], f"mps_ports.{port}"]
        supplied = _SUPPLIED[port] if port in _SUPPLIED and is_installed(port) else ()
        _enter(waiting, port, on_import(names, functools.partial(patch_if_waiting, port), supplied))
        catch_up()


def unpatch(*names: str) -> None:
    """Restore upstream's original objects.

    Args:
        *names: The ports to unpatch. With no name, it unpatches all of them.

    Raises:
        ValueError: If a name is not that of a port.
    """
    _check_names(names)
    ports = names or (*PORTS, CUDA)
    with LOCK:
        _expiring.difference_update(ports)
        _open_blocks.difference_update([block for block in _open_blocks if block[0] in ports])
        _undo(waiting, ports)
        _undo(applied, ports)
