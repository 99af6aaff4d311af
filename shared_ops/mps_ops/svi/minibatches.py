"""The rows of each training step, laid out for the kernels."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclasses.dataclass(eq=False)
class Minibatch:
    """The rows of one step. Each takes a *slot*, which is its position in the kernels' work.

    Attributes:
        slots: Row indices grouped by key, and padded with -1 so that each key fills whole groups.
        device_slots: The same on the device, as int32.
        positions: For every row of the data, ``first_position`` plus its slot. A row that is not in this minibatch
            has a number outside that range. All minibatches of an epoch share this tensor.
        first_position: The number in ``positions`` that stands for slot 0.
        weight: The likelihood scale: n_train / batch_size. It is 0 if this process has no row in the step. Row 0
            then fills the slots, since kernels need some work, but has no position and counts for nothing.
        cache: What has been computed from these rows' counts. It is worth keeping only for a full batch.
    """

    slots: np.ndarray
    device_slots: Tensor
    positions: Tensor
    first_position: int
    weight: float
    cache: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @property
    def is_full_batch(self) -> bool:
        """Whether these are all the training rows, so that every step takes the same ones."""
        return self.weight == 1

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """The row indices without the padding."""
        return self.slots[self.slots >= 0]

    @functools.cached_property
    def device_rows(self) -> Tensor:
        """``rows`` on the device, as int64."""
        return torch.from_numpy(self.rows).to(self.device_slots.device)


def _slots(rows: np.ndarray, keys: np.ndarray, group: int) -> np.ndarray:
    rows = rows[np.argsort(keys[rows], kind="stable")].astype(np.int64)
    if group == 1:
        return rows
    _, rows_per_key = np.unique(keys[rows], return_counts=True)
    padding = -rows_per_key % group
    return np.insert(rows, np.repeat(rows_per_key.cumsum(), padding), -1)


def plan_minibatches(
    steps: Sequence[np.ndarray],
    n_train: int,
    keys: np.ndarray,
    group: int,
    device: torch.device,
    batch_sizes: Sequence[int] | None = None,
) -> list[Minibatch]:
    """Lay out the steps of an epoch in one upload.

    Args:
        steps: The row indices of each step. No row may be in two steps.
        n_train: The number of training rows.
        keys: The model's ``keys``.
        group: The model's ``rows_per_group``.
        device: Where training runs.
        batch_sizes: If several processes share the model, the number of rows that all of them have in each step.
            ``n_train`` then counts all their rows too, and a step may have no row here.
    """
    joined = np.concatenate(steps)
    if len(joined) and not 0 <= joined.min() <= joined.max() < len(keys):
        raise ValueError(f"A step has a row outside the {len(keys)} that there are.")
    slots = [_slots(rows if len(rows) else np.zeros(1, np.int64), keys, group) for rows in steps]
    firsts = np.cumsum([0, *map(len, slots[:-1])]).tolist()
    positions, weights = np.full(len(keys), -1), []
    for rows, own_slots, first, size in zip(steps, slots, firsts, batch_sizes or map(len, steps), strict=True):
        weights.append(n_train / size if len(rows) else 0.0)
        if len(rows):
            (filled,) = np.nonzero(own_slots >= 0)
            positions[own_slots[filled]] = first + filled
    uploaded = torch.from_numpy(np.concatenate([*slots, positions]).astype(np.int32)).to(device)
    *device_slots, device_positions = uploaded.split([*map(len, slots), len(positions)])
    return [
        Minibatch(on_host, on_device, device_positions, first, weight)
        for on_host, on_device, first, weight in zip(slots, device_slots, firsts, weights, strict=True)
    ]
