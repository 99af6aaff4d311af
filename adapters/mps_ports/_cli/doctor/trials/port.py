"""``mps_ports.port`` on a residual network of torch's own layers."""

import copy

import torch
from torch import Tensor, nn

from ...._port import port
from . import Timing, Work, repeated

_IMAGES, _SIDE = 2, 32
WORK = f"a residual network's gradients and fused prediction, for {_IMAGES} images of {_SIDE} × {_SIDE}"
TOLERANCE = 1e-3


def _layer(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.SiLU())


class _Stage(nn.Module):
    """It halves the sides, and then adds two more layers to the result."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.down = _layer(inputs, outputs, 2)
        self.body = nn.Sequential(_layer(outputs, outputs), _layer(outputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return x + self.body(x)


def _networks(device: torch.device, *widths: int) -> tuple[nn.Module, nn.Module]:
    stock = nn.Sequential(_layer(3, widths[0], 2), *map(_Stage, widths, widths[1:]))
    return stock, port(copy.deepcopy(stock).to(device))


def _predict(network: nn.Module, images: Tensor) -> Tensor:
    with torch.no_grad():
        return network(images)


def _train_and_predict(network: nn.Module, images: Tensor) -> list[Tensor]:
    gradients = torch.autograd.grad(network.train()(images).square().mean(), list(network.parameters()))
    return [torch.cat([gradient.flatten() for gradient in gradients]), _predict(network.eval(), images)]


def prepare(device: torch.device) -> tuple[Work, Work]:
    """Return stock's work on the CPU, and the port's on ``device``."""
    (stock, ported), images = _networks(device, 8, 16), torch.randn(_IMAGES, 3, _SIDE, _SIDE)
    return lambda: _train_and_predict(stock, images), lambda: _train_and_predict(ported, images.to(device))


def steps(device: torch.device, tiny: bool) -> Timing:
    """Predict with a network that has the widths of ResNet-18."""
    count, side, widths = (1, 16, (4, 8)) if tiny else (8, 224, (32, 64, 128, 256, 512))
    (stock, ported), images = _networks(device, *widths), torch.randn(count, 3, side, side)
    work = f"a residual network's prediction for {count} × {side} × {side} pixels"
    return work, repeated(_predict, stock.eval(), images), repeated(_predict, ported.eval(), images.to(device))
