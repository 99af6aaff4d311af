"""Give a fused graph its memory and its kernels, and replay it."""

import contextlib
import functools
import gc
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ..runtime import Library
from .codegen import GROUP_SIZE, write_kernel
from .decompositions import NOISE
from .fusion import Kernel, buffers_of, fuse
from .graph import Buffer, Call, Graph, NotTraceable, View
from .host import Host
from .tracing import trace

logger = logging.getLogger(__name__)

_FUNCTIONS = Library.from_files("special/functions.metal", "compiler/functions.metal")
# A second run of the same model finds its kernels compiled.
_library = functools.lru_cache(maxsize=32)(Library)


def _allocate(launches: Sequence[Call | Kernel], results: set[Buffer], device: torch.device) -> dict[Buffer, Tensor]:
    """Return a flat tensor for each buffer. Buffers that are not needed at the same time share one."""
    uses = [
        each.reads() | each.writes() if isinstance(each, Call) else buffers_of(loop for body in each for loop in body)
        for each in launches
    ]
    last_use = {buffer: number for number, buffers in enumerate([*uses, results]) for buffer in buffers}
    tensors: dict[Buffer, Tensor] = {}
    free: dict[tuple[torch.dtype, int], list[Tensor]] = defaultdict(list)
    for number, buffers in enumerate([*uses, results]):
        for buffer in buffers - tensors.keys():
            if buffer.size >= 2**31:
                raise NotTraceable("one of its tensors has 2^31 elements or more")
            if buffer.tensor is not None:
                tensors[buffer] = buffer.tensor
            elif spare := free[buffer.dtype, buffer.size]:
                tensors[buffer] = spare.pop()
            else:
                tensors[buffer] = torch.empty(buffer.size, dtype=buffer.dtype, device=device)
        for buffer in buffers:
            if last_use[buffer] == number and buffer.tensor is None:
                free[buffer.dtype, buffer.size].append(tensors[buffer])
    return tensors


class Program:
    """A traced function as a list of launches. ``compile`` makes it.

    It reads and writes the very tensors that the function did, so it serves only while those keep their memory.

    Attributes:
        results: What the function returns. Each replay overwrites the tensors among it.
        source: The Metal text of its generated kernels.
        updated: The memory of the outside tensors that a replay changes, each as a flat tensor.
    """

    def __init__(self, graph: Graph, host: Host, device: torch.device) -> None:
        self._host, self._made, self._launches = host, graph.made, fuse(graph)
        self._tensors = _allocate(self._launches, graph.result_buffers(), device)
        self._sources = {
            number: write_kernel(each) for number, each in enumerate(self._launches) if not isinstance(each, Call)
        }
        kernels = dict.fromkeys(source.text for source in self._sources.values())
        self.source = "\n".join([_FUNCTIONS.source, '#line 1 "generated"', *kernels])
        self.results = self._with_tensors(graph.results)
        self.updated = [self._tensors[update.out.buffer] for update in graph.updates]
        logger.debug("%d launches, with these generated kernels:\n%s", len(self), self.source)

    def __len__(self) -> int:
        """Return the number of steps in a replay."""
        return len(self._launches)

    def _with_tensors(self, nested: Any) -> Any:
        def as_tensor(view: View) -> Tensor:
            return self._tensors[view.buffer].as_strided(view.shape, view.strides, view.offset)

        return tree_map_only(View, as_tensor, nested)

    @functools.cached_property
    def _steps(self) -> list[Callable[[], object]]:
        """What runs each launch. The first use of this compiles the kernels."""
        library, steps = _library(self.source), []
        for number, launch in enumerate(self._launches):
            if isinstance(launch, Call):
                steps.append(launch.bind(*self._with_tensors((launch.arguments, launch.results))))
            else:
                source = self._sources[number]
                tensors = [self._tensors[buffer] for buffer in source.buffers]
                threads = source.groups * GROUP_SIZE
                if prepared := library.prepare(source.name, *tensors, threads=threads, group=GROUP_SIZE):
                    steps.append(prepared.bind())
        return steps

    def has_kept_tensors(self) -> bool:
        """Return whether Python still holds a tensor that the function made, which no replay brings up to date."""
        if not all(key.expired() for key in self._made):
            gc.collect()
        return not all(key.expired() for key in self._made)

    def set_numbers(self, numbers: Sequence[float]) -> bool:
        """Give the function's numbers new values, and return whether Python would still take the traced path."""
        return self._host.set_numbers(numbers)

    def replay(self) -> Any:
        """Queue the launches, and return ``results`` without waiting for them."""
        for step in self._steps:
            step()
        return self.results

    @contextlib.contextmanager
    def dry_run(self, same_noise: bool) -> Iterator[None]:
        """Undo the updates on leaving. With ``same_noise``, the function itself draws its noise as a replay does."""
        before = [tensor.clone() for tensor in self.updated]
        try:
            with sdpa_kernel(SDPBackend.MATH), _SameNoise() if same_noise else contextlib.nullcontext():
                yield
        finally:
            for tensor, values in zip(self.updated, before, strict=True):
                tensor.copy_(values)


class _SameNoise(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = NOISE[operator](*args, **kwargs or {}) if operator in NOISE else NotImplemented
        return operator(*args, **kwargs or {}) if result is NotImplemented else result


def compile(
    function: Callable[..., Any],
    device: torch.device,
    numbers: Sequence[float] = (),
    checks: Collection[CodeType] = (),
    defers_items: bool = False,
) -> Program:
    """Trace a function, with any backward passes in it, and return a program that does the same in few launches.

    The function runs once, and what it did to existing tensors and to the random state is undone. A replay repeats
    only its work on tensors, and no other effect of its Python code. torch's distributions validate nothing in it.

    Args:
        function: It takes one CPU tensor without axes for each number, and finds its other tensors by itself.
        device: The GPU that it computes on.
        numbers: The first values of the numbers that change between calls, such as the weight of a loss.
        checks: The code of functions that only warn if a condition on a tensor holds. It is taken not to hold.
        defers_items: Whether ``item()`` gives a tensor on the device, for code that only does arithmetic with that.

    Raises:
        NotTraceable: If the function's path depends on the values in a tensor, or a replay would differ otherwise.
    """
    graph, host = trace(function, numbers, device, checks, defers_items)
    with torch.inference_mode(False):
        return Program(graph, host, device)
