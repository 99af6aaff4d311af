"""A whole ported model trains in fused blocks, with upstream's results, and leaves alone what it does not know."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

pytest.importorskip("yolox.config")

from yolox.models.network_blocks import BaseConv

import mps_sim
from helpers import relative_error
from mps_ports.yolox import port
from small_yolox import build

# The largest error in these tests is 2e-5, and so is upstream's own in float32.
TOLERANCE = 1e-4
IMAGES = 255 * torch.rand(3, 3, 64, 96, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([[[0, 30, 30, 40, 30], [2, 70, 40, 30, 36]]] * 3).float()
BLOCKS, DEPTHWISE_BLOCKS = 104, 30


@pytest.fixture(autouse=True)
def _kernels(fix, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    fix(batch_norm_activation="kernel", conv_block="kernel")


def step(model):
    """Return the loss, all gradients and all buffers of one forward and backward pass, each as one vector."""
    like = next(model.parameters())
    loss = model(IMAGES.to(like), LABELS.to(like))["total_loss"]
    loss.backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    groups = [loss], gradients, model.buffers()
    return [torch.cat([tensor.detach().cpu().double().flatten() for tensor in group]) for group in groups]


def error(stock, device):
    expected = step(copy.deepcopy(stock).double())
    return max(map(relative_error, step(port(copy.deepcopy(stock)).to(device)), expected))


def stem(model):
    return model.backbone.backbone.stem.conv


@pytest.mark.parametrize(("depthwise", "act"), [(True, "silu"), (False, "lrelu")])
def test_the_loss_gradients_and_statistics_are_upstreams(mps, depthwise, act):
    assert error(build(depthwise, act).train(), mps) < TOLERANCE


def test_a_frozen_backbone(mps):
    """Rounding counts for more here: our error is 1.4e-4, and upstream's own 7e-5."""
    stock = build().train()
    stock.backbone.backbone.eval().dark2.requires_grad_(False)
    assert error(stock, mps) < 5e-4


def test_launches_of_a_step(simulate, mps):
    model = port(build().train()).to(mps)
    images, labels = IMAGES[:2, :, :32, :32].to(mps), LABELS[:2].to(mps)
    for _ in range(2):
        model.zero_grad()
        with mps_sim.count() as counts:
            model(images, labels)["total_loss"].backward()
    assert counts["kernel"]["channel_layers_backward"] == BLOCKS
    # Of the blocks' convolutions, only the stem's is neither depthwise nor pointwise.
    assert counts["kernel"]["pointwise_weight_gradient"] == BLOCKS - DEPTHWISE_BLOCKS - 1
    assert counts["launch"].total() <= 625


class Doubling(BaseConv):
    def forward(self, x):
        return 2 * super().forward(x)


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


CHANGES = {
    "a forward hook": lambda model: stem(model).bn.register_forward_hook(lambda layer, inputs, out: out + 1),
    "a backward hook": lambda model: model.head.stems[0].bn.register_full_backward_pre_hook(
        lambda layer, grads: (2 * grads[0],)
    ),
    "a hook on the block": lambda model: stem(model).register_forward_hook(lambda block, inputs, out: out.square()),
    "a subclass": lambda model: setattr(stem(model), "__class__", Doubling),
    "a method of its own": lambda model: setattr(stem(model), "forward", stem(model).fuseforward),
    "another activation": lambda model: setattr(stem(model), "act", nn.Mish()),
    "checkpointing": lambda model: setattr(model.backbone.backbone.dark2, "__class__", Recomputed),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_block_gives_upstreams_results(mps, change):
    stock = build().train()
    model = port(copy.deepcopy(stock)).to(mps)
    for changed in (stock, model):
        changed.head.stems[0].act.inplace = False  # A backward hook forbids changing a layer's result in place.
        CHANGES[change](changed)
    assert max(map(relative_error, step(model), step(stock.double()))) < TOLERANCE


def test_a_global_hook_sees_every_layer(mps):
    model, seen = port(build().train()).to(mps), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(IMAGES.to(mps), LABELS.to(mps))
    assert sum(isinstance(module, nn.BatchNorm2d) for module in seen) == BLOCKS


def test_the_blocks_are_upstreams_again_after_a_call_that_fails(mps):
    model = port(build().train()).to(mps)
    before = dict(vars(stem(model)))
    with pytest.raises(RuntimeError, match="channels"):
        model(IMAGES[:, :2].to(mps), LABELS.to(mps))
    assert type(stem(model)) is BaseConv
    assert vars(stem(model)) == before
