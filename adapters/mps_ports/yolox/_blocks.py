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
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from mps_ops.images import conv_block

from .._hooks import has_global_hooks, has_hooks
from ._inference.layers import activation_name

_LAYER_NAMES = ("conv", "bn", "act")


@functools.cache
def _chains_its_layers(cls: Any) -> bool:
    """Return whether all that a class's ``forward`` does is ``self.act(self.bn(self.conv(x)))``."""
    stand_in = SimpleNamespace(**{name: functools.partial(lambda *call: call, name) for name in _LAYER_NAMES})
    try:
        return bool(cls.forward(stand_in, "x") == ("act", ("bn", ("conv", "x"))))
    except Exception:  # Any other code may raise anything when it meets the stand-ins.
        return False


def _is_block(module: nn.Module) -> bool:
    """Return whether a call of the module runs nothing but the usual three layers' own ``forward``."""
    if tuple(module._modules) != _LAYER_NAMES:
        return False
    conv, norm, activation = layers = tuple[Any, ...](module._modules.values())
    has_usual_layers = type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d and activation_name(activation)
    if not has_usual_layers or has_hooks(*layers):
        return False
    cls: type = type(module)
    return all("forward" not in vars(each) for each in (module, *layers)) and _chains_its_layers(cls)


def _blocks_in(model: nn.Module) -> list[nn.Module]:
    """Return a model's blocks. This runs in every step, and ``modules()`` would take twice as long."""
    blocks, seen, waiting = [], set(), [model]
    while waiting:
        if id(module := waiting.pop()) not in seen:
            seen.add(id(module))
            if _is_block(module):
                blocks.append(module)
            else:
                waiting += [child for child in module._modules.values() if child is not None]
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


def _only_sets_a_device() -> bool:
    return all(isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


def _forward(block: Any, choices: dict[Any, bool], x: Tensor) -> Tensor:
    if not torch.is_grad_enabled() or _may_be_recomputed():
        return type(block).forward(block, x)
    conv, norm, activation = block._modules.values()
    arguments = x, conv, norm, str(activation_name(activation)), choices
    if not torch._C._is_torch_function_mode_enabled() or not _only_sets_a_device():
        return conv_block(*arguments)
    # The head sets a default device. A block needs none, and it would make each use of a tensor much slower.
    with torch._C.DisableTorchFunction():
        return conv_block(*arguments)


@contextlib.contextmanager
def fused_blocks(model: nn.Module) -> Iterator[None]:
    """Give our ``forward`` to each block of a model whose layers are the usual ones, and have no hooks."""
    blocks = [] if has_global_hooks() else _blocks_in(model)
    choices: dict[Any, bool] = {}
    for block in blocks:
        vars(block)["forward"] = functools.partial(_forward, block, choices)
    try:
        yield
    finally:
        for block in blocks:
            vars(block).pop("forward", None)
