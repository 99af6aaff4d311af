"""The private names that the port uses. They are all torch's, and a release that drops one costs the fused layers."""

from .._core.private import find_private

function_modes = find_private("torch.overrides:_get_current_function_mode_stack")
DefaultDeviceMode = find_private("torch.utils._device:DeviceContext")
without_function_modes = find_private("torch._C:DisableTorchFunction")
