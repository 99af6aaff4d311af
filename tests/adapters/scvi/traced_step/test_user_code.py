"""Plans, modules and callbacks that a user has written, each against upstream's step with the same seed."""

import copy
import gc
import pickle
import types

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from scvi.train import TrainingPlan
from torchmetrics import MeanAbsoluteError

import mps_ports
from mps_ops import compiler
from mps_ports._core.fallback import FALLBACKS
from mps_ports.scvi import SCVIMPS
from mps_ports.scvi._traced_step.data import Data
from trained_models import OPTIONS

SCALE = 1


def with_plan(step=None, **members):
    """Return an edit that gives a model a plan, which calls ``step(plan, loss)`` after upstream's step."""

    def training_step(plan, batch, index):
        loss = TrainingPlan.training_step(plan, batch, index)
        return loss if (output := step(plan, loss)) is None else output

    members |= {"training_step": training_step} if step else {}
    return lambda model: setattr(model, "_training_plan_cls", type("Plan", (TrainingPlan,), members))


def in_the_second_epoch(edit):
    def hook(trainer, plan):
        if trainer.current_epoch == 1:
            edit(trainer, plan)

    return lambda: [LambdaCallback(on_train_epoch_start=hook)]


def reason():
    return mps_ports.status()["scvi fallback: Training SCVI"]


def replace_adam(trainer, plan):
    trainer.optimizers = [torch.optim.Adam(plan.parameters(), lr=0.002, eps=0.01, weight_decay=1e-6)]


def reload_adam(trainer, plan):
    (optimiser,) = trainer.optimizers
    optimiser.load_state_dict(optimiser.state_dict())
    optimiser.param_groups[0]["lr"] = 0.002


def switch_to_sgd(trainer, plan):
    trainer.optimizers = [torch.optim.SGD(plan.parameters(), lr=0.001)]


@pytest.mark.parametrize("edit", [replace_adam, reload_adam, switch_to_sgd])
def test_a_callback_may_change_the_optimiser(both, replays, edit):
    both(callbacks=in_the_second_epoch(edit))
    assert (len(set(replays)), FALLBACKS) == (2, {})


def test_callbacks_see_the_gradients_and_what_the_steps_return(both, replays):
    seen = []

    def note(trainer, plan, output, batch, index):
        seen.append([output["loss"], output["name"], plan.module.px_r.grad.clone()])

    plan = with_plan(lambda _, loss: {"loss": loss, "name": len("scVI")})
    both(edit=plan, callbacks=lambda: [LambdaCallback(on_train_batch_end=note)])
    torch.testing.assert_close(seen[:6], seen[6:], rtol=1e-4, atol=1e-5)
    assert len(replays) == 6


def test_a_validation_step_may_return_anything(both):
    def validation_step(plan, batch, index):
        TrainingPlan.validation_step(plan, batch, index)
        return {"counts": batch["X"]}

    seen = []
    note = LambdaCallback(on_validation_batch_end=lambda trainer, plan, output, *_: seen.append(output["counts"]))
    both(1, with_plan(validation_step=validation_step), lambda: [note], check_val_every_n_epoch=1)
    assert seen[0].shape == (8, 24)
    assert torch.equal(*seen)


def test_a_one_cycle_schedule_counts_each_minibatch(both, replays):
    def configure_optimizers(plan):
        adam, steps = TrainingPlan.configure_optimizers(plan)["optimizer"], plan.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(adam, 0.01, total_steps=steps, cycle_momentum=False)
        return [adam], [{"scheduler": schedule, "interval": "step"}]

    both(edit=with_plan(configure_optimizers=configure_optimizers))
    assert len(replays) == 6


def test_a_plan_that_accumulates_gradients_by_hand(both):
    def training_step(plan, batch, index):
        plan.manual_backward(TrainingPlan.training_step(plan, batch, index))
        if index == 2:
            plan.optimizers().step()
            plan.optimizers().zero_grad()

    both(edit=with_plan(training_step=training_step, automatic_optimization=False))
    assert "accumulate" in reason()


def test_a_plan_without_the_kl_warm_up(both):
    def training_step(plan, batch, index):
        return plan.forward(batch, loss_kwargs=plan.loss_kwargs)[2].loss

    def logs(plan):
        plan.log("epochs", float(plan.current_epoch))

    both(edit=with_plan(training_step=training_step, on_train_epoch_end=logs), plan_kwargs={"n_epochs_kl_warmup": 1})
    assert "kl_weight" in reason()


def test_the_trainers_epoch_is_not_frozen(both, replays):
    both(edit=with_plan(lambda plan, loss: loss if plan.trainer.current_epoch == 0 else loss.mul(1).mul_(2)))
    assert (len(set(replays)), FALLBACKS) == (2, {})


@pytest.mark.parametrize(
    ("holder", "read", "edit"),
    [
        ({"loss": [1]}, lambda holder: holder["loss"][0], lambda holder: holder["loss"].insert(0, 2)),
        (types.SimpleNamespace(scale=1), lambda holder: holder.scale, lambda holder: setattr(holder, "scale", 2)),
        (torch.tensor(1), int, lambda holder: holder.fill_(2)),
    ],
)
def test_a_callbacks_edit_inside_an_attribute_leads_to_a_new_trace(both, replays, holder, read, edit):
    plan = with_plan(
        lambda plan, loss: loss if read(plan._holder) == 1 else loss.mul(1).mul_(2),
        on_fit_start=lambda plan: setattr(plan, "_holder", copy.deepcopy(holder)),
    )
    both(edit=plan, callbacks=in_the_second_epoch(lambda _, plan: edit(plan._holder)))
    assert (len(set(replays)), FALLBACKS) == (2, {})


class Settings:
    gain = 1


@pytest.mark.parametrize("place", ["a global", "a closure", "an object", "a class"])
def test_a_callbacks_edit_of_a_variable_leads_to_a_new_trace(both, replays, monkeypatch, place):
    local, settings = 1, Settings()

    def follow_the_epoch(trainer, _):
        nonlocal local
        scales = {"a global": 1, "a closure": 1, "an object": 1, "a class": 1, place: 1 + trainer.current_epoch}
        local, settings.scale = scales["a closure"], scales["an object"]
        monkeypatch.setattr(Settings, "gain", scales["a class"])
        monkeypatch.setitem(globals(), "SCALE", scales["a global"])

    plan = with_plan(
        lambda _, loss: loss if SCALE * local * settings.scale * Settings.gain == 1 else loss.mul(1).mul_(2)
    )
    both(edit=plan, callbacks=lambda: [LambdaCallback(on_train_epoch_start=follow_the_epoch)])
    assert (len(set(replays)), FALLBACKS) == (2, {})


def count(plan, loss):
    plan.notes["steps"] += 1


def keep_latest(plan, loss):
    plan.latest = loss.detach()


def update_metric(plan, loss):
    plan.error.update(loss.detach(), torch.zeros_like(loss))


@pytest.mark.parametrize(
    ("step", "read", "cause"),
    [
        (count, lambda plan: plan.notes["steps"], "changes notes"),
        (lambda plan, loss: plan.notes["all"].append(loss.detach()), lambda plan: plan.notes["all"], "changes notes"),
        (keep_latest, lambda plan: plan.latest, "changes latest"),
        (update_metric, lambda plan: plan.error.compute(), "metric that it does not log"),
    ],
)
def test_what_a_step_keeps_in_its_plan_is_kept_in_each_step(both, step, read, cause):
    def on_fit_start(plan):
        plan.notes, plan.error = {"steps": 0, "all": []}, MeanAbsoluteError().to(plan.device)

    seen = []
    both(edit=with_plan(step, on_fit_start=on_fit_start, on_fit_end=lambda plan: seen.append(read(plan))))
    torch.testing.assert_close(*seen)
    assert cause in reason()


def test_a_step_that_counts_outside_its_plan_counts_each_step_once(both):
    steps, array = 0, np.zeros(1)

    def step(plan, loss):
        nonlocal steps
        steps += 1
        array[0] += 1

    both(edit=with_plan(step))
    assert steps == array[0] == 12


def test_a_step_that_collects_or_prints_its_loss_does_so_each_time(both, capsys):
    numbers, elsewhere = [], torch.nn.Identity()
    both(edit=with_plan(lambda _, loss: numbers.append(loss.item())))
    assert numbers[:6] == numbers[6:]
    both(edit=with_plan(lambda _, loss: print(loss)))
    assert capsys.readouterr().out.count("tensor(") == 12
    both(edit=with_plan(lambda plan, loss: setattr(elsewhere, "loss", loss.detach())))
    assert "keeps a tensor" in reason()


def test_a_trained_model_holds_nothing_of_the_run_and_trains_on(scvi_model, monkeypatch):
    monkeypatch.setattr("mps_ports.scvi._traced_step.step.MIN_STEPS", 0)
    (model := scvi_model(SCVIMPS)).train(1, **OPTIONS)
    gc.collect()
    assert not any(type(each) in (Data, compiler.Program) for each in gc.get_objects())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(twin.module.state_dict(), model.module.state_dict())
    model.train(1, **OPTIONS)
    assert (len(model.history["elbo_train"]), FALLBACKS) == (2, {})
