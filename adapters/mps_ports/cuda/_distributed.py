"""A process group of one, which programs for several GPUs make even when they have a single one.

The group itself is gloo's. But gloo cannot read ``mps`` tensors, and one process has nobody to talk to. So a collective
only copies its input to its output, and ``DistributedDataParallel`` only runs its module.
"""

import contextlib
import inspect
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._core.changes import Change, rebind
from .._core.private import find_private, is_missing
from .._core.views import view
from .._core.wrapping import Method, wrap, wrapping_changes
from . import _upstream
from ._devices import cannot_map, check_only_gpu
from ._emulation import is_user_code

_INTERFACE = "GLOO_SOCKET_IFNAME"
# For each collective, its argument that receives the result, and the one that is sent. They are one if it is in place.
_COLLECTIVES = {
    "all_reduce": ("tensor", "tensor"),
    "all_reduce_coalesced": ("tensors", "tensors"),
    "broadcast": ("tensor", "tensor"),
    "reduce": ("tensor", "tensor"),
    "all_gather": ("tensor_list", "tensor"),
    "all_gather_into_tensor": ("output_tensor", "input_tensor"),
    "gather": ("gather_list", "tensor"),
    "scatter": ("tensor", "scatter_list"),
    "reduce_scatter": ("output", "input_list"),
    "reduce_scatter_tensor": ("output", "input"),
    "all_to_all": ("output_tensor_list", "input_tensor_list"),
    "all_to_all_single": ("output", "input"),
}


class _Done:
    """What a collective with ``async_op=True`` returns."""

    def __init__(self, results: list[Tensor]) -> None:
        self._results = results

    def wait(self, timeout: object = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return self._results

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        future = torch.futures.Future[list[Tensor]]()
        future.set_result(self._results)
        return future


def _is_alone(group: Any) -> bool:
    return dist.is_initialized() and dist.get_world_size(group) == 1


def _as_list(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else list(value or ())


def _collective(stock: Method, /, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    targets, sources = (_as_list(given.get(name)) for name in _COLLECTIVES[stock.__name__])
    if not _is_alone(given.get("group")):
        return stock(*args, **kwargs)
    has_other_rank = any(given.get(name) for name in ("src", "dst", "group_src", "group_dst"))
    if has_other_rank or [tensor.numel() for tensor in targets] != [tensor.numel() for tensor in sources]:
        raise ValueError(f"{stock.__name__}() was given ranks or sizes that do not suit a group of one process.")
    for target, source in zip(targets, sources, strict=True):
        if target is not source:
            target.detach().copy_(source.detach().reshape(target.shape))
    return _Done(targets) if given.get("async_op") else None


def _barrier(stock: Method, group: Any = None, async_op: bool = False, *args: Any, **kwargs: Any) -> Any:
    if not _is_alone(group):
        return stock(group, async_op, *args, **kwargs)
    return _Done([]) if async_op else None


def _with_gloo(stock: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Make a group with gloo where the program names NCCL, or leaves the choice to torch."""
    call = inspect.signature(stock).bind(*args, **kwargs)
    given = call.arguments
    asks_for_nccl = "nccl" in str(given.get("backend")).lower()
    if asks_for_nccl and _size_asked_for(given) > 1:
        raise cannot_map(f"{stock.__name__}() with several processes", "a Mac has one GPU")
    if asks_for_nccl or (given.get("backend") is None and not dist.is_initialized()):
        check_only_gpu(f"{stock.__name__}()", given.pop("device_id", None))
        given.pop("pg_options", None)
        given["backend"] = "gloo"
    with _only_on_loopback() if _size_asked_for(given) == 1 else contextlib.nullcontext():
        return stock(*call.args, **call.kwargs)


@contextlib.contextmanager
def _only_on_loopback() -> Iterator[None]:
    """gloo would look up this machine's name and listen on the network, which one process has no need for."""
    if _INTERFACE in os.environ:
        yield
        return
    os.environ[_INTERFACE] = "lo0" if sys.platform == "darwin" else "lo"
    try:
        yield
    finally:
        del os.environ[_INTERFACE]


def _size_asked_for(given: dict[str, Any]) -> int:
    if dist.is_initialized():
        return len(given.get("ranks") or range(dist.get_world_size()))
    if (size := given.get("world_size", -1)) > 0:
        return int(size)
    in_address = re.search(r"world_size=(\d+)", given.get("init_method") or "")
    return int(in_address[1] if in_address else os.environ.get("WORLD_SIZE", "1"))


def _is_on_mps(module: nn.Module) -> bool:
    return any(parameter.is_mps for parameter in module.parameters())


def _placeholder() -> nn.Module:
    """Return a module for torch to build its reducer around. It draws no random numbers."""
    return nn.ParameterList([torch.zeros(1, device="cpu")])


def _init_parallel(stock: Method, parallel: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> None:
    """Let torch set up everything for a module on the CPU, and then put the program's module in its place."""
    call = inspect.signature(stock).bind(parallel, *args, **kwargs)
    given = call.arguments
    module = given["module"]
    if not (_is_on_mps(module) and _is_alone(given.get("process_group"))):
        return stock(parallel, *args, **kwargs)
    for device in given.get("device_ids") or ():
        check_only_gpu("DistributedDataParallel()", device)
    device_ids = given.get("device_ids")
    given.update(module=_placeholder(), device_ids=None, output_device=None, init_sync=False)
    stock(*call.args, **call.kwargs)
    parallel.module, parallel.device = module, torch.device("mps", 0)
    parallel.device_ids, parallel.output_device = ([0], 0) if device_ids else (None, None)
    return None


def _restore_parallel(stock: Method, parallel: DistributedDataParallel, state: dict[str, Any]) -> None:
    """A copy, such as one for a moving average of the weights, builds a new reducer."""
    module = state["_modules"]["module"]
    if not (_is_on_mps(module) and _is_alone(None)):
        return stock(parallel, state)
    stock(parallel, state | {"_modules": {"module": _placeholder()}})
    parallel.module = module
    return None


def _join_hook(stock: Method, parallel: DistributedDataParallel, /, **options: Any) -> Any:
    """``join()`` waits for processes that have more batches, and here there are none."""
    from torch.distributed.algorithms.join import JoinHook  # Not every build of torch has it.

    is_alone = parallel.device.type == "mps" and _is_alone(parallel.process_group)
    return JoinHook() if is_alone else stock(parallel, **options)


def _sync_batch_norm(stock: Method, layer: nn.SyncBatchNorm, x: Tensor) -> Tensor:
    """torch refuses ``mps`` before it sees that there is nothing to synchronise."""
    if x.is_mps and _is_alone(layer.process_group):
        return super(nn.SyncBatchNorm, layer).forward(x)
    return stock(layer, x)


def changes() -> Iterator[Change]:
    """Yield the rows for ``torch.distributed``, if this build of torch has it."""
    if not dist.is_available():
        return
    tree_map_only = find_private(_upstream.TREE_MAP_ONLY.path)

    def forward(stock: Method, parallel: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        if not (parallel.device.type == "mps" and _is_alone(parallel.process_group)):
            return stock(parallel, *args, **kwargs)
        if parallel.device_ids and not is_missing(tree_map_only):
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("mps"), (args, kwargs))
        return parallel.module(*args, **kwargs)

    wrappers: dict[str, Method] = dict.fromkeys(_COLLECTIVES, _collective)
    wrappers |= {"barrier": _barrier, "init_process_group": _with_gloo, "new_group": _with_gloo}
    for name, wrapper in wrappers.items():
        if function := getattr(dist, name, None):
            yield rebind(function, wrap(function, wrapper))
    yield view(dist, {"is_nccl_available": lambda: True}, is_user_code)
    methods: dict[str, Method] = {"__init__": _init_parallel, "__setstate__": _restore_parallel}
    methods |= {"forward": forward, "join_hook": _join_hook}
    yield from wrapping_changes(DistributedDataParallel, methods)
    yield from wrapping_changes(nn.SyncBatchNorm, {"forward": _sync_batch_norm})
