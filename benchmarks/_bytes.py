"""Count the bytes that any work reads and writes, from the tensors of each operator and kernel that it launches.

Each tensor counts once in each launch, whole, and an expanded one as it was before. Caches and an operator's own
workspace are left out.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from mps_ops.runtime import Library

# These only allocate memory or describe it, though their schemas do not mark them as views.
_FREE = ("empty", "new_empty", "_unsafe_view", "resize_", "set_")
# These read nothing of the tensor that they are given but its shape or its type.
_FILLING = ("new_", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like")
# A launch of these takes only some tiles of a volume. The numbers are the places of their values and of the volume.
_TILE_KERNELS = {"winograd_to_points": (2, 0), "winograd_to_outputs": (0, 11)}
# The pixels or voxels of a tile, by the number of its transformed values.
_TILE_SIZES = {36: 16, 216: 64}


def _distinct_elements(tensor: Tensor) -> int:
    return math.prod(length for length, step in zip(tensor.shape, tensor.stride(), strict=True) if step or not length)


def _key_of_parts(operator: Any) -> Any:
    """Return the dispatch key that runs an operator whose parts are counted in its place, or None for any other."""
    keys = torch._C.DispatchKey
    if operator.namespace == "mps_ops":
        return keys.CompositeExplicitAutograd
    # Under inference_mode, operators such as contiguous() arrive whole, and their schemas hide their copies.
    if torch.is_inference_mode_enabled() and operator.namespace == "aten":
        is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), keys.CompositeImplicitAutograd)
        return keys.CompositeImplicitAutograd if is_composite else None
    return None


class ByteCounter(TorchDispatchMode):
    """The total so far, in ``total``. Use it through ``counting_bytes``."""

    def __init__(self) -> None:
        super().__init__()
        self.total = 0
        # A kernel gets a slice of the channels as one span of memory, of which it touches only the slice.
        self._sizes_of_spans: dict[tuple[int, int], int] = {}

    def add(self, values: object) -> None:
        """Count each distinct tensor among ``values``."""
        tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]
        sizes = {(tensor.data_ptr(), _distinct_elements(tensor)): tensor.element_size() for tensor in tensors}
        self.total += sum(self._sizes_of_spans.pop(place, place[1]) * size for place, size in sizes.items())

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if key := _key_of_parts(operator):
            with self:
                return operator._op_dk(key, *args, **kwargs or {})
        result = operator(*args, **kwargs or {})
        if operator is torch.ops.aten.as_strided.default and result.dim() == 1:
            self._sizes_of_spans[result.data_ptr(), result.numel()] = args[0].numel()
        elif not (operator.is_view or operator.__name__.startswith(_FREE)):
            self.add(None if operator.__name__.startswith(_FILLING) else (args, kwargs))
            # An operator that works in place reads its tensor and writes it. A copy only writes it.
            self.add(None if operator is torch.ops.aten.copy_.default else result)
        return result


@contextlib.contextmanager
def counting_bytes() -> Iterator[ByteCounter]:
    """Count torch's operators and our kernels within a ``with`` block. It cannot see into ``torch.compile``."""
    counter, launch = ByteCounter(), Library.launch

    def counted_launch(library: Library, name: str, *arguments: Any, **grid: Any) -> None:
        if name in _TILE_KERNELS:
            values, volume = (arguments[place] for place in _TILE_KERNELS[name])
            has_shortcut = name == "winograd_to_outputs" and arguments[10] >= 0
            in_tiles = min(volume.nbytes, values.nbytes * _TILE_SIZES[len(values)] // len(values))
            counter.total += values.nbytes + in_tiles * (1 + has_shortcut)
        else:
            counter.add(arguments)
        with _disable_current_modes():
            launch(library, name, *arguments, **grid)

    with mock.patch.object(Library, "launch", counted_launch), counter:
        yield counter
