"""Train YOLOX's blocks, each a convolution with its BatchNorm and activation, through our ops.

A block has our ``forward`` only during a call of the whole model. Its class stays upstream's, because upstream's own
tools, such as ``fuse_model``, find the blocks by their exact type.
"""

import contextlib
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from mps_ops.images import conv_block

from .._core.fallback import NotCovered, report_fallback, report_fast_path, require_covered
from .._core.guard import CONV_METHODS, why_not_stock
from .._core.parity import check_once, isolated, require_parity
from .._core.private import require_private
from . import _upstream

_LAYER_NAMES = ("conv", "bn", "act")
_WORK = "Training a block"


def activation_name(layer: nn.Module | None) -> str | None:
    """Return our ops' name for an activation layer, or None if they do not have it."""
    if type(layer) is nn.LeakyReLU:
        return "leaky_relu" if layer.negative_slope == 0.1 else None
    return "silu" if type(layer) is nn.SiLU else "relu" if type(layer) is nn.ReLU else None


def _check_parity(forward: Any) -> None:
    """Raise ``NotCovered`` unless all that a block's ``forward`` does is ``self.act(self.bn(self.conv(x)))``."""

    def run(function: Any) -> list[Tensor]:
        block = SimpleNamespace(conv=nn.Conv2d(2, 3, 1, bias=False), bn=nn.BatchNorm2d(3), act=nn.SiLU())
        return [function(block, torch.randn(2, 2, 3, 3)), *block.bn.buffers()]

    def ours(block: Any, x: Tensor) -> Tensor:
        return conv_block(x, block.conv, block.bn, "silu")

    cpu = torch.device("cpu")
    require_parity(lambda: run(ours), lambda: run(forward), 1e-5, cpu)
    # A step such as a clamp may change no number of a small example, so the calls themselves are compared too.
    recorder = SimpleNamespace(**{name: functools.partial(lambda *call: call, name) for name in _LAYER_NAMES})
    with isolated(cpu):
        require_covered(forward(recorder, "x") == ("act", ("bn", ("conv", "x"))), "it does more than call its layers")


def _why_not_fused(block: Any) -> str | None:
    """Return why a call of a block may run more than the usual three layers' own code, or None if it does not."""
    conv, norm, activation = block._modules.values()
    return (
        why_not_stock(block, hooks=False)
        or why_not_stock(conv, (nn.Conv2d,), CONV_METHODS)
        or why_not_stock(norm, (nn.BatchNorm2d,))
        or why_not_stock(activation)
        or (None if activation_name(activation) else f"its activation is {activation}")
    )


def _blocks_in(model: nn.Module) -> list[nn.Module]:
    """Return the blocks that can be fused, and report the others. ``modules()`` would take twice as long."""
    by_class: dict[type[nn.Module], list[nn.Module]] = {}
    seen: set[int] = set()
    waiting: list[nn.Module | None] = [model]
    while waiting:
        if (module := waiting.pop()) is not None and id(module) not in seen:
            seen.add(id(module))
            if tuple(module._modules) != _LAYER_NAMES:
                waiting += module._modules.values()
            elif reason := _why_not_fused(module):
                report_fallback("yolox", _WORK, reason)
            else:
                by_class.setdefault(type(module), []).append(module)
    blocks = []
    for cls, alike in by_class.items():
        try:
            require_private(_upstream.function_modes, _upstream.DefaultDeviceMode, _upstream.without_function_modes)
            check_once(cls.forward, None, functools.partial(_check_parity, cls.forward))
            report_fast_path("yolox", _WORK, "its convolution, BatchNorm and activation are one node of autograd")
            blocks += alike
        except NotCovered as error:
            report_fallback("yolox", _WORK, error)
    return blocks


def _may_be_recomputed() -> bool:
    """Return whether saved tensors go through hooks, as they do under ``torch.utils.checkpoint``.

    The backward pass would then run the block again with its own ``forward``, which saves other tensors than ours.
    """
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("There are such hooks."):
            return False
    except RuntimeError:
        return True


def _forward(block: Any, choices: dict[Any, bool], x: Tensor) -> Tensor:
    if not torch.is_grad_enabled() or _may_be_recomputed():
        return type(block).forward(block, x)
    conv, norm, activation = block._modules.values()
    arguments = x, conv, norm, str(activation_name(activation)), choices
    modes = _upstream.function_modes()
    if not (modes and all(isinstance(mode, _upstream.DefaultDeviceMode) for mode in modes)):
        return conv_block(*arguments)
    # The head sets a default device. A block needs none, and it would make each use of a tensor much slower.
    with _upstream.without_function_modes():
        return conv_block(*arguments)


@contextlib.contextmanager
def fused_blocks(model: nn.Module) -> Iterator[None]:
    """Give our ``forward`` to each block of a model whose layers are stock."""
    blocks = _blocks_in(model)
    choices: dict[Any, bool] = {}
    for block in blocks:
        vars(block)["forward"] = functools.partial(_forward, block, choices)
    try:
        yield
    finally:
        for block in blocks:
            vars(block).pop("forward", None)
