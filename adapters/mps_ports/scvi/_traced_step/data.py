"""Keep a model's registered data on the device, so that a step needs only its row numbers."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scvi import REGISTRY_KEYS
from scvi.data import AnnDataManager
from torch import Tensor

from mps_ops import svi
from mps_ops.runtime import slices

from ..._core.memory import capacity
from .._all_models.counts import check_counts
from .._training.storage import largest_tensor_bytes, smallest_storage, warn_of_streaming

# A field with at least this many columns is stored as packed counts, if it holds counts.
_MIN_COUNT_COLUMNS = 16
_VALUES_PER_UPLOAD = 2**22


def _as_tensor(array: Any, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(array)
    return (tensor.float() if tensor.dtype == torch.float64 and device.type == "mps" else tensor).to(device)


def misfits(manager: AnnDataManager) -> dict[str, str]:
    """Return, by field, how the AnnData has changed so that the model's layers no longer fit it."""
    found = {}
    for key in manager.data_registry:
        state = manager.get_state_registry(key)
        if key == REGISTRY_KEYS.X_KEY and "n_vars" in state:
            if (genes := manager.get_from_registry(key).shape[1]) != state.n_vars:
                found[key] = f"The AnnData has {genes:,} genes now, but the model was made for {state.n_vars:,}."
        elif "categorical_mapping" in state or "n_cats_per_key" in state:
            sizes = state.n_cats_per_key if "n_cats_per_key" in state else [len(state.categorical_mapping)]
            codes = np.asarray(manager.get_from_registry(key))
            if codes.shape[1] != len(sizes) or ((codes < 0) | (codes >= sizes)).any():
                found[key] = (
                    "The AnnData has batches, labels or covariates now that the model was not made for. A later call "
                    "of setup_anndata does that. Give each model its own copy of the AnnData."
                )
    return found


class Data:
    """The fields that upstream's loader gives, such as the counts and the batch of each cell.

    Args:
        manager: What holds them.
        device: Where training runs.
    """

    def __init__(self, manager: AnnDataManager, device: torch.device) -> None:
        self._manager, self._device = manager, device
        self._dataset = manager.create_torch_dataset()

    def _on_host(self, dataset: Any, rows: np.ndarray) -> dict[str, np.ndarray]:
        """A file on disk gives its rows in rising order, whatever was asked for."""
        if not self._manager.adata.isbacked:
            return dataset[rows]
        in_order, positions = np.unique(rows, return_inverse=True)
        return {key: array[positions] for key, array in dataset[in_order].items()}

    def load(self, rows: np.ndarray) -> dict[str, Tensor]:
        """Return some rows as upstream's loader reads them, on the device."""
        return {key: _as_tensor(array, self._device) for key, array in self._on_host(self._dataset, rows).items()}

    def _dataset_of(self, *keys: str) -> Any:
        dtypes = self._dataset.keys_and_dtypes
        return self._manager.create_torch_dataset(data_and_attributes={key: dtypes[key] for key in keys})

    def _as_counts(self, key: str, step_rows: int) -> Callable[[Tensor], Tensor] | None:
        matrix = self._dataset.data[key]
        matrix = matrix.to_numpy() if isinstance(matrix, pd.DataFrame) else matrix
        if not (isinstance(matrix, np.ndarray) or sparse.issparse(matrix) or self._manager.adata.isbacked):
            return None
        matrix = matrix.tocsr() if sparse.issparse(matrix) else matrix
        try:
            statistics = check_counts(matrix, may_be_zero=True)
        except ValueError:
            return None
        if statistics.largest >= 2**31 or step_rows * statistics.genes > svi.COUNTS_PER_LAUNCH:
            return None
        if (kind := smallest_storage(statistics, step_rows, self._device)) is None:
            return None
        counts = kind(matrix, statistics, np.zeros(statistics.rows, np.int8), self._device)
        # A storage that is on the device uses only the number of the host's rows.
        return lambda rows: counts.dense(np.empty(len(rows)), rows, torch.float32)

    def _as_table(self, key: str, example: Tensor) -> Callable[[Tensor], Tensor] | None:
        length, dataset = self._manager.adata.n_obs, self._dataset_of(key)
        if length * example.nbytes > min(largest_tensor_bytes(self._device), capacity(self._device) / 4):
            return None
        table = example.new_empty(length, *example.shape[1:])
        for piece in slices(length, max(1, _VALUES_PER_UPLOAD // max(1, example.numel()))):
            table[piece] = _as_tensor(dataset[np.arange(piece.start, piece.stop)][key], self._device)
        return functools.partial(table.index_select, 0)

    def upload(self, step_rows: int) -> None:
        """Put each field that fits on the device, unless that is done."""
        if hasattr(self, "_readers"):
            return
        readers = {}
        for key, example in self.load(np.arange(1)).items():
            may_be_counts = (
                example.dtype == torch.float32 and example.dim() == 2 and example.numel() >= _MIN_COUNT_COLUMNS
            )
            readers[key] = (may_be_counts and self._as_counts(key, step_rows)) or self._as_table(key, example)
        if streamed := [key for key, reader in readers.items() if not reader]:
            warn_of_streaming(self._device)
        self._readers, self._streamed = readers, self._dataset_of(*streamed) if streamed else None

    def streamed(self, rows: np.ndarray) -> dict[str, Tensor]:
        """Return these rows of the fields that did not fit, on the device."""
        arrays = {} if self._streamed is None else self._on_host(self._streamed, rows)
        return {key: _as_tensor(array, self._device) for key, array in arrays.items()}

    def gather(self, rows: Tensor, streamed: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return what ``load`` would, given the rows as int32 on the device and the result of ``streamed``."""
        return {key: reader(rows) if reader else streamed[key].clone() for key, reader in self._readers.items()}


class Inputs:
    """The tensors through which a replay gets one minibatch. They keep their memory from step to step."""

    def __init__(self, data: Data, minibatch: svi.Minibatch) -> None:
        self._data = data
        with torch.inference_mode(False):
            self._rows, self._streamed = minibatch.device_slots.clone(), data.streamed(minibatch.slots)
            # A storage may make tensors for itself on its first read of a size, which a trace must not see.
            self.batch()

    def fill(self, minibatch: svi.Minibatch) -> None:
        self._rows.copy_(minibatch.device_slots)
        if self._streamed:
            for key, values in self._data.streamed(minibatch.slots).items():
                self._streamed[key].copy_(values)

    def batch(self) -> dict[str, Tensor]:
        return self._data.gather(self._rows, self._streamed)
