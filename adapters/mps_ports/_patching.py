"""Make upstream's own names use the ports, and undo that."""

import importlib

from ._changes import Change
from ._extras import exists
from ._releases import installed

# Each port, and the packages of which it needs one. ``mps_ports.PORT._patches.table()`` lists its changes.
PORTS = {
    "scvi": ("cell2location",),
    "careamics": ("careamics",),
    "pyg": ("torch_geometric",),
    "yolox": ("yolox", "peekingduck"),
}

applied: dict[str, list[Change]] = {}


def is_installed(port: str) -> bool:
    return any(map(exists, PORTS[port]))


def _check_names(names: tuple[str, ...]) -> None:
    for name in names:
        if not isinstance(name, str) or name not in PORTS:
            raise ValueError(f"There is no port named {name!r}. The ports are: {', '.join(PORTS)}.")


def _checked_table(port: str) -> list[Change]:
    try:
        table: list[Change] = importlib.import_module(f"mps_ports.{port}._patches").table()
        for change in table:
            change.check()
    except (AttributeError, ImportError) as error:
        releases = ", ".join(f"{name} {release}" for name, release in installed(port).items())
        error.add_note(f"mps-ports cannot patch {releases or port}, and has changed nothing.")
        raise
    return table


class Patched:
    """As a context manager, it undoes on exit what its ``patch()`` call added."""

    def __init__(self, added: list[str]) -> None:
        self._added = added

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        if self._added:
            unpatch(*self._added)

    def __repr__(self) -> str:
        return f"<mps_ports: patched {', '.join(applied) or 'nothing'}>"


def patch(*names: str) -> Patched:
    """Make unchanged upstream code use the named ports, by default those of every installed framework.

    Patching twice changes nothing. If a target is missing, it raises before anything is changed.
    """
    _check_names(names)
    wanted = [name for name in names or filter(is_installed, PORTS) if name not in applied]
    tables = {name: _checked_table(name) for name in wanted}
    for name, table in tables.items():
        applied[name] = []
        for change in table:
            change.apply()
            applied[name].append(change)
    return Patched(list(tables))


def unpatch(*names: str) -> None:
    """Restore upstream's original objects, for the named ports or for all."""
    _check_names(names)
    for name in names or list(applied):
        for change in reversed(applied.pop(name, [])):
            change.undo()
