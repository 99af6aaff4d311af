"""Give each model a Pyro parameter store of its own.

Pyro keeps one store per process, and all these models use the same names in it. A guide that finds
its names there drops its own parameters for the stored ones, even if those belong to another model.
"""

from typing import Any

import pyro
import torch


class ParameterScope:
    """While entered, Pyro's store holds this model's parameters and no others. Blocks may nest."""

    def __init__(self) -> None:
        self.state: dict[str, dict[str, Any]] = {"params": {}, "constraints": {}}
        self._depth = 0
        self._outer: Any = None

    def __enter__(self) -> None:
        if self._depth == 0:
            self._outer = _swap_store(self.state)
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self.state, self._outer = _swap_store(self._outer), None

    def _enter_hook(self, *_: object) -> None:
        self.__enter__()

    def cover(self, module: torch.nn.Module) -> None:
        """Enter this scope for every call of ``module``, whoever makes it."""
        module.register_forward_pre_hook(self._enter_hook)
        module.register_forward_hook(self.__exit__, always_call=True)


def _swap_store(state: Any) -> Any:
    store = pyro.get_param_store()
    previous = store.get_state()
    store.clear()
    store.set_state(state)
    return previous
