"""A YOLOX head's loss, gradients and decoding, and the postprocessing."""

import copy
import importlib
from typing import Any

import torch
from torch import Tensor

from ...._core.extras import exists
from ....yolox import port, postprocess
from . import NoTrial, Timing, Work, repeated

_IMAGES, _SIDE, _CLASSES, _BOXES = 4, 192, 8, 6
WORK = f"a head's loss, gradients and decoding, and postprocess, for {_IMAGES} images of {_SIDE} × {_SIDE}"
TOLERANCE = 1e-3


def _step(head: Any, finish: Any, labels: Tensor, prediction: Tensor, *features: Tensor) -> list[Tensor]:
    loss = head.train()(features, labels, labels.new_zeros(_IMAGES, 3, _SIDE, _SIDE))[0]
    head.zero_grad()
    loss.backward()
    # Part by part, or the largest gradient would hide an error in the others.
    parts = head.stems, head.cls_preds, head.reg_preds, head.obj_preds
    gradients = [torch.cat([weight.grad.flatten() for weight in part.parameters()]) for part in parts]
    with torch.no_grad():
        # An untrained head's scores are all but tied, so postprocess gets a prediction of its own.
        return [loss, *gradients, head.eval()(features), torch.cat(finish(prediction.clone(), _CLASSES, 0.5))]


def _class(module: str, *names: str) -> Any:
    """Return a class of ``yolox.models``, which the distributions spell differently."""
    if not exists("yolox"):
        raise NoTrial("PeekingDuck's copy of YOLOX cannot train; the trial needs the yolox extra")
    found = vars(importlib.import_module(f"yolox.models.{module}"))
    return next(found[name] for name in names if name in found)


def prepare(device: torch.device) -> tuple[Work, Work]:
    """Return stock's work on the CPU, and the port's on ``device``."""
    head = _class("yolo_head", "YoloxHead", "YOLOXHead")(_CLASSES, 1 / 16)
    from yolox import utils

    labels = torch.rand(_IMAGES, _BOXES, 5) * torch.tensor([_CLASSES, _SIDE - 40, _SIDE - 40, 30, 30])
    labels = labels.floor() + torch.tensor([0, 20.3, 20.3, 16, 16])
    prediction = torch.rand(_IMAGES, 500, 5 + _CLASSES)
    prediction[..., :4] = 64 + prediction[..., :4] * 64
    inputs = labels, prediction, *(torch.randn(_IMAGES, 2 * n, _SIDE // n, _SIDE // n) for n in head.strides)
    ported, moved = port(copy.deepcopy(head)).to(device), [tensor.to(device) for tensor in inputs]
    return lambda: _step(head, utils.postprocess, *inputs), lambda: _step(ported, postprocess, *moved)


def steps(device: torch.device, tiny: bool) -> Timing:
    """Predict with YOLOX-s. Untrained weights detect nothing, so postprocessing is left out."""
    side, width = (32, 1 / 16) if tiny else (640, 0.5)
    backbone = _class("yolo_pafpn", "YoloPafpn", "YOLOPAFPN")(0.33, width)
    head = _class("yolo_head", "YoloxHead", "YOLOXHead")(80, width)
    stock = _class("yolox", "YoloxModule", "YOLOX")(backbone, head).eval()
    ported, image = port(copy.deepcopy(stock)).to(device), 255 * torch.rand(1, 3, side, side)
    work = f"the prediction of {'a narrow YOLOX' if tiny else 'YOLOX-s'} for an image of {side} × {side}"
    return work, repeated(torch.no_grad()(stock), image), repeated(torch.no_grad()(ported), image.to(device))
