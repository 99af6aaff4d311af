"""Runs across two processes, for test_distributed.py: ``python distributed_runs.py RUN...``.

One interpreter does many runs, since importing cell2location is slow and forking is quick. Each run leaves what it saw
in ``RUN.pt``, in the working folder.
"""

import contextlib
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import scvi
import torch
from anndata import AnnData
from lightning.pytorch.callbacks import Callback

from mps_ops.svi import schedule
from mps_ports.scvi import Cell2locationMPS, RegressionModelMPS
from mps_ports.scvi._cell2location.training import distributed
from mps_ports.scvi._cell2location.training.distributed import DistributedStep
from mps_ports.scvi._cell2location.training.step import Cell2locationStep

FORK = {"strategy": "ddp_fork", "device": 2}
REAL_NOISE = DistributedStep._draw_noise


def given_noise(fused, fit):
    """Draw noise for the whole model that depends on the step alone, and keep this process's part."""
    whole = fused._guide.description
    noise = torch.randn(whole.size, generator=torch.Generator().manual_seed(fit.state.steps))
    rows = torch.arange(len(whole.keys))[fused.rows.own_rows]
    fit.state.noise.copy_(torch.cat([site.flatten() for site in whole.select(noise, rows).values()]))


# A spawned process imports this file too, and so gets the same noise.
Cell2locationStep._draw_noise = DistributedStep._draw_noise = given_noise


def build(cls=Cell2locationMPS, seed=0, **options):
    """Return a model of 13 rows. Its third batch lies wholly in the second process."""
    scvi.settings.seed = seed
    rng = np.random.default_rng(0)
    obs = pd.DataFrame({"batch": list("aabababbacbcc"), "label": list("xyzxyzxyzxyzx"), "kit": list("ppqqppqqppqqp")})
    adata = AnnData(rng.poisson(rng.gamma(2, 2, 9), (13, 9)).astype("float32"), obs.rename(index=str))
    if cls is RegressionModelMPS:
        cls.setup_anndata(adata, batch_key="batch", labels_key="label", categorical_covariate_keys=["kit"])
        return cls(adata)
    cls.setup_anndata(adata, batch_key="batch")
    signatures = pd.DataFrame(rng.gamma(1, 1, (9, 3)), adata.var_names)
    return cls(adata, signatures, n_groups=2, detection_mean_per_sample=True, **options)


def parameters(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def train(model, epochs, **options):
    """Train, and return the model's state and the error that ended the run, if any."""
    error = None
    try:
        model.train(epochs, **{"lr": 0.02, "accelerator": "cpu", **options})
    except BaseException as caught:
        error = f"{type(caught).__name__}: {caught}"
    losses = (model.history or {}).get("elbo_train", pd.DataFrame()).to_numpy(float).ravel()
    return {"parameters": parameters(model.module), "losses": losses, "error": error}


def stored(folder):
    """Return the state of the model in a checkpoint."""
    model = Cell2locationMPS.load(folder, build().adata, accelerator="cpu")
    return {"parameters": parameters(model.module), "losses": model.history["elbo_train"].to_numpy(float).ravel()}


@contextlib.contextmanager
def in_second_process(step, action):
    """Call ``action`` with the op core's run before this step, in the second process only."""
    real = DistributedStep._step

    def take_step(fused, fit, minibatch):
        if fused.trainer.global_rank == 1 and fit.state.steps == step - 1:
            action(fit)
        real(fused, fit, minibatch)

    with mock.patch.object(DistributedStep, "_step", take_step):
        yield


def alone_and_shared(cls, epochs, **options):
    return train(build(cls), epochs, **options), train(build(cls), epochs, **options, **FORK)


def full_batch():
    return alone_and_shared(Cell2locationMPS, 6)


def minibatches():
    """The last step of each epoch has one row, so one process has none."""
    return alone_and_shared(Cell2locationMPS, 2, batch_size=4, scale_elbo=0.5)


def regression():
    return alone_and_shared(RegressionModelMPS, 2, batch_size=3, train_size=0.75)


def fast():
    """The loss counts as level at the first look, so both runs must end after six epochs."""
    with mock.patch.multiple(schedule, _HOLD_LIMITS=(3, 3), _RUN_OVER_HOLD=2, _WINDOW_UPDATES=1, _LEVEL_SHARE=9.0):
        return alone_and_shared(Cell2locationMPS, 50, fast=True, lr=0.002, batch_size=7)


def priors_counted_twice():
    real = distributed.prepare_fit
    with mock.patch.object(distributed, "prepare_fit", lambda *arguments: real(*arguments[:-1])):
        return full_batch()


def resumed():
    """Go from two processes to one and back, with other seeds. Then repeat the finished run, and export."""
    unbroken = train(build(), 6, batch_size=7)
    for epochs, seed, where in ((2, 0, FORK), (3, 1, {}), (6, 2, FORK), (6, 3, FORK)):
        result = train(model := build(seed=seed), epochs, batch_size=7, checkpoint_dir="resumed", **where)
    model.export_posterior(model.adata, {"num_samples": 3, "accelerator": "cpu"})
    return unbroken, result, stored("resumed"), model.adata.obsm["q05_cell_abundance_w_sf"].to_numpy()


def real_noise():
    """Record what each process holds in each step."""

    def draw(fused, fit):
        REAL_NOISE(fused, fit)
        local, shared = fit.state.noise.tensor_split([fused._own.local_size])
        on_device = sum(parameter.numel() for parameter in fused.plan.parameters())
        seen = {"local": local, "shared": shared, "rows": fit._path._counts.statistics.rows, "on_device": on_device}
        torch.save(seen | {"sent": len(fit.gradient.shared)}, f"noise {fit.state.steps} {fused.trainer.global_rank}")

    with mock.patch.object(DistributedStep, "_draw_noise", draw):
        train(build(), 2, **FORK)
    return [[torch.load(f"noise {step} {rank}") for rank in (0, 1)] for step in (0, 1)]


def stopped_by(action, folder, **options):
    """Return one process's run of three epochs, and the result and checkpoint of a run that ``action`` stops."""
    with in_second_process(3, action):
        result = train(build(), 10_000, checkpoint_dir=folder, **options, **FORK)
    return train(build(), 3), result, stored(folder)


def ctrl_c():
    return stopped_by(lambda _: os.kill(os.getpid(), signal.SIGINT), "ctrl_c")


def sigterm():
    return stopped_by(lambda _: os.kill(os.getpid(), signal.SIGTERM), "sigterm")


def ctrl_c_in_the_parent():
    parent = os.getpid()
    return stopped_by(lambda _: os.kill(parent, signal.SIGINT), "ctrl_c_in_the_parent")


def killed():
    with in_second_process(5, lambda _: os.kill(os.getpid(), signal.SIGKILL)):
        result = train(model := build(), 9, checkpoint_dir="killed", checkpoint_seconds=0, **FORK)
    checkpoint = stored("killed")
    return train(build(), 3), result, checkpoint, train(build(), 5), train(model, 5, checkpoint_dir="killed")


def diverged():
    """The third update makes one spot's parameter NaN, which is found by the next loss or at the end of the run."""
    with in_second_process(3, lambda fit: fit.state.first_moments[0, 0].fill_(torch.nan)):
        return train(build(), 2), train(build(), 150, **FORK), train(build(), 3, **FORK)


class Witness(Callback):
    """Records what each process sees, and asks only the second one to stop."""

    def __init__(self):
        self.rows = []

    def on_train_batch_end(self, trainer, plan, outputs, batch, index):
        self.rows += batch["ind_x"].flatten().tolist()

    def on_train_epoch_end(self, trainer, plan):
        torch.save((self.rows, parameters(plan.module)), f"witness {trainer.global_rank}")
        trainer.should_stop = trainer.current_epoch == 1 and trainer.global_rank == 1


class Meddler(Callback):
    @torch.no_grad()
    def on_train_epoch_start(self, trainer, plan):
        next(plan.module.parameters()).zero_()


def callbacks():
    alone, watched = train(build(), 2, batch_size=4), train(build(), 9, batch_size=4, callbacks=[Witness()], **FORK)
    seen = [torch.load(f"witness {rank}") for rank in (0, 1)]
    return alone, watched, seen, train(build(), 2, callbacks=[Meddler()], **FORK)


def spawned():
    """Train a model that has trained before, with a checkpoint."""
    results = []
    for where in ({}, {"strategy": "ddp_spawn", "device": 2}):
        train(model := build(), 1)
        results.append(train(model, 3, checkpoint_dir=f"spawned {len(where)}", **where))
        model.export_posterior(model.adata, {"num_samples": 2, "accelerator": "cpu"})
    return *results, stored("spawned 2")


def each_runs_the_script(**where):
    """Every process gets here, with a seed of its own. Then the second builds a model with another prior."""
    rank = int(os.environ.get("LOCAL_RANK", 0))
    alone = train(build(), 3, batch_size=7, strategy="auto", device=1)
    shared = train(build(seed=rank), 3, batch_size=7, checkpoint_dir="script", **where)
    return alone, shared, stored("script"), train(build(detection_alpha=20 + rank), 1, **where)


def ddp():
    return each_runs_the_script(strategy="ddp", device=2)


def torchrun():
    return each_runs_the_script()


if __name__ == "__main__":
    # A process that a shell starts in the background ignores the signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in sys.argv[1:]:
        torch.save(globals()[name](), Path(f"{name}{os.environ.get('LOCAL_RANK', '')}.pt"))
