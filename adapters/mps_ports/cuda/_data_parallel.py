"""With one CUDA GPU, ``DataParallel`` moves its module and its inputs there. On ``mps`` torch's own moves neither."""

from typing import Any

from torch import Tensor
from torch.nn import DataParallel

from .._core.changes import Change
from .._core.wrapping import Method, wrapping_changes
from . import _upstream
from ._devices import check_only_gpu


def _init(
    upstream: Method, parallel: DataParallel[Any], module: Any, device_ids: Any = None, *args: Any, **kwargs: Any
) -> None:
    for device in device_ids or ():
        check_only_gpu("DataParallel()", device)
    upstream(parallel, module.to("mps"), device_ids, *args, **kwargs)


def changes() -> list[Change]:
    """Return the rows for ``DataParallel``."""
    tree_map_only = _upstream.TREE_MAP_ONLY.find()

    def forward(upstream: Method, parallel: DataParallel[Any], /, *args: Any, **kwargs: Any) -> Any:
        if all(parameter.is_mps for parameter in parallel.parameters()):
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("mps"), (args, kwargs))
        return upstream(parallel, *args, **kwargs)

    return wrapping_changes(DataParallel, {"__init__": _init, "forward": forward}) if tree_map_only else []
