"""Stock cell2location loads what the ports save, and the reverse."""

import anndata
import numpy as np
import pytest
import torch
from cell2location.models import Cell2location, RegressionModel

import mps_sim
from mps_ports.scvi import Cell2locationMPS, RegressionModelMPS

PAIRS = {
    "mapping": (Cell2location, Cell2locationMPS, {"N_cells_per_location": 30}),
    "amortised": (Cell2location, Cell2locationMPS, {"amortised": True}),
    "regression": (RegressionModel, RegressionModelMPS, {"covariates": ["method"]}),
}


@pytest.mark.parametrize("saved_by_stock", [True, False])
@pytest.mark.parametrize("pair", PAIRS)
def test_round_trip(build, adata, tmp_path, pair, saved_by_stock):
    stock, port, options = PAIRS[pair]
    where = {stock: {"accelerator": "cpu"}, port: {}}
    saver, loader = (stock, port) if saved_by_stock else (port, stock)
    model = build(saver, **options)
    model.train(3, **where[saver])
    model.save(tmp_path / "model")
    assert b"mps_ports" not in (tmp_path / "model" / "model.pt").read_bytes()
    expected = model.posterior_quantile(q=0.5, accelerator="cpu")

    loaded = loader.load(tmp_path / "model", adata.copy(), **where[loader])
    assert type(loaded) is loader
    assert loaded.history["elbo_train"].equals(model.history["elbo_train"])
    for site, median in loaded.posterior_quantile(q=0.5, **where[loader]).items():
        np.testing.assert_allclose(median, expected[site], rtol=2e-5, err_msg=site)

    before = {name: parameter.detach().cpu().clone() for name, parameter in loaded.module.named_parameters()}
    loaded.train(1, **where[loader])
    if loader is port:
        steps = [(p.detach().cpu() - before[name]).abs().max() for name, p in loaded.module.named_parameters()]
        # Adam's first step moves each parameter that has a gradient by the learning rate.
        assert 0.0019 < np.quantile(steps, 0.2) <= np.max(steps) < 0.0021


def test_a_failed_save_keeps_the_earlier_file(build, tmp_path, monkeypatch):
    model, folder = build(Cell2locationMPS), tmp_path / "model"
    model.train(1)
    model.save(folder)
    saved = (folder / "model.pt").read_bytes()
    with pytest.raises(ValueError, match="overwrite=True"):
        model.save(folder)

    def disk_full(contents, path):
        open(path, "w").close()  # noqa: PTH123
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", disk_full)
    for target in (folder, tmp_path / "other"):
        with pytest.raises(OSError, match="No space"):
            model.save(target, overwrite=True)
    assert [path.name for path in tmp_path.rglob("*")] == ["model", "model.pt"]
    assert (folder / "model.pt").read_bytes() == saved


def test_the_other_models_file_is_refused(build, adata, tmp_path):
    build(RegressionModelMPS).save(tmp_path / "model")
    with pytest.raises(ValueError, match="different class"):
        Cell2locationMPS.load(tmp_path / "model", adata)


def test_stocks_setup_serves_the_port(adata, signatures):
    Cell2location.setup_anndata(adata, batch_key="batch")
    assert Cell2locationMPS(adata, signatures).summary_stats["n_batch"] == 2


def test_initial_values_for_every_location_load(build, adata, tmp_path):
    model = build(Cell2locationMPS, init_vals={"w_sf": np.full((41, 3), 2.0)})
    model.train(1)
    model.save(tmp_path / "model")
    loaded = Cell2locationMPS.load(tmp_path / "model", adata)
    np.testing.assert_allclose(loaded.posterior_quantile(q=0.5)["w_sf"], 2, rtol=0.01)


def test_loading_onto_the_cpu_leaves_the_gpu_alone(build, adata, tmp_path, simulate):
    model = build(Cell2locationMPS)
    model.train(1)
    model.save(tmp_path / "model")
    with mps_sim.count() as counts:
        assert Cell2locationMPS.load(tmp_path / "model", adata, accelerator="cpu").device.type == "cpu"
    assert not counts["launch"]


def test_a_backed_anndata_stays_readable_after_saving(adata, tmp_path):
    adata.X = adata.X.toarray()
    adata.write_h5ad(tmp_path / "backed.h5ad")
    backed = anndata.read_h5ad(tmp_path / "backed.h5ad", "r+")
    RegressionModelMPS.setup_anndata(backed, labels_key="label")
    RegressionModelMPS(backed, use_average_as_initial=False).save(tmp_path / "model", save_anndata=True)
    assert backed.filename.exists()
    assert backed.to_memory().X.sum() == backed.X[:].sum() == adata.X.sum()


@pytest.mark.parametrize("port", [Cell2locationMPS, RegressionModelMPS])
def test_a_model_loads_before_training_and_without_pyros_store(build, adata, tmp_path, port):
    """scvi-tools saved no store before 1.3."""
    build(port).save(tmp_path / "new")
    model = port.load(tmp_path / "new", adata, accelerator="cpu")
    assert not model.is_trained
    model.train(1, lr=0.1, accelerator="cpu")
    model.save(tmp_path / "old")
    saved = torch.load(tmp_path / "old/model.pt", weights_only=False)
    del saved["model_state_dict"]["pyro_param_store"]
    torch.save(saved, tmp_path / "old/model.pt")
    loaded = port.load(tmp_path / "old", adata, accelerator="cpu")
    np.testing.assert_equal(*(each.posterior_quantile(q=0.05, accelerator="cpu") for each in (loaded, model)))
