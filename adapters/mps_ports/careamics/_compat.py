"""Find the parts of CAREamics that moved between its releases."""

import importlib
import importlib.util

from .._extras import require
from .._releases import warn_if_untested

require("careamics", "careamics")
warn_if_untested("careamics")


def _find(*paths: str) -> tuple[type, ...]:
    found = []
    for module, _, name in (f"careamics.{path}".rpartition(".") for path in paths):
        try:
            exists = importlib.util.find_spec(module) is not None
        except ModuleNotFoundError:
            exists = False
        if exists:
            found.append(getattr(importlib.import_module(module), name))
    return tuple(found)


(UNet,) = _find("models.unet.UNet")
(MaxBlurPool,) = _find("models.unet.layers.MaxBlurPool") or _find("models.layers.MaxBlurPool")
# The first releases have none: they mask in the data loader.
MASKERS = _find(
    "lightning.modules.n2v_utils.n2v_manipulate.N2VManipulate", "transforms.n2v_manipulate_torch.N2VManipulateTorch"
)
MODULES = _find("lightning.modules.n2v_module.N2VModule", "lightning.modules.care_module.CAREModule")
# Whether this is the API that began with 0.2.
IS_CURRENT = bool(MODULES)
