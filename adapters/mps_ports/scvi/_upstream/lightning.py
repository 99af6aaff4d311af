"""The private names of Lightning, most of which are the counters of its loops."""

from types import FrameType
from typing import Any

from ..._core.private import require_attributes

_COUNTERS = (
    "_batches_that_stepped",
    "automatic_optimization.optim_progress.optimizer.step.increment_completed",
    "manual_optimization.optim_step_progress.increment_completed",
    "val_loop.batch_progress.is_last_batch",
)


def count_optimiser_steps(trainer: Any, steps: int) -> None:
    """Count steps that did not go through Lightning's wrappers of the optimisers."""
    loop = trainer.fit_loop.epoch_loop
    if trainer.lightning_module.automatic_optimization:
        progress = loop.automatic_optimization.optim_progress.optimizer.step
    else:
        progress = loop.manual_optimization.optim_step_progress
    for _ in range(steps):
        progress.increment_ready()
        progress.increment_completed()


def count_minibatch(trainer: Any, optimiser_steps: int) -> None:
    """Count a minibatch that Lightning has not seen. The KL warm-up and the logs follow these counts."""
    count_optimiser_steps(trainer, optimiser_steps)
    trainer.fit_loop.epoch_loop._batches_that_stepped += 1


def logging_step(trainer: Any) -> int | None:
    """Return the number under which Lightning would log the current step, or None if it would not log it."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped if trainer._logger_connector.should_update_logs else None


def is_last_validation_batch(trainer: Any) -> bool:
    """Return whether the validation loader has no further batch."""
    return trainer.fit_loop.epoch_loop.val_loop.batch_progress.is_last_batch


def only_checks_iterability(caller: FrameType) -> bool:
    """Return whether Lightning makes an iterator that it will never start. It spares a ``DataLoader`` that."""
    return caller.f_code.co_name == "_check_dataloader_iterable"


def require_counters(trainer: Any) -> None:
    """Raise ``NotCovered`` unless this release has all that the functions above read and move."""
    require_attributes(trainer, "_logger_connector", *(f"fit_loop.epoch_loop.{path}" for path in _COUNTERS))


def start_method(strategy: Any) -> str:
    """Return how a DDP strategy starts its processes: "popen", "spawn" or "fork". It may raise ``NotCovered``."""
    require_attributes(strategy, "_start_method")
    return strategy._start_method
