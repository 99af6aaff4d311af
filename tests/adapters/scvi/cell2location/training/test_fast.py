"""``train(fast=True)``. The op core's tests show that its optimiser finds the optimum; these show how it is run."""

import itertools

import numpy as np
import pyro
import pytest
import torch
from lightning.pytorch.callbacks import Callback

import mps_sim
from mps_ops import svi
from mps_ops.svi import schedule
from mps_ports.scvi import Cell2locationMPS, RegressionModelMPS
from stock_cell2location import STOCK, losses, parameters

each_model = pytest.mark.parametrize("cls", STOCK)


@pytest.fixture
def level_at_epoch_four(monkeypatch):
    """The first look at the losses comes after four updates, and finds them level."""
    for name, value in {"_HOLD_LIMITS": (4, 4), "_RUN_OVER_HOLD": 2, "_WINDOW_UPDATES": 2, "_LEVEL_SHARE": 9.0}.items():
        monkeypatch.setattr(schedule, name, value)


def trained(build, cls, *arguments, seed=0, **options):
    torch.manual_seed(seed)
    model = build(cls)
    model.train(*arguments, **options)
    return model


def test_it_gets_further_than_the_default_and_stock_loads_the_result(build, adata, tmp_path):
    fast, default = (trained(build, Cell2locationMPS, 120, fast=fast) for fast in (True, False))
    assert np.median(losses(fast)[-20:]) < 0.8 * np.median(losses(default)[-20:])
    fast.save(tmp_path / "model")
    stock = STOCK[Cell2locationMPS].load(tmp_path / "model", adata, accelerator="cpu")
    assert torch.equal(parameters(stock), parameters(fast))


@each_model
@pytest.mark.parametrize("callbacks", [[], [Callback()]], ids=["alone", "watched"])
def test_it_stops_once_the_loss_has_levelled_off(build, level_at_epoch_four, cls, callbacks):
    model = trained(build, cls, fast=True, callbacks=callbacks)
    assert (len(losses(model)), model.is_trained) == (8, True)


@pytest.mark.parametrize(
    ("cls", "options", "limit"),
    [
        (Cell2locationMPS, {}, 3000),
        (Cell2locationMPS, {"max_epochs": 30_000, "batch_size": 16}, 3000),
        (Cell2locationMPS, {"max_epochs": 5000}, 5000),
        (RegressionModelMPS, {"batch_size": 16}, 1000),
    ],
)
def test_the_limit_on_epochs(build, cls, options, limit):
    assert trained(build, cls, fast=True, max_steps=1, **options).trainer.max_epochs == limit


def test_the_slides_depth_sets_the_first_look_at_the_losses(build, adata, tmp_path):
    adata.X = adata.X * 10
    trained(build, Cell2locationMPS, fast=True, max_steps=1, checkpoint_dir=tmp_path)
    schedule = torch.load(tmp_path / "model.pt", weights_only=False)["attr_dict"]["checkpoint_"]["schedule"]
    assert schedule["first_check"] == np.ceil(4 * np.sqrt(adata.X.sum() / adata.n_obs))


@pytest.mark.parametrize("fast", [True, False])
def test_only_a_fast_run_takes_its_noise_in_opposite_pairs(build, monkeypatch, fast):
    noises, step = [], svi.Fit.step
    monkeypatch.setattr(svi.Fit, "step", lambda fit, rows: (noises.append(fit.state.noise.clone()), step(fit, rows)))
    trained(build, Cell2locationMPS, 5, fast=fast, accelerator="cpu")
    pairs = [torch.equal(one, -other) for one, other in itertools.pairwise(noises[-5:])]
    assert pairs in ([[True, False] * 2, [False, True] * 2] if fast else [[False] * 4])


def test_no_step_waits_for_the_device(build, simulate):
    trained(build, Cell2locationMPS, 1, fast=True)
    waits = []
    for epochs in (5, 25):
        model = build(Cell2locationMPS)
        with mps_sim.count() as counts:
            model.train(epochs, fast=True)
        waits.append(counts["sync"].total())
        assert counts["kernel"]["svi_fast_adam"] == epochs
    assert waits[0] == waits[1]


@each_model
@pytest.mark.parametrize("stop_epoch", [3, 6], ids=["before it levels off", "after"])
def test_a_resumed_run_equals_an_unbroken_one(build, level_at_epoch_four, tmp_path, cls, stop_epoch):
    class Crash(Callback):
        def on_train_epoch_end(self, trainer, plan):
            if trainer.current_epoch == stop_epoch:
                raise ConnectionError

    options = {"fast": True, "batch_size": 16 if cls is Cell2locationMPS else None}
    unbroken = trained(build, cls, **options)
    with pytest.raises(ConnectionError):
        trained(build, cls, checkpoint_dir=tmp_path, checkpoint_seconds=0, callbacks=[Crash()], **options)
    for seed in (1, 2):
        resumed = trained(build, cls, seed=seed, checkpoint_dir=tmp_path, **options)
        assert torch.equal(parameters(resumed), parameters(unbroken))
        assert len(losses(resumed)) == 8


def test_a_run_that_met_its_limit_goes_on_with_a_higher_one(build, level_at_epoch_four, tmp_path):
    for limit, epochs in ((5, 5), (100, 12), (200, 12)):
        assert len(losses(trained(build, Cell2locationMPS, limit, fast=True, checkpoint_dir=tmp_path))) == epochs


def test_ctrl_c_within_a_step_leaves_a_checkpoint_that_resumes(build, level_at_epoch_four, tmp_path, monkeypatch):
    real = svi.FastAdam.update

    def update(optimiser, state, *arguments):
        real(optimiser, state, *arguments)
        if state.steps == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(svi.FastAdam, "update", update)
        with pytest.raises((KeyboardInterrupt, SystemExit)):
            trained(build, Cell2locationMPS, fast=True, checkpoint_dir=tmp_path)
    assert np.isfinite(losses(trained(build, Cell2locationMPS, fast=True, checkpoint_dir=tmp_path))).sum() == 8


def test_a_checkpoint_of_another_kind_of_run_is_refused(build, tmp_path):
    for fast in (True, False):
        trained(build, Cell2locationMPS, 1, fast=fast, checkpoint_dir=tmp_path / str(fast))
        with pytest.raises(ValueError, match=f"a run with fast={fast}"):
            trained(build, Cell2locationMPS, 2, fast=not fast, checkpoint_dir=tmp_path / str(fast))
    with pytest.raises(ValueError, match="another batch_size"):
        trained(build, Cell2locationMPS, 2, 16, fast=True, checkpoint_dir=tmp_path / "True")


class SetLearningRate(Callback):
    def on_train_epoch_start(self, trainer, plan):
        for adam in plan.optim.optim_objs.values():
            adam.param_groups[0]["lr"] = 0.1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lr": 0.01}, "a learning rate or an optimiser"),
        ({"plan_kwargs": {"optim": pyro.optim.Adam({})}}, "a learning rate or an optimiser"),
        ({"fused": False}, "fused=False"),
        ({"num_particles": 2}, "several particles"),
        ({"max_epochs": -1}, "max_epochs must be at least 1"),
        ({"callbacks": [SetLearningRate()]}, "a callback has set the learning rate"),
    ],
)
def test_what_it_cannot_do_is_refused_with_the_cause(build, options, cause):
    with pytest.raises(ValueError, match=cause):
        trained(build, Cell2locationMPS, fast=True, **options)
