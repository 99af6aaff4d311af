"""What the recipes and benchmarks share with the adapters. It is not part of the public API."""

from ._core.device import default_device, gpu_name
from ._core.extras import require
from ._core.files import staged
from ._core.folders import first_few, is_system_file, walk
from ._core.memory import total_memory

__all__ = ["default_device", "first_few", "gpu_name", "is_system_file", "require", "staged", "total_memory", "walk"]
