"""YOLOX's losses for a whole batch, with fixed shapes and no host wait."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from .._checks import same_device, save_for_kernels, saved_for_kernels
from .._registration import differentiable_gradients, needs_plain_backward
from ..runtime import KernelGate, Library
from .simota import CENTRE, AssignmentRule, example_batch, overlap_length, simota

_LIBRARY = Library.from_files("special/functions.metal", "detection/detection_loss.metal")
# Upstream's guard against division by an area of zero. It equals kEpsilon in detection_loss.metal.
_EPSILON = 1e-16


def _area(sides: Tensor) -> Tensor:
    width, height = sides.unbind(2)
    return width * height


def _box_loss(boxes: Tensor, targets: Tensor, giou: bool) -> Tensor:
    """Return 1 − IoU² or 1 − GIoU for each anchor. Both inputs have the shape (images, anchors, 4)."""
    centre, size = boxes.split(2, dim=2)
    target_centre, target_size = targets.split(2, dim=2)
    intersection = _area(overlap_length(centre, size, target_centre, target_size))
    union = _area(size) + _area(target_size) - intersection
    iou = intersection / (union + _EPSILON)
    if not giou:
        return 1 - iou * iou
    # The hull is the smallest box that encloses both.
    hull_high = torch.maximum(centre + size / 2, target_centre + target_size / 2)
    hull_low = torch.minimum(centre - size / 2, target_centre - target_size / 2)
    hull = _area(hull_high - hull_low)
    return 1 - (iou - (hull - union) / hull.clamp(min=_EPSILON)).clamp(-1, 1)


def _plain(
    outputs: Tensor, raw_boxes: Tensor | None, labels: Tensor, grid: Tensor, matches: Tensor, ious: Tensor, giou: bool
) -> Tensor:
    """Return five sums over the batch: the box, objectness, class and L1 losses, and the number of matched anchors."""
    classes = outputs.shape[2] - 5
    unmatched = (matches < 0).unsqueeze(2)
    matched = (~unmatched).to(outputs.dtype)
    boxes, objectness_logits, class_logits = (part.contiguous() for part in outputs.split([4, 1, classes], dim=2))

    # An unmatched anchor's outputs may be infinite, and a weight of 0 would turn those into NaN. So harmless values
    # replace its outputs and its targets.
    anchor_labels = labels.gather(1, matches.clamp(min=0).long().unsqueeze(2).expand(-1, -1, 5))
    target_class = anchor_labels[..., :1].masked_fill(unmatched, 0)
    target_boxes = anchor_labels[..., 1:].masked_fill(unmatched, 1)

    # The target of the label's class is the IoU, and that of the others is 0. A class that does not exist gives NaN.
    class_exists = (target_class >= 0) & (target_class < classes)
    one_hot = target_class.floor() == torch.arange(classes, dtype=outputs.dtype, device=outputs.device)
    class_targets = one_hot * ious.unsqueeze(2).masked_fill(~class_exists, math.nan)

    box_loss = (_box_loss(boxes.masked_fill(unmatched, 1), target_boxes, giou) * matched.squeeze(2)).sum()
    objectness_loss = binary_cross_entropy_with_logits(objectness_logits, matched, reduction="sum")
    class_logits = class_logits.masked_fill(unmatched, 0)
    class_loss = binary_cross_entropy_with_logits(class_logits, class_targets, matched, reduction="sum")
    if raw_boxes is None:
        l1_loss = outputs.new_zeros(())
    else:
        # Undo the decoding: the centre as an offset from the anchor's cell, and the logarithm of the size, in strides.
        in_strides = target_boxes / grid[:, 2:]
        raw_targets = torch.cat([in_strides[..., :2] - grid[:, :2], (in_strides[..., 2:] + 1e-8).log()], dim=2)
        l1_loss = (raw_boxes - raw_targets).masked_fill(unmatched, 0).abs().sum()
    return torch.stack([box_loss, objectness_loss, class_loss, l1_loss, matched.sum()])


class _Fused(torch.autograd.Function):
    """The Metal version of ``_plain``, with one launch in each direction."""

    @staticmethod
    def forward(
        ctx: Any,
        outputs: Tensor,
        raw_boxes: Tensor | None,
        labels: Tensor,
        grid: Tensor,
        matches: Tensor,
        ious: Tensor,
        giou: bool,
    ) -> Tensor:
        images, anchors, columns = outputs.shape
        total_anchors = images * anchors
        ctx.use_l1, ctx.giou = raw_boxes is not None, giou
        tensors = (outputs, outputs.new_empty(0) if raw_boxes is None else raw_boxes, labels, grid, matches, ious)
        save_for_kernels(ctx, *tensors)
        ctx.scalars = (total_anchors, anchors, labels.shape[1], columns - 5, giou, ctx.use_l1)
        # Each SIMD group of 32 anchors writes one row.
        partial_sums = outputs.new_empty(math.ceil(total_anchors / 32), 5)
        _LIBRARY.launch("detection_loss_forward", *tensors, *ctx.scalars, partial_sums, threads=total_anchors)
        return partial_sums.sum(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = saved_for_kernels(ctx)
        if needs_plain_backward(grad):
            inputs = tensors[0], tensors[1] if ctx.use_l1 else None, *tensors[2:]
            return *differentiable_gradients(functools.partial(_plain, giou=ctx.giou), inputs, grad), None
        grad_outputs, grad_raw_boxes = (tensor.new_empty(tensor.shape) for tensor in tensors[:2])
        arguments = (*tensors, *ctx.scalars, grad, grad_outputs, grad_raw_boxes)
        _LIBRARY.launch("detection_loss_backward", *arguments, threads=grad_outputs.numel())
        return grad_outputs, grad_raw_boxes if ctx.use_l1 else None, None, None, None, None, None


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Compute the sums and their gradients for the example batch, with IoU and GIoU, for the first-use check."""
    loss_sums = _Fused.apply if kernel else _plain
    results = []
    with torch.inference_mode(False), torch.enable_grad():
        example, labels, label_counts, grid = example_batch(classes=3)
        matches, ious = simota(example, labels, label_counts, grid, CENTRE)
        labels, grid, matches, ious = (tensor.to(device) for tensor in (labels, grid, matches, ious))
        for giou in (False, True):
            outputs = example.to(device, copy=True).requires_grad_()
            # Any four columns will do as undecoded boxes.
            raw_boxes = example[..., 4:].to(device, copy=True).requires_grad_()
            sums = loss_sums(outputs, raw_boxes, labels, grid, matches, ious, giou)
            weights = torch.arange(5.0, 0, -1).to(sums)
            results += [sums.detach(), *torch.autograd.grad(sums, (outputs, raw_boxes), weights)]
    return results


GATE = KernelGate("detection_loss", _probe, tolerance=3e-5, floor=0.1)


def _check(outputs: Tensor, raw_boxes: Tensor | None, labels: Tensor, grid: Tensor) -> None:
    op = "The YOLOX loss"
    optional = {} if raw_boxes is None else {"raw_boxes": raw_boxes}
    same_device(op, outputs=outputs, labels=labels, grid=grid, **optional)
    images, anchors, columns = outputs.shape
    if columns < 6:
        raise ValueError(f"{op}: a row of outputs needs a box, the objectness and a class, but has {columns} columns.")
    if labels.dim() != 3 or (len(labels), labels.shape[2]) != (images, 5):
        raise ValueError(
            f"{op}: labels must have the shape ({images}, boxes, 5), with rows of class, x, y, width and "
            f"height, not {tuple(labels.shape)}."
        )
    if grid.shape != (anchors, 3) or (raw_boxes is not None and raw_boxes.shape != (images, anchors, 4)):
        raise ValueError(f"{op}: the grid or the undecoded boxes do not fit outputs of shape {tuple(outputs.shape)}.")
    if labels.device.type == "cpu":
        classes = columns - 5
        label_classes = labels[..., 0][labels.sum(2) > 0]
        unknown = label_classes[(label_classes < 0) | (label_classes >= classes)]
        if len(unknown):
            raise ValueError(f"{op}: a label has class {unknown[0]:g}, but the classes are 0 to {classes - 1}.")


def detection_loss(
    outputs: Tensor, raw_boxes: Tensor | None, labels: Tensor, grid: Tensor, rule: AssignmentRule, giou: bool
) -> tuple[Tensor, Tensor]:
    """Assign labels to anchors with SimOTA, and compute YOLOX's four losses. Half precision is computed in float32.

    Args:
        outputs: Shape ``(images, anchors, 5 + classes)``. Each row is a decoded box's centre x, centre y, width and
            height in pixels, the objectness logit, and the class logits.
        raw_boxes: Shape ``(images, anchors, 4)``. The boxes before decoding, or None for no L1 loss.
        labels: Shape ``(images, max_labels, 5)``. Each row is the class, centre x, centre y, width and height.
            Rows of zeros follow an image's labels as padding.
        grid: Shape ``(anchors, 3)``. Each row is an anchor's column, row and stride.
        rule: Which anchors count as near a label.
        giou: Whether the box loss is 1 − GIoU instead of 1 − IoU².

    Returns:
        The box, objectness, class and L1 losses, of shape ``(4,)``, each divided by the number of matched anchors.
        Then the number of matched anchors per label, as a scalar tensor.

    Raises:
        ValueError: If the shapes or devices do not fit, or, on the CPU, if a label's class does not exist. On a GPU
            such a label makes the class loss NaN instead, because raising an error would make the host wait.
    """
    _check(outputs, raw_boxes, labels, grid)
    dtype = torch.float64 if outputs.dtype == torch.float64 else torch.float32
    with torch.autocast(outputs.device.type, enabled=False):
        outputs, labels, grid = (tensor.to(dtype).contiguous() for tensor in (outputs, labels.detach(), grid))
        raw_boxes = None if raw_boxes is None else raw_boxes.to(dtype)
        if labels.shape[1] == 0:
            labels = labels.new_zeros(len(labels), 1, 5)
        label_counts = (labels.sum(2) > 0).sum(1, dtype=torch.int32)
        matches, ious = simota(outputs, labels, label_counts, grid, rule)
        use_kernel = dtype == torch.float32 and GATE.is_open(outputs.device)
        sums = (_Fused.apply if use_kernel else _plain)(outputs, raw_boxes, labels, grid, matches, ious, giou)
        n_matched = sums.detach()[4].clamp(min=1)
        return sums[:4] / n_matched, n_matched / label_counts.sum(dtype=dtype).clamp(min=1)
