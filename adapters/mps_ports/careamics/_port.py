"""Port one model in place."""

import weakref
from typing import TypeVar

from torch import nn

from .._ported import port_in_place
from . import _layers, _masking
from ._compat import MASKERS, MODULES, UNet

Model = TypeVar("Model", bound=nn.Module)

# The layers that are ported only for as long as a patch lasts.
lent: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def port(module: Model) -> Model:
    """Make a CAREamics Lightning module, a UNet, or a model that holds one, run on ``mps``. It works in place."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"port takes a torch.nn.Module, not {type(module).__name__}. For a CAREamist, pass its .model.")
    parts = list(module.modules())
    if not any(isinstance(part, (UNet, *MODULES)) for part in parts):
        raise ValueError(f"This {type(module).__name__} holds no CAREamics UNet.")
    for layer in _layers.portable_layers(module):
        port_in_place(layer, _layers.overrides)
        lent.discard(layer)
    for part in parts:
        for value in vars(part).values():
            if isinstance(value, MASKERS):
                port_in_place(value, _masking.overrides)
        if isinstance(part, MODULES):
            from ._module import overrides

            port_in_place(part, overrides)
    return module
