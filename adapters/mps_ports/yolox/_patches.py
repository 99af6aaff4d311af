"""What ``patch("yolox")`` changes."""

import functools
import importlib
import importlib.util
from collections.abc import Iterator

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from .._changes import Change, Rebind, Replace
from .._extras import exists
from ._head import may_be_head, overrides
from ._postprocess import postprocess


def _descendants(kind: type) -> Iterator[type]:
    children: list[type] = kind.__subclasses__()
    for child in children:
        yield child
        yield from _descendants(child)


class _Heads:
    """Port each class of heads that exists now, and each later one when it first builds a head.

    A vendored copy can have any name, so there is no module to import and look in.
    """

    def __init__(self) -> None:
        self._changes: dict[type, list[Replace]] = {}

    def _port(self, kind: type) -> None:
        if may_be_head(kind) and kind not in self._changes:
            self._changes[kind] = [Replace(kind, name, method) for name, method in overrides(kind).items()]
            for change in self._changes[kind]:
                change.apply()

    def check(self) -> None:
        """Only methods that a class has are replaced."""

    def apply(self) -> None:
        for kind in _descendants(nn.Module):
            self._port(kind)
        self._hook = register_module_module_registration_hook(lambda parent, *_: self._port(type(parent)))

    def undo(self) -> None:
        self._hook.remove()
        while self._changes:
            for change in self._changes.popitem()[1]:
                change.undo()


def table() -> list[Change]:
    changes: list[Change] = [_Heads()]
    if exists("yolox") and importlib.util.find_spec("yolox.utils"):
        stock = importlib.import_module("yolox.utils").postprocess
        # An object of its own, or unpatching would also take ours from those who imported it in the meantime.
        changes.append(Rebind(stock, functools.update_wrapper(functools.partial(postprocess), postprocess)))
    return changes
