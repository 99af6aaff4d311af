"""What ``train`` offers upstream, on the fused step."""

import gc
import os
import signal
import weakref

import numpy as np
import pandas as pd
import pyro
import pytest
import scvi
import torch
from lightning.pytorch.callbacks import Callback, EarlyStopping
from lightning.pytorch.loggers import CSVLogger

import mps_sim
from mps_ops import svi
from mps_ports.scvi import Cell2locationMPS, RegressionModelMPS
from stock_cell2location import STOCK, losses, parameters

each_model = pytest.mark.parametrize("cls", STOCK)


def trained(build, cls, *arguments, seed=0, **options):
    torch.manual_seed(seed)
    model = build(cls)
    model.train(*arguments, **options)
    return model


@pytest.mark.parametrize("release", ["2.7", "2.16"])
@pytest.mark.parametrize(("cls", "most"), [(Cell2locationMPS, 17), (RegressionModelMPS, 14)])
def test_launches_and_host_waits_per_step(build, simulate, cls, most, release):
    simulate(release)
    totals = []
    for epochs in (1, 2, 102):
        with mps_sim.count() as counts:
            build(cls, **({"n_groups": 4} if cls is Cell2locationMPS else {})).train(epochs, None)
        totals.append(np.array([counts[kind].total() for kind in ("launch", "sync", "transfer")]))
        assert not counts["via_cpu"]
    launches, waits, transfers = (totals[2] - totals[1]) / 100
    assert launches <= most + 0.01
    assert waits <= 0.01
    assert transfers <= 0.01


@each_model
def test_minibatches_take_one_upload_an_epoch_and_no_new_shapes(build, simulate, cls):
    simulate("2.11")
    runs = []
    for epochs in (1, 2, 6):
        with mps_sim.count() as counts:
            build(cls).train(epochs, 8)
        runs.append(counts)
    assert runs[2]["transfer"].total() - runs[1]["transfer"].total() == 4
    assert runs[2]["sync"].total() == runs[1]["sync"].total()
    assert len(runs[2]["shape"].keys() - runs[1]["shape"].keys()) <= 4


@each_model
@pytest.mark.parametrize("batch_size", [None, 16])
def test_the_same_seed_gives_the_same_result(build, cls, batch_size, device, fused_steps):
    options = {"accelerator": device.type}
    first, again, other = (trained(build, cls, 3, batch_size, seed=seed, **options) for seed in (1, 1, 2))
    assert len(fused_steps) == (27 if batch_size else 9)
    assert torch.equal(parameters(first), parameters(again))
    assert losses(first).tolist() == losses(again).tolist() != losses(other).tolist()


@each_model
def test_the_history_has_stocks_form_and_level(build, cls):
    stock, port = (trained(build, each, 30, 21, lr=0.05, accelerator="cpu") for each in (STOCK[cls], cls))
    for model in (stock, port):
        model.train(2, 21, accelerator="cpu")
    assert port.history.keys() == stock.history.keys()
    pd.testing.assert_frame_equal(port.history["elbo_train"], stock.history["elbo_train"], rtol=1)
    assert losses(port)[-10:].mean() == pytest.approx(losses(stock)[-10:].mean(), rel=0.03)
    assert losses(port)[-10:].mean() < losses(port)[0]
    assert (port.trainer.global_step, port.trainer.current_epoch) == (4, 2)
    assert port.trainer.callback_metrics["elbo_train"] == pytest.approx(losses(port)[-1])


class Witness(Callback):
    def __init__(self):
        self.losses, self.metrics, self.batches, self.means = [], [], [], []

    def on_train_batch_end(self, trainer, plan, outputs, batch, index):
        self.losses.append(outputs["loss"].numpy().item())
        self.batches.append({key: tensor.cpu() for key, tensor in batch.items()})
        self.means.append(plan.module.guide.median()["s_g_gene_add_mean"].sum().item())

    def on_train_epoch_start(self, trainer, plan):
        self.metrics.append(trainer.callback_metrics.get("elbo_train"))


@each_model
def test_callbacks_see_each_step_and_change_nothing(build, adata, cls, fused_steps):
    witness = Witness()
    watched, alone = trained(build, cls, 3, 16, callbacks=[witness]), trained(build, cls, 3, 16)
    assert len(fused_steps) == 18
    assert torch.equal(parameters(watched), parameters(alone))
    np.testing.assert_allclose(losses(watched), losses(alone), rtol=1e-6)
    np.testing.assert_allclose(np.reshape(witness.losses, (3, 3)).mean(1), losses(alone), rtol=1e-6)
    assert [float(metric) for metric in witness.metrics[1:]] == losses(watched)[:2].tolist()
    assert len(set(witness.means)) == 9
    rows = torch.cat([batch["ind_x"] for batch in witness.batches[:3]]).flatten()
    assert sorted(rows.tolist()) == list(range(41)) != rows.tolist()
    assert (torch.cat([batch["X"] for batch in witness.batches[:3]]).numpy() == adata.X[rows.numpy()].toarray()).all()


def test_early_stopping_a_logger_and_a_step_limit(build, tmp_path, fused_steps):
    trained(
        build,
        Cell2locationMPS,
        50,
        callbacks=[EarlyStopping("elbo_train", min_delta=1e9, patience=2, check_on_train_epoch_end=True)],
    )
    assert len(fused_steps) == 3
    logger = CSVLogger(tmp_path)
    trained(build, Cell2locationMPS, 4, logger=logger)
    assert pd.read_csv(f"{logger.log_dir}/metrics.csv")["epoch"].tolist() == [0, 1, 2, 3]
    assert len(losses(trained(build, Cell2locationMPS, 9, 16, max_steps=4))) == 2
    trained(build, Cell2locationMPS, 2, logger=False, enable_progress_bar=False)
    trained(build, Cell2locationMPS, 1, progress_bar_refresh_rate=0)
    assert len(fused_steps) == 3 + 4 + 4 + 2 + 1


def test_the_progress_bar_ends_with_the_last_epoch_and_loss(build, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("LINES", "50")
    model = trained(build, RegressionModelMPS, 150, accelerator="cpu")
    drawings = "".join(capsys.readouterr()).split("\r")
    assert "Epoch 150/150: 100%" in drawings[-1]
    assert f"elbo_train={losses(model)[-1]:.3g}".replace("e+0", "e+") in drawings[-1]


@each_model
@pytest.mark.parametrize("batch_size", [None, 10])
@pytest.mark.filterwarnings("ignore:With train_size")
def test_a_validation_split_is_held_out(build, adata, cls, batch_size, fused_steps, monkeypatch):
    monkeypatch.setattr(scvi.settings, "_seed", 3)
    split = {"train_size": 0.7, "validation_size": 0.2}
    stock = trained(build, STOCK[RegressionModelMPS], 1, batch_size, accelerator="cpu", **split)
    model = trained(build, cls, 2, batch_size, **split)
    for name in ("train_indices", "validation_indices", "test_indices"):
        assert getattr(model, name).tolist() == getattr(stock, name).tolist()
    assert {row for step in fused_steps for row in step.rows} == {*model.train_indices}
    assert {step.weight * len(step.rows) for step in fused_steps} == {29}
    if cls is Cell2locationMPS:
        cells = model.posterior_quantile()["n_s_cells_per_location"].ravel()
        assert (abs(cells - 8) > 1e-4).nonzero()[0].tolist() == sorted(model.train_indices)
    model.export_posterior(adata, {"num_samples": 2})


def test_a_short_last_minibatch_can_be_dropped(build, fused_steps):
    trained(build, RegressionModelMPS, 2, 16, datasplitter_kwargs={"drop_last": True})
    assert [len(step.rows) for step in fused_steps] == [16] * 4


@pytest.mark.parametrize("fused", [True, False])
def test_a_batch_size_that_covers_the_slide_keeps_each_location_with_its_counts(build, fused):
    whole, named = (trained(build, Cell2locationMPS, 2, size, fused=fused) for size in (None, 64))
    assert torch.equal(parameters(whole), parameters(named))


@each_model
def test_an_optimiser_that_is_passed_again_goes_on_where_it_was_on_either_path(build, cls, fused_steps):
    optimiser = pyro.optim.Adam({"lr": 0.01, "betas": (0.8, 0.9)})
    model = build(cls)
    for epochs, fused in ((2, True), (1, False), (3, True), (1, False)):
        model.train(epochs, fused=fused, plan_kwargs={"optim": optimiser})
    assert len(fused_steps) == 5
    assert {int(torch_adam.state_dict()["state"][0]["step"]) for torch_adam in optimiser.optim_objs.values()} == {7}


def test_pyros_optimiser_gets_and_gives_the_moments(build):
    optimiser, model = pyro.optim.Adam({"lr": 0.01}), build(Cell2locationMPS)
    model.train(1, fused=False, plan_kwargs={"optim": optimiser})
    name = "AutoNormal.scales.w_sf"
    with model._scope:
        state = optimiser.get_state()[name]["state"][0]
    first = state["exp_avg"].copy_(1e9 * torch.arange(1.0, 124).view(41, 3)).clone()
    second = state["exp_avg_sq"].fill_(1e20).clone()
    model.train(1, plan_kwargs={"optim": optimiser})
    with model._scope:
        after = optimiser.get_state()[name]["state"][0]
    torch.testing.assert_close(after["exp_avg"], 0.9 * first)
    torch.testing.assert_close(after["exp_avg_sq"], 0.999 * second)


@each_model
@pytest.mark.parametrize("fused", [True, False])
def test_ctrl_c_leaves_a_usable_model(build, adata, mps, tmp_path, monkeypatch, request, cls, fused):
    model, handler, real = build(cls), signal.default_int_handler, scvi.train.PyroTrainingPlan.optimizers
    # A process that a shell starts in the background ignores the signal.
    inherited = signal.signal(signal.SIGINT, handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def optimizers(plan):
        if plan.current_epoch == 4 and not model.is_trained:
            os.kill(os.getpid(), signal.SIGINT)
        return real(plan)

    monkeypatch.setattr(scvi.train.PyroTrainingPlan, "optimizers", optimizers)
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        model.train(100, fused=fused)
    assert signal.getsignal(signal.SIGINT) is handler
    assert (model.is_trained, model.device, len(losses(model)), len(model.train_indices)) == (True, mps, 4, 41)
    model.export_posterior(adata, {"num_samples": 2})
    model.save(tmp_path / "model")
    assert torch.equal(parameters(STOCK[cls].load(tmp_path / "model", adata, accelerator="cpu")), parameters(model))
    model.train(2)
    assert np.isfinite(losses(model)).sum() == 6


@each_model
@pytest.mark.parametrize("epochs", [3, 4, 150], ids=["in the last step", "found by the last loss", "on the way"])
def test_a_non_finite_loss_is_caught_on_the_device(build, cls, device, epochs, monkeypatch):
    good, real = trained(build, cls, 2, accelerator=device.type), svi.Fit.step

    def step(fit, minibatch):
        if fit.state.steps == 2:
            fit.state.first_moments[0, 0] = torch.nan
        real(fit, minibatch)

    monkeypatch.setattr(svi.Fit, "step", step)
    torch.manual_seed(0)
    model = build(cls)
    with pytest.raises(FloatingPointError, match="epoch 4"):
        model.train(epochs, accelerator=device.type)
    assert torch.equal(parameters(model), parameters(good))
    assert np.isfinite(losses(model)).tolist() == [True, True, True, False][:epochs]


def test_a_callback_that_freezes_a_parameter_hands_the_run_to_pyro(build, fused_steps, caplog):
    class Freeze(Callback):
        def on_train_epoch_start(self, trainer, plan):
            if trainer.current_epoch == 2:
                self.parameter = plan.module.guide.locs.m_g_unconstrained.requires_grad_(False)
                self.value = self.parameter.cpu().clone()

    model = trained(build, Cell2locationMPS, 4, callbacks=[freeze := Freeze()])
    assert (len(fused_steps), np.isfinite(losses(model)).sum()) == (2, 4)
    assert torch.equal(freeze.parameter.cpu(), freeze.value)
    assert "because some parameters are frozen" in caplog.text


class InEpoch(Callback):
    def __init__(self, epoch, action):
        self.epoch, self.action = epoch, action

    def on_train_epoch_start(self, trainer, plan):
        if trainer.current_epoch == self.epoch:
            self.action(plan)


def test_a_callback_can_set_any_parameter(build, fused_steps):
    def rebind(plan):
        parameter = plan.module.guide.scales.w_sf_unconstrained
        parameter.data = parameter.data.clone()

    rebound, alone = (
        trained(build, Cell2locationMPS, 3, callbacks=[InEpoch(1, rebind)]),
        trained(build, Cell2locationMPS, 3),
    )
    assert torch.equal(parameters(rebound), parameters(alone))
    assert len(fused_steps) == 6


def test_a_callback_can_set_the_learning_rate(build, fused_steps):
    def stop_learning(plan):
        for adam in plan.optim.optim_objs.values():
            adam.param_groups[0]["lr"] = 0

    stopped = trained(build, Cell2locationMPS, 5, callbacks=[InEpoch(2, stop_learning)])
    assert len(fused_steps) == 5
    assert torch.equal(parameters(stopped), parameters(trained(build, Cell2locationMPS, 2)))


def test_a_callback_that_changes_a_prior_hands_the_run_to_pyro(build, fused_steps, caplog):
    change = InEpoch(2, lambda plan: plan.module.model.N_cells_per_location.fill_(1e4))
    history = losses(trained(build, Cell2locationMPS, 3, callbacks=[change]))
    assert len(fused_steps) == 2
    assert history[2] > 10 * history[1]
    assert "a callback has changed a prior" in caplog.text


@pytest.mark.parametrize("batch_size", [None, 5])
def test_a_callback_can_load_the_validation_rows_and_log_without_loading_the_batch(build, batch_size):
    class Validate(Callback):
        def on_train_batch_end(self, trainer, plan, outputs, batch, index):
            self.log("rows", float(sum(len(held["X"]) for held in trainer.datamodule.val_dataloader())), on_epoch=True)
            assert "_tensors" not in vars(batch)

    model = trained(build, RegressionModelMPS, 1, batch_size, train_size=0.8, callbacks=[Validate()])
    assert model.history["rows_epoch"].iloc[0, 0] == 8


@each_model
def test_training_frees_the_counts_at_once_and_leaves_separate_parameters(build, cls, device, monkeypatch):
    uploads, real = [], svi.Counts._upload

    def upload(*arguments):
        uploads.append(weakref.ref(words := real(*arguments)))
        return words

    monkeypatch.setattr(svi.Counts, "_upload", upload)
    gc.disable()
    try:
        model = trained(build, cls, 1, accelerator=device.type)
        assert uploads[-1]() is None
    finally:
        gc.enable()
    assert all(p.untyped_storage().nbytes() == 4 * p.numel() for p in model.module.parameters())
