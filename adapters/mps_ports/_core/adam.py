"""Make torch's Adam take one fused step. On ``mps`` it otherwise takes seven launches for each parameter."""

import functools
from typing import Any

import torch


def _state_with_fused(fused: bool | None, optimizer: torch.optim.Adam, state: dict[str, Any]) -> dict[str, Any]:
    """Return an optimiser's state dictionary with ``fused`` set in every parameter group."""
    return state | {"param_groups": [group | {"fused": fused} for group in state["param_groups"]]}


def fuse_adam(optimizer: object) -> None:
    """Fuse a new Adam of float32 parameters on a GPU, unless its maker chose an implementation."""
    if type(optimizer) is not torch.optim.Adam:
        return
    parameters, chosen = [each for group in optimizer.param_groups for each in group["params"]], optimizer.defaults
    is_covered = all((each.is_mps or each.is_cuda) and each.dtype == torch.float32 for each in parameters)
    if is_covered and chosen["fused"] is None and chosen["foreach"] is None and not chosen["differentiable"]:
        for group in optimizer.param_groups:
            group["fused"] = True
        # Checkpoints hold the usual setting, so that they resume on any device.
        optimizer.register_state_dict_post_hook(functools.partial(_state_with_fused, None))
        optimizer.register_load_state_dict_pre_hook(functools.partial(_state_with_fused, True))
