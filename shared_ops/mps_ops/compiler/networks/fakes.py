"""Make fake tensors directly. A trace needs several for each layer, and torch's operators are slow to make them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """All that a fake tensor with memory of its own has."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Any) -> "Layout":
        """Return the layout of a real or a fake tensor."""
        device = getattr(tensor, "fake_device", None) or tensor.device
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, device)


def new_fake(kind: Any, mode: Any, layout: Layout) -> Tensor:
    """Return a tensor with new memory, given the class ``FakeTensor`` and a trace's ``FakeTensorMode``."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        memory = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="meta")
        return kind(mode, memory, layout.device)


def alias(fake: Any) -> Tensor:
    """Return another fake tensor of the same memory, which does not refer to this one."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.inference_mode():
        memory = torch.empty(0, dtype=fake.dtype, device="meta")
        memory.set_(fake.untyped_storage(), fake.storage_offset(), fake.shape, fake.stride())
        return type(fake)(fake.fake_mode, memory, fake.fake_device)
