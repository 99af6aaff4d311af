"""scVI as a class of its own, for a program that patches nothing."""

import functools
import inspect
from typing import Any

from scvi.model import SCVI

from ._all_models.changes import as_if_patched
from ._traced_step.runner import TracedRunner
from ._upstream.scvi_tools import share_setups


class SCVIMPS(SCVI):
    """``scvi.model.SCVI`` for Apple GPUs, with the same arguments, methods, results and files.

    It trains on the GPU by default, with a fused step, and ``train(fused=False)`` keeps upstream's step. Its methods
    run as they would under ``patch("scvi")``, and other models keep upstream's code, in any thread.
    """

    _train_runner_cls = TracedRunner


def _method(name: str) -> Any:
    """Return a method, or a class method, that runs upstream's with the changes to the shared code in force."""
    stock = inspect.getattr_static(SCVI, name)
    is_class_method = isinstance(stock, classmethod)

    @functools.wraps(stock.__func__ if is_class_method else stock)
    def method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        with as_if_patched():
            return getattr(super(SCVIMPS, owner), name)(*args, **kwargs)

    return classmethod(method) if is_class_method else method


for _name, _value in inspect.getmembers_static(SCVI):
    if not _name.startswith("_") and (inspect.isfunction(_value) or isinstance(_value, classmethod)):
        setattr(SCVIMPS, _name, _method(_name))

# scvi-tools writes this name into a saved model, and loads the file only into a class that has the same.
SCVIMPS.__name__ = SCVI.__name__
share_setups(SCVIMPS, SCVI)
