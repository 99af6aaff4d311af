"""Give each model a Pyro parameter store of its own.

Pyro keeps one store per process, and all these models use the same names in it. A guide that finds
its names there drops its own parameters for the stored ones, even if those belong to another model.
"""

from typing import Any

import pyro
import torch

from ..._core.fallback import require_covered
from ..._core.guard import require_stock

# What Pyro's store holds: the "params" and the "constraints", each by name.
StoreState = dict[str, dict[str, Any]]


class ParameterScope:
    """While entered, Pyro's store holds this model's parameters and no others. Blocks may nest."""

    def __init__(self) -> None:
        self.state: StoreState = {"params": {}, "constraints": {}}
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

    def __getstate__(self) -> dict[str, object]:
        """Let a copy start outside the scope, with the parameters that the original has now."""
        state = pyro.get_param_store().get_state() if self._depth else self.state
        return {"state": state, "_depth": 0, "_outer": None}

    def cover(self, module: torch.nn.Module) -> None:
        """Enter this scope for every call of ``module``, whoever makes it."""
        module.forward = _ScopedForward(self, module)


class _ScopedForward:
    """A module's ``forward``, run inside a scope. Unlike a pair of hooks, this also leaves the scope on Ctrl-C."""

    def __init__(self, scope: ParameterScope, module: torch.nn.Module) -> None:
        self._scope, self._module = scope, module

    @property
    def __wrapped__(self) -> Any:
        return type(self._module).forward.__get__(self._module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._scope:
            # A model's bare pyro.param lives only in the store, where moving the module does not reach it.
            device = next((value.device for value in args if isinstance(value, torch.Tensor)), None)
            for _, parameter in pyro.get_param_store().named_parameters():
                if device is not None and parameter.device != device and not isinstance(parameter, torch.nn.Parameter):
                    parameter.data, parameter.grad = parameter.data.to(device), None
            return self.__wrapped__(*args, **kwargs)


def require_stock_in_scope(module: torch.nn.Module, *kinds: type) -> None:
    """Raise ``NotCovered`` unless a call of ``module`` enters a scope and runs stock code, and nothing else.

    Args:
        module: A Pyro model or guide.
        *kinds: Those of its classes whose ``forward`` the call runs.
    """
    attributes = dict(vars(module))
    is_scoped = isinstance(attributes.pop("forward", None), _ScopedForward)
    require_covered(is_scoped, f"{type(module).__name__}.forward has been replaced")
    for kind in kinds:
        # The guard would take our own forward for a replacement, so it is shown the module without that.
        unscoped: object = object.__new__(kind)
        vars(unscoped).update(attributes)
        require_stock(unscoped)


def _swap_store(state: StoreState) -> StoreState:
    """Fill Pyro's store with ``state``, and return what it held."""
    store = pyro.get_param_store()
    previous = store.get_state()
    store.clear()
    store.set_state(state)
    return previous
