"""Stop training when the loss is no longer finite, and go back to the last good parameters."""

import contextlib
import math

import pyro
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback


class _Snapshot:
    """A copy of every tensor that training changes, made in one launch."""

    @torch.no_grad()
    def __init__(self, module: torch.nn.Module) -> None:
        stored = (parameter for _, parameter in pyro.get_param_store().named_parameters())
        buffers = (buffer for buffer in module.get_submodule("_guide").buffers() if buffer.is_floating_point())
        self._tensors = list({id(tensor): tensor for tensor in (*module.parameters(), *stored, *buffers)}.values())
        self.values = torch.cat([tensor.reshape(-1) for tensor in self._tensors])

    @torch.no_grad()
    def restore(self) -> None:
        for tensor, values in zip(self._tensors, self.values.split([t.numel() for t in self._tensors]), strict=True):
            tensor.copy_(values.view_as(tensor))
            tensor.grad = None


class DivergenceGuard(Callback):
    """Keeps the parameters that last gave a finite loss.

    It also takes over from Pyro's validation after the first step has passed that. The validation makes the
    host wait hundreds of times a step, and would report a divergence only after the parameters are lost.
    """

    def __init__(self) -> None:
        self.failed_epoch: int | None = None
        # The fused step guards itself, on the device.
        self.is_active = True
        self.cleanup = contextlib.ExitStack()
        self._before_step: _Snapshot | None = None
        self._good: _Snapshot | None = None

    def stop(self, trainer: Trainer, epoch: int) -> None:
        """End the run, and remember the first epoch that failed."""
        if self.failed_epoch is None:
            self.failed_epoch = epoch
        trainer.should_stop = True

    def has_finite_parameters(self, pl_module: LightningModule) -> bool:
        """Return whether all parameters are finite, unless the fused step sees to that."""
        return not self.is_active or bool(_Snapshot(pl_module.module).values.isfinite().all())

    def _fail(self, trainer: Trainer) -> None:
        self.stop(trainer, trainer.current_epoch)
        if kept := self._good or self._before_step:
            kept.restore()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        if self.is_active and self.failed_epoch is None:
            self._before_step = _Snapshot(pl_module.module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: dict[str, torch.Tensor], *_: object
    ) -> None:
        if not self.is_active:
            return
        if self.failed_epoch is not None or not math.isfinite(outputs["loss"]):
            self._fail(trainer)
            return
        if self._good is None:
            self.cleanup.enter_context(pyro.validation_enabled(False))
        self._good = self._before_step

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check the parameters themselves, since no loss follows the last update."""
        if not self.has_finite_parameters(pl_module):
            self._fail(trainer)

    def raise_if_failed(self) -> None:
        """Raise a FloatingPointError if the run was stopped."""
        if self.failed_epoch is not None:
            raise FloatingPointError(
                f"Training stopped in epoch {self.failed_epoch + 1}, because the loss or its gradient was no longer "
                "finite. The model holds the last parameters that gave a finite loss: you can save or export it, "
                "or train on with a lower lr."
            )
