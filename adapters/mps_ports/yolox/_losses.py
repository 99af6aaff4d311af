"""Replace a head's loss by the batched one, after checking on an example that the two agree."""

import contextlib
import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from mps_ops.detection import BOX_AND_CENTRE, CENTRE, AssignmentRule, detection_loss, example_batch

from .._core.fallback import NotCovered, report_fallback, report_fast_path, require_covered
from .._core.guard import is_original, require_stock
from .._core.parity import check_once, require_parity
from .._core.wrapping import Method

# Upstream's weight of the box loss in the total, which it calls ``reg_weight``.
_BOX_WEIGHT = 5.0
# The methods through which the distributions' losses assign labels, and the attributes that hold their loss modules.
_ASSIGNER_METHODS = (
    *("get_assignments", "get_l1_target", "get_geometry_constraint", "simota_matching"),
    *("get_in_boxes_info", "dynamic_k_matching"),
)
_LOSS_MODULES = ("iou_loss", "bcewithlog_loss", "l1_loss")


def _mps_device(inputs: object) -> torch.device | None:
    """Return the device of the first ``mps`` tensor among nested inputs, or None if there is none."""
    return next((leaf.device for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor) and leaf.is_mps), None)


def _call_upstream(upstream: Method, head: nn.Module, *arguments: Any, **options: Any) -> Any:
    """Call a method that fails on ``mps``, by way of the CPU if its inputs are there. Gradients flow through."""
    device = _mps_device((arguments, options))
    if device is None:
        return upstream(head, *arguments, **options)
    arguments, options = tree_map_only(Tensor, Tensor.cpu, (arguments, options))
    with torch.device("cpu"):
        results = upstream(head, *arguments, **options)
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), results)


def _batched_losses(
    rule: AssignmentRule,
    head: Any,
    imgs: Tensor | None,
    x_shifts: list[Tensor],
    y_shifts: list[Tensor],
    expanded_strides: list[Tensor],
    labels: Tensor,
    outputs: Tensor,
    origin_preds: list[Tensor],
    dtype: torch.dtype,
) -> tuple[Tensor | float, ...]:
    """Compute what upstream's ``get_losses`` does, from the same arguments, for the whole batch at once.

    The results are the total loss, the box, objectness, class and L1 losses, and the matched anchors per label.
    Upstream gives the last as a Python number. Here it stays on the device, so that the host need not wait.
    """
    grid = torch.cat([*x_shifts, *y_shifts, *expanded_strides], dim=1).view(3, -1).T
    raw_boxes = torch.cat(origin_preds, dim=1) if head.use_l1 else None
    use_giou = head.iou_loss.loss_type == "giou"
    losses, anchors_per_label = detection_loss(outputs, raw_boxes, labels, grid, rule, use_giou)
    box_loss, objectness_loss, class_loss, l1_loss = losses.unbind()
    box_loss = _BOX_WEIGHT * box_loss
    total = box_loss + objectness_loss + class_loss + l1_loss
    return total, box_loss, objectness_loss, class_loss, l1_loss if head.use_l1 else 0.0, anchors_per_label


def _matching_rule(upstream: Method, head: Any) -> AssignmentRule:
    """Return the assignment rule with which the batched loss equals the head's own, on a small example on the CPU.

    Copies of YOLOX change the assigner and the losses but keep their names, so only results can tell them apart.

    Raises:
        NotCovered: If no rule gives the head's results.
    """

    def on_example(loss: Method) -> Any:
        outputs, labels, _, grid = example_batch(head.num_classes)
        images, raw_boxes = torch.zeros(len(labels), 3, 96, 128), [outputs[..., :4] / 50]
        x_shifts, y_shifts, strides = ([column.unsqueeze(0)] for column in grid.T.contiguous())
        arguments = images, x_shifts, y_shifts, strides, labels, outputs, raw_boxes
        with torch.no_grad():
            return loss(copy.copy(head), *arguments, dtype=outputs.dtype)

    def checked(rule: AssignmentRule) -> AssignmentRule:
        ours = functools.partial(_batched_losses, rule)
        require_parity(lambda: on_example(ours), lambda: on_example(upstream), 2e-5, torch.device("cpu"))
        return rule

    with contextlib.suppress(NotCovered):
        return checked(CENTRE)
    return checked(BOX_AND_CENTRE)


def _checked_rule(upstream: Method, head: nn.Module) -> AssignmentRule:
    """Return the rule for a head as it is now, or raise ``NotCovered`` if its own loss must run."""
    cls = type(head)
    require_covered(is_original(cls, "get_losses", upstream), f"{cls.__name__}.get_losses has been replaced")
    methods = [name for name in _ASSIGNER_METHODS if hasattr(cls, name)]
    require_stock(head, methods=methods, hooks=False)
    losses = [getattr(head, name, None) for name in _LOSS_MODULES]
    modules = [loss for loss in losses if isinstance(loss, nn.Module)]
    for module in modules:
        require_stock(module)
        require_covered(
            not (module._parameters or any(each is not None for each in module._buffers.values())), "it has weights"
        )
    # A script may change any option between steps, as upstream's trainer does with the L1 switch.
    options = (
        item for each in (head, *modules) for item in vars(each).items() if isinstance(item[1], int | float | str)
    )
    return check_once(head, (upstream, *losses, *options), lambda: _matching_rule(upstream, head))


def get_losses(upstream: Method, head: nn.Module, *arguments: Any, **options: Any) -> Any:
    """Stand in for a head's ``get_losses``. Use the batched loss if it agrees with the head's, and else the head's."""
    work = f"The loss of {type(head).__name__}"
    try:
        rule = _checked_rule(upstream, head)
    except NotCovered as reason:
        report_fallback("yolox", work, reason)
        return _call_upstream(upstream, head, *arguments, **options)
    report_fast_path("yolox", work, "one assignment for the whole batch")
    return _batched_losses(rule, head, *arguments, **options)


def get_assignments(upstream: Method, head: nn.Module, *arguments: Any, **options: Any) -> Any:
    """Stand in for a head's ``get_assignments``, which upstream's ``visualize_assign_result`` calls directly."""
    if _mps_device((arguments, options)) is not None:
        report_fallback("yolox", "A direct call of get_assignments", "only the loss has an assigner that runs on mps")
    return _call_upstream(upstream, head, *arguments, **options)
