"""The model of GeoMx data, from training to a file that stock loads. test_parity.py has its gradients."""

import cell2location.models
import numpy as np
import pytest
import torch
from cell2location.models import Cell2location_WTA

import mps_ports
import mps_sim
from mps_ports._core.fallback import FALLBACKS
from mps_ports.scvi import Cell2locationWTAMPS
from stock_cell2location import losses


@pytest.mark.parametrize("release", ["2.7", "2.11"])
def test_it_trains_and_exports_on_mps_with_the_fused_likelihood(build, adata, simulate, release, tmp_path):
    simulate(release)
    model = build(Cell2locationWTAMPS)
    model.train(8, lr=0.1)
    assert losses(model)[-1] < 0.8 * losses(model)[0]
    with mps_sim.count() as counts:
        model.train(1, batch_size=40)
    assert any("negative_binomial" in name for name in counts["kernel"])
    assert (model.device.type, dict(counts["via_cpu"])) == ("mps", {})
    model.export_posterior(adata, {"num_samples": 3})
    assert (adata.obsm["means_cell_abundance_w_sf"].to_numpy() > 0).all()

    assert not FALLBACKS
    model.save(tmp_path / "model")
    # From scvi-tools 1.5 on, stock's load runs a minibatch, and so fails on every file of this model.
    stock, saved = build(Cell2location_WTA), torch.load(tmp_path / "model/model.pt", "cpu", weights_only=False)
    stock.train(1, accelerator="cpu")
    del saved["model_state_dict"]["pyro_param_store"]
    stock.module.load_state_dict(saved["model_state_dict"])
    assert saved["attr_dict"]["registry_"]["model_name"] == "Cell2location_WTA"
    for loaded in (stock, Cell2locationWTAMPS.load(tmp_path / "model", adata, accelerator="cpu")):
        torch.testing.assert_close(loaded.module.guide.median()["w_sf"], model.module.guide.median()["w_sf"].cpu())


def test_the_patch_covers_it():
    with mps_ports.patch("scvi"):
        assert cell2location.models.Cell2location_WTA is Cell2locationWTAMPS


def test_a_region_without_nuclei_is_refused(build, adata, signatures):
    build(Cell2locationWTAMPS)
    adata.obs["nuclei"] *= np.arange(41) > 0
    with pytest.raises(ValueError, match="must have nuclei and counts"):
        Cell2locationWTAMPS(adata, signatures)
