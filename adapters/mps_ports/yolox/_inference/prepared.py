"""Decide, call by call, whether a ported model runs its fused graph or its own ``forward``."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..._core.fallback import NotCovered, report_fallback, report_fast_path, require_covered
from ..._core.guard import Snapshot, is_original
from ..._core.parity import check_once, isolated, require_parity, stock_copy
from ..._core.private import require_private
from ..._core.wrapping import Method
from .._upstream import count_dispatch_modes
from .fusion import fuse
from .layers import Block
from .replay import Replayer
from .tracing import SIZE_ATTRIBUTES, trace

# The attribute in which a model keeps its ``_Prepared``. Copies and pickles leave it out.
ATTRIBUTE = "_prepared_for_inference"
# A forward pass leaves the levels' sizes on the head, and in training their grids. Neither is a change of the model.
_IGNORED = (ATTRIBUTE, *SIZE_ATTRIBUTES, "grids")


def _check_parity(model: Any, function: Method, blocks: list[Block], channels: int, dtype: torch.dtype) -> None:
    """Compare a model's fused graph with upstream's code, on a copy of the model on the CPU."""
    cpu, strides = torch.device("cpu"), model.head.strides
    with isolated(cpu):
        twin = stock_copy(model, dtype)
    twins = dict(zip(model.modules(), twin.modules(), strict=True)).get

    def ours(_: nn.Module, x: Tensor) -> Any:
        convs = [block._replace(conv=twins(block.conv), norm=twins(block.norm), plans={}).read() for block in blocks]
        return function(convs, x, strides)[0]

    def run(forward: Method) -> Any:
        result = forward(twin, 255 * torch.rand(1, channels, 2 * max(strides), 3 * max(strides), dtype=dtype))
        # Each column is judged apart, since boxes in pixels would hide an error in the scores.
        return tree_map_only(Tensor, lambda each: each.unbind(2) if each.dim() == 3 else each, result)

    require_parity(lambda: run(ours), lambda: run(type(twin).forward), 1e-5, cpu)


def _checked_replayer(model: nn.Module, channels: int) -> Replayer:
    """Trace and fuse a model for images with this many channels, or raise ``NotCovered``."""
    require_private(count_dispatch_modes)
    function, blocks = fuse(model, trace(model))
    try:
        _check_parity(model, function, blocks, channels, torch.float32)
    except NotCovered:
        # A deep network can magnify rounding errors. float64 rules those out, but takes twice the memory.
        _check_parity(model, function, blocks, channels, torch.float64)
    return Replayer(function, blocks)


class _Prepared:
    """A model's fused graph, which serves until anything changes but the values of the model's tensors."""

    def __init__(self, model: nn.Module) -> None:
        self.snapshot = Snapshot(model, _IGNORED, backward=False)
        self.updates_statistics = any(isinstance(each, nn.BatchNorm2d) and each.training for each in model.modules())

    def run(self, upstream: Method, model: nn.Module, x: Tensor) -> Any:
        """Return ``upstream(model, x)``.

        Raises:
            NotCovered: If the model's own code must run.
        """
        cls, head = type(model), cast(Any, model.head)
        require_covered(is_original(cls, "forward", upstream), f"{cls.__name__}.forward has been replaced")
        require_covered(hasattr(head, "strides"), "its head is no longer a YOLOX head")
        is_covered_dtype = x.dtype in (torch.float32, torch.float16) and not torch.is_autocast_enabled(x.device.type)
        require_covered(is_covered_dtype, "it runs under autocast, or in another type than float32 or float16")
        step = max(head.strides)
        fits_strides = x.dim() == 4 and x.numel() and x.shape[2] % step == x.shape[3] % step == 0
        require_covered(fits_strides, f"its input is no batch of images whose sides are multiples of {step}")
        replayer = check_once(self, x.shape[1], lambda: _checked_replayer(model, x.shape[1]))
        try:
            result, attributes = replayer(x, head.strides)
        except (TypeError, ValueError) as error:
            raise NotCovered("its tensors differ in type or device, or their shapes do not fit together") from error
        vars(head).update(attributes)
        return result


def drop_if_stale(model: nn.Module) -> None:
    """Free a model's fused graph, with its recording and its references to the weights, if the model has changed."""
    if (prepared := vars(model).get(ATTRIBUTE)) and not prepared.snapshot.is_current():
        vars(model).pop(ATTRIBUTE, None)


def predict(upstream: Method, model: nn.Module, x: Tensor) -> Any:
    """Return ``upstream(model, x)``, from the fused graph if it covers the call.

    Args:
        upstream: The ``forward`` of the model's own class.
        model: A model in eval mode, of whose result nothing wants the gradients.
        x: The images, on a GPU.
    """
    drop_if_stale(model)
    prepared = vars(model).get(ATTRIBUTE) or vars(model).setdefault(ATTRIBUTE, _Prepared(model))
    if prepared.updates_statistics:
        # A call that recomputes BatchNorm's statistics is no prediction, so it has no fallback to report.
        return upstream(model, x)
    work = f"Inference with {type(model).__name__}"
    try:
        result = prepared.run(upstream, model, x)
    except NotCovered as error:
        reason = str(error)
    else:
        report_fast_path("yolox", work, "one graph of fused layers")
        return result
    # If the input is wrong, this raises upstream's error, and there is no fallback to report.
    result = upstream(model, x)
    report_fallback("yolox", work, reason)
    return result
