"""After any ordinary edit between two calls, a ported model does what the stock one does.

A port is one entry of ``SUBJECTS``, and a kind of edit is one entry of ``EDITS``. Each pair is tried on a layer that is
drawn with a fixed seed. ``MPS_PORTS_TEST_EDITS`` sets the number of draws.
"""

import contextlib
import copy
import functools
import os
import random
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn.modules import module as torch_modules

from helpers import needs, relative_error
from mps_ports._core.fallback import FALLBACKS
from mps_ports._core.ported import upstream_class
from subjects import CALLS, TOLERANCE, edge_conv, outcome, point_net, unet, yolox

SUBJECTS = [
    pytest.param(point_net, marks=needs("pyg"), id="PointNetConv"),
    pytest.param(edge_conv, marks=needs("pyg"), id="DynamicEdgeConv"),
    pytest.param(unet, marks=needs("careamics"), id="UNet training"),
    pytest.param(functools.partial(unet, predicts=True), marks=needs("careamics"), id="UNet prediction"),
    pytest.param(yolox, marks=needs("yolox"), id="YOLOX training"),
    pytest.param(functools.partial(yolox, predicts=True), marks=needs("yolox"), id="YOLOX inference"),
]


def scaled(function):
    @functools.wraps(function)
    def wrapper(*arguments, **options):
        result = function(*arguments, **options)
        return 0.75 * result if isinstance(result, torch.Tensor) else result

    return wrapper


def counting(*_):
    CALLS["hook"] += 1


def has(*names):
    return lambda layer: all(getattr(layer, name, None) is not None for name in names)


def is_linear(layer):
    return has("weight")(layer) and layer.weight.dim() > 1


def is_leaf(layer):
    return not list(layer.children())


def is_called(layer):
    return not isinstance(layer, nn.ModuleList)


def cut(layer, *names):
    for tensor in filter(torch.is_tensor, (getattr(layer, name, None) for name in names)):
        tensor.data = tensor.data[:-1]


def swap(layer):
    layer.__class__ = nn.Tanh


def toggle_bias(layer):
    layer.bias = nn.Parameter(torch.ones_like(layer.weight.flatten(1)[:, 0])) if layer.bias is None else None


class Edit(NamedTuple):
    """Which layers an edit suits, and the edit. One for the whole process is made once, and gets a ``monkeypatch``."""

    suits: Callable
    make: Callable
    is_global: bool = False


def on_class(name):
    def make(layer, patch):
        patch.setattr(upstream_class(layer), name, scaled(getattr(upstream_class(layer), name)))

    return make


def global_hook(table):
    def make(_, patch):
        patch.setattr(torch_modules, "_global_is_full_backward_hook", True)
        patch.setitem(getattr(torch_modules, table), -1, counting)

    return make


EDITS = {
    "forward on a layer": Edit(is_leaf, lambda layer: setattr(layer, "forward", scaled(layer.forward))),
    "forward on a block": Edit(
        lambda layer: is_called(layer) and not is_leaf(layer),
        lambda layer: setattr(layer, "forward", scaled(layer.forward)),
    ),
    "forward on a layer's class": Edit(is_leaf, on_class("forward"), True),
    "forward on a block's class": Edit(
        lambda layer: is_called(layer) and not is_leaf(layer), on_class("forward"), True
    ),
    "message": Edit(has("message"), lambda layer: setattr(layer, "message", scaled(layer.message))),
    "message on the class": Edit(has("message"), on_class("message"), True),
    "propagate": Edit(has("propagate"), lambda layer: setattr(layer, "propagate", scaled(layer.propagate))),
    "_conv_forward": Edit(has("_conv_forward"), on_class("_conv_forward"), True),
    "a new bias": Edit(lambda layer: is_linear(layer) and layer.bias is None, toggle_bias),
    "no bias": Edit(lambda layer: is_linear(layer) and layer.bias is not None, toggle_bias),
    "fewer channels": Edit(is_linear, lambda layer: cut(layer, "weight", "bias")),
    "a short bias": Edit(has("bias"), lambda layer: cut(layer, "bias")),
    "short statistics": Edit(has("running_var"), lambda layer: cut(layer, "running_var")),
    "another layer": Edit(lambda layer: isinstance(layer, nn.ReLU | nn.SiLU) or has("running_var")(layer), swap),
    "a forward hook": Edit(is_called, lambda layer: layer.register_forward_hook(counting)),
    "a pre-hook": Edit(is_called, lambda layer: layer.register_forward_pre_hook(counting)),
    "a backward hook": Edit(has("weight"), lambda layer: layer.register_full_backward_hook(counting)),
    "a backward pre-hook": Edit(has("weight"), lambda layer: layer.register_full_backward_pre_hook(counting)),
    "a gradient hook": Edit(has("weight"), lambda layer: layer.weight.register_hook(lambda grad: 2 * grad)),
    "a hook after accumulation": Edit(
        has("weight"), lambda layer: layer.weight.register_post_accumulate_grad_hook(counting)
    ),
    "a global hook": Edit(is_called, global_hook("_global_forward_hooks"), True),
    "a global pre-hook": Edit(is_called, global_hook("_global_forward_pre_hooks"), True),
    "a global backward hook": Edit(is_called, global_hook("_global_backward_hooks"), True),
    "frozen": Edit(has("weight"), lambda layer: layer.requires_grad_(False)),
    "eps": Edit(has("eps"), lambda layer: setattr(layer, "eps", 0.5)),
    "momentum": Edit(has("momentum"), lambda layer: setattr(layer, "momentum", None)),
    "stride": Edit(has("stride"), lambda layer: setattr(layer, "stride", 1 if layer.stride in (2, (2, 2)) else 2)),
    "padding": Edit(has("padding_mode"), lambda layer: setattr(layer, "padding", tuple(2 for _ in layer.padding))),
    "dilation": Edit(
        lambda layer: has("padding_mode")(layer) and layer.padding[0],
        lambda layer: vars(layer).update(dict.fromkeys(("dilation", "padding"), tuple(2 for _ in layer.padding))),
    ),
    "padding mode": Edit(has("padding_mode"), lambda layer: setattr(layer, "padding_mode", "circular")),
    "upsampling": Edit(has("scale_factor"), lambda layer: setattr(layer, "mode", "nearest")),
    "train or eval": Edit(has("running_var"), lambda layer: layer.train(not layer.training)),
    "a dtype": Edit(is_linear, lambda layer: layer.half()),
}


def assert_alike(subject, stock, ported, edit):
    expected, actual = outcome(subject, stock), outcome(subject, ported)
    assert (actual is None) == (expected is None), edit
    if expected:
        assert max(map(relative_error, actual[0], expected[0])) < TOLERANCE, edit
        assert actual[1] == expected[1], edit


@pytest.mark.filterwarnings("ignore:Full backward hook is firing", "ignore:For backward hooks to be called")
@pytest.mark.parametrize("build", SUBJECTS)
def test_an_edit_between_calls_gives_stocks_results(mps, fix, build):
    fix()
    fix(conv2d="kernel", separable_conv2d="kernel", conv_block="kernel", batch_norm_activation="kernel")
    fix(conv3d="winograd", upsampled_conv3d="mixed", max_pool3d="kernel", upsample_trilinear3d="kernel")
    draw = random.Random(0)
    with contextlib.ExitStack() as stack:
        subject = build(stack)
        names = dict(subject.stock.named_modules())
        assert_alike(subject, copy.deepcopy(subject.stock), subject.port(copy.deepcopy(subject.stock)).to(mps), "none")
        assert not FALLBACKS
        for kind, edit in EDITS.items():
            suitable = [name for name, layer in names.items() if edit.suits(layer)]
            for name in draw.sample(suitable, min(len(suitable), int(os.environ.get("MPS_PORTS_TEST_EDITS", 1)))):
                stock, ported = copy.deepcopy(subject.stock), subject.port(copy.deepcopy(subject.stock)).to(mps)
                # The second call is the one that YOLOX records.
                for _ in range(1 if stock.training else 2):
                    assert_alike(subject, stock, ported, "none")
                with pytest.MonkeyPatch.context() as patch:
                    if edit.is_global:
                        edit.make(stock.get_submodule(name), patch)
                    else:
                        edit.make(stock.get_submodule(name))
                        edit.make(ported.get_submodule(name))
                    assert_alike(subject, stock, ported, f"{kind}, on {name!r}")
