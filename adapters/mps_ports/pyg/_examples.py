"""What PyG's example programs need besides the ported functions."""

import functools
from collections.abc import Iterator
from pathlib import PurePath
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch_geometric.typing as pyg_flags
from torch import Tensor

from .._core.changes import Change, rebind
from .._core.on_import import when_imported
from .._core.views import package_of, view

# The flag that the examples test before they start, and the extension that it stands for. PyG 2.8 changed both.
_FLAG, _EXTENSION = (
    ("WITH_PYG_LIB", "pyg_lib") if hasattr(pyg_flags, "WITH_FPS") else ("WITH_TORCH_CLUSTER", "torch_cluster")
)


def _uses_name(code: CodeType, name: str) -> bool:
    """Return whether some code, or a function or class defined in it, imports or reads ``name``."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return any(used.partition(".")[0] == name for used in code.co_names) or any(_uses_name(c, name) for c in inner)


def _only_needs_pygs_functions(frame: FrameType) -> bool:
    """Return whether the code that reads the flag is a program which reaches the extension only through PyG.

    The flag also promises things that we do not supply, such as the neighbour sampler. So PyG, other installed
    libraries, and code that calls the extension itself must still find it false, and take their other path.
    """
    if frame.f_globals.get("__name__") == "torch_geometric.utils.dropout":
        # It needs only a random walk.
        return _FLAG == "WITH_PYG_LIB"
    code = frame.f_code
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(PurePath(code.co_filename).parts)
    return not (is_installed or package_of(frame) in ("torch_geometric", "mps_ports") or _uses_name(code, _EXTENSION))


def _accept_absent_score(functional: ModuleType) -> list[Change]:
    """Accept the segmentation examples' call of ``jaccard_index``, which torchmetrics has refused since 0.11."""
    stock = functional.jaccard_index

    @functools.wraps(stock)
    def jaccard_index(preds: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs.keys() != {"num_classes", "absent_score"}:
            return stock(preds, target, *args, **kwargs)
        # That call means the mean IoU over all classes, where a class in neither tensor scores absent_score.
        matrix = functional.confusion_matrix(preds, target, "multiclass", num_classes=kwargs["num_classes"])
        intersection = matrix.diagonal()
        union = matrix.sum(0) + matrix.sum(1) - intersection
        return (intersection / union).masked_fill(union == 0, kwargs["absent_score"]).mean()

    return [rebind(stock, jaccard_index)]


def example_changes() -> Iterator[Change]:
    """Yield the rows that let PyG's examples run unedited."""
    yield view(pyg_flags, {_FLAG: True}, _only_needs_pygs_functions)
    yield when_imported("torchmetrics.functional", _accept_absent_score)
