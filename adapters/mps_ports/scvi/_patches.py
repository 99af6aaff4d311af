"""What ``patch("scvi")`` changes."""

from types import ModuleType
from typing import Any

from scvi.train import TrainRunner

from .._core.changes import Change, rebind
from .._core.on_import import when_imported
from .._core.wrapping import Method, wrapping_changes
from ._all_models.changes import shared_changes
from ._traced_step.runner import TracedRunner


def _cell2location_table(_: ModuleType) -> list[Change]:
    from ._cell2location.models import MODEL_CLASSES

    return [rebind(port._upstream, port) for port in MODEL_CLASSES]


def _as_traced_runner(upstream: Method, runner: TrainRunner, /, *args: Any, **kwargs: Any) -> None:
    """Make upstream's runner ours. Some models name its class directly, so there is no one attribute to replace."""
    if type(runner) is not TrainRunner:
        return upstream(runner, *args, **kwargs)
    runner.__class__ = TracedRunner
    TracedRunner.__init__(runner, *args, **kwargs)


def table() -> list[Change]:
    importers = [f"{__package__}._cell2location.models", f"{__package__}._cell2location.pyro_models"]
    return [
        shared_changes(),
        *wrapping_changes(TrainRunner, {"__init__": _as_traced_runner}),
        # Importing cell2location changes how Pyro keeps every model's parameters positive, so the patch must not.
        when_imported("cell2location", _cell2location_table, importers),
    ]
