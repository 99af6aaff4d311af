"""If a release of upstream changes code that a fast path restates, or drops a private name, upstream's code serves."""

import ast
import contextlib
import copy
import inspect
import sys
import textwrap

import pytest
import torch

import mps_ports
from helpers import needs, relative_error
from mps_ports._core.fallback import FALLBACKS
from mps_ports._core.guard import is_original
from mps_ports._core.private import find_private
from subjects import TOLERANCE, edge_conv, outcome, point_net, unet, yolox


@pytest.fixture(autouse=True)
def _own_verdicts(monkeypatch):
    """A process has one release, so the parity checks of other tests do not hold for these, nor the reverse."""
    monkeypatch.setattr("mps_ports._core.parity._verdicts", {})


def release(monkeypatch, path, old, new):
    """Replace a method by an edit of its source, compiled in its own class and module, which the guard cannot tell."""
    owner, _, name = path.rpartition(".")
    cls = find_private(owner)
    source = textwrap.dedent(inspect.getsource(getattr(cls, name)))
    assert old in source
    tree, namespace = ast.parse(f"class {cls.__name__}: pass"), {}
    tree.body[0].body = ast.parse(source.replace(old, new)).body
    exec(compile(tree, "release", "exec"), vars(sys.modules[cls.__module__]), namespace)
    monkeypatch.setattr(cls, name, vars(namespace[cls.__name__])[name])
    assert is_original(cls, name, getattr(cls, name))


def assert_like_stock(subject, mps):
    ported, state = subject.port(copy.deepcopy(subject.stock)).to(mps), torch.get_rng_state()
    (actual, _), (expected, _) = outcome(subject, ported), outcome(subject, subject.stock)
    # The results include BatchNorm's statistics, which a check must not touch.
    assert max(map(relative_error, actual, expected)) < TOLERANCE
    assert torch.equal(torch.get_rng_state(), state)


def assert_upstream_serves(subject, mps, words):
    assert_like_stock(subject, mps)
    assert [reason for reasons in FALLBACKS.values() for reason in reasons if words in reason]


@pytest.fixture
def released(edit, fix, monkeypatch):
    """Make the test's ``edit`` to upstream's code."""
    if edit[0].startswith("yolox"):
        pytest.importorskip("yolox.config")
    fix()
    release(monkeypatch, *edit)


def case(port, build, *edit):
    return pytest.param(build, edit, marks=needs(port), id=edit[0].partition(":")[2])


@pytest.mark.parametrize(
    ("build", "edit"),
    [
        case("pyg", point_net, "torch_geometric.nn:PointNetConv.message", "pos_j - pos_i", "pos_i - pos_j"),
        case("pyg", point_net, "torch_geometric.nn:PointNetConv.forward", "return out", "return out + 1"),
        case("pyg", point_net, "torch_geometric.nn:MLP.forward", "x = lin(x)", "x = lin(x).abs()"),
        case("pyg", edge_conv, "torch_geometric.nn:DynamicEdgeConv.message", "x_j - x_i", "x_j"),
        case("pyg", edge_conv, "torch_geometric.nn:DynamicEdgeConv.forward", "self.k", "self.k + 1"),
        case("yolox", yolox, "yolox.models:YoloxHead.get_losses", "reg_weight = 5.0", "reg_weight = 4.0"),
        case("yolox", yolox, "yolox.models.network_blocks:BaseConv.forward", "self.conv(x)", "self.conv(x.abs())"),
    ],
)
def test_changed_code_fails_the_parity_check(mps, released, build):
    with contextlib.ExitStack() as stack:
        assert_upstream_serves(build(stack), mps, "other results than upstream's code")


@pytest.mark.parametrize(
    ("build", "edit"),
    [
        case("yolox", yolox, "yolox.models:YoloxHead.decode_outputs", "+ grids", "+ grids + 0.5"),
        case("careamics", unet, "careamics.models.unet:UNet.forward", "self.encoder(x)", "self.encoder(-x)"),
        case("careamics", unet, "careamics.models.unet.unet:UnetEncoder.forward", "append(x)", "append(-x)"),
        case("careamics", unet, "careamics.models.unet.unet:UnetDecoder.forward", "x = module(x)", "x = module(x) / 2"),
        case("careamics", unet, "careamics.models.unet.layers:Conv_Block.forward", "return x", "return x - 1"),
    ],
)
def test_fused_inference_follows_changed_code(mps, released, build):
    assert_like_stock(build(None, predicts=True), mps)
    assert not FALLBACKS


@needs("pyg")
def test_pyg_without_its_private_names(mps, monkeypatch):
    from mps_ports.pyg import _upstream

    monkeypatch.setattr(_upstream, "_HOOK_TABLES", ["_renamed_hooks"])
    assert_upstream_serves(point_net(None), mps, "lacks _renamed_hooks")
    monkeypatch.setattr("mps_ports.pyg._reductions.scatter_argmax", find_private("torch_geometric.utils:_renamed"))
    with mps_ports.patch("pyg"):
        assert ("pyg", "scatter_argmax") in FALLBACKS


@needs("yolox")
@pytest.mark.parametrize("predicts", [False, True])
def test_yolox_without_torchs_private_names(mps, monkeypatch, predicts):
    subject = yolox(None, predicts)
    monkeypatch.setattr("mps_ports.yolox._upstream.function_modes", find_private("torch._C:_renamed"))
    if predicts:
        monkeypatch.delattr("torch._subclasses.fake_tensor.FakeTensorMode")
    assert_upstream_serves(subject, mps, "lacks torch._")


@needs("careamics")
def test_a_careamist_without_the_private_names_trains_and_predicts(fix, monkeypatch, tmp_path):
    from mps_ports.careamics import CAREamistMPS, _upstream
    from stacks import configuration, image, train

    fix()
    require_attributes = _upstream.require_attributes
    monkeypatch.setattr(_upstream, "require_attributes", lambda target, *_: require_attributes(target, "_renamed"))
    careamist = train(CAREamistMPS(configuration(axes="YX"), work_dir=tmp_path, enable_progress_bar=False))
    assert careamist.predict(image(16, 16))[0][0].shape == (16, 16)
    assert {"Checking the images", "Planning the tiles"} <= {work for _, work in FALLBACKS}
