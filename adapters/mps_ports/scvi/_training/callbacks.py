"""Find out what a run's callbacks and options need to see, since that decides how much work the loop may skip."""

import enum
from collections.abc import Iterable
from typing import Any

from lightning.pytorch import Callback, LightningModule, callbacks

from .._upstream.scvi_tools import SimpleLogger
from .history import ThrottledProgressBar

_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end", "on_validation_batch_start", "on_validation_batch_end")
_GRADIENT_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
_LOSS_CALLBACKS = (callbacks.EarlyStopping, callbacks.Timer, callbacks.ProgressBar, callbacks.LearningRateMonitor)


class CallbackAccess(enum.Enum):
    """The most that the user's callbacks and loggers may read during a run."""

    NONE = enum.auto()
    LOSS = enum.auto()
    MODEL = enum.auto()


def callback_access(all_callbacks: list[Callback], loggers: list[Any], ours: tuple[type, ...] = ()) -> CallbackAccess:
    """Return what these callbacks and loggers may read. Callbacks of the classes in ``ours`` count as reading none."""
    theirs = [callback for callback in all_callbacks if not isinstance(callback, (ThrottledProgressBar, *ours))]
    if not all(isinstance(callback, _LOSS_CALLBACKS) for callback in theirs):
        return CallbackAccess.MODEL
    has_own_logger = any(type(logger) is not SimpleLogger for logger in loggers)
    return CallbackAccess.LOSS if theirs or has_own_logger else CallbackAccess.NONE


def overrides(owner: object, base: type, methods: Iterable[str]) -> list[str]:
    """Return those of these methods that an object has in place of a base class's."""
    return [name for name in methods if getattr(getattr(owner, name), "__func__", None) is not getattr(base, name)]


def _has_hooks(trainer: Any, plan: LightningModule, hooks: Iterable[str]) -> bool:
    # The loop itself calls a monitor of the learning rate.
    others = (each for each in trainer.callbacks if type(each) is not callbacks.LearningRateMonitor)
    return any(overrides(each, Callback, hooks) for each in others) or bool(overrides(plan, LightningModule, hooks))


def watches_gradients(trainer: Any, plan: LightningModule) -> bool:
    """Return whether anything reads or changes the gradients before the optimiser takes them."""
    return _has_hooks(trainer, plan, _GRADIENT_HOOKS) or bool(trainer.gradient_clip_val)


def acts_on_each_step(trainer: Any, plan: LightningModule) -> bool:
    """Return whether Lightning must see each minibatch. Otherwise its work for a step, half of all, can be saved."""
    shares = trainer.limit_train_batches, trainer.limit_val_batches, trainer.val_check_interval
    return (
        _has_hooks(trainer, plan, _BATCH_HOOKS)
        or watches_gradients(trainer, plan)
        # The whole number 1 would mean one minibatch.
        or any(repr(share) != "1.0" for share in shares)
        or trainer.max_steps != -1
        or trainer.accumulate_grad_batches != 1
        or bool(trainer.min_steps)
    )


def monitor_rates(trainer: Any) -> None:
    """Let a monitor of the learning rate see a minibatch that Lightning does not."""
    for callback in trainer.callbacks:
        if type(callback) is callbacks.LearningRateMonitor:
            callback.on_train_batch_start(trainer)
