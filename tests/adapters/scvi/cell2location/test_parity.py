"""At equal parameters and noise, the ELBO and every gradient are upstream's."""

import inspect
import os
import pydoc

import numpy as np
import pyro
import pytest
import torch
from cell2location.models import Cell2location_WTA
from cell2location.models.simplified._cell2location_v3_no_mg_module import (
    LocationModelLinearDependentWMultiExperimentLocationBackgroundNormLevelNoMGPyroModel as NoMGModel,
)

from helpers import relative_error
from mps_ports.scvi import Cell2locationMPS, Cell2locationWTAMPS, RegressionModelMPS
from stock_cell2location import COMMON_CASES, STOCK, SameNoiseAnywhere

OUR_OPTIONS = {
    "fast": bool,
    "fused": bool,
    "checkpoint_dir": str | os.PathLike[str] | None,
    "checkpoint_seconds": float,
}
CHILD_OF_SPREAD = {"m_g_alpha_e_inv": "m_g", "k_r_factors_per_groups": "x_fr_group2fact"}
INITIAL = {"init_vals": {"w_sf": np.full((41, 3), 2.0, "float32")}}
CASES = {
    **COMMON_CASES,
    "initial values": (Cell2locationMPS, INITIAL),
    "amortised": (Cell2locationMPS, {"amortised": True, "encoder_kwargs": {"n_hidden": 8, "dropout_rate": 0.0}}),
    "another model class": (Cell2locationMPS, {"model_class": NoMGModel}),
    "GeoMx": (Cell2locationWTAMPS, {}),
    "regression with covariates": (RegressionModelMPS, {"covariates": ["method", "site"]}),
}


def elbo_and_gradients(model, state, rows, dtype, device="cpu"):
    module = model.module.to(dtype).to(device).eval()
    batch = next(iter(model._make_data_loader(model.adata, batch_size=model.adata.n_obs)))
    (counts, *indices), _ = module._get_fn_args_from_batch(batch)
    indices = [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in indices]
    arguments = [tensor.to(device) for tensor in (counts.to(dtype), *indices)]
    # The first call creates the parameters, the amortised guide's in the default dtype.
    torch.set_default_dtype(dtype)
    try:
        with SameNoiseAnywhere(dtype):
            module.guide(*arguments)
    finally:
        torch.set_default_dtype(torch.float32)
    arguments = [tensor[rows] for tensor in arguments]
    if type(model) is Cell2location_WTA:
        # Stock cannot take a minibatch, because it uses this buffer whole.
        module.model.neg_probe_alpha = module.model.neg_probe_alpha[rows]
    module.eval()
    if not state:
        state.update(module.state_dict())
        state.update({name: p.detach() + 0.2 * torch.randn_like(p) for name, p in module.named_parameters()})
    module.load_state_dict(state | {name: kept for name, kept in module.named_buffers() if "neg_probe" in name})
    with SameNoiseAnywhere(dtype):
        loss = pyro.infer.Trace_ELBO().differentiable_loss(module.model, module.guide, *arguments)
    names, parameters = zip(*module.named_parameters(), strict=True)
    return dict(zip(("loss", *names), (loss, *torch.autograd.grad(loss, parameters)), strict=True))


def cancelled(case, name, gradients):
    """Return the least size against which a parameter's gradient is measured.

    The amortised guide centres a site on its prior's mean, which torch computes as concentration / rate. A parent that
    sets only the prior's spread is a factor of both. So the child's gradient, which is thousands of times larger,
    reaches that parent twice with opposite signs, and leaves its float32 rounding behind. Stock has the same error.
    Over eight seeds it was up to 1.1e-6 of the child's gradient. With the bound of 1e-4, this allows 3e-6.
    """
    child = CHILD_OF_SPREAD.get(name.rpartition(".")[2].removesuffix("_unconstrained"))
    if case != "amortised" or child is None:
        return 0.0
    return 0.03 * gradients[f"_guide.locs.{child}_unconstrained"].norm().item()


def worst_error(build, case, rows, dtype, device="cpu", prepare=lambda model: model):
    port, options = CASES[case]
    state = {}
    expected = elbo_and_gradients(prepare(build(port._upstream, **options)), state, rows, torch.float64)
    actual = elbo_and_gradients(prepare(build(port, **options)), state, rows, dtype, device)
    assert actual.keys() == expected.keys()
    assert len(expected) > 15
    return max(relative_error(actual[name], expected[name], cancelled(case, name, expected)) for name in expected)


@pytest.mark.parametrize("rows", [np.arange(41), np.array([30, 2, 17, 5, 8])], ids=["full batch", "minibatch"])
@pytest.mark.parametrize("case", CASES)
def test_float64(build, case, rows):
    assert worst_error(build, case, rows, torch.float64) < 1e-11


@pytest.mark.parametrize("case", CASES)
def test_float32_on_the_device(build, case, mps):
    assert worst_error(build, case, np.arange(41), torch.float32, mps) < 1e-4


def test_a_wrong_likelihood_fails_those_bounds(build, mps, monkeypatch):
    from mps_ports.scvi._cell2location.pyro_models import LocationModel

    right = LocationModel._likelihood
    monkeypatch.setattr(LocationModel, "_likelihood", lambda *args: (right(*args)[0], right(*args)[1] * 1.01))
    assert worst_error(build, "two batches", np.arange(41), torch.float32, mps) > 1e-3


@pytest.mark.parametrize("port", STOCK)
def test_a_dispersion_that_would_overflow_is_floored(build, port):
    """In float32, one over the square of exp(-60) is infinite."""
    model, state = build(port), {}
    elbo_and_gradients(model, state, np.arange(41), torch.float32)
    state["_guide.locs.alpha_g_inverse_unconstrained"][0, 0] = -60
    results = elbo_and_gradients(model, state, np.arange(41), torch.float32)
    assert all(result.isfinite().all() for result in results.values())


@pytest.mark.parametrize("port", STOCK)
def test_help_shows_our_options(port):
    shown = inspect.signature(port.train).parameters
    assert {name: p.annotation for name, p in shown.items() if p.kind is p.KEYWORD_ONLY} == OUR_OPTIONS
    assert all(pydoc.render_doc(port.train).count(f"{name}: ") == 2 for name in OUR_OPTIONS)


def test_pretraining_without_the_counts(build):
    def without_counts(model):
        model.module.model.training_wo_observed = True
        return model

    assert worst_error(build, "initial values", np.arange(41), torch.float64, prepare=without_counts) < 1e-11


@pytest.mark.parametrize("port", STOCK)
def test_training_through_pyro_on_the_cpu_follows_stock(build, port):
    histories = []
    for cls, options in ((STOCK[port], {}), (port, {"fused": False})):
        torch.manual_seed(0)
        model = build(cls)
        model.train(15, lr=0.02, accelerator="cpu", **options)
        histories.append(model.history["elbo_train"].to_numpy(float))
    np.testing.assert_allclose(*histories, rtol=2e-5)
    assert histories[1][-1] < histories[1][0]


@pytest.mark.parametrize("port", STOCK)
def test_signatures_are_upstreams(port):
    def parameters(method):
        found = inspect.signature(method).parameters.values()
        return [(p.name, p.kind, p.default) for p in found if p.name not in OUR_OPTIONS]

    assert issubclass(port, STOCK[port])
    for name, method in inspect.getmembers(STOCK[port], inspect.isroutine):
        if name == "__init__" or not name.startswith("_"):
            assert parameters(getattr(port, name)) == parameters(method), name
