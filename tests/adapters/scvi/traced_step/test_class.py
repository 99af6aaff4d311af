"""SCVIMPS as a user sets it up, saves and loads it."""

import inspect
import pickle

import numpy as np
import pytest
import torch
from scvi.model import SCANVI, SCVI

from mps_ops.runtime import substituted_operators
from mps_ports.scvi import SCVIMPS

QUIET = {"enable_progress_bar": False, "shuffle_set_split": False}


def test_the_class_needs_no_patch_and_leaves_none(simulate, mps, scvi_model):
    simulate("2.7")
    model = scvi_model(SCVIMPS)
    model.train(1, **QUIET)
    assert model.device == mps
    assert model.posterior_predictive_sample().shape == (41, 24)
    assert not substituted_operators
    assert inspect.signature(SCVIMPS.train) == inspect.signature(SCVI.train)
    assert inspect.signature(SCVIMPS.load) == inspect.signature(SCVI.load)


@pytest.mark.parametrize(("saver", "loader"), [(SCVIMPS, SCVI), (SCVI, SCVIMPS)])
def test_either_class_loads_what_the_other_saves(adata, scvi_model, tmp_path, saver, loader):
    model = scvi_model(saver)
    model.train(2, **QUIET)
    model.save(tmp_path / "model")
    assert b"mps_ports" not in (tmp_path / "model/model.pt").read_bytes()
    loaded = loader.load(tmp_path / "model", adata)
    assert type(loaded) is loader
    assert loaded.history["elbo_train"].equals(model.history["elbo_train"])
    np.testing.assert_allclose(loaded.get_latent_representation(), model.get_latent_representation(), atol=1e-6)


def test_the_class_pickles_and_seeds_scanvi(scvi_model):
    assert pickle.loads(pickle.dumps(SCVIMPS)) is SCVIMPS
    model = scvi_model(SCVIMPS)
    model.train(1, **QUIET)
    labelled = SCANVI.from_scvi_model(model, "label0", labels_key="label")
    assert torch.equal(labelled.module.px_r.cpu(), model.module.px_r.cpu())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda adata: SCVI.setup_anndata(adata, batch_key="cell"), "its own copy"),
        (lambda adata: SCVI.setup_anndata(adata, batch_key="batch", labels_key="cell"), "its own copy"),
        (lambda adata: adata._inplace_subset_var(np.arange(20)), "has 20 genes now, but the model was made for 24"),
    ],
)
def test_data_that_no_longer_fits_the_model_is_refused(adata, scvi_model, change, message):
    adata.obs["cell"] = adata.obs_names
    model = scvi_model(SCVIMPS, setup={"batch_key": "batch", "labels_key": "label"}, dispersion="gene-label")
    change(adata)
    with pytest.raises(ValueError, match=message):
        model.train(1, **QUIET)


def test_importance_weights_are_computed_without_an_unsafe_upload(simulate, scvi_model):
    simulate("2.11")
    model = scvi_model(SCVIMPS)
    model.train(1, **QUIET)
    expression = model.get_normalized_expression(
        n_samples_overall=5, weights="importance", n_mc_samples=2, return_numpy=True
    )
    np.testing.assert_allclose(np.sum(expression, 1), np.ones(5), rtol=1e-5)
