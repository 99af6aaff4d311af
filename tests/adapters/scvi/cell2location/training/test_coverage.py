"""Whatever the fused step does not cover goes through Pyro, and the log says why."""

import types

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoDelta
from scvi.train import PyroTrainingPlan

from mps_ports._core.fallback import FALLBACKS
from mps_ports.scvi import Cell2locationMPS, RegressionModelMPS
from mps_ports.scvi._cell2location.pyro_models import StockLocationModel, StockReferenceModel
from stock_cell2location import STOCK, losses


class Subclass(StockLocationModel):
    pass


def with_optimiser(optimiser):
    return {"plan_kwargs": {"optim": optimiser}}


@pytest.fixture
def goes_through_pyro(caplog, fused_steps):
    def check(model, reason, **options):
        model.train(2, accelerator="cpu", **options)
        assert not fused_steps
        assert np.isfinite(losses(model)).sum() == 2
        (record,) = (record for record in caplog.records if record.name.startswith("mps_ports"))
        assert record.levelname == "WARNING"
        assert [record.message.endswith(f"{each}.") for each in FALLBACKS["scvi", "Training"]] == [True]
        assert reason in record.message.partition("slower path, because")[2]

    return check


@pytest.mark.parametrize("cls", STOCK)
def test_the_default_is_fused_and_logs_nothing(build, adata, cls, caplog, fused_steps):
    model = build(cls)
    model.train(2)
    model.export_posterior(adata, {"num_samples": 2})
    assert len(fused_steps) == 2
    assert "mps_ports" not in caplog.text


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"amortised": True}, "guide is AutoAmortised"),
        ({"create_autoguide_kwargs": {"guide_class": AutoDelta}}, "guide is AutoDelta"),
        ({"model_class": Subclass}, "Subclass is not a default model"),
        ({"dropout_p": 1e-9}, "drops counts"),
    ],
)
def test_another_model_or_guide(build, goes_through_pyro, options, reason):
    goes_through_pyro(build(Cell2locationMPS, **options), reason)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (with_optimiser(pyro.optim.ClippedAdam({"lr": 0.01})), "not pyro.optim.Adam"),
        (with_optimiser(pyro.optim.Adam({"lr": 0.01, "weight_decay": 0.1})), "weight_decay"),
        (with_optimiser(pyro.optim.Adam({"lr": 0.01}, {"clip_norm": 10})), "clips"),
        (with_optimiser(pyro.optim.Adam(lambda name: {"lr": 0.01})), "settings for each"),
        ({"plan_kwargs": {"loss_fn": pyro.infer.Trace_ELBO(num_particles=2)}}, "several particles"),
        ({"plan_kwargs": {"loss_fn": pyro.infer.TraceMeanField_ELBO()}}, "TraceMeanField_ELBO"),
        ({"plan_kwargs": {"blocked": ["AutoNormal.locs.alpha_g_phi_hyp"]}}, "blocked"),
        ({"precision": "bf16-mixed"}, "bf16-mixed"),
    ],
)
def test_another_way_to_train(build, goes_through_pyro, options, reason):
    goes_through_pyro(build(RegressionModelMPS), reason, **options)


def test_another_training_plan(build, goes_through_pyro):
    model = build(Cell2locationMPS)
    goes_through_pyro(model, "given a training plan", training_plan=PyroTrainingPlan(model.module))


def test_another_class_of_training_plan(build, goes_through_pyro):
    model = build(Cell2locationMPS)
    model._training_plan_cls = type("Own", (PyroTrainingPlan,), {})
    goes_through_pyro(model, "plan is Own")


def test_a_hook_on_the_model(build, goes_through_pyro):
    model = build(Cell2locationMPS)
    model.module.model.register_forward_hook(lambda *_: None)
    goes_through_pyro(model, "has hooks")


class Edit(pyro.poutine.messenger.Messenger):
    def __init__(self, site, change):
        super().__init__()
        self.site, self.change = site, change

    def _pyro_sample(self, message):
        if message["name"] == self.site:
            self.change(message)


def wider(message):
    message["fn"] = dist.Gamma(message["fn"].concentration * 0.999, message["fn"].rate * 0.999)


def other_mean(message):
    message["fn"] = dist.GammaPoisson(message["fn"].concentration, message["fn"].rate * 1.001)


@pytest.mark.parametrize(
    ("cls", "edit", "reason"),
    [
        (Cell2locationMPS, Edit("w_sf", wider), "site w_sf"),
        (Cell2locationMPS, Edit("data_target", other_mean), "site data_target"),
        (Cell2locationMPS, Edit("data_target", lambda m: m.update(value=m["value"].clamp(max=99))), "site data_target"),
        (Cell2locationMPS, Edit("m_g", lambda message: message.update(scale=2.0)), "site m_g"),
        (Cell2locationMPS, Edit("m_g", lambda _: pyro.factor("pull", torch.zeros(()))), "other sites (pull)"),
        (RegressionModelMPS, Edit("data_target", other_mean), "site data_target"),
        (
            RegressionModelMPS,
            Edit("alpha_g_phi_hyp", lambda m: m.update(fn=dist.LogNormal(m["fn"].rate, 1))),
            "site alpha",
        ),
    ],
)
def test_a_change_in_upstreams_code(build, goes_through_pyro, monkeypatch, cls, edit, reason):
    upstream = StockLocationModel if cls is Cell2locationMPS else StockReferenceModel
    real = upstream.forward

    def forward(*arguments):
        with edit:
            real(*arguments)

    # A new release's method has upstream's own name and globals, so the guard passes it.
    code = forward.__code__.replace(co_qualname=real.__qualname__)
    monkeypatch.setattr(upstream, "forward", types.FunctionType(code, real.__globals__, closure=forward.__closure__))
    goes_through_pyro(build(cls), reason)
