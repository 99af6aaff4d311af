"""Port one model in place."""

from typing import TypeVar

from careamics.models.unet import UNet
from torch import nn

from .._core.ported import port_in_place
from ._compat import LADDER_VAES, LIGHTNING_MODULES, MASKERS, NOISE_MODELS
from ._data import microsplit
from ._network import noise_model
from ._network.layers import LAYERS
from ._training import masking

Model = TypeVar("Model", bound=nn.Module)


def _is_lightning_module_with_vae(module: nn.Module) -> bool:
    """Go by the hook and not by the class, since CAREamics' releases use two packages of Lightning."""
    is_lightning_module = hasattr(module, "transfer_batch_to_device")
    return is_lightning_module and any(isinstance(submodule, LADDER_VAES) for submodule in module.modules())


def port(module: Model) -> Model:
    """Make a CAREamics model run on ``mps``, in place.

    Its parameters, their names and its hooks stay as they are. A copy of the model is ported too, whereas a pickle
    holds upstream's classes and loads without mps-ports. Porting twice changes nothing.

    Args:
        module: A CAREamics Lightning module, a ``UNet``, a ``LadderVAE``, a Gaussian-mixture noise model, or any
            ``torch.nn.Module`` that contains one.

    Returns:
        ``module`` itself.

    Raises:
        TypeError: If ``module`` is not a ``torch.nn.Module``.
        ValueError: If it contains no CAREamics network or noise model.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"port takes a torch.nn.Module, not {type(module).__name__}. For a CAREamist, pass its .model.")
    submodules = list(module.modules())
    if not any(
        isinstance(submodule, (UNet, *LADDER_VAES, *NOISE_MODELS, *LIGHTNING_MODULES)) for submodule in submodules
    ):
        raise ValueError(f"This {type(module).__name__} holds no CAREamics UNet, LadderVAE or noise model.")
    LAYERS.port(module)
    for submodule in submodules:
        for attribute in vars(submodule).values():
            if isinstance(attribute, MASKERS):
                port_in_place(attribute, masking.overrides)
        if isinstance(submodule, NOISE_MODELS):
            port_in_place(submodule, noise_model.overrides)
        if isinstance(submodule, LIGHTNING_MODULES):
            from . import _hooks  # It needs careamics 0.2 or later, as these classes do.

            port_in_place(submodule, _hooks.overrides)
        elif _is_lightning_module_with_vae(submodule):
            port_in_place(submodule, microsplit.module_overrides)
    return module
