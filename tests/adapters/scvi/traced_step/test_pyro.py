"""The models of cell2location that have no step of their own, against Pyro's step with the same seed."""

import pyro
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import mps_sim
from mps_ports._core.fallback import FALLBACKS
from mps_ports.scvi import Cell2locationMPS, Cell2locationWTAMPS, RegressionModelMPS
from trained_models import assert_same_run

# Before a batch norm, a bias's gradient would be only rounding, which Pyro's Adam turns into whole steps.
AMORTISED = {"amortised": True, "encoder_mode": "single", "encoder_kwargs": {"n_hidden": 8, "use_batch_norm": False}}


def trained(build, cls, settings, epochs=4, **options):
    torch.manual_seed(0)
    model = build(cls, **settings)
    model.train(max_epochs=epochs, enable_progress_bar=False, **options)
    return model


@pytest.mark.parametrize(("cls", "settings"), [(Cell2locationMPS, AMORTISED), (Cell2locationWTAMPS, {})])
def test_a_replay_trains_as_pyro_does_in_few_launches(simulate, build, replays, cls, settings):
    ours = trained(build, cls, settings)
    assert (len(replays), FALLBACKS) == (4, {})
    assert_same_run(ours, trained(build, cls, settings, fused=False))
    with mps_sim.count() as counts:
        replays[0].replay()
    assert counts["launch"].total() < 200
    assert not counts["sync"]


def test_another_optimiser_takes_its_own_step(build, replays):
    def run(**options):
        plan = {"optim": pyro.optim.ClippedAdam({"lr": 0.01})}
        return trained(build, RegressionModelMPS, {}, batch_size=None, plan_kwargs=plan, **options)

    assert_same_run(run(), run(fused=False))
    assert len(replays) == 4


def test_a_run_that_diverges_keeps_its_last_finite_parameters(build, replays):
    def spoil(trainer, plan):
        if trainer.current_epoch == 3:
            next(plan.module.parameters()).data.fill_(torch.nan)

    model = build(Cell2locationWTAMPS)
    with pytest.raises(FloatingPointError, match="stopped in epoch 4"):
        model.train(max_epochs=9, enable_progress_bar=False, callbacks=[LambdaCallback(on_train_epoch_start=spoil)])
    assert replays
    assert all(parameter.isfinite().all() for parameter in model.module.parameters())
