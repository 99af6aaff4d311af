"""What ``train(fast=True)`` changes in a fused run: the optimiser, and when the run ends."""

import dataclasses
from typing import Any

from mps_ops import svi

from ...._core.fallback import NotCovered


def fast_refusal(reason: NotCovered | str) -> ValueError:
    """Return the error for a fast run that would need Pyro, which has no such optimiser."""
    return ValueError(f"fast=True cannot be used, because {reason}. Change that, or train without fast=True.")


class FastRun:
    """The schedule of a fast run, which may have begun in an earlier call of ``train``.

    Args:
        model: The op core's version of the model.
        steps_per_epoch: The number of minibatches in an epoch.
        max_epochs: The most epochs in total, or None for the schedule's default.
        depth: The mean of the rows' total counts.
        checkpoint: The state in the checkpoint that the run resumes from. It is empty for a new run.

    Raises:
        ValueError: If ``max_epochs`` is below 1, or the checkpoint's epochs had another number of steps.
    """

    def __init__(
        self,
        model: svi.CountModel,
        steps_per_epoch: int,
        max_epochs: int | None,
        depth: float,
        checkpoint: dict[str, Any],
    ) -> None:
        self.schedule = svi.Schedule.for_model(model, steps_per_epoch, max_epochs, depth)
        if checkpoint:
            earlier = dataclasses.replace(self.schedule, **checkpoint["schedule"])
            if earlier.steps_per_epoch != steps_per_epoch:
                raise ValueError("The checkpoint's fast run had another batch_size. Use that, or a new checkpoint_dir.")
            self.schedule = earlier.with_max_epochs(self.schedule.max_epochs)
        self._epochs_done, self.first_step = checkpoint.get("epochs", 0), len(self.schedule.losses)

    @property
    def epochs_in_this_call(self) -> int:
        """The epochs that this call will run; fewer once the loss plateaus."""
        return max(0, self.schedule.last_epoch - self._epochs_done)

    def is_final(self, epochs: int) -> bool:
        """Return whether the run ends after this many epochs in total, however high a later call's limit is."""
        return self.schedule.last_epoch < self.schedule.max_epochs and epochs >= self.schedule.last_epoch

    def record(self, losses: list[float]) -> None:
        """Give the schedule those of this call's ``losses`` that it has not seen yet."""
        self.schedule.record(losses[len(self.schedule.losses) - self.first_step :])

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint keeps under "schedule"."""
        return dataclasses.asdict(self.schedule)
