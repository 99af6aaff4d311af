"""Run a rewritten network, and replay its launches where the host would otherwise keep the GPU waiting."""

import logging
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx, nn

from ...runtime import Recording, commit, is_out_of_memory
from ..graph import NotTraceable
from .rewrites import rewrite
from .tracing import Trace, trace

logger = logging.getLogger("mps_ops.compiler")

# A call whose layers make more bytes than the first number waits for the GPU, and would gain nothing from a recording.
# A recording keeps at most the second number of them.
_MAX_RECORDED_BYTES, _KEPT_BYTES = 2**30, 2**27
# The queued work is committed whenever it has made this many elements, which keeps it short for macOS's watchdog.
_ELEMENTS_PER_COMMIT = 2**24


def _add_commits(graph: fx.Graph, device: torch.device) -> None:
    elements = 0
    for node in list(graph.nodes):
        if isinstance(value := node.meta.get("value"), Tensor) and not node.meta.get("is_outside"):
            elements += value.numel()
            if elements >= _ELEMENTS_PER_COMMIT and node.op == "call_function":
                elements = 0
                with graph.inserting_after(node):
                    graph.call_function(commit, (device,))


class FusedNetwork:
    """A network for inputs of one shape, in fused layers. ``fuse_network`` makes it.

    It reads the very tensors that the network did, so it serves only while those keep their memory.

    Attributes:
        operators: The names of the operators that were traced, in order.
        description: Text that also has their arguments, and the shapes and dtypes of the network's tensors.
    """

    def __init__(self, traced: Trace, device: torch.device) -> None:
        self.operators = tuple(str(node.target) for node in traced.graph.nodes)
        calls = [(node.args, node.kwargs) for node in traced.graph.nodes]
        self.description = repr((self.operators, calls, [(each.shape, each.dtype) for each in traced.outside]))
        # Tensors that were made in inference mode could not be overwritten outside it.
        with torch.inference_mode(False), torch.no_grad():
            rewrite(traced)
        _add_commits(traced.graph, device)
        for node in traced.graph.nodes:
            node.meta.clear()
        module = fx.GraphModule(nn.Module(), traced.graph)
        logger.debug("The fused network:\n%s", module.code)
        self._function, self._outside, self._device = module.forward, traced.outside, device
        self._lock, self._is_too_large = threading.Lock(), device.type == "cpu"
        self._recording: Recording | None = None
        self._stream: object = None

    def _run(self, *inputs: Tensor) -> list[Tensor]:
        return self._function(self._outside, *inputs)

    def forget_recording(self) -> None:
        """Free the tensors that a replay would use."""
        self._recording = None

    def __call__(self, inputs: Sequence[Tensor], may_record: bool = False) -> list[Tensor]:
        """Return the network's results, without gradients.

        Args:
            inputs: Tensors like those that were traced.
            may_record: Whether to record a small call, so that later ones only queue the same launches.
        """
        with torch.no_grad():
            inputs = [each.contiguous() for each in inputs]
            # A mode that watches torch's operators, such as a counter, should see the usual ones.
            if self._is_too_large or torch._C._len_torch_dispatch_stack():
                return self._run(*inputs)
            # Only launches on one stream are sure to use the recording's tensors in turn.
            stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
            with self._lock:
                if (recording := self._recording) and stream == self._stream:
                    return recording.replay(inputs)
                if may_record:
                    recording = Recording(_MAX_RECORDED_BYTES, _KEPT_BYTES)
                    results = recording.record(self._run, inputs)
                    self._is_too_large = not recording.is_complete
                    self._recording, self._stream = recording if recording.is_complete else None, stream
                    return results
            return self._run(*inputs)


def fuse_network(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], clean_up: Callable[[], object] = tuple
) -> FusedNetwork:
    """Trace a network without running it, and return a function that does the same in fused layers.

    The result repeats only the network's work on tensors, and no other effect of its Python code.

    Args:
        function: It takes the inputs and returns a list of tensors. It finds its weights by itself.
        inputs: At least one tensor. Only their shapes, dtypes and devices count.
        clean_up: It is called once the function has run or failed, to drop the traced tensors that the caller holds.

    Raises:
        NotTraceable: If the function depends on values, changes a tensor that it has not made, keeps one that it
            has made, or raises an error.
    """
    traced = trace(function, inputs, clean_up)
    try:
        return FusedNetwork(traced, inputs[0].device)
    except Exception as error:  # A device may lack an operator for a constant, and an argument may be of any kind.
        if is_out_of_memory(error):
            raise
        raise NotTraceable(f"its graph could not be built ({type(error).__name__}: {error})") from error
