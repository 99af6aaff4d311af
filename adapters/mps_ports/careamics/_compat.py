"""Find the parts of CAREamics that moved between its releases."""

import importlib
import importlib.util
import sys
from typing import Any

from .._core.extras import require
from .._core.releases import warn_if_untested

require("careamics", "careamics")
warn_if_untested("careamics")


def _find_classes(*paths: str) -> tuple[Any, ...]:
    """Return the classes at those of the dotted ``paths``, below ``careamics``, whose module this release has."""
    classes = []
    for path in paths:
        module, _, name = f"careamics.{path}".rpartition(".")
        try:
            exists = importlib.util.find_spec(module) is not None
        except ModuleNotFoundError:  # A package above the module is missing.
            exists = False
        if exists:
            classes.append(getattr(importlib.import_module(module), name))
    return tuple(classes)


def _find_loaded_classes(*paths: str) -> tuple[type, ...]:
    """Return the classes at those of the dotted ``paths`` that importing CAREamics has loaded.

    Some releases hold drafts of these classes, which they never import and whose requirements they do not install.
    """
    locations = (f"careamics.{path}".rpartition(".") for path in paths)
    classes = (getattr(sys.modules.get(module), name, None) for module, _, name in locations)
    return tuple(found for found in classes if found is not None)


(CONV_BLOCK,) = _find_classes("models.unet.layers.Conv_Block") or _find_classes("models.layers.Conv_Block")
(MAX_BLUR_POOL,) = _find_classes("models.unet.layers.MaxBlurPool") or _find_classes("models.layers.MaxBlurPool")
# The classes that hide Noise2Void's blind spots in a batch. The first releases have none: they mask in the loader.
MASKERS = _find_classes(
    "lightning.modules.n2v_utils.n2v_manipulate.N2VManipulate", "transforms.n2v_manipulate_torch.N2VManipulateTorch"
)
LIGHTNING_MODULES = _find_classes("lightning.modules.n2v_module.N2VModule", "lightning.modules.care_module.CAREModule")
# The network of HDN and MicroSplit, and the noise model that they and PN2V use.
LADDER_VAES = _find_loaded_classes("models.lvae.lvae.LadderVAE")
NOISE_MODELS = _find_loaded_classes("models.lvae.noise_models.GaussianMixtureNoiseModel")
MICROSPLIT_DATASETS = _find_loaded_classes(
    "lvae_training.dataset.multich_dataset.MultiChDloader",
    "lvae_training.dataset.lc_dataset.LCMultiChDloader",
    "lvae_training.dataset.ms_dataset_ref.MultiChDloaderRef",
    "lvae_training.dataset.ms_dataset_ref.LCMultiChDloaderRef",
    "lvae_training.dataset.multicrop_dset.MultiCropDset",
)
# Whether the installed release has the API that began with careamics 0.2.
IS_CURRENT = bool(LIGHTNING_MODULES)
# The UNet's encoder and decoder, in the releases whose order of layers we know.
UNET_ENCODERS = _find_classes("models.unet.unet.UnetEncoder") if IS_CURRENT else ()
UNET_DECODERS = _find_classes("models.unet.unet.UnetDecoder") if IS_CURRENT else ()
