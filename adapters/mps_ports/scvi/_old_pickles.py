"""Let pickles from earlier releases load. They name our classes by the modules in which those releases had them."""

import functools
import importlib
import sys
import types

# The modules that have moved. Their classes have kept their names and their stored attributes.
_MOVED = {
    "_models": "_cell2location.models",
    "_vae.model": "_scvi_model",
    "_pyro_models": "_cell2location.pyro_models",
    "_distributions": "_cell2location.distributions",
    "_parameters": "_cell2location.parameter_store",
}
# A trained model's ``trainer`` held objects from these modules, which nothing reads once the run is over.
_RUN_MODULES = (
    *("_bridge", "_bridge.guide", "_bridge.optimiser", "_port"),
    *("_vae", "_vae.data", "_vae.optimiser", "_vae.plan"),
    *("_training.capacity", "_training.checkpoints", "_training.distributed_plan", "_training.fast"),
    *("_training.fused_data", "_training.fused_plan", "_training.guard"),
)


def _stand_in(_owner: object, name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return FinishedRun


class _AnyMember(type):
    __getattr__ = _stand_in


class FinishedRun(metaclass=_AnyMember):
    """Stands for any class, method or constant of a finished run, and holds an object's stored attributes."""

    __getattr__ = _stand_in

    def __init__(self, *_: object) -> None:
        pass


def _find(old: str, name: str) -> object:
    """Import a module only when a pickle asks for it, since importing cell2location changes Pyro."""
    # Some libraries probe every imported module for attributes of their own.
    if not (name.lstrip("_")[:1].isupper() or name == "_blank"):
        raise AttributeError(name)
    if old not in _MOVED:
        return FinishedRun
    return getattr(importlib.import_module(f"{__package__}.{_MOVED[old]}"), name)


for _old in (*_MOVED, *_RUN_MODULES):
    _module = sys.modules[f"{__package__}.{_old}"] = types.ModuleType(f"{__package__}.{_old}")
    vars(_module)["__getattr__"] = functools.partial(_find, _old)
