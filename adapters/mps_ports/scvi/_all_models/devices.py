"""Choose ``mps`` by default, and move modules and minibatches to it safely."""

from collections.abc import Callable
from typing import Any

import torch
from scvi.data import AnnTorchDataset
from scvi.module.base import BaseModuleClass, PyroBaseModuleClass
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..._core.changes import Change
from ..._core.private import is_missing
from ..._core.wrapping import Method, wrapping_changes
from .._upstream import scvi_tools
from .accelerator import without_mps_warning


def _parse_device_args(upstream: Method, accelerator: Any = "auto", *args: Any, **kwargs: Any) -> Any:
    is_for_jax = "jax" in (*args, *kwargs.values())
    with without_mps_warning():
        return upstream("mps" if accelerator == "auto" and not is_for_jax else accelerator, *args, **kwargs)


def _narrowed(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def _move_data_to_device(upstream: Method, batch: Any, device: torch.device) -> Any:
    """Cast a minibatch's float64 tensors on their way to ``mps``, which has no such type."""
    if device.type != "mps" or is_missing(scvi_tools.apply_to_collection):
        return upstream(batch, device)
    return scvi_tools.apply_to_collection(batch, Tensor, lambda tensor: _narrowed(tensor).to(device))


def _apply(
    upstream: Method, module: torch.nn.Module, move: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any
) -> Any:
    """Cast float64 parameters and buffers on their way to ``mps``, which has no such type."""
    if move(torch.empty(0, device="cpu")).is_mps:
        upstream(module, _narrowed)
    return upstream(module, move, *args, **kwargs)


def _load_saved_files(upstream: Method, *args: Any, map_location: Any = None, **kwargs: Any) -> Any:
    """Read a model that holds float64, which ``mps`` lacks, on the CPU, and then move its state as float32."""
    try:
        return upstream(*args, map_location=map_location, **kwargs)
    except TypeError as error:
        if "float64" not in str(error):
            raise

    def moved(tensor: Tensor) -> Tensor:
        data = _narrowed(tensor.detach()).to(map_location).requires_grad_(tensor.requires_grad)
        return torch.nn.Parameter(data, data.requires_grad) if isinstance(tensor, torch.nn.Parameter) else data

    attributes, genes, state, adata = upstream(*args, map_location="cpu", **kwargs)
    state.update(tree_map_only(Tensor, moved, dict(state)))
    return attributes, genes, state, adata


def _dense_dataset(upstream: Method, dataset: AnnTorchDataset, *args: Any, **kwargs: Any) -> None:
    """Load dense minibatches, since ``mps`` has no compressed sparse tensors. A Mac's GPU shares the host's memory."""
    upstream(dataset, *args, **kwargs)
    dataset.load_sparse_tensor = False


def table() -> list[Change]:
    if not torch.backends.mps.is_available():
        return []
    wrappers: dict[str, Method] = {
        scvi_tools.PARSE_DEVICE_ARGS: _parse_device_args,
        scvi_tools.MOVE_DATA_TO_DEVICE: _move_data_to_device,
        scvi_tools.LOAD_SAVED_FILES: _load_saved_files,
    }
    return [
        *scvi_tools.wrapping("Moving data to mps", wrappers),
        *wrapping_changes(BaseModuleClass, {"_apply": _apply}),
        *wrapping_changes(PyroBaseModuleClass, {"_apply": _apply}),
        *wrapping_changes(AnnTorchDataset, {"__init__": _dense_dataset}),
    ]
