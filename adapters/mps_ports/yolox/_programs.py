"""What the programs of pixeltable-yolox, Megvii and PeekingDuck need besides a ported head."""

import functools
import importlib
import numbers
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mps_ops.detection import nms

from .._core.changes import Change, rebind, replace
from .._core.on_import import on_import, when_imported
from .._core.wrapping import Method, wrapping_changes
from ._postprocess import postprocess


def _utilities(utils: ModuleType) -> Iterator[Change]:
    """Yield the rows for ``yolox.utils``. A copy that serves only inference may lack the trainer's functions."""
    # Unpatching restores every name that is bound to the replacement. The replacement is therefore a separate
    # object, so that a module which imported our postprocess on purpose keeps it.
    yield rebind(utils.postprocess, functools.update_wrapper(functools.partial(postprocess), postprocess))
    for name, wrapper in (("occupy_mem", _occupy_memory), ("save_checkpoint", _save_checkpoint)):
        if stock := getattr(utils, name, None):
            yield rebind(stock, functools.update_wrapper(functools.partial(wrapper, stock), stock))


def _occupy_memory(stock: Method, *args: Any, **kwargs: Any) -> None:
    """The trainers' ``--occupy`` claims a shared NVIDIA GPU through nvidia-smi. A Mac has nothing to claim."""
    if torch.cuda.is_available():
        stock(*args, **kwargs)


def _save_checkpoint(stock: Method, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    """Store the AP as a Python float. Megvii's trainer stores NumPy's, which its own ``torch.load`` then refuses."""
    scores = {name: float(state[name]) for name in ("best_ap", "curr_ap") if isinstance(state.get(name), numbers.Real)}
    stock(state | scores, *args, **kwargs)


def _upload_images(module: torch.nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return inputs[0].to(next(module.parameters()).device), *inputs[1:]


def _detect_on_models_device(upstream: Method, detector: Any, *args: Any, **kwargs: Any) -> Any:
    with detector.module.register_forward_pre_hook(_upload_images):
        return upstream(detector, *args, **kwargs)


def _pixeltable_detector(models: ModuleType) -> Iterator[Change]:
    """pixeltable's ``Yolox`` leaves its images on the CPU, wherever the model is. Megvii has no such class."""
    if cls := getattr(models, "Yolox", None):
        yield from wrapping_changes(cls, {"__call__": _detect_on_models_device})


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    return nms(boxes, scores, iou_threshold, classes=idxs)


def _peekingduck_detector(detector: ModuleType) -> Iterator[Change]:
    """PeekingDuck's detector uses torchvision for these two functions alone. Other users of torchvision keep theirs."""
    yield replace(detector, "torchvision", SimpleNamespace(ops=SimpleNamespace(nms=nms, batched_nms=_batched_nms)))


def _declare_missing_nms() -> list[Change]:
    """Let torchvision be imported without its compiled operators, since every distribution of YOLOX imports it.

    Its import fails unless the operator ``nms`` is declared. Its own functions still raise their usual error. There is
    nothing to undo, because the imported torchvision refers to the declaration.
    """
    importlib.import_module("torchvision.extension")  # This loads the compiled operators, if it can.
    if not hasattr(torch.ops.torchvision, "nms"):
        torch.library.define("torchvision::nms", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    return []


def program_changes() -> list[Change]:
    """Return the rows for each distribution's own code. None of them imports a distribution."""
    return [
        on_import(["torchvision._meta_registrations"], _declare_missing_nms),
        when_imported("yolox.utils", _utilities),
        when_imported("yolox.models.yolox", _pixeltable_detector),
        when_imported("peekingduck.pipeline.nodes.model.yoloxv1.yolox_files.detector", _peekingduck_detector),
    ]
