"""Two repairs around BatchNorm, without which a short fine-tune ruins the weights that it starts from."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from yolox.models.network_blocks import BaseConv

_USUAL_NORM = 1.0
# A filter with a smaller norm than this has decayed to nothing, and its direction is only noise.
_DEAD_NORM = 1e-6


@torch.no_grad()
def rescale_filters(model: nn.Module) -> None:
    """Lengthen the short filters that BatchNorm follows, and adjust BatchNorm so that the outputs stay the same.

    BatchNorm undoes a filter's length, but a step of SGD turns the filter by an angle that is inversely proportional
    to the square of that length. Weights from an export, such as ONNX, can have filters of length 0.01, which the
    first steps would overwrite. Frozen filters are left alone.
    """
    for block in model.modules():
        if isinstance(block, BaseConv) and block.conv.weight.requires_grad:
            norms = block.conv.weight.flatten(1).norm(dim=1)
            scale = torch.where(norms > _DEAD_NORM, _USUAL_NORM / norms, 1).clamp(min=1)
            layer = block.bn
            old_deviation = (layer.running_var + layer.eps).sqrt()
            block.conv.weight.mul_(scale.view(-1, 1, 1, 1))
            layer.running_mean.mul_(scale)
            layer.running_var.mul_(scale.square())
            # Epsilon does not grow with the variance, so BatchNorm's own weight makes up the difference.
            layer.weight.mul_((layer.running_var + layer.eps).sqrt() / (scale * old_deviation))


@torch.no_grad()
def recompute_statistics(model: nn.Module, layers: Iterable[nn.BatchNorm2d], batches: Iterable[Tensor]) -> None:
    """Replace BatchNorm's running statistics with their mean over some batches.

    The running statistics take hundreds of steps to catch up with changed weights, and describe augmented images.

    Args:
        model: A model in eval mode.
        layers: Those of its BatchNorm layers to recompute.
        batches: The network's inputs, each of shape ``(images, 3, height, width)``.
    """
    momenta = {layer: layer.momentum for layer in layers}
    try:
        for count, images in enumerate(batches, 1):
            for layer in momenta:
                layer.train().momentum = 1 / count
            model(images)
    finally:
        for layer, momentum in momenta.items():
            layer.eval().momentum = momentum
