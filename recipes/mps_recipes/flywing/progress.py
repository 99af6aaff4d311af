"""The recipe's progress bar, in place of Lightning's several."""

import contextlib
from collections.abc import Iterator

# These come through CAREamics, whose releases differ in the Lightning package that they use.
from careamics.careamist import Callback, Trainer

from .._shared.run import Run


class Progress(Callback):
    """Counts the trainer's batches on the run's bar. The trainer must run inside a ``with`` block of ``bar``."""

    def __init__(self, run: Run) -> None:
        self._run = run

    @contextlib.contextmanager
    def bar(self, description: str, unit: str) -> Iterator[None]:
        """Show one bar for the training or prediction inside the block."""
        with self._run.progress(description=description, unit=unit) as self._bar:
            yield

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        self._bar.reset(total=trainer.max_epochs * trainer.num_training_batches - trainer.global_step)

    def on_train_batch_end(self, *_: object) -> None:
        self._bar.update()

    def on_train_epoch_end(self, trainer: Trainer, *_: object) -> None:
        self._bar.set_postfix(epoch=trainer.current_epoch + 1, val_loss=float(trainer.callback_metrics["val_loss"]))

    def on_predict_start(self, trainer: Trainer, *_: object) -> None:
        self._bar.reset(total=sum(trainer.num_predict_batches))

    def on_predict_batch_end(self, *_: object) -> None:
        self._bar.update()
