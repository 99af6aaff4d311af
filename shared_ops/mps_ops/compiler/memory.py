"""Follow the memory of a running function, and give each state of it a buffer of the graph."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .graph import METAL_TYPES, Buffer, Loop, NotTraceable, Step, View, load


def _flat(storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    """Return all of some memory as a tensor of one axis, which autograd does not know."""
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def _new_buffer(tensor: Tensor) -> Buffer:
    return Buffer(tensor.dtype, tensor.untyped_storage().nbytes() // tensor.element_size())


def _view(tensor: Tensor, buffer: Buffer) -> View:
    if tensor.dtype != buffer.dtype:
        raise NotTraceable("it reads a tensor's memory as another dtype")
    return View(buffer, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


@dataclass
class _Storage:
    """The buffer that some memory holds now and, if the memory is older than the trace, the one that it held first."""

    latest: Buffer
    first: Buffer | None = None
    is_read: bool = False


class Memory:
    """Maps tensors to views. It keeps no tensor alive, so tracing takes about as much memory as running does.

    Attributes:
        steps: The steps so far.
    """

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._storages: dict[StorageWeakRef, _Storage] = {}
        self._saved: dict[StorageWeakRef, tuple[Tensor, Tensor]] = {}
        self._constants: list[Tensor] = []

    def _storage(self, tensor: Tensor) -> _Storage:
        key = StorageWeakRef(tensor.untyped_storage())
        if key not in self._storages:
            buffer = _new_buffer(tensor)
            self._storages[key] = _Storage(buffer, buffer, is_read=True)
        return self._storages[key]

    def add(self, step: Step) -> None:
        self.steps.append(step)
        for buffer in step.writes():
            buffer.writers.append(step)

    def keep(self, constant: Tensor) -> Tensor:
        """Keep a tensor that was made during the trace and never changes, and return it."""
        self._constants.append(constant)
        return constant

    def read(self, tensor: Tensor) -> View:
        storage = self._storage(tensor)
        storage.is_read = True
        return _view(tensor, storage.latest)

    def draft(self, tensor: Tensor) -> View:
        """Return the tensor's view of a buffer that stands for no memory yet."""
        return _view(tensor, _new_buffer(tensor))

    def allocate(self, tensor: Tensor) -> View:
        """Note a tensor whose memory is new."""
        buffer = _new_buffer(tensor)
        self._storages[StorageWeakRef(tensor.untyped_storage())] = _Storage(buffer)
        return _view(tensor, buffer)

    def save(self, tensor: Tensor) -> None:
        """Call this before a tensor is written to, so that ``restore`` can put back what was there before the trace."""
        key = StorageWeakRef(tensor.untyped_storage())
        if self._storage(tensor).first and key not in self._saved:
            flat = _flat(tensor.untyped_storage(), tensor.dtype)
            self._saved[key] = flat, flat.clone()

    def restore(self) -> None:
        for flat, values in self._saved.values():
            flat.copy_(values)

    def overwrite(self, tensor: Tensor, reads_it: bool) -> tuple[View, tuple[Step, ...]]:
        """Return the view that a write in place fills, and the steps that the writer must follow.

        Args:
            tensor: What is written to.
            reads_it: Whether the writer needs the earlier values in that same memory.
        """
        storage, buffer = self._storage(tensor), _new_buffer(tensor)
        earlier = storage.latest
        if _view(tensor, buffer).is_whole and not reads_it:
            storage.latest = buffer
        elif storage.is_read:
            storage.latest = buffer
            self.add(_copy_loop(earlier, View.contiguous(buffer, (earlier.size,))))
        storage.is_read = False
        return _view(tensor, storage.latest), tuple(storage.latest.writers)

    def made(self) -> list[StorageWeakRef]:
        """Return the memory of the tensors that the function has made."""
        return [key for key, storage in self._storages.items() if not storage.first]

    def updates(self) -> list[Loop]:
        """Give each outside buffer its tensor, and return the loops that write the changed ones back."""
        loops = []
        for key, storage in self._storages.items():
            if not (first := storage.first):
                continue
            if key.expired():
                raise NotTraceable("it replaces a tensor that it keeps between calls")
            first.tensor = _flat(torch.UntypedStorage._new_with_weak_ptr(key.cdata), first.dtype)
            if storage.latest is not first and first.size:
                last = storage.latest.writers[-1]
                # The shape of the last write lets its expression move into the update.
                is_one_loop = isinstance(last, Loop) and not last.fold and last.out.is_whole
                out = last.out.over(first) if is_one_loop else View.contiguous(first, (first.size,))  # type: ignore[union-attr]
                loops.append(_copy_loop(storage.latest, out))
        return loops


def _copy_loop(source: Buffer, out: View) -> Loop:
    if source.dtype not in METAL_TYPES:
        raise NotTraceable(f"it changes a tensor of {source.dtype} in place")
    return Loop(out.broadcast(out.shape), load(out.over(source), out.shape))
