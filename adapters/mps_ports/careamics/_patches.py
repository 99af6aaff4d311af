"""What ``patch("careamics")`` changes."""

import weakref
from contextlib import ExitStack

from careamics.models.unet import UNet
from torch import nn

from .._core.changes import Change, change, rebind, replace
from .._core.wrapping import Method, wrap
from ._compat import IS_CURRENT, LADDER_VAES, LIGHTNING_MODULES, MASKERS, MICROSPLIT_DATASETS, NOISE_MODELS
from ._data import microsplit
from ._network import layers, noise_model
from ._training import masking


@change
def _port_each_network(undo: ExitStack, network_class: type, method: str) -> None:
    """Port the layers of each network of a class when ``method`` next runs, even if it was built before the patch."""
    seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def port_and_run(upstream: Method, network: nn.Module, *arguments: object, **options: object) -> object:
        # The fuser traces an unported copy, on fake tensors.
        if network not in seen and not any(hasattr(each, "fake_mode") for each in arguments):
            seen.add(network)
            layers.LAYERS.port_until_restored(network)
        return upstream(network, *arguments, **options)

    undo.callback(layers.LAYERS.restore)
    undo.enter_context(replace(network_class, method, wrap(getattr(network_class, method), port_and_run)))


def table() -> list[Change]:
    """Return the changes that suit the installed release of CAREamics."""
    changes: list[Change] = [_port_each_network(UNet, "forward")]
    # A LadderVAE's forward runs these two, which a program may also call by themselves.
    changes += [_port_each_network(vae, method) for vae in LADDER_VAES for method in ("bottomup_pass", "topdown_pass")]
    new_methods = {masker_class: masking.overrides(masker_class) for masker_class in MASKERS}
    new_methods |= {model_class: noise_model.overrides(model_class) for model_class in NOISE_MODELS}
    new_methods |= {dataset: microsplit.dataset_overrides(dataset) for dataset in MICROSPLIT_DATASETS}
    if IS_CURRENT:
        from . import _hooks
        from ._careamist import CAREamistMPS

        new_methods |= {module_class: _hooks.overrides(module_class) for module_class in LIGHTNING_MODULES}
        changes.append(rebind(CAREamistMPS.__base__, CAREamistMPS))
    for owner, methods in new_methods.items():
        changes += [replace(owner, name, method) for name, method in methods.items()]
    return changes
