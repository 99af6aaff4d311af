import numpy as np
import pandas as pd
import pyro
import pytest
from anndata import AnnData
from scipy import sparse

# This also mends the import of cell2location in these tests.
from mps_ports.scvi._cell2location.training.step import Cell2locationStep


@pytest.fixture(autouse=True)
def _fresh_store():
    """Empty Pyro's store, which the stock models of all tests share."""
    pyro.clear_param_store()


@pytest.fixture
def adata():
    """Return 41 rows of 24 genes, in two batches, with three labels and two covariates."""
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.gamma(2, 2, 24) * rng.gamma(5, 0.2, (41, 24)))
    obs = {
        name: pd.Categorical([f"{name}{i // step % levels}" for i in range(41)])
        for name, step, levels in (("batch", 1, 2), ("label", 2, 3), ("method", 5, 2), ("site", 7, 3))
    }
    return AnnData(
        sparse.csr_matrix(counts.astype("float32")),
        pd.DataFrame(obs, index=[f"spot{i}" for i in range(41)]),
        pd.DataFrame(index=[f"gene{i}" for i in range(24)]),
    )


@pytest.fixture
def signatures(adata):
    return pd.DataFrame(np.random.default_rng(1).gamma(1, 1, (adata.n_vars, 3)), adata.var_names, ["B", "T", "DC"])


@pytest.fixture
def build(adata, signatures):
    """Return a function that sets the data up for a model class, stock or ported, and constructs it."""

    def build(cls, batch_key="batch", covariates=None, **options):
        if "Regression" in cls.__name__:
            cls.setup_anndata(adata, batch_key=batch_key, labels_key="label", categorical_covariate_keys=covariates)
            return cls(adata, **options)
        geomx = {}
        if "WTA" in cls.__name__:
            adata.obs["nuclei"] = np.arange(41) % 7 + 5.0
            adata.obsm["probes"] = np.random.default_rng(2).poisson(2, (41, 5)).astype("float32")
            geomx = {"nuclei_key": "nuclei", "neg_probes_key": "probes"}
        cls.setup_anndata(adata, batch_key=batch_key, categorical_covariate_keys=covariates, **geomx)
        return cls(adata, signatures, **options)

    return build


@pytest.fixture
def fused_steps(monkeypatch):
    """Return a list that collects the minibatch of every fused step."""
    steps, real = [], Cell2locationStep.training_step

    def training_step(step, batch, index):
        steps.extend([batch.minibatch] if step._fit else [])
        return real(step, batch, index)

    monkeypatch.setattr(Cell2locationStep, "training_step", training_step)
    return steps
