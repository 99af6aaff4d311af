"""Stop training when the loss is no longer finite, and go back to the last good parameters."""

import contextlib
import math
from typing import Any

import pyro
import torch
from lightning.pytorch.callbacks import Callback
from torch import Tensor


def _state(module: Any) -> list[Tensor]:
    return [
        *module.parameters(),
        *(buffer for buffer in module.guide.buffers() if buffer.is_floating_point()),
    ]


class DivergenceGuard(Callback):
    """Keeps the parameters that last gave a finite loss.

    It also takes over from Pyro's validation after the first step has passed that. The validation makes the
    host wait hundreds of times a step, and would report a divergence only after the parameters are lost.
    """

    def __init__(self) -> None:
        self.failed_epoch: int | None = None
        self.cleanup = contextlib.ExitStack()
        self._tensors: list[Tensor] = []
        self._before_step: Tensor | None = None
        self._good: Tensor | None = None

    @torch.no_grad()
    def _snapshot(self) -> Tensor:
        return torch.cat([tensor.reshape(-1) for tensor in self._tensors])

    @torch.no_grad()
    def _fail(self, trainer: Any) -> None:
        if self.failed_epoch is None:
            self.failed_epoch = trainer.current_epoch
        trainer.should_stop = True
        if (kept := self._before_step if self._good is None else self._good) is not None:
            for tensor, values in zip(self._tensors, kept.split([t.numel() for t in self._tensors]), strict=True):
                tensor.copy_(values.view_as(tensor))
                tensor.grad = None

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: object) -> None:
        # The guide creates its parameters when it first runs.
        self._tensors = self._tensors or _state(pl_module.module)
        if self.failed_epoch is None and self._tensors:
            self._before_step = self._snapshot()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: object) -> None:
        if self.failed_epoch is not None or not math.isfinite(outputs["loss"]):
            self._fail(trainer)
            return
        if self._good is None:
            self.cleanup.enter_context(pyro.validation_enabled(False))
        self._good = self._before_step

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """No loss follows the last update, so the parameters themselves are checked."""
        if self._tensors and not self._snapshot().isfinite().all():
            self._fail(trainer)

    def raise_if_failed(self) -> None:
        if self.failed_epoch is not None:
            raise FloatingPointError(
                f"Training stopped in epoch {self.failed_epoch + 1}, because the loss or its gradient was no longer "
                "finite. The model holds the last parameters that gave a finite loss: you can save or export it, "
                "or train on with a lower lr."
            )
