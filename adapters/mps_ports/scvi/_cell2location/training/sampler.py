"""The rows of each of cell2location's steps, in an order that a resumed run or another process can repeat."""

import functools
from collections.abc import Iterator

import numpy as np
from scvi.data import AnnDataManager
from scvi.dataloaders import DataSplitter, DeviceBackedDataSplitter

from mps_ops import svi

from ...._core.fallback import require_covered
from ..._training.rows import Batch, Sampler, StepInput, check_loader_options, rows_per_step


def check_splitter(splitter: DataSplitter) -> None:
    """Raise ``NotCovered`` unless the rows are split and loaded in one of scvi-tools' two default ways."""
    require_covered(type(splitter) in (DataSplitter, DeviceBackedDataSplitter), "it has a data splitter of its own")
    check_loader_options(splitter)


class _SortedBatch(Batch):
    """A batch of rows that count from ``first_row``. Its tensors are sorted, as Pyro assumes that a full batch is."""

    def __init__(self, manager: AnnDataManager, minibatch: svi.Minibatch, first_row: int) -> None:
        super().__init__(manager, minibatch)
        self._first_row = first_row

    def _arrays(self) -> dict[str, np.ndarray]:
        arrays = self._manager.create_torch_dataset()[self._first_row + np.sort(self._rows)]
        return arrays if self.minibatch.weight else {key: array[:0] for key, array in arrays.items()}


class SeededSampler(Sampler):
    """Takes upstream's split, and fixes it for the run. The order of the rows depends on ``epoch_seed`` alone.

    Attributes:
        seed: The first epoch's random seed.
        rows: The number of rows in a minibatch that is not cut short.
        own_rows: The rows that this process trains.
    """

    def __init__(self, splitter: DataSplitter, description: svi.CountModel, seed: int) -> None:
        # The device-backed splitter's own setup would make the counts dense.
        DataSplitter.setup(splitter)
        split = [splitter.train_idx, splitter.val_idx, splitter.test_idx]
        if isinstance(splitter, DeviceBackedDataSplitter):
            split = [np.sort(rows) for rows in split]
        splitter.train_idx, splitter.val_idx, splitter.test_idx = splitter.external_indexing = split
        self._manager, self._description, self._in_order = splitter.adata_manager, description, np.sort(split[0])
        self._splitter, self.seed = splitter, seed
        self.rows, self.own_rows = rows_per_step(splitter), slice(0, len(description.keys))
        self._steps = splitter.n_train // self.rows if splitter.drop_last else -(-splitter.n_train // self.rows)

    def __len__(self) -> int:
        return self._steps

    def keep_only(self, own_rows: slice, description: svi.CountModel) -> None:
        """Give this process only its share of each step, numbered as in the ``description`` of its own rows."""
        self.own_rows, self._description = own_rows, description

    def _plan(self, rows: np.ndarray) -> list[svi.Minibatch]:
        """Cut these rows into steps. All processes cut alike, so together they take the steps of a single one."""
        steps = [rows[step * self.rows :][: self.rows] for step in range(self._steps)]
        first, stop, model = self.own_rows.start, self.own_rows.stop, self._description
        own = [step[(first <= step) & (step < stop)] - first for step in steps]
        sizes = [len(step) for step in steps]
        return svi.plan_minibatches(own, len(rows), model.keys, model.rows_per_group, model.device, sizes)

    @functools.cached_property
    def _full_batch(self) -> list[svi.Minibatch]:
        return self._plan(self._in_order)

    @property
    def epoch_seed(self) -> int:
        """The random seed of the current epoch."""
        return self.seed + self._splitter.trainer.current_epoch

    def epoch(self) -> Iterator[StepInput]:
        if self.rows == len(self._in_order):
            minibatches = self._full_batch
        else:
            minibatches = self._plan(np.random.default_rng(self.epoch_seed).permutation(self._in_order))
        for minibatch in minibatches:
            yield _SortedBatch(self._manager, minibatch, self.own_rows.start)
