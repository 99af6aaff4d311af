"""A ported or patched head runs on mps with upstream's results, whichever copy of YOLOX it comes from."""

import copy
import importlib
import importlib.util
import inspect
import pickle
import sys
import types

import pytest
import torch

import mps_ports
import mps_sim
from helpers import relative_error
from mps_ports._core.changes import replace
from mps_ports.yolox import port, postprocess

PEEKINGDUCK = "peekingduck.pipeline.nodes.model.yoloxv1.yolox_files.model"


def vendored(cls, *edits):
    """Return the class from a new copy of its source file, as another project would hold it, with text replaced."""
    module, source = types.ModuleType("vendored"), inspect.getsource(sys.modules[cls.__module__])
    module.__package__ = cls.__module__.rpartition(".")[0]
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    exec(source, vars(module))
    return getattr(module, cls.__name__)


@pytest.fixture(params=["yolox", "peekingduck"])
def any_head_class(request, monkeypatch):
    """The class of heads from each distribution."""
    if request.param == "yolox":
        return request.getfixturevalue("head_class")
    # Without this, importing one of PeekingDuck's models runs pip.
    monkeypatch.setenv("READTHEDOCS", "1")
    if importlib.util.find_spec("peekingduck") is None:
        pytest.skip("peekingduck is not installed")
    # Its import also takes over logging and the handling of exceptions, so have those restored.
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr("logging.root.handlers", [])
    monkeypatch.setattr("logging.root.level", 30)
    return importlib.import_module(PEEKINGDUCK).YOLOXHead


def decoded(head, features, device, dtype=torch.float32):
    with torch.no_grad():
        return head.eval().to(device, dtype)([level.to(device, dtype) for level in features]).cpu()


def test_stock_fails(any_head_class, features, mps, simulate):
    with pytest.raises(ValueError, match=r"invalid type: 'torch\.mps\.FloatTensor'"):
        decoded(any_head_class(3, 1 / 16), features, mps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("release", ["2.7", "2.11", "2.16"])
def test_decoded_outputs_are_upstreams(any_head_class, features, mps, simulate, release, dtype):
    simulate(release)
    head = any_head_class(3, 1 / 16)
    expected, keys = decoded(head, features, "cpu", dtype), list(head.state_dict())
    assert port(head) is head
    torch.testing.assert_close(decoded(head, features, mps, dtype), expected, rtol=0, atol=0)
    assert list(head.state_dict()) == keys


@torch.no_grad()
def test_a_whole_model_of_any_distribution_predicts_in_fused_layers(any_head_class, mps, simulate, fallbacks):
    if any_head_class.__module__ == PEEKINGDUCK:
        stock = sys.modules[PEEKINGDUCK].YOLOX(3, 0.33, 1 / 16)
    else:
        models = importlib.import_module("yolox.models")
        backbone = (getattr(models, "YoloPafpn", None) or models.YOLOPAFPN)(0.33, 1 / 16)
        stock = (getattr(models, "YoloxModule", None) or models.YOLOX)(backbone, any_head_class(3, 1 / 16))
    images, model = 255 * torch.rand(2, 3, 32, 64), port(copy.deepcopy(stock.eval())).to(mps)
    with mps_sim.count() as counts:
        assert relative_error(model(images.to(mps)), stock(images)) < 1e-6
    assert counts["kernel"]["pyramid_pool"]
    assert not fallbacks


def test_patch_reaches_old_heads_and_copies_imported_later(any_head_class, features, mps):
    head, before = any_head_class(3, 1 / 16), dict(vars(any_head_class))
    expected = decoded(head, features, "cpu")
    with mps_ports.patch("yolox"):
        later = vendored(any_head_class)(3, 1 / 16)
        later.load_state_dict(head.state_dict())
        for each in (head, later):
            torch.testing.assert_close(decoded(each, features, mps), expected, rtol=1e-3, atol=1e-3)
        assert inspect.signature(any_head_class.decode_outputs) == inspect.signature(before["decode_outputs"])
    assert dict(vars(any_head_class)) == before
    assert not hasattr(type(later).decode_outputs, "__wrapped__")
    assert not torch.nn.modules.module._global_module_registration_hooks


def test_patch_replaces_postprocess(head_class, monkeypatch):
    utils = importlib.import_module("yolox.utils")
    original = utils.postprocess
    with mps_ports.patch("yolox"):
        assert utils.postprocess is utils.boxes.postprocess
        assert inspect.unwrap(utils.postprocess) is postprocess
        monkeypatch.setitem(sys.modules, "later", later := types.ModuleType("later"))
        exec("from mps_ports.yolox import postprocess", vars(later))
    assert utils.postprocess is utils.boxes.postprocess is original
    assert later.postprocess is postprocess


def test_patch_leaves_other_models_alone():
    class Other(torch.nn.Linear):
        def decode_outputs(self, name):
            return name

    class WithStaticMethod(torch.nn.Linear):
        @staticmethod
        def decode_outputs(name):
            return name

    with mps_ports.patch("yolox"):
        for model in (Other(1, 1), WithStaticMethod(1, 1)):
            assert model.decode_outputs("torch.FloatTensor") == "torch.FloatTensor"


def test_a_patch_that_fails_midway_leaves_nothing_behind(head_class, monkeypatch):
    before = dict(vars(head_class))

    def fail_at_the_loss(owner, name, method):
        return replace(int, "real", 0) if (owner, name) == (head_class, "get_losses") else replace(owner, name, method)

    monkeypatch.setattr("mps_ports.yolox._patches.replace", fail_at_the_loss)
    with pytest.raises(TypeError, match="immutable"):
        mps_ports.patch("yolox")
    assert dict(vars(head_class)) == before
    assert not torch.nn.modules.module._global_module_registration_hooks


def test_a_copy_stays_ported_and_a_pickle_is_upstreams(any_head_class, features, mps):
    head = port(port(any_head_class(3, 1 / 16)))
    twin, saved = copy.deepcopy(head), pickle.dumps(head)
    assert twin.obj_preds[0].weight is not head.obj_preds[0].weight
    assert b"mps_ports" not in saved
    assert type(pickle.loads(saved)) is any_head_class
    expected = decoded(pickle.loads(saved), features, "cpu")
    torch.testing.assert_close(decoded(twin, features, mps), expected, rtol=1e-3, atol=1e-3)


def test_training_after_a_move_between_devices(head_class, features, mps):
    head, labels = port(head_class(3, 1 / 16)), torch.tensor([[[1.0, 50, 40, 40, 30]]] * 2)
    losses = [
        head.to(where)([x.to(where) for x in features], labels.to(where))[0].item() for where in ("cpu", mps, "cpu")
    ]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-3)


@pytest.mark.parametrize(
    "edit", [("center_radius = ", "center_radius = 1 + "), ("reg_weight = 5.0", "reg_weight = 4.0")]
)
def test_a_copy_that_changed_the_loss_keeps_its_own(head_class, features, mps, simulate, caplog, fallbacks, edit):
    stock, labels = vendored(head_class, edit)(3, 1 / 16), torch.tensor([[[1.0, 50, 40, 40, 30]]] * 2)
    head = port(copy.deepcopy(stock)).to(mps)
    expected, loss = stock(features, labels)[0], head([level.to(mps) for level in features], labels.to(mps))[0]
    (expected + loss.cpu()).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    torch.testing.assert_close(head.reg_preds[0].weight.grad.cpu(), stock.reg_preds[0].weight.grad)
    port(copy.deepcopy(stock))(features, labels)
    assert caplog.text.count("gives other results than upstream's code") == 1
    assert fallbacks == {
        ("yolox", f"The loss of {head_class.__name__}"): ["it gives other results than upstream's code"]
    }


def test_a_loss_that_cannot_be_compared_is_kept(head_class, features, fallbacks):
    class NeedsRealImages(head_class):
        def get_losses(self, imgs, *arguments, **options):
            if not imgs.any():
                raise ValueError("blank images")
            return super().get_losses(imgs, *arguments, **options)

    stock, labels, images = NeedsRealImages(3, 1 / 16), torch.tensor([[[1.0, 50, 40, 40, 30]]] * 2), torch.ones(1)
    assert port(copy.deepcopy(stock))(features, labels, images)[0] == stock(features, labels, images)[0]
    [reason] = fallbacks["yolox", "The loss of NeedsRealImages"]
    assert "ValueError: blank images" in reason


def test_upstreams_picture_of_the_assignment(head_class, features, mps, simulate, fallbacks, tmp_path):
    if not hasattr(head_class, "visualize_assign_result"):
        pytest.skip("this distribution has none")
    labels, images = torch.tensor([[[1.0, 50, 40, 40, 30]]] * 2, device=mps), torch.zeros(2, 3, 96, 160, device=mps)
    head = port(head_class(3, 1 / 16)).to(mps)
    head.visualize_assign_result([level.to(mps) for level in features], labels, images, f"{tmp_path}/")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0.png", "1.png"]
    assert list(fallbacks) == [("yolox", "A direct call of get_assignments")]


def test_port_needs_a_head():
    with pytest.raises(ValueError, match="Linear holds no YOLOX head"):
        port(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="not str"):
        port("yolox_s")


@pytest.mark.slow
def test_a_ported_head_compiles(head_class, features, mps):
    stock = head_class(3, 1 / 16).eval()
    for device in (torch.device("cpu"), mps):
        torch.compiler.reset()
        head = torch.compile(port(copy.deepcopy(stock)).to(device), backend="aot_eager", fullgraph=device.type == "cpu")
        assert relative_error(head([x.to(device) for x in features]), stock(features)) < 1e-6
