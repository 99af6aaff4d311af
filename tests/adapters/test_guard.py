"""The guard and the parity check, which every port's fast paths pass."""

import copy
import functools
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn

from mps_ops import KernelFallbackWarning
from mps_ports._core.fallback import NotCovered
from mps_ports._core.guard import Snapshot, has_gradient_hooks, require_stock, why_not_stock
from mps_ports._core.parity import check_once, isolated, require_parity, stock_copy
from mps_ports._core.ported import port_in_place
from mps_ports._core.wrapping import wrapped

CPU = torch.device("cpu")


def doubled(function):
    return functools.wraps(function)(lambda *arguments: 2 * function(*arguments))


def plus_one(cls):
    return wrapped(cls, {"forward": lambda upstream, layer, x: upstream(layer, x) + 1})


@pytest.mark.parametrize("layer", [nn.Linear(1, 1), nn.BatchNorm2d(1), nn.ModuleList(), nn.Sequential()], ids=type)
def test_torchs_own_layers_are_stock(layer):
    assert why_not_stock(layer, [type(layer)]) is None


@pytest.mark.parametrize("is_ported", [False, True])
@pytest.mark.parametrize("place", ["instance", "class", "upstream's class"])
def test_a_wrapped_method_is_noticed_until_it_is_put_back(monkeypatch, place, is_ported):
    layer, x = nn.Tanh(), torch.ones(1)
    if is_ported:
        port_in_place(layer, plus_one)
    owner = {"instance": layer, "class": type(layer), "upstream's class": nn.Tanh}[place]
    before, original = layer(x), owner.forward
    monkeypatch.setattr(owner, "forward", doubled(original))
    assert layer(x) > before
    with pytest.raises(NotCovered, match=r"Tanh\.forward has been replaced"):
        require_stock(layer, [nn.Tanh])
    owner.forward = original
    require_stock(layer, [nn.Tanh])


def test_another_classs_method_is_a_replacement(monkeypatch):
    monkeypatch.setattr(nn.Tanh, "forward", nn.Sigmoid.forward)
    assert why_not_stock(nn.Tanh()) == "Tanh.forward has been replaced"


def test_a_subclass_counts_only_if_asked_and_if_it_inherits_the_methods():
    class Inherits(nn.Tanh):
        pass

    class Overrides(nn.Tanh):
        def forward(self, x):
            return x

    assert why_not_stock(Inherits(), [nn.Tanh]) == "it holds a Inherits"
    assert why_not_stock(Inherits(), [nn.Tanh], subclasses=True) is None
    assert why_not_stock(Overrides(), [nn.Tanh], subclasses=True) == "Overrides.forward has been replaced"


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
@pytest.mark.parametrize("is_global", [False, True])
def test_each_kind_of_hook_is_noticed(monkeypatch, kind, is_global):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
    layer = nn.Tanh()
    layer._is_full_backward_hook = True
    snapshot = Snapshot(layer)
    register = (
        getattr(nn.modules.module, f"register_module_{kind}") if is_global else getattr(layer, f"register_{kind}")
    )
    with register(lambda *_: None):
        assert "hook" in why_not_stock(layer)
        assert (why_not_stock(layer, backward=False) is None) == ("backward" in kind)
        assert why_not_stock(layer, hooks=False) is None
        assert not snapshot.is_current()
    assert why_not_stock(layer) is None
    assert snapshot.is_current()


@pytest.fixture
def model():
    model = nn.Sequential(nn.Linear(2, 1, bias=False), nn.BatchNorm1d(1))
    model[0].rates, model[0].scale = [0.1], torch.ones(1)
    return model


EDITS = {
    "a bias": lambda model: setattr(model[0], "bias", nn.Parameter(torch.ones(1))),
    "an equal parameter": lambda model: setattr(model[1], "weight", nn.Parameter(torch.ones(1))),
    "an equal tensor": lambda model: setattr(model[0], "scale", torch.ones(1)),
    "a tensor for a number": lambda model: setattr(model[1], "eps", torch.ones(2)),
    "a cut": lambda model: setattr(model[0].weight, "data", model[0].weight[:, :1]),
    "new memory": lambda model: setattr(model[0].weight, "data", model[0].weight + 1),
    "a dtype": lambda model: model[0].double(),
    "a setting": lambda model: setattr(model[1], "eps", 1),
    "an item of a list": lambda model: model[0].rates.__setitem__(0, 0.2),
    "a layer": lambda model: model.append(nn.Tanh()),
    "a class": lambda model: setattr(model[1], "__class__", nn.SyncBatchNorm),
    "a method": lambda model: setattr(model, "forward", abs),
    "eval": lambda model: model[1].eval(),
    "frozen": lambda model: model[0].requires_grad_(False),
    "a gradient hook": lambda model: model[0].weight.register_hook(abs),
    "a hook after accumulation": lambda model: model[0].weight.register_post_accumulate_grad_hook(print),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_snapshot_notices_each_edit(model, edit):
    snapshot = Snapshot(model)
    assert snapshot.is_current()
    EDITS[edit](model)
    assert not snapshot.is_current()
    assert has_gradient_hooks(model[0].weight) == ("hook" in edit)


def test_a_snapshot_notices_a_method_of_a_base_class(model, monkeypatch):
    snapshot = Snapshot(model)
    monkeypatch.setattr(nn.BatchNorm1d.__base__, "forward", doubled(nn.BatchNorm1d.forward))
    assert not snapshot.is_current()


def test_training_copying_and_ignored_attributes_are_no_edit(model):
    snapshot = Snapshot(model, ["latest"])
    for _ in range(2):
        model.latest = model(torch.randn(3, 2)).detach()
        model(torch.randn(3, 2)).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        pickle.dumps(copy.deepcopy(model.eval().train()))
        assert snapshot.is_current()


def test_a_model_that_keeps_its_snapshot_is_freed_with_its_last_reference():
    model = nn.Sequential(nn.Tanh())
    model.snapshot = Snapshot(model, ["snapshot"])
    assert model.snapshot.is_current()
    reference = weakref.ref(model)
    del model
    assert reference() is None


def test_both_sides_of_a_parity_check_draw_alike_and_leave_the_random_state(mps):
    def draw():
        return {"both": (torch.rand(3), torch.rand(3, device=mps))}

    states = torch.get_rng_state(), torch.get_device_module(mps).get_rng_state()
    require_parity(draw, draw, 0, mps)
    assert all(map(torch.equal, states, (torch.get_rng_state(), torch.get_device_module(mps).get_rng_state())))


@pytest.mark.parametrize(
    ("ours", "words"),
    [
        (lambda: torch.tensor([1.0, 1.001]), "other results"),
        (lambda: torch.tensor([1.0, torch.nan]), "other results"),
        (lambda: torch.ones(1), "other results"),
        (lambda: [torch.ones(2)] * 2, "other results"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: "text", "could not be compared"),
    ],
)
def test_a_difference_fails_the_parity_check(ours, words):
    with pytest.raises(NotCovered, match=words):
        require_parity(ours, lambda: torch.ones(2), 1e-4, CPU)


def test_a_check_passes_under_torch_func_or_else_is_repeated(model):
    def checked(x):
        check_once(model, None, lambda: require_parity(lambda: torch.rand(2), lambda: torch.rand(2), 0, CPU))
        return x.sum()

    with pytest.raises(NotCovered, match="randomness"):
        torch.func.vmap(checked)(torch.ones(2, 2))
    assert torch.func.grad(checked)(torch.ones(2)).tolist() == [1, 1]


def test_a_check_runs_once_for_each_key(model):
    runs = []

    def fail():
        runs.append("failed")
        raise NotCovered("it differs")

    for _ in range(2):
        assert check_once(model, 1, lambda: runs.append("passed") or 7) == 7
        with pytest.raises(NotCovered, match="it differs"):
            check_once(model, 2, fail)
    assert runs == ["passed", "failed"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_stock_copy_leaves_the_model_and_its_hooks_alone(model, dtype):
    before = copy.deepcopy(model.state_dict())
    port_in_place(model[1], plus_one)
    model[1].register_forward_hook(lambda *_: pytest.fail("The hook was called."))
    twin = stock_copy(model, dtype)
    twin(torch.randn(3, 2, dtype=dtype))
    assert type(twin[1]) is nn.BatchNorm1d
    assert twin[1].num_batches_tracked == 1
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_kernel_that_fails_during_a_parity_check_is_not_kept_quiet():
    with pytest.warns(KernelFallbackWarning) as seen, isolated(CPU):  # noqa: PT031
        warnings.warn("a framework's notice", stacklevel=1)
        warnings.warn("a kernel's fault", KernelFallbackWarning, stacklevel=1)
    assert [str(each.message) for each in seen] == ["a kernel's fault"]
