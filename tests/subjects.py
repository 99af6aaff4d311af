"""A small model for each fast path, with the functions that port it and call it."""

import collections
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import nn

import mps_ports
from mps_ports._core.fallback import report_fallback

# The largest error is 1.4e-5.
TOLERANCE = 1e-4


class Subject(NamedTuple):
    """A stock model on the CPU, a function that ports a copy of it, and one that calls either and returns a tensor."""

    stock: nn.Module
    port: Callable
    call: Callable


def like(model, *tensors):
    """Move inputs to the model's device, and those of floats to its dtype."""
    weight = next(model.parameters())
    return [tensor.to(weight.dtype if tensor.is_floating_point() else None).to(weight.device) for tensor in tensors]


def point_net(stack):
    from torch_geometric.nn import MLP, PointNetConv

    from mps_ports.pyg import PointNetConvMPS

    def port(conv):
        conv.__class__ = PointNetConvMPS
        return conv

    inputs = torch.randn(20, 5), torch.randn(20, 3), torch.randint(20, (2, 400))
    return Subject(PointNetConv(MLP([8, 8, 4]), nn.Linear(4, 3)), port, lambda conv: conv(*like(conv, *inputs)))


def edge_conv(stack):
    from torch_geometric.nn import DynamicEdgeConv

    stack.enter_context(mps_ports.patch("pyg"))
    network, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4)), torch.randn(20, 4)
    return Subject(DynamicEdgeConv(network, 3), lambda conv: conv, lambda conv: conv(*like(conv, x)))


def unet(stack, predicts=False):
    from careamics.models.unet import UNet

    from mps_ports.careamics import port
    from mps_ports.careamics._network.geometry import has_known_geometry
    from mps_ports.careamics._prediction.predictor import Predictor
    from stacks import make_sensitive

    def call(network):
        with torch.set_grad_enabled(not predicts):
            if predicts and next(network.parameters()).is_mps:
                if has_known_geometry(network):
                    return Predictor(network, 10**6)(*like(network, x))
                report_fallback("careamics", "Prediction", "the network is not CAREamics' own")
            return network(*like(network, x))

    x = torch.randn(2, 1, 4, 4, 6)
    return Subject(
        make_sensitive(UNet(3, 2, depth=1, num_channels_init=2, independent_channels=False)).train(not predicts),
        port,
        call,
    )


def yolox(stack, predicts=False):
    pytest.importorskip("yolox.config")
    from yolox.models import YoloxHead, YoloxModule
    from yolox.models.network_blocks import BaseConv, DWConv

    from mps_ports.yolox import port

    class Backbone(nn.Sequential):
        def forward(self, x):
            return [super().forward(x)]

    def call(model):
        with torch.set_grad_enabled(not predicts):
            result = model(*like(model, *inputs[: 1 + model.training]))
        return result["total_loss"] if model.training else result

    inputs = 4 * torch.randn(2, 3, 8, 12), torch.tensor([[[1.0, 5, 4, 6, 5]]] * 2)
    model = YoloxModule(Backbone(BaseConv(3, 4, 3, 2), DWConv(4, 4, 3, 2)), YoloxHead(3, 1 / 64, [4], [256]))
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.normal_(layer.weight, 0, 1.5 / layer.weight[0].numel() ** 0.5)
        elif isinstance(layer, nn.SiLU):
            layer.inplace = False  # A backward hook forbids changing a layer's result in place.
    return Subject(model.train(not predicts), port, call)


# The calls of the hooks that a test has added.
CALLS = collections.Counter()


def outcome(subject, model):
    """Return the result, the gradients, the buffers and the number of calls of hooks, or None after an error."""
    CALLS.clear()
    model.zero_grad()
    try:
        result = subject.call(model)
        if result.requires_grad:
            result.sin().sum().backward()
    except (RuntimeError, ValueError, TypeError) as error:
        # The simulator raises this if a kernel reads or writes outside its tensors.
        if type(error).__name__ == "KernelError":
            raise
        return None
    groups = [result], [each.grad for each in model.parameters() if each.grad is not None], model.buffers()
    vectors = [torch.cat([torch.zeros(1), *(each.detach().cpu().flatten() for each in group)]) for group in groups]
    return vectors, CALLS["hook"]
