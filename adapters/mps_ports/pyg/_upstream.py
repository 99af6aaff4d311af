"""PyG's private names. A release that drops one costs the fast path that needs it, with a warning."""

from torch_geometric.nn import MessagePassing

from .._core.fallback import require_covered
from .._core.guard import is_original
from .._core.private import find_private, require_attributes

scatter_argmax = find_private("torch_geometric.utils._scatter:scatter_argmax")

# The attributes in which PyG keeps the hooks of each stage of message passing.
_HOOK_TABLES = [
    f"_{stage}_forward_{kind}" for stage in ("propagate", "message", "aggregate") for kind in ("hooks", "pre_hooks")
]


def require_stock_propagation(conv: MessagePassing) -> None:
    """Raise ``NotCovered`` if a convolution has message-passing hooks, or a ``propagate`` that is not PyG's."""
    require_attributes(conv, *_HOOK_TABLES)
    require_covered(not any(getattr(conv, name) for name in _HOOK_TABLES), "it has message-passing hooks")
    # PyG writes a propagate for each class from a template, into a module of its own.
    method = getattr(conv.propagate, "__func__", None)
    is_generated = getattr(method, "__globals__", {}).get("__name__", "").endswith("_propagate")
    is_pygs = is_generated or is_original(MessagePassing, "propagate", method)
    require_covered(is_pygs, f"{type(conv).__name__}.propagate has been replaced")
