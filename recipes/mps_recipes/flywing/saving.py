"""Save ``model.ckpt`` after every epoch, with what ``--resume`` needs."""

from typing import Any

# These come through CAREamics, whose releases differ in the Lightning package that they use.
from careamics.careamist import Callback, Trainer
from torch import nn

from .._shared.checkpoints import Checkpoints, on_cpu, require_epochs_left, require_same
from .._shared.old_checkpoints import upgrade_flywing

# The entry that the recipe adds to Lightning's checkpoint, which CAREamics ignores.
_KEY = "mps_recipes"
_LOGGED_NAMES = {"training": "train_loss_epoch", "validation": "val_loss"}


class SaveEachEpoch(Callback):
    """Records each epoch's losses, and then writes the checkpoint.

    Args:
        checkpoints: Where to save.
        settings: What a resumed run must share with this one.

    Attributes:
        history: Each epoch's training and validation loss. They are None for epochs whose checkpoint lacks them.
    """

    def __init__(self, checkpoints: Checkpoints, settings: dict[str, object]) -> None:
        self.history: dict[str, list[float | None]] = {name: [] for name in _LOGGED_NAMES}
        self._checkpoints = checkpoints
        self._settings = settings

    def resume_from(self, checkpoint: dict[str, Any], module: nn.Module, epochs: int) -> None:
        """Take over a checkpoint's history, or raise ``ValueError`` if it does not suit this run of ``epochs``."""
        stored = upgrade_flywing(checkpoint)
        require_same(stored["settings"], self._settings)
        try:
            module.load_state_dict(checkpoint["state_dict"])
        except (KeyError, RuntimeError) as error:
            raise ValueError(
                f"Cannot resume: {self._checkpoints.path} holds another network. Give the options of its run."
            ) from error
        self.history = stored["history"]
        require_epochs_left(len(self.history["training"]), epochs)

    def on_train_epoch_end(self, trainer: Trainer, module: nn.Module) -> None:
        epoch = trainer.current_epoch + 1
        if not all(parameter.isfinite().all() for parameter in module.parameters()):
            raise FloatingPointError(
                f"The weights turned NaN in epoch {epoch}. Any earlier checkpoint is kept. Try another --seed."
            )
        # Lightning can end the checkpoint's own epoch a second time when it resumes.
        if epoch > len(self.history["training"]):
            for name, logged_name in _LOGGED_NAMES.items():
                self.history[name].append(float(trainer.callback_metrics[logged_name]))
        with self._checkpoints.file() as path:
            trainer.save_checkpoint(path)

    def on_save_checkpoint(self, _trainer: Trainer, _module: nn.Module, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(on_cpu(checkpoint))
        checkpoint[_KEY] = {"settings": self._settings, "history": self.history}
