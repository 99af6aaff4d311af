"""The part of a traced function that runs on the CPU: arithmetic on numbers that change between calls.

Such a number, like a weight that rises with each epoch, enters the function as a CPU tensor without axes. What is
computed from it is computed again whenever it changes. Where Python reads the outcome, as in ``if weight > 0``, the
trace holds only for as long as that read gives the same answer.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from .graph import NotTraceable


def _key(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def tensors_in(nested: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


class Host:
    """Follows the CPU's operators during a trace, and repeats those that depend on the numbers.

    Args:
        numbers: The numbers' first values.

    Attributes:
        inputs: A tensor for each number, which the function is given.
    """

    def __init__(self, numbers: Sequence[float]) -> None:
        self.inputs = [torch.tensor(number, device="cpu") for number in numbers]
        self._numbers = list(numbers)
        # The positions of the numbers on which each variable tensor depends, and of those that the trace uses at all.
        self._variables = {_key(tensor): {position} for position, tensor in enumerate(self.inputs)}
        self._used: set[int] = set()
        self._made: set[StorageWeakRef] = set()
        self._calls: list[tuple[Callable[[], Any], Any]] = []
        self._uploads: dict[Tensor, Tensor] = {}
        self._holds = True

    def is_variable(self, tensor: Tensor) -> bool:
        return _key(tensor) in self._variables

    def _use(self, tensors: list[Tensor]) -> set[int]:
        positions = set().union(*(self._variables.get(_key(tensor), ()) for tensor in tensors))
        self._used |= positions
        return positions

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        """Run an operator that touches only the CPU's memory. ``written`` has the arguments that it changes."""
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise NotTraceable("it draws random numbers on the CPU")
        operands = tensors_in((args, kwargs))
        positions = self._use(operands)
        if written and (positions or any(_key(tensor) not in self._made for tensor in written)):
            raise NotTraceable("it changes a tensor on the CPU")
        call = functools.partial(operator, *args, **kwargs)
        result = call()
        results = {_key(tensor) for tensor in tensors_in(result)}
        is_view = results and results <= set(map(_key, operands))
        if not is_view or operator is torch.ops.aten.lift_fresh.default:
            self._made |= results
        if positions and not is_view:
            self._variables.update(dict.fromkeys(results, positions))
            self._calls.append((call, result))
        return result

    def use(self, tensor: Tensor) -> Tensor:
        """Return a tensor that a replay takes as it is, on the CPU. It is kept up to date if it is variable."""
        self._use([tensor])
        return tensor

    def upload(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Return a copy on the device, which is kept up to date if the tensor is variable."""
        if tensor in self._uploads:
            return self._uploads[tensor]
        copy = (
            (tensor.float() if tensor.dtype == torch.float64 and device.type == "mps" else tensor).detach().to(device)
        )
        if self._use([tensor]):
            if tensor.numel() != 1:
                raise NotTraceable("it uploads an array that changes between calls")
            self._uploads[tensor] = copy
        return copy

    def set_numbers(self, numbers: Sequence[float]) -> bool:
        """Bring the device's copies up to date, with no wait. Return whether the trace holds for these numbers."""
        changed = [position for position in self._used if numbers[position] != self._numbers[position]]
        if not changed:
            return self._holds
        with torch.inference_mode():
            for position in changed:
                self._numbers[position] = numbers[position]
                self.inputs[position].fill_(numbers[position])
            self._holds = all(_repeat(call, result) for call, result in self._calls)
            for tensor, copy in self._uploads.items():
                copy.fill_(tensor.item())
        return self._holds


def _repeat(call: Callable[[], Any], earlier: Any) -> bool:
    """Overwrite a call's earlier tensors. Return False if it gives other shapes, or other values to Python."""
    for old, new in zip(tree_leaves(earlier), tree_leaves(call()), strict=True):
        if old.shape != new.shape if isinstance(old, Tensor) else old != new:
            return False
        if isinstance(old, Tensor):
            old.copy_(new)
    return True
