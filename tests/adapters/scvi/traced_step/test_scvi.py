"""scVI's traced step under each option of train, against upstream's step with the same seed."""

import functools
import inspect

import anndata
import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback, StochasticWeightAveraging
from scipy import sparse
from scvi.dataloaders import DataSplitter
from scvi.model import SCVI
from scvi.module import VAE
from scvi.train import SaveCheckpoint, TrainingPlan, TrainRunner

import mps_ports
import mps_sim
from mps_ops.compiler import lowering
from mps_ports._core.fallback import FALLBACKS, FAST_PATHS
from mps_ports.scvi import SCVIMPS
from mps_ports.scvi._traced_step import step
from trained_models import OPTIONS, assert_same_run

WORK = "scvi", "Training SCVI"


def test_the_default_step_with_validation_and_a_short_last_minibatch(both, replays):
    model = both(
        3, batch_size=13, check_val_every_n_epoch=1, log_every_n_steps=2, plan_kwargs={"n_epochs_kl_warmup": 2}
    )
    assert (len(set(replays)), model.trainer.num_training_batches, FALLBACKS) == (3, 1, {})
    assert WORK in FAST_PATHS


def test_the_kl_weight_and_the_learning_rate_change_without_a_new_trace(both, replays):
    def halve_the_rate(trainer, _):
        trainer.optimizers[0].param_groups[0]["lr"] /= 2

    plan = {"n_epochs_kl_warmup": None, "n_steps_kl_warmup": 7}
    both(3, callbacks=lambda: [LambdaCallback(on_train_epoch_end=halve_the_rate)], plan_kwargs=plan)
    # The first step is eager, and the parity check is a replay.
    assert (len(replays), len(set(replays))) == (9, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"max_steps": 5},
        {"callbacks": lambda: [LambdaCallback(on_train_batch_end=lambda *_: None)]},
        {"plan_kwargs": {"optimizer": "AdamW", "weight_decay": 0.5}},
        {"gradient_clip_val": 0.1},
        {"plan_kwargs": {"optimizer": "Custom", "optimizer_creator": functools.partial(torch.optim.SGD, lr=1e-3)}},
        {"callbacks": lambda: [LambdaCallback(on_after_backward=lambda _, plan: plan.module.px_r.grad.zero_())]},
    ],
)
def test_options_that_act_on_each_step(both, replays, options):
    both(**options)
    assert len(replays) >= 5


def test_a_query_with_layer_norm_trains_only_what_upstream_does(adata, scvi_model, replays):
    reference = scvi_model(SCVIMPS, use_layer_norm="both", use_batch_norm="none", encode_covariates=True)
    reference.is_trained_, query, models = True, adata.copy(), []
    query.obs["batch"] = "new"
    for fused in (True, False):
        torch.manual_seed(0)
        models.append(SCVIMPS.load_query_data(query, reference))
        models[-1].train(2, fused=fused, plan_kwargs={"weight_decay": 0.0}, **OPTIONS)
    assert_same_run(*models)
    assert len(replays) == 6
    weights = [model.module.z_encoder.encoder.fc_layers[0][0].weight[:, :24].cpu() for model in (models[0], reference)]
    assert torch.equal(*weights)


class CountSteps(Callback):
    """Counts the device's work from the start of the second epoch's first step to the start of its last."""

    def on_train_batch_start(self, trainer, plan, batch, index):
        if (trainer.current_epoch, index) == (1, 0):
            self._counting = mps_sim.count()
            self.counts = self._counting.__enter__()
        elif (trainer.current_epoch, index) == (1, 2):
            self._counting.__exit__(None, None, None)


@pytest.mark.parametrize("density", [1, 0.1])
def test_a_step_takes_a_quarter_of_stocks_launches_and_no_wait(simulate, adata, scvi_model, replays, density):
    adata.X = sparse.csr_matrix(adata.X.toarray() * (np.random.default_rng(0).random(adata.shape) < density))
    ours, stock = CountSteps(), CountSteps()
    scvi_model(SCVIMPS).train(2, callbacks=[ours], log_every_n_steps=1, **OPTIONS)
    scvi_model(SCVIMPS).train(2, callbacks=[stock], fused=False, **OPTIONS)
    assert ours.counts["kernel"]["sparse_unpack"] == 2 * (density < 1)
    assert ours.counts["launch"].total() <= min(2 * 55, stock.counts["launch"].total() / 4)
    assert not ours.counts["sync"] + ours.counts["transfer"]


def test_the_patch_gives_upstreams_class_the_traced_step(mps, scvi_model, replays):
    with mps_ports.patch("scvi"):
        model = scvi_model()
        model.train(1, **OPTIONS)
    assert (type(model), model.device, len(replays)) == (SCVI, mps, 3)
    assert (type(model.trainer.lightning_module), type(model.trainer.datamodule)) == (TrainingPlan, DataSplitter)
    assert [len(model.train_indices), len(model.validation_indices)] == [33, 8]


def test_a_short_run_compiles_nothing_and_does_not_warn(scvi_model, replays, monkeypatch, caplog):
    monkeypatch.setattr(step, "MIN_STEPS", 150)
    scvi_model(SCVIMPS).train(2, **OPTIONS)
    assert (replays, "slower path" in caplog.text) == ([], False)
    assert "too few steps" in mps_ports.status()["scvi fallback: Training SCVI"]


def test_early_stopping_and_the_best_checkpoint(scvi_model, replays, tmp_path):
    model, saver = scvi_model(SCVIMPS), SaveCheckpoint(tmp_path, monitor="elbo_validation", load_best_on_end=True)
    stopping = {"early_stopping": True, "early_stopping_patience": 2, "early_stopping_min_delta": 1e3}
    model.train(50, callbacks=[saver], **stopping, **OPTIONS)
    assert (len(model.history["elbo_validation"]), len(replays)) == (3, 12)
    assert float(saver.best_model_score) == pytest.approx(model.history["elbo_validation"].to_numpy(float).min())


def test_min_steps_ends_a_run_at_that_step_and_callbacks_see_the_kl_weight(scvi_model, replays):
    model, stop = scvi_model(SCVIMPS), LambdaCallback(on_train_start=lambda t, _: setattr(t, "should_stop", True))
    model.train(5, min_steps=4, callbacks=[stop], plan_kwargs={"n_epochs_kl_warmup": 4}, **OPTIONS)
    assert (model.trainer.global_step, model.trainer.callback_metrics["kl_weight"]) == (4, 0.25)


@pytest.mark.parametrize("form", ["dense", "csc", "integers", "on disk", "streamed", "fractions"])
def test_every_form_of_the_counts(adata, both, replays, form, tmp_path, monkeypatch, caplog):
    if form == "on disk":
        expected = both()
        adata.write_h5ad(tmp_path / "cells.h5ad")
        torch.manual_seed(0)
        SCVIMPS.setup_anndata(backed := anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r"), batch_key="batch")
        (model := SCVIMPS(backed, n_hidden=12, n_latent=3)).train(2, **OPTIONS)
        return assert_same_run(model, expected)
    if form == "streamed":
        monkeypatch.setenv("MPS_PORTS_MEMORY_GB", "2e-6")
    else:
        X = adata.X
        adata.X = {"dense": X.toarray(), "csc": X.tocsc(), "integers": X.astype("int64"), "fractions": X / 3}[form]
    both()
    assert len(replays) == 6
    assert ("do not fit" in caplog.text) == (form == "streamed")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"accumulate_grad_batches": 2}, "accumulates"),
        ({"callbacks": [GradientAccumulationScheduler({0: 2})]}, "GradientAccumulationScheduler"),
        ({"callbacks": [StochasticWeightAveraging(0.01)]}, "StochasticWeightAveraging"),
    ],
)
def test_accumulated_gradients_take_upstreams_step_on_the_gpu(mps, scvi_model, replays, options, reason):
    model = scvi_model(SCVIMPS)
    model.train(1, **OPTIONS, **options)
    assert (model.device, replays) == (mps, [])
    assert reason in FALLBACKS[WORK][0]


@pytest.mark.parametrize(
    "register",
    [
        lambda module, hook: torch.nn.modules.module.register_module_forward_hook(hook),
        lambda module, hook: module.decoder.register_forward_pre_hook(hook),
        lambda module, hook: module.px_r.register_hook(hook),
        lambda module, hook: module.px_r.register_post_accumulate_grad_hook(hook),
    ],
)
def test_a_hook_is_called_in_every_step_even_if_a_callback_adds_it(scvi_model, replays, register, request):
    steps, model = set(), scvi_model(SCVIMPS)

    def add(trainer, plan):
        if trainer.current_epoch == 1:
            request.addfinalizer(register(plan.module, lambda *_: steps.add(trainer.global_step)).remove)

    model.train(2, callbacks=[LambdaCallback(on_train_epoch_start=add)], **OPTIONS)
    assert (steps, len(replays)) == ({3, 4, 5}, 3)
    assert "hook" in FALLBACKS[WORK][0]


@pytest.mark.parametrize(
    "edit",
    [
        lambda module: module.px_r.requires_grad_(False),
        lambda module: setattr(module.z_encoder.encoder.fc_layers[0][-1], "p", 0.5),
        lambda module: setattr(module.px_r, "data", module.px_r.data * 0),
    ],
)
def test_a_callbacks_edit_leads_to_a_new_trace(both, replays, edit):
    def callbacks():
        return [
            LambdaCallback(on_train_epoch_start=lambda trainer, plan: trainer.current_epoch == 1 and edit(plan.module))
        ]

    both(callbacks=callbacks)
    assert (len(set(replays)), FALLBACKS) == (2, {})


def with_loss(monkeypatch, change):
    """Let ``change(module, loss)`` give VAE's loss, as a new release or a user's subclass might."""
    upstream = VAE.loss

    @functools.wraps(upstream)
    def loss(module, *args, **kwargs):
        output = upstream(module, *args, **kwargs)
        # In older releases the output is frozen.
        object.__setattr__(output, "loss", change(module, output.loss))
        return output

    monkeypatch.setattr(VAE, "loss", loss)


def test_another_loss_is_the_one_that_is_traced(both, replays, monkeypatch):
    with_loss(monkeypatch, lambda module, loss: loss + module.px_r.square().sum())
    both()
    assert len(replays) == 6


def count_calls(module, loss):
    module.calls = getattr(module, "calls", 0) + 1
    return loss * module.calls


def collect(module, loss):
    vars(module).setdefault("losses", []).append(loss.detach())
    return loss * len(module.losses)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda _, loss: loss if loss > 60 else 2 * loss, "reads a tensor's values on the host"),
        (lambda _, loss: loss * np.random.random(), "draws random numbers outside torch"),
        (count_calls, "changes calls in Python"),
        (collect, "changes losses in Python"),
    ],
)
def test_a_step_that_a_replay_cannot_repeat_stays_upstreams(both, replays, monkeypatch, change, reason):
    with_loss(monkeypatch, change)
    both(edit=lambda _: np.random.seed(0))
    assert not replays
    assert reason in mps_ports.status()["scvi fallback: Training SCVI"]


@pytest.mark.parametrize(("table", "name"), [(lowering._ANY_TYPE, "threshold_backward"), (lowering._FLOAT, "addcdiv")])
def test_a_wrong_kernel_fails_the_parity_check(both, monkeypatch, table, name):
    monkeypatch.setitem(
        table, name, table[name].replace("{grad_output}", "1.01f * {grad_output}").replace("/", "* 1.01f /")
    )
    both()
    assert FALLBACKS[WORK] == ["it gives other results than upstream's code"]


@pytest.mark.parametrize("cells", [slice(None), slice(30, 31)])
def test_a_loss_that_is_not_finite_stops_training_with_the_cause(adata, scvi_model, replays, cells):
    adata.obs.iloc[cells, adata.obs.columns.get_loc("age")] = np.nan
    model = scvi_model(SCVIMPS, setup={"continuous_covariate_keys": ["age"]})
    with pytest.raises(ValueError, match=r"became nan in epoch 1\. Check the continuous covariates"):
        model.train(3, **OPTIONS)


def test_a_loss_that_diverges_during_the_replays(scvi_model, replays):
    def spoil(trainer, plan):
        plan.module.px_r.data.fill_(np.nan if trainer.current_epoch == 1 else 0)

    with pytest.raises(ValueError, match="train loss became nan in epoch 2"):
        scvi_model(SCVIMPS).train(3, callbacks=[LambdaCallback(on_train_epoch_start=spoil)], **OPTIONS)


def test_a_minibatch_of_one_cell_names_the_batch_size(scvi_model):
    with pytest.raises(ValueError, match=r"only one cell.*batch_size"):
        scvi_model(SCVIMPS).train(1, train_size=1.0, batch_size=40, enable_progress_bar=False)


@pytest.mark.skipif("ckpt_path" not in inspect.getsource(TrainRunner), reason="this release cannot resume")
def test_a_run_resumes_from_lightnings_checkpoint_with_adams_step_counts(scvi_model, replays, tmp_path):
    models = []
    for fused in (True, False):
        (first := scvi_model(SCVIMPS)).train(1, fused=fused, **OPTIONS)
        first.trainer.save_checkpoint(tmp_path / "last.ckpt")
        models.append(scvi_model(SCVIMPS))
        models[-1].train(2, fused=fused, ckpt_path=tmp_path / "last.ckpt", **OPTIONS)
    assert_same_run(*models)
    assert {float(state["step"]) for state in models[0].trainer.optimizers[0].state.values()} == {6}
