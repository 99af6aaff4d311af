"""Record the launches of a function once, and repeat them without the Python code that led to them.

A small network spends most of its time on the host, in checks and allocations that come out the same in each call.
A recording keeps the tensors of one call, and only queues the same kernels on them again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .cuda import CudaProgram
from .metal import MetalProgram
from .source import Signature

_ATEN = torch.ops.aten
# These only allocate memory or describe it, though their schemas do not mark them as views.
_WITHOUT_WORK = (_ATEN.empty, _ATEN.empty_like, _ATEN.new_empty, _ATEN._unsafe_view)
# These run the same code whether they are given their result or allocate it.
_WITH_OUT = {getattr(_ATEN, name).default: getattr(_ATEN, name).out for name in ("cat", "exp", "mm", "bmm")}
_WITH_OUT |= {_ATEN.add.Tensor: _ATEN.add.out, _ATEN.mul.Tensor: _ATEN.mul.out}


def _recompute(result: Tensor, compute: Callable[[], Tensor]) -> None:
    result.copy_(compute())


def _is_view(operator: Any, args: Any, result: Any) -> bool:
    """Return whether an operator only described its first argument's memory anew.

    The schemas of ``contiguous`` and ``reshape`` say so even when they copy. torch usually splits them into a copy and
    a view first, but not for a tensor that was made in inference mode.
    """
    if not (operator.is_view and isinstance(result, Tensor)):
        return bool(operator.is_view)
    return bool(result.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr())


class Launch(NamedTuple):
    """A launch of one of our kernels, whose arguments have been checked."""

    program: MetalProgram | CudaProgram
    signature: Signature
    arguments: Sequence[Any]
    groups: Sequence[int]
    group: Sequence[int]

    def bind(self) -> Callable[[], None]:
        """Return a function that queues the launch, with no checks. Its tensors must keep their memory."""
        return self.program.bind(self.signature.name, self.arguments, self.groups, self.group)

    def written(self) -> list[Tensor]:
        """Return the tensors that the kernel may write to."""
        return [value for each, value in zip(self.signature.buffers, self.arguments, strict=True) if each.writable]


class LaunchMode(TorchDispatchMode):
    """A mode that sees our kernels as well as torch's operators."""

    def launch(self, launch: Launch) -> None:
        """Queue a kernel."""
        raise NotImplementedError


class Recording(LaunchMode):
    """Records each of our kernels and of torch's operators that runs within its ``with`` block.

    The code in the block must need no gradients, and what it launches must not depend on the values in its tensors.

    Args:
        max_bytes: The recording gives up when the tensors that were made in the block have more bytes than this.

    Attributes:
        is_complete: Whether it can be replayed. It cannot if it grew too large, or an operator gave no single tensor.
    """

    def __init__(self, max_bytes: int) -> None:
        super().__init__()
        self.is_complete = True
        self._steps: list[Callable[[], object]] = []
        self._bytes_left = max_bytes

    def launch(self, launch: Launch) -> None:
        (step := launch.bind())()
        self.add(step)

    def add(self, step: Callable[[], object]) -> None:
        """Record a function that repeats one launch, and keeps its tensors alive."""
        if self.is_complete:
            self._steps.append(step)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = functools.partial(operator, *args, **kwargs or {})
        result = call()
        if _is_view(operator, args, result):
            return result
        if operator._schema.is_mutable:
            self.add(call)
            return result
        self._bytes_left -= result.nbytes if isinstance(result, Tensor) else 0
        if self._bytes_left < 0 or not isinstance(result, Tensor):
            self.is_complete, self._steps = False, []
        elif operator in _WITH_OUT:
            self.add(functools.partial(_WITH_OUT[operator], *args, **kwargs or {}, out=result))
        elif operator.overloadpacket not in _WITHOUT_WORK:
            self.add(functools.partial(_recompute, result, call))
        return result

    def replay(self) -> None:
        """Queue the launches again. They read what their tensors hold now, and overwrite the earlier results.

        Raises:
            RuntimeError: If the recording is not complete.
        """
        if not self.is_complete:
            raise RuntimeError("This recording is not complete, so it cannot be replayed.")
        for step in self._steps:
            step()
