"""Memory, and checkpoints."""

import gc
import re
import signal
import tracemalloc

import anndata
import numpy as np
import pandas as pd
import pyro
import pytest
import scvi
import torch
from scipy import sparse

from helpers import python
from mps_ops.svi import counts as counts_module
from mps_ops.svi import fit
from mps_ports._core.memory import BUDGET
from mps_ports.scvi import Cell2locationMPS, RegressionModelMPS
from mps_ports.scvi._cell2location.training import capacity
from mps_ports.scvi._cell2location.training import step as step_module
from stock_cell2location import STOCK, losses, parameters

each_model = pytest.mark.parametrize("cls", STOCK)


def sparse_slide(spots, genes, each=5):
    random = np.random.default_rng(0)
    rows, columns = np.repeat(np.arange(spots), each), random.integers(genes, size=each * spots)
    adata = anndata.AnnData(sparse.csr_matrix((np.ones(each * spots, "float32"), (rows, columns)), (spots, genes)))
    Cell2locationMPS.setup_anndata(adata)
    return Cell2locationMPS(adata, pd.DataFrame(random.gamma(1, 1, (genes, 2)), adata.var_names), n_groups=2)


def test_sparse_counts_are_never_dense_in_numpy(monkeypatch):
    monkeypatch.setattr(counts_module, "_COUNTS_PER_UPLOAD", 2**16)
    sparse_slide(9, 9).train(1, accelerator="cpu")
    tracemalloc.start()
    try:
        model = sparse_slide(3000, 4000)
        model.train(1, accelerator="cpu")
        model.export_posterior(model.adata, {"num_samples": 5, "batch_size": 3000, "accelerator": "cpu"})
        model.export_posterior(model.adata, {"accelerator": "cpu"}, add_to_obsm=["q05"], use_quantiles=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3000 * 4000 * 4 / 8


def live_bytes(least):
    """Return the size of all tensors' storages that take at least this many bytes."""
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    sizes = {tensor.untyped_storage()._cdata: tensor.untyped_storage().nbytes() for tensor in tensors}
    return sum(size for size in sizes.values() if size >= least)


def test_only_the_parameters_outlive_a_run(tmp_path):
    spots = 5000
    before = live_bytes(4 * spots)
    for epochs in (1, 2):
        model = sparse_slide(spots, 20)
        model.train(epochs, accelerator="cpu", checkpoint_dir=tmp_path)
    # A spot has 7 latent values, each with a location and a scale. Row indices add 5, and moments would add 28.
    assert 14 * 4 * spots <= live_bytes(4 * spots) - before <= 21 * 4 * spots
    model = sparse_slide(spots, 20)
    model.train(1, accelerator="cpu")
    assert model.module.guide.prototype_trace.nodes["w_sf"]["value"].shape == (2, 2)


@pytest.mark.parametrize("fused", [True, False])
def test_the_batch_size_in_a_refusal_works(monkeypatch, fused, fused_steps):
    monkeypatch.setattr(fit, "_PLAIN_BYTES", 0)
    monkeypatch.setenv(BUDGET, "0.003")
    model, options = sparse_slide(1500, 600 if fused else 200, each=300), {"accelerator": "cpu", "fused": fused}
    with pytest.raises(MemoryError, match=BUDGET) as refusal:
        model.train(1, **options)
    assert not model.is_trained
    model.train(1, int(re.search(r"batch_size=(\d+)", str(refusal.value))[1]), **options)
    assert np.isfinite(losses(model)).all()
    assert bool(fused_steps) == fused
    monkeypatch.setenv(BUDGET, "1e-6")
    with pytest.raises(MemoryError, match="No batch_size would do"):
        model.train(1, 10, **options)


@pytest.mark.parametrize(
    ("cls", "storage"),
    [(Cell2locationMPS, "csr"), *((RegressionModelMPS, each) for each in ("csc", "dense on disk", "sparse on disk"))],
)
def test_counts_that_do_not_fit_are_streamed_with_the_same_result(
    adata, signatures, tmp_path, monkeypatch, cls, storage
):
    def train(data):
        torch.manual_seed(0)
        cls.setup_anndata(data, batch_key="batch", labels_key="label")
        model = cls(data, use_average_as_initial=False) if cls is RegressionModelMPS else cls(data, signatures)
        model.train(2, 16)
        return parameters(model)

    expected = train(adata)
    other = adata.copy()
    other.X = {"csc": adata.X.tocsc(), "dense on disk": adata.X.toarray()}.get(storage, adata.X)
    if "disk" in storage:
        other.write_h5ad(tmp_path / "data.h5ad")
        other = anndata.read_h5ad(tmp_path / "data.h5ad", backed="r")
    monkeypatch.setattr(step_module, "choose_storage", lambda *_: capacity.Storage(counts_module.StreamedCounts, True))
    assert torch.equal(train(other), expected)


@each_model
@pytest.mark.parametrize(
    "options", [{"batch_size": None}, {"batch_size": 16, "train_size": 0.8}], ids=["whole", "split"]
)
@pytest.mark.filterwarnings("ignore:With train_size")
def test_a_resumed_run_equals_an_unbroken_one(build, adata, tmp_path, caplog, monkeypatch, cls, options):
    def run(epochs, seed, **more):
        monkeypatch.setattr(scvi.settings, "_seed", seed)
        torch.manual_seed(seed)
        model = build(cls)
        model.train(epochs, **options, **more)
        return model

    unbroken, folder = run(5, seed=1), tmp_path / "deep" / "run"
    run(2, seed=1, checkpoint_dir=folder)
    for seed in (2, 3):
        resumed = run(5, seed=seed, checkpoint_dir=folder, checkpoint_seconds=0)
        assert torch.equal(parameters(resumed), parameters(unbroken))
        pd.testing.assert_frame_equal(resumed.history["elbo_train"], unbroken.history["elbo_train"])
        assert (resumed.is_trained, resumed.device) == (True, unbroken.device)
        assert not hasattr(resumed, "checkpoint_")
    assert re.findall(r"Resuming after epoch (\d)", caplog.text) == ["2", "5"]
    assert torch.equal(parameters(STOCK[cls].load(folder, adata, accelerator="cpu")), parameters(unbroken))


def test_an_adam_that_is_not_covered_resumes_on_the_device(build, tmp_path):
    for epochs in (1, 2):
        model, adam = build(RegressionModelMPS), pyro.optim.Adam({"lr": 0.01, "weight_decay": 0.1})
        model.train(epochs, plan_kwargs={"optim": adam}, checkpoint_dir=tmp_path)
    assert {int(each.state_dict()["state"][0]["step"]) for each in adam.optim_objs.values()} == {2}


def test_a_run_through_pyro_resumes_too(build, tmp_path):
    for epochs, lr in ((2, 0.01), (5, 0.001)):
        model = build(Cell2locationMPS, amortised=True, encoder_kwargs={"n_hidden": 4})
        model.train(epochs, lr=lr, checkpoint_dir=tmp_path)
    states = [adam.state_dict() for adam in model.trainer.lightning_module.optim.optim_objs.values()]
    assert {(int(state["state"][0]["step"]), state["param_groups"][0]["lr"]) for state in states} == {(5, 0.001)}
    assert len(losses(model)) == 5


def test_ctrl_c_writes_a_checkpoint_and_the_same_model_goes_on(build, tmp_path, monkeypatch):
    model, real = build(Cell2locationMPS), fit.Fit.step

    def step(self, minibatch):
        if self.state.steps == 4 and not model.is_trained:
            raise KeyboardInterrupt
        real(self, minibatch)

    monkeypatch.setattr(fit.Fit, "step", step)
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        model.train(9, checkpoint_dir=tmp_path)
    assert len(losses(Cell2locationMPS.load(tmp_path, model.adata))) == 4
    module, frozen = model.module, model.module.guide.locs.m_g_unconstrained.requires_grad_(False)
    before = frozen.cpu().clone()
    model.train(9, checkpoint_dir=tmp_path)
    assert (model.module, len(losses(model))) == (module, 9)
    assert torch.equal(frozen.cpu(), before)


def test_a_later_checkpoint_that_cannot_be_written_does_not_end_the_run(build, tmp_path, monkeypatch, caplog):
    real, saves = torch.save, []

    def save(*arguments):
        saves.append(None)
        if len(saves) in (1, 3):
            raise OSError("No space left on device")
        real(*arguments)

    monkeypatch.setattr(torch, "save", save)
    model = build(Cell2locationMPS)
    with pytest.raises(OSError, match="No space"):
        model.train(500, checkpoint_dir=tmp_path)
    assert (model.is_trained, len(losses(model))) == (True, 1)
    model.train(3, checkpoint_dir=tmp_path, checkpoint_seconds=0)
    assert "Training goes on" in caplog.text
    assert len(losses(Cell2locationMPS.load(tmp_path, model.adata))) == 4


@pytest.mark.slow
def test_a_killed_run_resumes(build, adata, tmp_path):
    adata.write_h5ad(tmp_path / "cells.h5ad")
    script = """
import os, signal, anndata, torch
from mps_ports.scvi import RegressionModelMPS
real, saves = torch.save, []
def save(content, path):
    real(content, path)
    saves.append(path)
    if len(saves) == 4:
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = save
adata = anndata.read_h5ad("cells.h5ad")
RegressionModelMPS.setup_anndata(adata, batch_key="batch", labels_key="label")
torch.manual_seed(0)
RegressionModelMPS(adata).train(9, accelerator="cpu", checkpoint_dir="run", checkpoint_seconds=0)
"""
    result = python("-c", script, cwd=tmp_path)
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert len(losses(RegressionModelMPS.load(tmp_path / "run", adata))) == 3
    torch.manual_seed(0)
    unbroken, resumed = build(RegressionModelMPS), build(RegressionModelMPS)
    unbroken.train(9, accelerator="cpu")
    resumed.train(9, accelerator="cpu", checkpoint_dir=tmp_path / "run")
    torch.testing.assert_close(parameters(resumed), parameters(unbroken))
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["model.pt"]


def test_a_checkpoint_of_something_else_is_refused_and_kept(build, adata, tmp_path):
    model = build(Cell2locationMPS)
    model.train(1, checkpoint_dir=tmp_path / "run")
    model.save(tmp_path / "saved")
    model.train(1)
    written = (tmp_path / "run" / "model.pt").read_bytes()
    for other, folder, options, text in (
        (build(Cell2locationMPS, detection_alpha=200), "run", {}, "another model: see its detection_hyp_prior_alpha"),
        (build(Cell2locationMPS), "run", {"train_size": 0.5}, "another train_size"),
        (model, "run", {}, "trained beyond"),
        (build(Cell2locationMPS), "saved", {}, "no checkpoint"),
        (build(Cell2locationMPS, n_groups=3), "run", {}, "another model"),
    ):
        with pytest.raises(ValueError, match=text):
            other.train(2, checkpoint_dir=tmp_path / folder, **options)
    adata.obs_names = adata.obs_names[::-1]
    with pytest.raises(ValueError, match="other rows"):
        build(Cell2locationMPS).train(2, checkpoint_dir=tmp_path / "run")
    adata.obs_names, adata.X = adata.obs_names[::-1], adata.X[::-1]
    with pytest.raises(ValueError, match="other rows, counts"):
        build(Cell2locationMPS).train(2, checkpoint_dir=tmp_path / "run")
    assert (tmp_path / "run" / "model.pt").read_bytes() == written


def test_a_run_that_diverges_keeps_its_last_good_checkpoint(build, tmp_path):
    build(Cell2locationMPS).train(2, checkpoint_dir=tmp_path)
    with pytest.raises(FloatingPointError):
        build(Cell2locationMPS).train(50, lr=100, checkpoint_dir=tmp_path, checkpoint_seconds=0)
    model = build(Cell2locationMPS)
    model.train(6, checkpoint_dir=tmp_path)
    assert np.isfinite(losses(model)).sum() == 6
