"""Keep the matrix products in upstream's code clear of the M1 and M2 bug."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mps_ops.matmul import UNSAFE_LENGTH, matmul

# The encoder's input has a column for each batch and gene cluster besides those for genes.
_MARGIN = 4096


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = matmul(input, weight.T)
    return product if bias is None else product + bias


class _SplitProducts(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in (torch.matmul, Tensor.matmul, Tensor.__matmul__) and not kwargs and args[1].dim() == 2:
            func = matmul
        elif func is torch.nn.functional.linear:
            func = _linear
        return func(*args, **(kwargs or {}))


def safe_products(counts: object) -> contextlib.AbstractContextManager[Any]:
    """Watching every torch call is slow, so it is done only for this many locations or genes."""
    exposed = isinstance(counts, Tensor) and counts.is_mps and max(counts.shape) + _MARGIN >= UNSAFE_LENGTH
    return _SplitProducts() if exposed else contextlib.nullcontext()
