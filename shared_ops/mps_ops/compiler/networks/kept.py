"""Give values to the fake tensors that a traced network has kept, as in a cache of masks, for its own code to use."""

import contextlib
import gc
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map_only

from .fakes import alias


def _memories(nodes: Collection[fx.Node]) -> set[int]:
    values = tree_leaves([node.meta.get("value") for node in nodes])
    return {each.untyped_storage()._cdata for each in values if isinstance(each, Tensor)}


def _compute(graph: fx.Graph, wanted: Collection[fx.Node], inputs: Sequence[Tensor]) -> dict[fx.Node, Any]:
    """Run the part of a graph that the wanted nodes depend on, with each write into their memory."""
    memories, needed = _memories(wanted), []
    for node in reversed(graph.nodes):
        if memories & _memories([node]):
            memories |= _memories(node.all_input_nodes)
            needed.append(node)
    given, values = dict(zip(graph.find_nodes(op="placeholder")[1:], inputs, strict=True)), dict[fx.Node, Any]()
    for node in reversed(needed):
        if node in given or node.meta.get("is_outside"):
            values[node] = given[node].contiguous() if node in given else node.meta["value"]
        else:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
    return values


def _let_go(graph: fx.Graph) -> None:
    """Give the nodes other tensors of the same memory, which do not refer to those that the network has seen."""
    for node in graph.nodes:
        if (value := node.meta.get("value")) is not None and not node.meta.get("is_outside"):
            node.meta["value"] = alias(value) if isinstance(value, Tensor) else tree_map_only(Tensor, alias, value)


def _become(fake: Any, real: Tensor) -> None:
    """``torch.utils.swap_tensors`` does this too, but refuses a tensor to which there is a weak reference."""
    fake.__class__, fake.__dict__, real.__class__, real.__dict__ = type(real), vars(real), type(fake), vars(fake)
    torch._C._swap_tensor_impl(fake, real)


def fill_kept_tensors(
    graph: fx.Graph, inputs: Sequence[Tensor], alive: Callable[[], list[tuple[Tensor, fx.Node]]]
) -> bool:
    """Turn each fake tensor that has outlived a trace into the real one, and return whether there were any.

    Args:
        graph: What was traced, which may have stopped at an error.
        inputs: The real inputs.
        alive: Returns the fake tensors that the network has seen and that still exist, each with its node.
    """
    _let_go(graph)
    if alive():
        gc.collect()  # A reference cycle may be all that holds them.
    if kept := alive():
        # The network's own code runs next, and will raise such an error itself.
        with contextlib.suppress(RuntimeError), torch.inference_mode(False), torch.no_grad():
            values = _compute(graph, [node for _, node in kept], inputs)
            for tensor, node in kept:
                _become(tensor, values[node].clone())
    return bool(kept)
