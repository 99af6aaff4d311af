"""Record what a model's own ``forward`` does, as a graph of its layers.

The model's code runs on proxies for tensors, so the graph is that of whichever copy of YOLOX the user has. It runs on
a copy of the model. Unlike ``torch.fx.symbolic_trace``, that patches nothing global, so it disturbs no other thread.
"""

import functools
from typing import Any

from torch import fx, nn
from torch.utils._pytree import tree_leaves

from ..._core.fallback import NotCovered, require_covered
from ..._core.guard import CONV_METHODS, require_stock
from ..._core.parity import is_hook_table, stock_copy
from .decoding import decode

# Each call of one of these becomes one node. Types must match exactly, because a subclass may compute something else.
_LAYER_TYPES = (nn.Conv2d, nn.BatchNorm2d, nn.SiLU, nn.ReLU, nn.LeakyReLU, nn.MaxPool2d, nn.Upsample)
# The names under which the distributions' heads keep the sizes of the levels, for decoding.
SIZE_ATTRIBUTES = ("hw", "sizes")


class _Proxy(fx.Proxy):
    def __iadd__(self, other: object) -> "_Proxy":
        """Refuse ``+=``, which torch would record as a sum that leaves its operands alone."""
        raise NotCovered("it changes a tensor in place")


class _Recorder(fx.proxy.GraphAppendingTracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


def _require_stock_parts(model: nn.Module) -> None:
    """Raise ``NotCovered`` if a module inside the model has a hook or a replaced method, which a graph would skip."""
    for module in list(model.modules())[1:]:
        methods = [name for name in (*CONV_METHODS, "decode_outputs") if hasattr(type(module), name)]
        # Upstream's fuse_model gives each block the method that leaves its BatchNorm out.
        if "forward" in vars(module) and module.forward == getattr(module, "fuseforward", None):
            methods[0] = "fuseforward"
        require_stock(module, methods=methods, backward=False)


def _size_attribute(head: nn.Module) -> str:
    """Return the attribute in which the forward pass has left the sizes of the levels."""
    for name in SIZE_ATTRIBUTES:
        if any(isinstance(value, fx.Proxy) for value in tree_leaves(vars(head).get(name))):
            return name
    raise NotCovered("it decodes boxes in its own way")


def _record(model: nn.Module) -> fx.Graph:
    twin, recorder = stock_copy(model), _Recorder(fx.Graph())
    head: Any = twin.head
    x, strides = (recorder.create_proxy("placeholder", name, (), {}) for name in ("x", "strides"))

    def record_layer(name: str, input: fx.Proxy) -> fx.Proxy:
        return recorder.create_proxy("call_module", name, (input,), {})

    def record_decoding(raw: fx.Proxy, *_: object, **__: object) -> fx.Proxy:
        # The parity check compares our decoding with the head's.
        return recorder.create_proxy("call_function", decode, (raw, vars(head)[_size_attribute(head)], strides), {})

    for name, module in twin.named_modules():
        if type(module) in _LAYER_TYPES:
            vars(module)["forward"] = functools.partial(record_layer, name)
    vars(head)["decode_outputs"] = record_decoding
    result = type(twin).forward(twin, x)
    name = _size_attribute(head)
    recorder.graph.output(recorder.create_arg((result, {name: vars(head).pop(name)})))
    kept = tree_leaves(
        [value for module in twin.modules() for name, value in vars(module).items() if not is_hook_table(name)]
    )
    require_covered(not any(isinstance(value, fx.Proxy) for value in kept), "it keeps a tensor from its forward pass")
    return recorder.graph


def trace(model: nn.Module) -> fx.Graph:
    """Return the graph of a model in eval mode.

    The graph takes the images and the head's strides. It gives the model's result, and the attributes that upstream's
    forward pass sets on the head.

    Args:
        model: A model with a ``head``. It is not changed.

    Raises:
        NotCovered: If a part is not stock, or the forward pass cannot be recorded or does more than return a result.
    """
    _require_stock_parts(model)
    try:
        return _record(model)
    except NotCovered:
        raise
    except Exception as error:  # A changed copy of YOLOX may raise anything when it meets a proxy.
        cause = f"{type(error).__name__}: {str(error).partition('. ')[0]}"
        raise NotCovered(f"its forward pass could not be recorded ({cause})") from error
