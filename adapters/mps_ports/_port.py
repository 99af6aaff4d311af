"""Port any convolutional network in place."""

from typing import TypeVar

from torch import nn

from . import yolox
from ._core.networks.inference import Fuser, after_moving
from ._core.networks.layers import SCRIPTABLE, Layers
from ._core.ported import port_in_place, upstream_class
from ._core.wrapping import Method, wrapped

Model = TypeVar("Model", bound=nn.Module)

_NAME = "port"
_LAYERS, _FUSER = Layers(_NAME, warn=False), Fuser(_NAME)


def _network_methods(cls: type) -> dict[str, Method]:
    return wrapped(cls, {"forward": _FUSER.forward, "_apply": after_moving}) | SCRIPTABLE


def _can_be_fused_whole(network: nn.Module) -> bool:
    """A container is never called. A ``GraphModule`` has a class of its own, and copies and pickles itself to suit."""
    cls = upstream_class(network)
    return cls.forward is not nn.Module.forward and not hasattr(cls, "__deepcopy__")  # type: ignore[attr-defined]


def port(module: Model) -> Model:
    """Give a convolutional network our layers, and fused inference on a GPU.

    Its state dict, results and hooks stay as they are, and whatever we do not know runs as it is. A deep copy stays
    ported, whereas a pickle holds the network's own classes and loads without mps-ports. Porting twice changes nothing.

    Args:
        module: A network of 2-D or 3-D layers. It is changed in place.

    Returns:
        ``module`` itself.

    Raises:
        TypeError: If ``module`` is not a ``torch.nn.Module``, or has been compiled to TorchScript.
    """
    if not isinstance(module, nn.Module) or type(module).__module__.startswith("torch.jit"):
        raise TypeError(f"port takes a torch.nn.Module that is not TorchScript, not {type(module).__name__}.")
    if any(map(yolox.is_head, module.modules())):
        return yolox.port(module)
    _LAYERS.port(module)
    waiting: list[nn.Module] = [module]
    while waiting:
        if not _can_be_fused_whole(network := waiting.pop()):
            waiting += network.children()
        elif network._modules:
            port_in_place(network, _network_methods)
    return module
