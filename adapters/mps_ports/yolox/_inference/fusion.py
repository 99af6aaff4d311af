"""Rewrite a model's graph so that its layers run as our fused ops.

Each of those is called as ``op(x, *settings, out=None)``. The graph holds no weights: it gets them with each call.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx, nn

from mps_ops.images import Conv, conv2d, pyramid_pool, separable_conv2d

from ..._core.fallback import NotCovered
from .decoding import decode
from .layers import Block, activation_of, is_nearest_2x, layer_of, pyramid_window

# What may stay in the graph as it is. None of it changes a tensor in place, so the order of the nodes is free.
_PURE_CALLS = (torch.cat, operator.add, operator.getitem, getattr, decode, "flatten", "permute", "sigmoid", "type")


def _upsample(x: Tensor, out: Tensor | None = None) -> Tensor:
    """Repeat each pixel twice along both axes, in one copy."""
    samples, channels, height, width = x.shape
    out = x.new_empty(samples, channels, 2 * height, 2 * width) if out is None else out
    out.view(samples, channels * height, 2, width, 2).copy_(x.reshape(samples, channels * height, 1, width, 1))
    return out


def _empty_concatenation(x: Tensor, convs: Sequence[Conv], scale: int, channels: int) -> Tensor:
    """Allocate ``channels`` channels of the size that ``x`` has after ``convs`` and upsampling by ``scale``."""
    shape: tuple[int, ...] = x.shape
    for conv in convs:
        shape = conv.output_shape(shape)
    return x.new_empty(shape[0], channels, scale * shape[2], scale * shape[3])


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _joined_channels(node: fx.Node) -> list[fx.Node]:
    """Return the tensors that a node concatenates along the channels, or none if it does something else."""
    arguments: dict[str, Any] = dict(zip(("tensors", "dim"), node.args, strict=False)) | node.kwargs
    return list(arguments["tensors"]) if node.target is torch.cat and arguments.get("dim") == 1 else []


class _Rewriter:
    """Applies each fusion to a graph, in place."""

    def __init__(self, model: nn.Module, graph: fx.Graph) -> None:
        self.model, self.graph = model, graph
        self.blocks: list[Block] = []
        with graph.inserting_before():
            self._convs = graph.placeholder("convs")

    def _call_before(self, place: fx.Node, function: Callable[..., Any], *arguments: Any, **options: Any) -> fx.Node:
        with self.graph.inserting_before(place):
            return self.graph.call_function(function, arguments, options)

    def _replace(
        self, chain: Sequence[fx.Node], function: Callable[..., Any], *arguments: Any, **options: Any
    ) -> fx.Node:
        """Put one call in place of a chain of nodes, of which only the last has users outside the chain."""
        fused = self._call_before(chain[-1], function, *arguments, **options)
        chain[-1].replace_all_uses_with(fused)
        for node in reversed(chain):
            self.graph.erase_node(node)
        return fused

    def _block(self, node: fx.Node) -> Block:
        """Return the last block that a fused convolution applies."""
        return self.blocks[cast(Any, node.args[-1]).args[1]]

    def _channels(self, node: Any) -> int:
        """Return the number of channels of a node's result, or 0 if that is not known."""
        target = getattr(node, "target", None)
        if target in (conv2d, separable_conv2d):
            return len(self._block(node).conv.weight)
        if target is _empty_concatenation:
            return int(node.args[-1])
        if target in (_upsample, pyramid_pool):
            return self._channels(node.args[0]) * (1 if target is _upsample else len(node.args[1]))
        return 0

    def fuse_layers(self) -> None:
        """Join each convolution with its BatchNorm and activation, and replace each upsampling."""
        for node in list(self.graph.nodes):
            if is_nearest_2x(layer := layer_of(self.model, node)):
                self._replace([node], _upsample, node.args[0])
            if not isinstance(layer, nn.Conv2d):
                continue
            chain, norm, following = [node], None, _only_user(node)
            if following is not None and isinstance(layer_of(self.model, following), nn.BatchNorm2d):
                chain.append(following)
                norm, following = layer_of(self.model, following), _only_user(following)
            if following is not None and (activation := activation_of(self.model, following)):
                chain.append(following)
            else:
                activation = "none"
            self.blocks.append(Block(layer, norm, activation, {}))
            conv = self._call_before(node, operator.getitem, self._convs, len(self.blocks) - 1)
            self._replace(chain, conv2d, node.args[0], conv)

    def fuse_separable(self) -> None:
        """Join each depthwise convolution with the convolution after it."""
        for node in list(self.graph.nodes):
            first = node.args[0] if node.target is conv2d else None
            if (
                first is not None
                and first.target is conv2d
                and _only_user(first)
                and self._block(first).conv.groups > 1
            ):
                self._replace([first, node], separable_conv2d, *first.args, node.args[1])

    def fuse_shortcuts(self) -> None:
        """Let a convolution add the shortcut that its result is summed with."""
        for node in list(self.graph.nodes):
            for conv, shortcut in itertools.permutations(node.args if node.target is operator.add else (), 2):
                can_fuse = getattr(conv, "target", None) in (conv2d, separable_conv2d) and not conv.kwargs
                if (
                    can_fuse
                    and conv is not shortcut
                    and _only_user(conv)
                    and self._channels(conv) == self._channels(shortcut)
                ):
                    self._replace([conv, node], conv.target, *conv.args, residual=shortcut)
                    break

    def fuse_pyramids(self) -> None:
        """Join the poolings of one tensor that stand side by side in a concatenation."""

        def pooled_tensor(part: fx.Node) -> object:
            return part.args[0] if _only_user(part) and pyramid_window(layer_of(self.model, part)) else None

        for node in list(self.graph.nodes):
            old_parts = _joined_channels(node)
            parts: list[fx.Node] = []
            for source, run in itertools.groupby(old_parts, pooled_tensor):
                if source is None:
                    parts += run
                else:
                    windows = tuple(pyramid_window(layer_of(self.model, pool)) for pool in run)
                    parts.append(self._call_before(node, pyramid_pool, source, windows))
            if parts != old_parts:
                self._replace([*(set(old_parts) - set(parts)), node], torch.cat, parts, 1)

    def write_into_concatenations(self) -> None:
        """Allocate a concatenation before its first part, and let each part write to its own slice of it."""
        for node in list(self.graph.nodes):
            parts = _joined_channels(node)
            widths = [self._channels(part) for part in parts]
            can_write = all(part.target is not _empty_concatenation and "out" not in part.kwargs for part in parts)
            if not (parts and all(widths) and can_write and len(set(parts)) == len(parts)):
                continue
            first = next(earlier for earlier in self.graph.nodes if earlier in parts)
            convs = first.args[1:] if first.target in (conv2d, separable_conv2d) else ()
            scale = 2 if first.target is _upsample else 1
            whole = self._call_before(first, _empty_concatenation, first.args[0], convs, scale, sum(widths))
            for part, start, width in zip(parts, itertools.accumulate(widths, initial=0), widths, strict=False):
                part.update_kwarg("out", self._call_before(part, torch.narrow, whole, 1, start, width))
            node.replace_all_uses_with(whole)
            self.graph.erase_node(node)

    def check(self) -> None:
        """Raise ``NotCovered`` if the graph holds anything that we do not know to be safe."""
        for block in self.blocks:
            block.check()
        for node in self.graph.nodes:
            if layer := layer_of(self.model, node):
                raise NotCovered(f"it uses a {type(layer).__name__} in a way that YOLOX does not")
            is_ours = node.target in (conv2d, separable_conv2d, pyramid_pool, _upsample)
            if node.op.startswith("call_") and not is_ours and (node.target not in _PURE_CALLS or "out" in node.kwargs):
                raise NotCovered(f"it calls {getattr(node.target, '__name__', node.target)}, which YOLOX does not")


def fuse(model: nn.Module, graph: fx.Graph) -> tuple[Callable[..., Any], list[Block]]:
    """Turn the graph that ``trace`` recorded into a function that runs our fused ops.

    Args:
        model: The model whose layers the graph names.
        graph: The graph, which is changed.

    Returns:
        The function, and the model's blocks. The function takes what each block's ``read`` gives, in a list, and then
        the graph's own arguments.

    Raises:
        NotCovered: If the graph has a layer or a call that YOLOX does not have.
    """
    rewriter = _Rewriter(model, graph)
    rewriter.fuse_layers()
    rewriter.fuse_separable()
    rewriter.fuse_shortcuts()
    rewriter.fuse_pyramids()
    rewriter.check()
    rewriter.write_into_concatenations()
    return fx.GraphModule(nn.Module(), graph).forward, rewriter.blocks
