import numpy as np
import pytest
import scvi
import torch

from mps_ops import compiler
from mps_ports.scvi import SCVIMPS
from mps_ports.scvi._traced_step import step
from trained_models import OPTIONS, assert_same_run


@pytest.fixture(autouse=True)
def _quiet(recwarn):
    """Lightning and scvi-tools warn about every tiny run."""


@pytest.fixture
def scvi_model(adata):
    """Return a function that sets the data up for a class, and constructs a tiny model from a fixed seed."""
    adata.obs["age"] = np.linspace(-1, 2, adata.n_obs)

    def build(cls=scvi.model.SCVI, setup=None, **options):
        torch.manual_seed(0)
        cls.setup_anndata(adata, **({"batch_key": "batch"} if setup is None else setup))
        return cls(adata, **{"n_hidden": 12, "n_latent": 3, **options})

    return build


@pytest.fixture
def replays(monkeypatch):
    """Let even the shortest run compile its step, and return a list that gets the program of every replay."""
    monkeypatch.setattr(step, "MIN_STEPS", 0)
    programs, replay = [], compiler.Program.replay
    monkeypatch.setattr(compiler.Program, "replay", lambda program: programs.append(program) or replay(program))
    return programs


@pytest.fixture
def both(scvi_model, replays):
    """Return a function that trains with the traced step and with upstream's, compares them, and returns the first."""

    def train(epochs=2, edit=lambda model: None, callbacks=list, settings=None, **options):
        models = []
        for fused in (True, False):
            edit(model := scvi_model(SCVIMPS, **settings or {}))
            model.train(epochs, fused=fused, callbacks=callbacks(), **OPTIONS | options)
            models.append(model)
        assert_same_run(*models)
        return models[0]

    return train
