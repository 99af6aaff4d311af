"""What earlier releases stored still opens.

Each file in released/N comes from the release with version N of the formats, with a model of the data below. All but
the fresh ones had trained for three epochs. Those releases could not pickle a cell2location model straight after
training in one process, but could its module, or a loaded model.
"""

import gzip
import pickle
from importlib import metadata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from anndata import AnnData

from mps_ports.scvi import SCVIMPS, Cell2locationMPS, RegressionModelMPS
from stock_cell2location import losses

# A site, and the first row of its median as that release reported it.
MEDIANS = {
    (1, "mapping"): ("w_sf", [3.9761779, 3.9761138]),
    (1, "regression"): ("per_cluster_mu_fg", [3.9765847, 3.6455443, 3.3158493, 6.6273108, 6.2956200]),
    (2, "mapping"): ("w_sf", [3.9760618, 3.9760504]),
    (2, "regression"): ("per_cluster_mu_fg", [3.9959800, 3.6449130, 3.3154893, 6.6278167, 6.2960790]),
    (2, "two_processes"): ("w_sf", [3.9760792, 3.9762518]),
}
each_version = pytest.mark.parametrize("version", [1, 2])
each_kind = pytest.mark.parametrize("kind", ["mapping", "regression"])


def stored(version, name):
    if version == 2 and name.endswith(("loaded.pkl", "fresh.pkl")) and pd.__version__ < "3":
        pytest.skip("its AnnData was pickled with pandas 3, whose categories pandas 2 cannot read")
    return gzip.decompress((Path(__file__).parent / f"released/{version}/{name}.gz").read_bytes())


def new_model(kind):
    counts = np.arange(30, dtype="float32").reshape(6, 5) * 7 % 11
    adata = AnnData(counts, pd.DataFrame({"label": pd.Categorical(list("ababab"))}, list("uvwxyz")))
    if kind == "regression":
        RegressionModelMPS.setup_anndata(adata, labels_key="label")
        return RegressionModelMPS(adata)
    Cell2locationMPS.setup_anndata(adata)
    return Cell2locationMPS(adata, pd.DataFrame(np.arange(1.0, 11).reshape(5, 2), adata.var_names), n_groups=2)


def assert_released_median(module, version, kind):
    site, expected = MEDIANS[version, kind]
    np.testing.assert_allclose(module.guide.median()[site][0].cpu(), expected, rtol=1e-6)


@each_version
@each_kind
def test_a_checkpoint_resumes_with_its_parameters_and_moments(version, kind, tmp_path, fused_steps):
    (tmp_path / "model.pt").write_bytes(stored(version, f"{kind}_checkpoint.pt"))
    model = new_model(kind)
    model.train(3, checkpoint_dir=tmp_path)
    assert_released_median(model.module, version, kind)
    model.train(5, checkpoint_dir=tmp_path)
    assert (len(fused_steps), np.isfinite(losses(model)).sum()) == (2, 5)
    moments = torch.load(tmp_path / "model.pt", weights_only=False)["attr_dict"]["checkpoint_"]["moments"]
    assert {int(adam["state"][0]["step"]) for adam in moments.values()} == {5}


@each_version
@each_kind
def test_a_pickled_model_trains_on(version, kind, fused_steps):
    model = pickle.loads(stored(version, f"{kind}_loaded.pkl"))
    assert_released_median(model.module, version, kind)
    # anndata 0.13 does not find X in a pickle of 0.12.
    model.adata.X = new_model(kind).adata.X
    model.train(1)
    assert (len(fused_steps), np.isfinite(losses(model)).sum()) == (1, 4)


@each_version
def test_a_pickled_module(version):
    assert_released_median(pickle.loads(stored(version, "regression_module.pkl")), version, "regression")


@each_version
def test_a_pickled_model_that_has_never_run_keeps_its_priors(version):
    old, new = pickle.loads(stored(version, "mapping_fresh.pkl")), new_model("mapping")
    assert type(old) is Cell2locationMPS
    assert [buffer.tolist() for buffer in old.module.buffers()] == [buffer.tolist() for buffer in new.module.buffers()]


# A pickled trainer names private classes of Lightning and scvi-tools, which their older releases lack.
with_trainer = pytest.mark.skipif(metadata.version("scvi-tools") < "1.5", reason="it was pickled with scvi-tools 1.5")


@with_trainer
def test_a_model_that_was_pickled_after_a_run_in_two_processes_trains_on(fused_steps):
    model = pickle.loads(stored(2, "mapping_two_processes.pkl"))
    assert_released_median(model.module, 2, "two_processes")
    model.adata.X = new_model("mapping").adata.X
    model.train(1)
    assert (len(fused_steps), np.isfinite(losses(model)).sum()) == (1, 4)


@with_trainer
def test_a_pickled_scvi_model_trains_on():
    model = pickle.loads(stored(2, "scvi_trained.pkl"))
    assert type(model) is SCVIMPS
    model.adata.X = new_model("mapping").adata.X
    np.testing.assert_allclose(model.get_latent_representation()[0], [-0.09644434, -0.15595503], atol=1e-6)
    model.train(1, train_size=1.0)
    assert len(model.history["elbo_train"]) == 4
