"""Let the pickles of earlier releases load, although they name functions and classes that have moved since."""

import pkgutil
import sys
import types

# For each module that is gone, where its members are now. Their stored attributes have not changed.
_MOVED = {
    "_patching": {"patch": "_core.patching:patch", "unpatch": "_core.patching:unpatch"},
    "_status": {"status": "_core.status:status", "Status": "_core.status:Status"},
    "yolox._head": {"port": "yolox._model:port"},
    "careamics._port": {"port": "careamics._in_place:port"},
    # A trainer that has run holds these.
    "careamics._loading": {"Loader": "careamics._data.prefetch:PrefetchingLoader"},
    "careamics._planned": {
        "PlannedDataModule": "careamics._prediction.datamodule:PlannedDataModule",
        "_Tiles": "careamics._prediction.datamodule:PlannedTiles",
        "_Batches": "careamics._prediction.datamodule:TileBatches",
    },
    "careamics._tiles": {"Geometry": "careamics._network.geometry:Geometry"},
}


class _OldModule(types.ModuleType):
    """Imports a member only when a pickle asks for it, so that ``import mps_ports`` loads no framework."""

    def __getattr__(self, name: str) -> object:
        members = _MOVED[self.__name__.removeprefix("mps_ports.")]
        if name not in members:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"mps_ports.{members[name]}")


def register_old_names() -> None:
    """Put the old modules where pickle looks for them, which is in ``sys.modules``."""
    for name in _MOVED:
        sys.modules[f"mps_ports.{name}"] = _OldModule(f"mps_ports.{name}")
