"""Decide, call by call, whether a ported model runs its fused graph or its own ``forward``."""

from typing import Any, cast
from unittest.mock import ANY

import torch
from torch import Tensor, nn

from ..._fallback import NotCovered, report_fallback, require_covered
from ..._hooks import has_global_hooks
from ..._wrapping import Method
from .fusion import fuse
from .replay import Replayer
from .tracing import SIZE_ATTRIBUTES, trace

# The attribute in which a model keeps its ``_Prepared``. Copies and pickles leave it out.
ATTRIBUTE = "_prepared_for_inference"


def _settings(module: nn.Module) -> dict[str, object]:
    """Return what equals ``vars(module)`` until an attribute or a submodule is replaced.

    The dictionaries of tensors and of hooks are the module's own objects, so changes inside them do not count.
    """
    return vars(module) | {"_modules": dict(module._modules)}


class _Prepared:
    """A model's fused graph, which serves for as long as the model's structure and settings stay as they are.

    The graph reads the layers' own tensors in each call, so it cannot miss a change of the weights.
    """

    def __init__(self, model: nn.Module) -> None:
        self._head = cast(Any, model.head)
        require_covered(hasattr(self._head, "strides"), "its head is no longer a YOLOX head")
        self._inner = list(model.modules())[1:]
        self.updates_statistics = any(isinstance(inner, nn.BatchNorm2d) and inner.training for inner in self._inner)
        self._hooks = [hooks for inner in self._inner for hooks in (inner._forward_hooks, inner._forward_pre_hooks)]
        self._settings = [_settings(model) | {ATTRIBUTE: ANY}, *map(_settings, self._inner)]
        self._head_settings = self._settings[1 + self._inner.index(self._head)]
        self._ignore_sizes()
        self._fused: Replayer | str | None = None  # A text says why there is none.

    def _ignore_sizes(self) -> None:
        """Each forward pass leaves the sizes of the levels on the head, which is no change of the model."""
        self._head_settings.update({name: ANY for name in SIZE_ATTRIBUTES if name in vars(self._head)})

    def is_current(self, model: nn.Module) -> bool:
        """Return whether the model is still the one that was prepared."""
        try:
            return self._settings == [vars(model), *map(vars, self._inner)]
        except (RuntimeError, ValueError):  # An attribute that is a tensor or an array has been replaced.
            return False

    def drop_stale_recording(self) -> None:
        """Free what was kept for a replay, if the weights have moved since."""
        if isinstance(self._fused, Replayer):
            self._fused.drop_if_stale()

    def run(self, model: nn.Module, x: Tensor) -> Any:
        """Return ``model.forward(x)``.

        Raises:
            NotCovered: If the model's own code must run.
        """
        is_hooked = has_global_hooks(backward=False) or any(self._hooks)
        require_covered(not is_hooked, "one of its layers has a forward hook")
        is_covered_dtype = x.dtype in (torch.float32, torch.float16) and not torch.is_autocast_enabled(x.device.type)
        require_covered(is_covered_dtype, "it runs under autocast, or in another type than float32 or float16")
        step = max(self._head.strides)
        is_whole = x.dim() == 4 and x.numel() and x.shape[2] % step == x.shape[3] % step == 0
        require_covered(is_whole, f"its input is no batch of images whose sides are multiples of {step}")
        if self._fused is None:
            try:
                self._fused = Replayer(*fuse(model, trace(model)))
            except NotCovered as reason:
                self._fused = str(reason)
        if isinstance(self._fused, str):
            raise NotCovered(self._fused)
        try:
            result, attributes = self._fused(x, self._head.strides)
        except TypeError as error:
            raise NotCovered("its tensors are not all of one type") from error
        vars(self._head).update(attributes)
        self._ignore_sizes()
        return result


def predict(upstream: Method, model: nn.Module, x: Tensor) -> Any:
    """Return ``upstream(model, x)``, from the fused graph if it covers the call.

    Args:
        upstream: The ``forward`` of the model's own class.
        model: A model in eval mode, of whose result nothing wants the gradients.
        x: The images, on a GPU.
    """
    prepared = vars(model).get(ATTRIBUTE)
    try:
        if prepared is None or not prepared.is_current(model):
            prepared = vars(model)[ATTRIBUTE] = _Prepared(model)
        # A call that recomputes BatchNorm's statistics is no prediction, so it has no fallback to report.
        return upstream(model, x) if prepared.updates_statistics else prepared.run(model, x)
    except NotCovered as error:
        reason = str(error)
    # If the input is wrong, this raises upstream's error, and there is no fallback to report.
    result = upstream(model, x)
    report_fallback("yolox", f"Inference with {type(model).__name__}", reason)
    return result
