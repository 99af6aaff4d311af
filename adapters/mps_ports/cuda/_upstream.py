"""The private names of torch and Lightning that the emulation uses. A missing one costs only its feature."""

import logging
import pkgutil
from typing import Any, NamedTuple

from .._core.changes import Change, replace
from .._core.private import find_private, is_missing
from .._core.wrapping import Method, wrap

logger = logging.getLogger("mps_ports")


class Private(NamedTuple):
    """A private name, such as ``"torch.cuda:_lazy_init"``, and the feature that needs it."""

    path: str
    feature: str

    @property
    def module(self) -> str:
        """The name of the module that holds it."""
        return self.path.partition(":")[0]

    def find(self) -> Any:
        """Return the object, or warn and return None if this release lacks it."""
        if is_missing(found := find_private(self.path)):
            logger.warning("mps-ports: going on without %s, because %s.", self.feature, found.reason)
            return None
        return found

    def wrap(self, wrapper: Method) -> list[Change]:
        """Return the change that wraps this function or method, or none if this release lacks it."""
        if (stock := self.find()) is None:
            return []
        owner, _, name = self.path.replace(":", ".").rpartition(".")
        return [replace(pkgutil.resolve_name(owner), name, wrap(stock, wrapper))]

    def under(self, package: str) -> "Private":
        """Return this name within a package. Lightning's two parts each have two package names."""
        return Private(f"{package}.{self.path}", f"{self.feature} of {package}")


DEVICE_CONTEXT_INIT = Private("torch.utils._device:DeviceContext.__init__", '"cuda" as the default device')
DEFAULT_GENERATOR = Private("torch.mps:_get_default_mps_generator", "torch.cuda's initial_seed and default_generators")
LAZY_INIT = Private("torch.cuda:_lazy_init", "advice when a call fails for lack of CUDA")
REBUILD_TENSOR = Private("torch._utils:_rebuild_tensor", "float64 in checkpoints")
LOAD_OLD_FORMAT = Private("torch.serialization:_legacy_load", "float64 in checkpoints of the old format")
TREE_MAP_ONLY = Private("torch.utils._pytree:tree_map_only", "DataParallel on mps")
UNSCALE = Private("torch:_amp_foreach_non_finite_check_and_unscale_", "GradScaler on mps")
INIT_SCALE = Private("torch.amp:GradScaler._lazy_init_scale_growth_tracker", "GradScaler on mps")

TRAINER_INIT = Private("trainer.connectors.accelerator_connector:_AcceleratorConnector.__init__", '"cuda" in Trainer')
FABRIC_INIT = Private("connector:_Connector.__init__", '"cuda" in Fabric')
MODULE_CUDA = Private("utilities.device_dtype_mixin:_DeviceDtypeModuleMixin.cuda", "cuda() on the modules")
MODULE_TO = Private("utilities.device_dtype_mixin:_DeviceDtypeModuleMixin.to", 'to("cuda") on the modules')
