"""SimOTA, YOLOX's assignment of labels to anchors, for a whole batch, with fixed shapes and no host wait.

A label is a ground-truth box with its class. An anchor is one cell of one level of the network's output. The steps are:

1. The anchors near any label of an image are that image's candidates.
2. Each pair of a label and a candidate gets a cost: the class cross-entropy, minus 3 log(IoU), plus a large penalty
   unless the anchor is near that very label.
3. Each label claims its k cheapest candidates. k is the sum of its ten highest IoUs, rounded down, but at least 1.
4. An anchor that is claimed more than once goes to the label for which it is cheapest.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._checks import require_shapes
from ..runtime import KernelGate, Library, commit

_LIBRARY = Library.from_files("special/functions.metal", "detection/simota.metal")
# How many of a label's highest IoUs are summed to give k. It equals kMaxClaims in simota.metal.
_MAX_CLAIMS = 10
# The most label-anchor pairs in one block of images. For the kernels this keeps a launch short on an M1, and for the
# plain version it keeps each temporary tensor within 16 MB.
_KERNEL_PAIRS = 2**26
_PLAIN_PAIRS = 2**22


class AssignmentRule(NamedTuple):
    """Which anchors count as near a label. Releases of YOLOX differ in this.

    Attributes:
        radius: An anchor is a candidate if it is within this many strides of a label's centre, along both axes.
        penalty: What is added to the cost of a candidate that is not near the label in question.
        in_box: Whether anchors inside a label's box are candidates too. If so, only an anchor that is both inside the
            box and within the radius is spared the penalty.
    """

    radius: float
    penalty: float
    in_box: bool


# The rule of Megvii's repository and of pixeltable-yolox.
CENTRE = AssignmentRule(radius=1.5, penalty=1e6, in_box=False)
# The rule of yolox 0.3.0.
BOX_AND_CENTRE = AssignmentRule(radius=2.5, penalty=1e5, in_box=True)


def overlap_length(centre_a: Tensor, size_a: Tensor, centre_b: Tensor, size_b: Tensor) -> Tensor:
    """Return the length that two intervals share, or 0 if they do not meet. The arguments broadcast."""
    high = torch.minimum(centre_a + size_a / 2, centre_b + size_b / 2)
    low = torch.maximum(centre_a - size_a / 2, centre_b - size_b / 2)
    return (high - low).relu()


def _within(point: Tensor, centre: Tensor, radius: Tensor) -> Tensor:
    return (point > centre - radius) & (point < centre + radius)


def _class_cost(objectness_logit: Tensor, class_logits: Tensor, label_class: Tensor) -> Tensor:
    """Return the cross-entropy of each anchor's classes against each label's, of shape (images, labels, anchors).

    It is the cross-entropy with no class present, corrected for the label's own class, so that no tensor of
    labels × anchors × classes is needed. Like torch's, each term is capped at 100.
    """
    _, classes, anchors = class_logits.shape
    probability = (class_logits.sigmoid() * objectness_logit.sigmoid()).sqrt_()
    # Some releases of mps compute log1p as log(1 + x). That errs by no more than the rounding of a cost.
    cost_if_absent = (-probability).log1p_().neg_().clamp_(max=100).nan_to_num_(100)
    class_index = label_class.nan_to_num(0).clamp(0, classes - 1).long().expand(-1, -1, anchors)
    cost = cost_if_absent.sum(1, keepdim=True) - cost_if_absent.gather(1, class_index)
    cost += probability.gather(1, class_index).log_().neg_().clamp_(max=100).nan_to_num_(100)
    return cost


def _cheapest_k(cost: Tensor, iou: Tensor) -> Tensor:
    """Return a mask of each label's k cheapest anchors, with equal costs going to the lowest index.

    Only the values of ``topk`` are used, because the order in which it returns ties depends on the device.
    """
    max_k = min(_MAX_CLAIMS, cost.shape[2])
    k = iou.topk(max_k).values.sum(2, keepdim=True).clamp_(1, max_k).long()
    kth_cost = cost.topk(max_k, largest=False).values.gather(2, k - 1)
    cheaper, tied = cost < kth_cost, cost == kth_cost
    places_left = k - cheaper.sum(2, keepdim=True)
    return cheaper | (tied & (tied.float().cumsum(2) <= places_left))


def _plain(
    outputs: Tensor, labels: Tensor, label_counts: Tensor, grid: Tensor, rule: AssignmentRule
) -> tuple[Tensor, Tensor]:
    """The plain torch version. Its tensors broadcast to the shape (images, labels, anchors)."""
    max_labels = labels.shape[1]
    label_index = torch.arange(max_labels, dtype=outputs.dtype, device=outputs.device).unsqueeze(1)
    is_label = label_index < label_counts.view(-1, 1, 1)
    label_class, x, y, width, height = labels.permute(2, 0, 1).contiguous().unsqueeze(3)

    column, row, stride = grid.T.contiguous()
    anchor_x, anchor_y = (column + 0.5) * stride, (row + 0.5) * stride
    near = no_penalty = _within(anchor_x, x, rule.radius * stride) & _within(anchor_y, y, rule.radius * stride)
    if rule.in_box:
        inside = _within(anchor_x, x, width / 2) & _within(anchor_y, y, height / 2)
        near, no_penalty = near | inside, near & inside
    is_candidate = (near & is_label).any(1, keepdim=True)
    excluded = ~(is_candidate & is_label)

    channels = outputs.transpose(1, 2).contiguous()
    box_x, box_y, box_width, box_height = channels[:, :4].split(1, dim=1)
    intersection = overlap_length(box_x, box_width, x, width) * overlap_length(box_y, box_height, y, height)
    union = width * height + box_width * box_height - intersection
    iou = (intersection / union).nan_to_num_(0).masked_fill_(excluded, 0)
    cost = _class_cost(channels[:, 4:5], channels[:, 5:], label_class)
    cost = (cost - 3 * (iou + 1e-8).log_() + rule.penalty * ~no_penalty).masked_fill_(excluded, math.inf)

    claimed = _cheapest_k(cost, iou) & ~excluded
    claim_counts = claimed.sum(1, keepdim=True)
    winners = torch.where(claim_counts > 1, cost == cost.amin(1, keepdim=True), claimed)
    first_winner = torch.where(winners, label_index, max_labels - 1).amin(1, keepdim=True).long()
    unclaimed = claim_counts == 0
    matches = first_winner.masked_fill(unclaimed, -1).int()
    ious = iou.gather(1, first_winner).masked_fill_(unclaimed, 0)
    return matches.squeeze(1), ious.squeeze(1)


def _fused(
    outputs: Tensor, labels: Tensor, label_counts: Tensor, grid: Tensor, rule: AssignmentRule
) -> tuple[Tensor, Tensor]:
    """The Metal version, in three launches."""
    images, anchors, columns = outputs.shape
    max_labels = labels.shape[1]
    background_costs, ious = outputs.new_empty(images, anchors), outputs.new_empty(images, anchors)
    claim_counts, matches = label_counts.new_empty(images, anchors), label_counts.new_empty(images, anchors)
    sizes = (images, anchors, max_labels, columns - 5)
    arguments = (outputs, labels, label_counts, grid, *sizes, *rule, background_costs, claim_counts, matches)
    _LIBRARY.launch("simota_candidates", *arguments, threads=images * anchors)
    _LIBRARY.launch("simota_claim", *arguments, threads=images * max_labels * 32)
    _LIBRARY.launch("simota_settle", *arguments, ious, threads=images * anchors)
    return matches, ious


def example_batch(classes: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Make a small, fixed batch of three images of 96 × 128 pixels, for checking one implementation against another.

    The first image is crowded, the second has a label over its edge, and the third is empty. No costs are tied.

    Args:
        classes: The number of classes.

    Returns:
        The ``outputs``, ``labels``, ``label_counts`` and ``grid`` that ``simota`` takes, on the CPU.
    """
    generator = torch.Generator().manual_seed(0)
    cells = [(x, y, stride) for stride in (8, 16, 32) for y in range(96 // stride) for x in range(128 // stride)]
    grid = torch.tensor(cells, dtype=torch.float32)
    outputs = torch.randn(3, len(grid), 5 + classes, generator=generator, dtype=torch.float32)
    outputs[..., :2] = (grid[:, :2] + 0.5 + outputs[..., :2]) * grid[:, 2:]
    outputs[..., 2:4] = 48 * (0.3 * outputs[..., 2:4]).exp()
    outputs[..., 4:] -= 3
    labels = torch.rand(3, 7, 5, generator=generator, dtype=torch.float32)
    labels = labels * labels.new_tensor([classes, 88, 56, 30, 30]) + labels.new_tensor([0, 20, 20, 36, 36])
    labels[..., 0] = labels[..., 0].floor()
    labels[1, 0, 1:] = labels.new_tensor([-3, 50, 90, 60])
    labels[1, 3:] = labels[2] = 0
    return outputs, labels, torch.tensor([7, 3, 0], dtype=torch.int32), grid


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Assign the example batch under both rules, for the first-use check."""
    outputs, labels, label_counts, grid = (tensor.to(device) for tensor in example_batch(classes=3))
    assign = _fused if kernel else _plain
    results = []
    for rule in (CENTRE, BOX_AND_CENTRE):
        matches, ious = assign(outputs, labels, label_counts, grid, rule)
        results += [matches.float(), ious]
    return results


GATE = KernelGate("simota", _probe, tolerance=1e-5)


def simota(
    outputs: Tensor, labels: Tensor, label_counts: Tensor, grid: Tensor, rule: AssignmentRule
) -> tuple[Tensor, Tensor]:
    """Choose the label, if any, that each anchor learns from. Equal costs go to the lowest index.

    Args:
        outputs: Shape ``(images, anchors, 5 + classes)``. Each row is a decoded box's centre x, centre y, width and
            height in pixels, the objectness logit, and the class logits.
        labels: Shape ``(images, max_labels, 5)``. Each row is the class, centre x, centre y, width and height.
        label_counts: Shape ``(images,)``, int32. How many of each image's rows are labels. The rest are padding.
        grid: Shape ``(anchors, 3)``. Each row is an anchor's column, row and stride.
        rule: Which anchors count as near a label.

    Returns:
        Two tensors of shape ``(images, anchors)``: the int32 index of each anchor's label, or -1 if it has none, and
        its IoU with that label, or 0.
    """
    device = outputs.device
    use_kernel = outputs.dtype == torch.float32 and GATE.is_open(device)
    if device.type == "cpu":
        # On the CPU it costs no wait to read the counts, so the padding that all images share can be skipped.
        labels = labels[:, : max(int(label_counts.max()), 1)]
    _, anchors, columns = outputs.shape
    max_labels = labels.shape[1]
    shapes = (len(outputs), max_labels, 5), (len(outputs),), (anchors, 3)
    require_shapes("simota", labels=(labels, shapes[0]), label_counts=(label_counts, shapes[1]), grid=(grid, shapes[2]))
    if use_kernel:
        assign, images_per_block = _fused, _KERNEL_PAIRS // (max_labels * anchors)
    else:
        # The plain version also has temporaries of classes × anchors.
        assign, images_per_block = _plain, _PLAIN_PAIRS // (max(max_labels, columns) * anchors)

    splits = (tensor.detach().split(max(images_per_block, 1)) for tensor in (outputs, labels, label_counts))
    results: list[tuple[Tensor, Tensor]] = []
    for block_outputs, block_labels, block_counts in zip(*splits, strict=True):
        if results:
            commit(device)
        results.append(assign(block_outputs, block_labels, block_counts, grid, rule))
    if len(results) == 1:
        return results[0]
    matches, ious = zip(*results, strict=True)
    return torch.cat(matches), torch.cat(ious)
