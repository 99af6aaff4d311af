"""Repeat the launches of a fused graph while its inputs keep their shape, as the frames of a video do."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from mps_ops.runtime import Recording

from .._upstream import count_dispatch_modes
from .layers import Block

# A recording keeps every layer's result. A call with more bytes of those waits for the GPU, and would gain nothing.
_MAX_BYTES = 2**27


class _Recorded(NamedTuple):
    """A recording, the call that it serves, and the tensors that it reads and writes."""

    recording: Recording
    call: Hashable
    x: Tensor
    results: tuple[list[Any], Any]


class Replayer:
    """Runs a fused graph, and records it when two calls in a row are alike. It keeps the latest recording.

    A recording reads the memory that the weights had then, so the caller must drop the replayer if the model changes.

    Args:
        function: The graph, as ``fuse`` returns it.
        blocks: Its blocks.
    """

    def __init__(self, function: Callable[..., Any], blocks: Sequence[Block]) -> None:
        self._function, self._blocks = function, blocks
        self._recorded: _Recorded | None = None
        self._last_call: Hashable = None
        self._too_large: Hashable = None
        self._lock = threading.Lock()

    def _run(self, x: Tensor, strides: Sequence[int]) -> Any:
        return self._function([block.read() for block in self._blocks], x, strides)

    def _record(self, call: Hashable, x: Tensor, strides: Sequence[int]) -> Any:
        recording = Recording(_MAX_BYTES)
        # Tensors that were made in inference mode could not be overwritten outside it.
        with torch.inference_mode(False), torch.no_grad():
            x = x.clone(memory_format=torch.contiguous_format)
            with recording:
                result = self._run(x, strides)
        if not recording.is_complete:
            self._too_large = call
            return result
        self._recorded = _Recorded(recording, call, x, tree_flatten(result))
        return _copied(*self._recorded.results)

    def __call__(self, x: Tensor, strides: Sequence[int]) -> Any:
        """Return what the graph gives for these images and strides."""
        # A mode that watches torch's operators, such as a counter, should see the usual ones.
        if count_dispatch_modes():
            return self._run(x, strides)
        # Only launches on one stream are sure to use the recording's tensors in turn.
        call = x.shape, x.dtype, x.device, tuple(strides), torch.cuda.current_stream(x.device) if x.is_cuda else None
        with self._lock:
            is_repeated, self._last_call = call == self._last_call, call
            if (recorded := self._recorded) and recorded.call == call:
                recorded.x.copy_(x)
                recorded.recording.replay()
                return _copied(*recorded.results)
            if is_repeated and call != self._too_large:
                return self._record(call, x, strides)
        return self._run(x, strides)


def _copied(leaves: list[Any], structure: Any) -> Any:
    """Return results that the next replay does not overwrite."""
    return tree_unflatten([leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure)
