"""The processes that share a model: which rows each one owns, and what they tell each other on the host."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, distributed

from mps_ops import svi

_Value = TypeVar("_Value")
# A gloo group is freed while the GIL is held, and then waits for its threads. Just after a call, one of those may still
# need the GIL to free that call's tensors, and so the process would hang. Groups are therefore kept until exit.
_closed_groups: list[object] = []


class Processes:
    """All processes of torch.distributed's default group. Each of them must make the same calls, in the same order.

    Everything here goes through a gloo group of its own. That takes no memory on a GPU, and fails as soon as a process
    has gone, where NCCL would wait.

    Args:
        rows: The number of rows of the counts. Each process owns one run of them, and the runs are equally long.
    """

    def __init__(self, rows: int) -> None:
        self._group = distributed.new_group(backend="gloo")
        self.rank, self.count = distributed.get_rank(), distributed.get_world_size()
        bounds = [rows * rank // self.count for rank in range(self.count + 1)]
        self._rows_by_rank = [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
        self.own_rows = self._rows_by_rank[self.rank]

    def largest(self, numbers: Sequence[int]) -> list[int]:
        """Return the largest value that any process has for each of these numbers."""
        tensor = torch.tensor(numbers, dtype=torch.int64)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX, self._group)
        return tensor.tolist()

    def from_first(self, value: _Value) -> _Value:
        """Return the first process's value."""
        box = [value]
        distributed.broadcast_object_list(box, 0, self._group)
        return box[0]

    def differences(self, values: Mapping[str, object]) -> list[str]:
        """Return the keys under which the processes do not all have the same value."""
        everyones = [values] * self.count
        distributed.all_gather_object(everyones, values, self._group)
        return [key for key in values if any(theirs[key] != values[key] for theirs in everyones)]

    @staticmethod
    def _pieces(own: svi.CountModel, matrix: Tensor) -> Iterator[tuple[Tensor, bool]]:
        """Yield each parameter's view of a matrix of shape (2, size), and whether its site is local."""
        for row in matrix:
            for name, piece in own.split(row).items():
                yield piece, own.sites[name].is_local

    def scatter(self, whole: Sequence[Tensor], own: svi.CountModel, matrix: Tensor) -> None:
        """Fill this process's matrix with its own rows of the local sites, and the first process's global sites.

        Args:
            whole: A tensor for each parameter of the whole model.
            own: The model of this process's rows.
            matrix: Of shape (2, ``own.size``), on the device.
        """
        for tensor, (piece, is_local) in zip(whole, self._pieces(own, matrix), strict=True):
            if is_local:
                piece.copy_(tensor.data[self.own_rows])
            else:
                shared = tensor.data.cpu().clone(memory_format=torch.contiguous_format)
                distributed.broadcast(shared, 0, self._group)
                piece.copy_(shared)

    def gather(self, whole: Sequence[Tensor], own: svi.CountModel, matrix: Tensor) -> None:
        """Do the reverse of ``scatter``, so that ``whole``, which is on the host, is complete in every process."""
        for tensor, (piece, is_local) in zip(whole, self._pieces(own, matrix), strict=True):
            parts = [tensor.data[rows] for rows in self._rows_by_rank] if is_local else [tensor.data]
            for owner, part in enumerate(parts):
                # A parameter may be stored transposed, which a broadcast cannot fill.
                buffer = piece.cpu() if owner == self.rank else torch.empty(part.shape)
                distributed.broadcast(buffer, owner, self._group)
                part.copy_(buffer)

    def close(self) -> None:
        """Wait until all processes have got here, and then leave the group."""
        distributed.barrier(self._group)
        distributed.destroy_process_group(self._group)
        _closed_groups.append(self._group)
