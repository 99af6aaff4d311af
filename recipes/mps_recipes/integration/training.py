"""Train scVI with the tutorial's settings, so that a stopped run can go on."""

import math
import time
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from anndata import AnnData
from lightning.pytorch import Callback, LightningModule, Trainer
from scvi.model._utils import get_max_epochs_heuristic

from mps_ports.scvi import SCVIMPS

from .._shared.checkpoints import Checkpoints, require_epochs_left, require_same
from .._shared.run import Run
from .cells import Columns

# An epoch can take less time than writing a checkpoint does, so one is written at most this often.
_CHECKPOINT_SECONDS = 10
_TRAINING_SHARE = 0.9


class Settings(NamedTuple):
    """The defaults are the tutorial's. No ``epochs`` means the number that scvi-tools picks for so many cells."""

    genes: int = 1200
    latent_dimensions: int = 10
    epochs: int | None = None
    batch_size: int = 128
    warm_up_epochs: int = 400
    learning_rate: float = 1e-3


QUICK = Settings(epochs=40, warm_up_epochs=5, learning_rate=5e-3)


class _Resumable(Callback):
    """Shows the run's progress, writes its checkpoints, and goes on from an earlier one.

    Attributes:
        losses: The negative ELBO of each finished epoch, an earlier run's included.
        held_out_losses: The same for the held-out cells. It is NaN where an earlier run did not score them.
    """

    def __init__(
        self, run: Run, checkpoints: Checkpoints, earlier: dict[str, Any] | None, settings: dict[str, object]
    ) -> None:
        self._run, self._checkpoints, self._earlier, self._settings = run, checkpoints, earlier, settings
        self._written_at = -math.inf
        self.losses: list[float] = list(earlier["losses"]) if earlier else []
        self.held_out_losses: list[float] = list((earlier or {}).get("held_out_losses", [math.nan] * len(self.losses)))

    def on_fit_start(self, trainer: Trainer, plan: LightningModule) -> None:
        if self._earlier:
            trainer.optimizers[0].load_state_dict(self._earlier["optimiser"])
            # The weight of the KL divergence follows the number of the epoch.
            progress = trainer.fit_loop.epoch_progress.current
            progress.ready = progress.started = progress.processed = progress.completed = len(self.losses)
        self._bar = self._run.progress(description="Training", total=trainer.max_epochs, unit="epoch")
        self._bar.update(len(self.losses))

    def on_train_epoch_start(self, trainer: Trainer, plan: LightningModule) -> None:
        """Give each epoch random numbers of its own, so that a resumed run gives what an unbroken one does."""
        torch.manual_seed(self._run.seed + len(self.losses))

    def on_train_epoch_end(self, trainer: Trainer, plan: LightningModule) -> None:
        self.losses.append(float(trainer.callback_metrics["elbo_train"]))
        self.held_out_losses.append(float(trainer.callback_metrics["elbo_validation"]))
        self._bar.set_postfix(loss=self.losses[-1], refresh=False)
        self._bar.update()
        if time.monotonic() - self._written_at > _CHECKPOINT_SECONDS or len(self.losses) == trainer.max_epochs:
            state = {"module": plan.module.state_dict(), "optimiser": trainer.optimizers[0].state_dict()}
            losses = {"losses": self.losses, "held_out_losses": self.held_out_losses}
            self._checkpoints.save({**state, **losses, "settings": self._settings})
            self._written_at = time.monotonic()

    def on_fit_end(self, trainer: Trainer, plan: LightningModule) -> None:
        self._bar.close()


def _what_must_not_change(run: Run, adata: AnnData, columns: Columns, settings: Settings) -> dict[str, object]:
    codes = [adata.obs[column].cat.codes.to_numpy() for column in (columns.batch, *columns.covariates)]
    checksum = 0
    for array in (adata.X.sum(0), adata.X.sum(1), *codes):
        checksum = zlib.crc32(np.ascontiguousarray(array, float), checksum)
    return {
        "--batch-key": columns.batch,
        "--covariate": list(columns.covariates),
        "--genes": settings.genes,
        "--latent-dimensions": settings.latent_dimensions,
        "--batch-size": settings.batch_size,
        "--warm-up-epochs": settings.warm_up_epochs,
        "--quick": run.quick,
        "--seed": run.seed,
        "data set": f"{adata.n_obs:,} cells with the checksum {checksum:08x}",
    }


def fit(
    run: Run, adata: AnnData, columns: Columns, settings: Settings, checkpoints: Checkpoints
) -> tuple[SCVIMPS, list[float], list[float]]:
    """Return the trained model, and the negative ELBO of each epoch for the training and the held-out cells."""
    epochs, fixed = (
        settings.epochs or get_max_epochs_heuristic(adata.n_obs),
        _what_must_not_change(run, adata, columns, settings),
    )
    if earlier := checkpoints.load():
        require_same(earlier["settings"], fixed)
        require_epochs_left(len(earlier["losses"]), epochs)
    torch.manual_seed(run.seed)
    SCVIMPS.setup_anndata(adata, batch_key=columns.batch, categorical_covariate_keys=list(columns.covariates) or None)
    model = SCVIMPS(adata, n_latent=settings.latent_dimensions)
    if earlier:
        model.module.load_state_dict(earlier["module"])

    order = np.random.default_rng(run.seed).permutation(adata.n_obs)
    n_train = math.ceil(_TRAINING_SHARE * adata.n_obs)
    # Batch norm cannot train on a last minibatch of one or two cells.
    n_train -= left_over if (left_over := n_train % settings.batch_size) < 3 else 0
    resumable = _Resumable(run, checkpoints, earlier, fixed)
    model.train(
        epochs,
        accelerator=run.device.type,
        devices=[run.device.index] if run.device.index else "auto",
        batch_size=settings.batch_size,
        datasplitter_kwargs={"external_indexing": [order[:n_train], order[n_train:], order[:0]]},
        plan_kwargs={"lr": settings.learning_rate, "n_epochs_kl_warmup": settings.warm_up_epochs},
        check_val_every_n_epoch=1,
        callbacks=[resumable],
        enable_progress_bar=False,
    )
    return model, resumable.losses, resumable.held_out_losses
