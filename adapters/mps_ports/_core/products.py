"""Keep matrix products clear of torch's bugs, for classes that work with no patch and so no safe operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mps_ops.special import matmul


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute torch's ``linear``, on ``mps`` through ``mps_ops.matmul``."""
    # torch.fx passes proxies while it traces.
    if not isinstance(input, Tensor) or weight.dim() != 2 or not input.is_mps:
        return torch.nn.functional.linear(input, weight, bias)
    product = matmul(input, weight.T)
    return product if bias is None else product + bias.to(product.dtype)


class SplitProducts(TorchFunctionMode):
    """While this mode is entered, ``linear`` and products with a matrix go through ``mps_ops.matmul``.

    It slows every torch call, so enter it only around code that can meet the bugs.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in (torch.matmul, Tensor.matmul, Tensor.__matmul__) and not kwargs and args[1].dim() == 2:
            func = matmul
        elif func is torch.nn.functional.linear:
            func = _linear
        return func(*args, **(kwargs or {}))
