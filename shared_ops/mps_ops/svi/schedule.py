"""The learning rate's course in a fast fit, and when that fit stops."""

import dataclasses
import math
import statistics
from collections.abc import Iterable

from .model import CountModel

# These lengths count the updates of the parameters that get the fewest.
_MAX_UPDATES, _WARM_UP_UPDATES, _WINDOW_UPDATES = 3000, 8, 10
# The more counts a row has, the more tightly they tie its parameters together. Momentum then needs a number of steps
# that grows with the root of the counts, so the peak rate is held at least that long, within these limits.
_HOLD_PER_ROOT_COUNT, _HOLD_LIMITS = 4.0, (60, 220)
# The whole run is this many times as long as the hold.
_RUN_OVER_HOLD = 4
# The loss has levelled off when its median falls by less than this share from one window of epochs to the next.
_LEVEL_SHARE = 5e-3
# The last rate, as a share of the peak.
_FINAL_RATE = 0.01


@dataclasses.dataclass
class Schedule:
    """Warm up, hold the peak rate until the loss levels off, and then lower it for three times as many epochs.

    Make one with ``for_model``. Every field is a plain number or a list of them, so ``dataclasses.asdict`` gives what
    a checkpoint needs, and ``Schedule(**fields)`` restores it.

    Attributes:
        max_epochs: The run ends here at the latest.
        steps_per_epoch: The number of minibatches in an epoch.
        updates_per_epoch: How often an epoch updates the parameters that it updates least.
        first_check: The epoch after which the losses are first looked at.
        last_epoch: The run ends after this epoch. It starts at ``max_epochs``, and drops when the loss levels off.
        losses: The loss of each step so far.
    """

    max_epochs: int
    steps_per_epoch: int
    updates_per_epoch: int
    first_check: int
    last_epoch: int
    losses: list[float] = dataclasses.field(default_factory=list)

    @classmethod
    def for_model(
        cls, model: CountModel, steps_per_epoch: int = 1, max_epochs: int | None = None, depth: float = math.inf
    ) -> "Schedule":
        """Plan a new run.

        Args:
            model: A local site is updated once an epoch. A model that has none is updated whole at every step, and so
                needs fewer epochs when it has more minibatches.
            steps_per_epoch: The number of minibatches in an epoch.
            max_epochs: By default, as many as update every parameter 3,000 times.
            depth: The mean of the rows' total counts. Fewer counts shorten the run of a model that has local sites.

        Raises:
            ValueError: If ``steps_per_epoch`` or ``max_epochs`` is below 1.
        """
        if steps_per_epoch < 1:
            raise ValueError(f"A fast fit needs at least one step in an epoch, not {steps_per_epoch}.")
        if max_epochs is not None and max_epochs < 1:
            raise ValueError(f"A fast fit plans its learning rate, so max_epochs must be at least 1, not {max_epochs}.")
        updates_per_epoch = 1 if model.local_size else steps_per_epoch
        epochs = max_epochs or math.ceil(_MAX_UPDATES / updates_per_epoch)
        shortest, longest = _HOLD_LIMITS
        hold = min(max(_HOLD_PER_ROOT_COUNT * math.sqrt(depth), shortest), longest) if model.local_size else longest
        return cls(epochs, steps_per_epoch, updates_per_epoch, math.ceil(hold / updates_per_epoch), last_epoch=epochs)

    def with_max_epochs(self, max_epochs: int) -> "Schedule":
        """Return this schedule with another limit. If the loss has levelled off, a higher limit adds no epochs."""
        has_levelled_off = self.last_epoch < self.max_epochs
        last_epoch = min(self.last_epoch, max_epochs) if has_levelled_off else max_epochs
        return dataclasses.replace(self, max_epochs=max_epochs, last_epoch=last_epoch)

    def _epochs_for(self, updates: int) -> int:
        return math.ceil(updates / self.updates_per_epoch)

    @property
    def _next_check(self) -> int | None:
        """The epoch whose end brings the next look at the losses, or None once the rate's course is settled."""
        window = self._epochs_for(_WINDOW_UPDATES)
        first = max(self.first_check, 2 * window)
        checks_done = max(0, (len(self.losses) // self.steps_per_epoch - first) // window + 1)
        epoch = first + checks_done * window
        return epoch if _RUN_OVER_HOLD * epoch < self.last_epoch else None

    def _has_levelled_off(self) -> bool:
        window, steps = self._epochs_for(_WINDOW_UPDATES), self.steps_per_epoch
        recent = self.losses[-2 * window * steps :]
        epoch_losses = [sum(recent[start : start + steps]) for start in range(0, len(recent), steps)]
        # Medians, because a rare draw gives a loss far above the others.
        earlier, later = statistics.median(epoch_losses[:window]), statistics.median(epoch_losses[window:])
        return earlier - later < _LEVEL_SHARE * abs(later)

    def record(self, losses: Iterable[float]) -> None:
        """Take the losses of the next steps, in order. It makes no difference how they are divided among calls."""
        for loss in losses:
            check = self._next_check
            self.losses.append(loss)
            if check and len(self.losses) == check * self.steps_per_epoch and self._has_levelled_off():
                self.last_epoch = _RUN_OVER_HOLD * check

    def needs_losses(self, steps: int) -> bool:
        """Return whether the losses of the first ``steps`` steps must be recorded before another is taken."""
        return (check := self._next_check) is not None and steps >= check * self.steps_per_epoch

    def is_finished(self, steps: int) -> bool:
        """Return whether the run is over after this many steps."""
        return steps >= self.last_epoch * self.steps_per_epoch

    def rate(self, step: int) -> float:
        """Return the learning rate of a step, which counts from 1, as a share of the peak.

        Raises:
            RuntimeError: If the rate depends on losses that have not been recorded.
        """
        if self.needs_losses(step - 1):
            raise RuntimeError(f"The learning rate of step {step} depends on the earlier losses. Record them first.")
        epoch = step / self.steps_per_epoch
        warm_up = min(_WARM_UP_UPDATES / self.updates_per_epoch, self.max_epochs / 10)
        remaining = min(max((1 - epoch / self.last_epoch) / (1 - 1 / _RUN_OVER_HOLD), 0.0), 1.0)
        return min(epoch / warm_up, 1.0) * (_FINAL_RATE + (1 - _FINAL_RATE) * remaining)
