"""A whole ported model predicts in fused layers, with upstream's results, and knows when it must not."""

import copy
import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

pytest.importorskip("yolox.config")

from yolox.models import YoloxHead, YoloxModule
from yolox.models.network_blocks import Bottleneck
from yolox.utils import fuse_model

import mps_ports
import mps_sim
from helpers import relative_error
from mps_ops.compiler import FusedNetwork
from mps_ops.compiler.networks import network
from mps_ops.runtime import Autotuner
from mps_ports._core.networks import graphs, inference
from mps_ports.yolox import Detector, detect, named_config, port
from mps_ports.yolox._media.sources import frame_of_each
from mps_ports.yolox._pipeline import Pipeline
from small_yolox import build

# The largest error in these tests is 9e-6. Upstream's own in float32 is then 5e-6.
TOLERANCE = 3e-5


@pytest.fixture(autouse=True)
def _without_gradients(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield


@pytest.fixture
def stock():
    return build()


@pytest.fixture
def images():
    return 255 * torch.rand(2, 3, 32, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def model(stock, images, mps):
    """A ported copy that has predicted twice, and so replays its launches from now on."""
    model = port(copy.deepcopy(stock)).to(mps)
    for _ in range(2):
        model(images.to(mps))
    return model


def error(model, stock, images):
    """Return the worst error of the boxes, the objectness and the class scores, against upstream's in float64."""
    device = next(model.parameters()).device
    pairs = model(images.to(device)), copy.deepcopy(stock).double()(images.double())
    return max(map(relative_error, *(result.split([2, 2, 1, 3], 2) for result in pairs)))


@pytest.mark.parametrize("implementation", ["kernel", "torch"])
@pytest.mark.parametrize(("depthwise", "act"), [(True, "silu"), (False, "lrelu")])
def test_results_are_upstreams(mps, fix, images, fallbacks, implementation, depthwise, act):
    fix(conv2d=implementation, separable_conv2d=implementation)
    stock = build(depthwise, act)
    model = port(copy.deepcopy(stock)).to(mps)
    assert error(model, stock, images) < TOLERANCE
    assert model.head.hw == [(4, 8), (2, 4), (1, 2)]
    assert error(model, stock, images[:1].mT) < TOLERANCE
    assert not fallbacks


@pytest.mark.parametrize(
    ("chooser", "choice", "launches"), [("tuner", "kernel", 103), ("tuner", "torch", 204), ("user", "torch", 215)]
)
def test_launches_of_nano_for_one_image(simulate, mps, fix, monkeypatch, chooser, choice, launches):
    """The same choice serves each layer that has one. The upload and the NMS take eight of the launches."""
    if chooser == "user":
        fix(conv2d=choice, separable_conv2d=choice)
    else:
        monkeypatch.setattr(Autotuner, "pick", lambda *_, **__: choice)
    model, image = port(named_config("yolox_nano").get_model()).eval().to(mps), np.zeros((40, 30, 3), np.uint8)

    def detector():
        return next(detect(model, [image], (32, 32), ["a name"] * 80, confidence=0, nms=0.5, batch_size=1))

    for _ in range(2):
        detector()
    with mps_sim.count() as counts:
        assert len(detector()) > 0
    assert counts["launch"].total() <= launches
    assert counts["sync"].total() == 2


@pytest.mark.parametrize(("kind", "count", "lengths"), [(list, 5, [3]), (iter, 5, [3]), (list, 4, [3, 1])])
def test_a_short_last_batch_is_filled_up_if_that_is_cheap(mps, fix, stock, monkeypatch, kind, count, lengths):
    fix()
    images = np.random.default_rng(0).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    settings = {"nms": 0.5, "size": (32, 32), "class_names": "abc", "confidence": 0}
    expected = list(detect(port(stock), images, batch_size=1, **settings))
    traced, make = [], inference.checked_graph
    monkeypatch.setattr(inference, "checked_graph", lambda *call: traced.append(call[1].tensors[0]) or make(*call))
    pipeline = Pipeline(stock.to(mps), batch_size=3, **settings)
    found = list(pipeline(frame_of_each(kind(images)), is_live=kind is iter))
    assert list(map(len, traced)) == lengths
    for ours, theirs in zip(found, expected, strict=True):
        assert relative_error(torch.tensor(ours.boxes), torch.tensor(theirs.boxes)) < TOLERANCE


def first_conv(model):
    return model.backbone.backbone.stem.conv


def train_one_step(model):
    images = torch.arange(2.0 * 3 * 64 * 64).view(2, 3, 64, 64) % 251
    first_conv(model).train()(images.repeat(1, 4, 1, 1).to(first_conv(model).conv.weight.device))
    model.eval()


CHANGES = {
    "in place": lambda model: first_conv(model).conv.weight.mul_(1.01),
    "through .data": lambda model: model.head.cls_preds[1].bias.data.add_(0.01),
    "a new parameter": lambda model: setattr(
        first_conv(model).bn, "bias", nn.Parameter(0.9 * first_conv(model).bn.bias)
    ),
    "assigned state": lambda model: model.head.load_state_dict(
        {name: 0.99 * value if "weight" in name else value for name, value in model.head.state_dict().items()},
        assign=True,
    ),
    "new memory": lambda model: setattr(first_conv(model).conv.weight, "data", 1.01 * first_conv(model).conv.weight),
    "another layout": lambda model: setattr(first_conv(model).conv.weight, "data", first_conv(model).conv.weight.mT),
    "running statistics": train_one_step,
    "eps": lambda model: setattr(model.head.stems[0].bn, "eps", 0.1),
    "a shortcut": lambda model: setattr(model.backbone.backbone.dark2[1].m[0], "use_add", False),
    "a layer": lambda model: setattr(first_conv(model), "act", nn.ReLU()),
    "a stride": lambda model: model.head.__setattr__("strides", [4, 16, 32]),
    "no decoding": lambda model: setattr(model.head, "decode_in_inference", False),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_after_the_first_call_is_noticed(model, stock, images, fallbacks, change):
    change(stock)
    assert error(model, stock, images) > 5 * TOLERANCE
    change(model)
    # The later calls are recorded anew and replayed.
    assert max(error(model, stock, images) for _ in range(3)) < TOLERANCE
    assert not fallbacks


@pytest.mark.parametrize("implementation", ["kernel", "torch", "winograd"])
def test_a_replay_takes_new_images_and_keeps_earlier_results(mps, fix, images, monkeypatch, implementation):
    fix(conv2d=implementation)
    stock = build(depthwise=False)
    model = port(copy.deepcopy(stock)).to(mps)
    with torch.inference_mode():
        first, second = (model(images[:1].to(mps)) for _ in range(2))
    monkeypatch.setattr(FusedNetwork, "_run", lambda *_: pytest.fail("The call was not replayed."))
    assert error(model.to(mps), stock, images[1:]) < TOLERANCE
    assert torch.equal(first, second)


def test_a_large_call_keeps_none_of_its_tensors(simulate, stock, images, mps, monkeypatch):
    monkeypatch.setattr(network, "_MAX_RECORDED_BYTES", 50_000)
    model = port(copy.deepcopy(stock)).to(mps)
    model(images.to(mps))
    gc.collect()
    before = torch.mps.current_allocated_memory()
    assert max(error(model, stock, images) for _ in range(2)) < TOLERANCE
    assert torch.mps.current_allocated_memory() == before


def test_a_model_that_leaves_the_gpu_keeps_nothing_there(simulate, stock, images, mps):
    model = port(copy.deepcopy(stock)).to(mps)
    model(images.to(mps))
    model.cpu()
    gc.collect()
    before = torch.mps.current_allocated_memory()
    assert error(model.to(mps), stock, images) < TOLERANCE
    model.cpu()
    gc.collect()
    assert torch.mps.current_allocated_memory() == before


def test_a_replay_sees_new_values_in_channels_last_weights_from_inference_mode(stock, images, mps):
    with torch.inference_mode():
        model = port(copy.deepcopy(stock)).to(mps, memory_format=torch.channels_last)
        for _ in range(2):
            model(images.to(mps))
        CHANGES["in place"](stock)
        model.load_state_dict(stock.state_dict())
        assert error(model, stock, images) < TOLERANCE


def test_threads_share_a_replayed_model(model, images, mps):
    if sys.platform == "darwin":
        pytest.skip("torch's mps device takes only one thread")
    batches = [(images * share).to(mps) for share in (1, 0.5, 0.25, 0.75)]
    expected = [model(batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(torch.no_grad()(model.forward), batches), expected))


def test_class_layers_that_are_cut_through_data(model, stock, images, mps, fallbacks):
    for layer in (*model.head.cls_preds, *stock.head.cls_preds):
        layer.weight.data, layer.bias.data = layer.weight[:2], layer.bias[:2]
    assert relative_error(model(images.to(mps)), stock(images)) < TOLERANCE
    assert not fallbacks


def test_a_bias_that_is_added_after_the_first_call(model, stock, images, fallbacks):
    for conv in (first_conv(model).conv, first_conv(stock).conv):
        conv.bias = nn.Parameter(conv.weight.new_ones(len(conv.weight)))
    assert error(model, stock, images) < TOLERANCE
    assert not fallbacks


def test_upstreams_own_folding(model, stock, images, fallbacks):
    assert error(fuse_model(model), stock, images) < TOLERANCE
    assert not fallbacks


def test_it_is_recorded_once(model, images, mps, monkeypatch):
    expected = model(images.to(mps))
    monkeypatch.setattr(graphs, "fuse_network", lambda *_: pytest.fail("The model was recorded again."))
    with torch.enable_grad():
        assert model(images[..., :32].to(mps)).requires_grad
    model.train().eval().load_state_dict(model.state_dict())
    with torch.inference_mode():
        assert torch.equal(model(images.to(mps)), expected)


def test_state_dicts_copies_and_pickles_are_unchanged(model, stock, images):
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0, check_device=False)
    twin, saved = copy.deepcopy(model), pickle.dumps(model)
    assert b"mps_ports" not in saved
    loaded = pickle.loads(saved)
    assert type(loaded) is YoloxModule
    assert torch.equal(loaded.cpu()(images), stock(images))
    first_conv(model).conv.weight.zero_()
    assert error(twin, stock, images) < TOLERANCE


def test_a_model_is_freed_with_its_last_reference(stock, images, mps):
    model = port(copy.deepcopy(stock)).to(mps)
    model(images.to(mps))
    gc.collect()
    model(images.to(mps))
    weight = weakref.ref(first_conv(model).conv.weight)
    del model
    assert weight() is None


@pytest.mark.parametrize("kind", ["register_forward_hook", "register_forward_pre_hook"])
def test_hooks_see_what_they_see_upstream(model, stock, images, mps, fallbacks, kind):
    def halve(module, inputs, output=None):
        return inputs[0] / 2 if output is None else output / 2

    for each in (model, stock):
        getattr(each, kind)(halve)
    assert error(model, stock, images) < TOLERANCE
    assert not fallbacks
    handles = [getattr(first_conv(each).bn, kind)(halve) for each in (model, stock)]
    assert error(model, stock, images) < TOLERANCE
    assert fallbacks.pop(("yolox", "Inference with YoloxModule")) == ["its BatchNorm2d has hooks"]
    for handle in handles:
        handle.remove()
    assert error(model, stock, images) < TOLERANCE
    assert not fallbacks


def test_a_global_hook_sees_every_layer(model, images, mps):
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(images.to(mps))
    assert sum(isinstance(module, nn.Conv2d) for module in seen) == 113


class AddsInPlace(Bottleneck):
    def forward(self, x):
        x += self.conv2(self.conv1(x))
        return x


class KeepsItsResult(Bottleneck):
    def forward(self, x):
        self.result = super().forward(x)
        return self.result


class LooksAtValues(Bottleneck):
    def forward(self, x):
        return x if x.sum() == 0 else super().forward(x)


class HalfPixelHead(YoloxHead):
    def decode_outputs(self, outputs, dtype):
        return super().decode_outputs(outputs, dtype) + 0.5


def bottleneck_of(cls):
    return lambda model: setattr(model.backbone.backbone.dark2[1].m[0], "__class__", cls)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (bottleneck_of(KeepsItsResult), "keeps a tensor"),
        (bottleneck_of(LooksAtValues), "reads a tensor's values"),
        (bottleneck_of(AddsInPlace), None),
        (lambda model: setattr(model.head, "__class__", HalfPixelHead), None),
        (lambda model: setattr(first_conv(model), "act", nn.GELU()), None),
        (lambda model: setattr(first_conv(model), "act", nn.LeakyReLU(0.2)), None),
        (lambda model: setattr(model.backbone.upsample, "mode", "bilinear"), None),
        (lambda model: setattr(first_conv(model).conv, "padding_mode", "replicate"), None),
        (lambda model: first_conv(model).bn._buffers.update(running_mean=None, running_var=None), None),
    ],
)
def test_a_changed_copy_is_fused_whole_or_in_parts(stock, images, mps, fallbacks, change, words):
    change(stock)
    assert error(port(copy.deepcopy(stock)).to(mps), stock, images) < TOLERANCE
    assert words in fallbacks["yolox", "Inference with YoloxModule"][0] if words else not fallbacks


@pytest.mark.parametrize("prepare", [lambda model: model, fuse_model], ids=["as built", "after fuse_model"])
@pytest.mark.parametrize("is_built_later", [False, True])
def test_the_patch_alone_takes_the_same_launches(simulate, mps, fix, stock, images, fallbacks, prepare, is_built_later):
    def launches(model):
        for _ in range(3):
            with mps_sim.count() as counts:
                model(images.to(mps))
        return counts["launch"]

    fix(conv2d="kernel", separable_conv2d="kernel")
    expected = launches(prepare(port(copy.deepcopy(stock))).to(mps))
    model = copy.deepcopy(stock)
    with mps_ports.patch("yolox"):
        if is_built_later:
            # A fork's class, which does not exist when the patch is made.
            fork = type("Fork", (nn.Module,), {"forward": lambda self, x: self.head(self.backbone(x))})
            fork.forward.__code__ = fork.forward.__code__.replace(co_qualname="Fork.forward")
            parts, model = model, fork().eval()
            model.backbone, model.head = parts.backbone, parts.head
        assert launches(prepare(model).to(mps)) == expected
        assert error(model, stock, images) < TOLERANCE
    assert not fallbacks
    assert b"mps_ports" not in pickle.dumps(model.cpu() if not is_built_later else model.head)


def test_recomputing_statistics_gives_no_warning(model, stock, images, mps, fallbacks):
    for each, batch in ((model, images.to(mps)), (stock, images)):
        first_conv(each).bn.train().momentum = 1.0
        each(batch / 2)
        each.eval()
    assert error(model, stock, images) < TOLERANCE
    assert not fallbacks


def test_other_sizes_work_or_fail_as_upstream(model, stock, images, mps, fallbacks):
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        model(torch.zeros(1, 3, 48, 48, device=mps))
    assert not fallbacks
    assert error(model, stock, images[..., :30, :62]) < TOLERANCE
    assert not fallbacks


@pytest.mark.parametrize("implementation", ["kernel", "torch"])
def test_half_precision_is_no_worse_than_upstreams(stock, mps, fix, fallbacks, implementation):
    """A single image's error varies a hundredfold, and now and then a box overflows. So this takes the medians."""
    fix(conv2d=implementation, separable_conv2d=implementation)
    images, stock = (255 * torch.rand(15, 3, 32, 32)).half(), stock.half()
    expected = copy.deepcopy(stock).double()(images.double())

    def median_error(results):
        return torch.tensor(list(map(relative_error, results[..., 4:], expected[..., 4:]))).median()

    assert median_error(port(copy.deepcopy(stock)).to(mps)(images.to(mps))) < 2 * median_error(stock(images))
    assert not fallbacks


def test_a_detector_in_half_precision(nano, real_data, mps):
    detector = Detector(nano, device=mps, half=True)
    found = detector(real_data / "yolox" / "dog.jpg", confidence=0.5)
    assert {weight.dtype for weight in detector.model.parameters()} == {torch.float16}
    assert found.names == ["dog", "bicycle", "car"]
    assert found.scores == pytest.approx([0.855, 0.803, 0.798], abs=5e-3)


def test_batch_norm_in_float32_beside_half_precision(model, stock, images, mps, simulate, fix, fallbacks):
    fix(conv2d="torch")
    for each in (model, stock):
        for conv in each.modules():
            if isinstance(conv, nn.Conv2d):
                conv.half()
    # Both round each layer's result to 11 bits. The scores then differ by up to 2e-4.
    assert relative_error(model(images.half().to(mps))[..., 4:], stock(images.half())[..., 4:]) < 1e-3
    assert not fallbacks


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="needs TorchScript")
def test_a_trace_for_export_has_the_layers(model, images, mps):
    model.head.decode_in_inference = False
    traced = torch.jit.trace(model, images.to(mps), check_trace=False)
    assert str(traced.inlined_graph).count("aten::batch_norm(") == 104
