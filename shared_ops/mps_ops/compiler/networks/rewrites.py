"""Rewrite a traced network so that its layers run as our fused ops. Whatever matches no pattern stays as it is.

The graph holds no copy of any weight, so it follows their values. A rewrite may move a read to a later place, and so
leaves alone each tensor whose memory is ever written to.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...images import Epilogue, GroupNorm, apply_epilogue, group_norm, max_pool2d, pyramid_pool, upsample
from ...layer_settings import is_doubling, per_axis, square_pooling
from ...volumes import max_pool3d, upsample_and_convolve, upsample_trilinear3d
from .layers import Convolution, Geometry, Sizes, convolve, convolve_separable
from .tracing import CONVOLUTIONS, Trace, arguments_of

aten = torch.ops.aten
# A ``fx.Node``. torch types its arguments as a union of twenty kinds, which each use would have to narrow.
Node = Any
_ACTIVATIONS = {aten.relu: "relu", aten.silu: "silu", aten.sigmoid: "sigmoid", aten.leaky_relu: "leaky_relu"}
# Whether each kind of upsampling interpolates.
_UPSAMPLINGS = {aten.upsample_nearest2d: False, aten.upsample_nearest3d: False, aten.upsample_bilinear2d: True}
_UPSAMPLINGS |= {aten.upsample_trilinear3d: True}
_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")
_SAME_SIZE_3D = Geometry((3, 3, 3), (1, 1, 1), (1, 1, 1), (1, 1, 1), 1, None)
# These read and write slices of the channels. torch's operators get none, since mps is wrong on some.
_TAKE_SLICES = (convolve, convolve_separable, apply_epilogue, group_norm, max_pool2d, pyramid_pool, upsample)


def _packet(node: Node) -> Any:
    return getattr(getattr(node, "target", None), "overloadpacket", None)


def _arguments(node: Node) -> dict[str, Any]:
    return arguments_of(node.target, node.args, node.kwargs)


def _value(node: Any) -> Any:
    return node.meta.get("value") if isinstance(node, fx.Node) else None


def _is_batch(node: Any) -> bool:
    """Return whether a node is a batch of images or volumes that our ops take, and that nothing writes into."""
    value = _value(node)
    is_covered = isinstance(value, Tensor) and value.dim() in (4, 5) and value.numel() and value.is_floating_point()
    return bool(is_covered) and not node.meta.get("is_overwritten")


def _go_with(x: Node, shape: Sequence[int] | None, *tensors: Node) -> bool:
    """Return whether each of these tensors is absent, or has this shape and is like ``x``."""
    kind = _value(x).dtype, _value(x).device
    return all(
        (_value(each).dtype, _value(each).device) == kind
        and (shape is None or _value(each).shape == tuple(shape))
        and not each.meta.get("is_overwritten")
        for each in tensors
        if each is not None
    )


def _next(node: Node) -> Any:
    """Return the only user of a node, if that may take the node's place. Its result must be laid out as ours are."""
    user = next(iter(node.users)) if len(node.users) == 1 and not node.meta.get("is_overwritten") else None
    value = None if user is None or user.meta.get("has_effect") else _value(user)
    return user if isinstance(value, Tensor) and value.is_contiguous() and value.dtype == _value(node).dtype else None


def _joined_channels(node: Node) -> list[Node]:
    """Return the batches that a node concatenates along the channels, or none if it does something else."""
    if _packet(node) not in (aten.cat, aten.concat, aten.concatenate) or not _is_batch(node):
        return []
    parts, axis = list(_arguments(node)["tensors"]), _arguments(node)["dim"] % _value(node).dim()
    is_covered = axis == 1 and _value(node).is_contiguous() and all(map(_is_batch, parts))
    return parts if is_covered and _go_with(node, None, *parts) else []


def _running_norm(node: Node) -> dict[str, Any] | None:
    """Return the arguments of a BatchNorm that uses its running statistics, or None for any other node."""
    if node is None or _packet(node) is not aten.batch_norm:
        return None
    norm = _arguments(node)
    x, tensors = norm["input"], [norm[name] for name in _NORM_TENSORS]
    is_covered = _is_batch(x) and not norm["training"] and None not in tensors
    return norm if is_covered and _go_with(x, _value(x).shape[1:2], *tensors) else None


def _geometry(node: Node) -> Geometry | None:
    """Return a convolution's settings, or None if it pads one end more than the other."""
    arguments = _arguments(node)
    window = tuple(_value(arguments["weight"]).shape[2:])
    stride, dilation = (per_axis(arguments[name], len(window)) for name in ("stride", "dilation"))
    if isinstance(padding := arguments["padding"], str):
        margins = [step * (side - 1) * (padding == "same") for step, side in zip(dilation, window, strict=True)]
        if any(margin % 2 for margin in margins):
            return None
        padding = [margin // 2 for margin in margins]
    output_padding = per_axis(arguments["output_padding"], len(window)) if "output_padding" in arguments else None
    return Geometry(window, stride, per_axis(padding, len(window)), dilation, arguments["groups"], output_padding)


def _square_pooling(node: Node) -> Sizes | None:
    """Return the window, stride and padding of a max pooling that our kernels cover, or None."""
    if _packet(node) not in (aten.max_pool2d, aten.max_pool3d) or not _is_batch(node.args[0]):
        return None
    pool, axes = _arguments(node), 2 if _packet(node) is aten.max_pool2d else 3
    del pool["self"]
    return square_pooling(axes, **pool) if _value(node).dim() == 2 + axes and _value(node).is_contiguous() else None


def _is_doubling(node: Node) -> bool:
    if _packet(node) not in _UPSAMPLINGS or not _is_batch(node.args[0]) or not _value(node).is_contiguous():
        return False
    arguments, sides = _arguments(node), _value(node.args[0]).shape[2:]
    scales = [scale for name in ("scales_d", "scales_h", "scales_w") if (scale := arguments.get(name))]
    scale_factor = scales or arguments.get("scale_factors")
    return is_doubling(_value(node).shape[2:], scale_factor, arguments.get("align_corners"), sides)


class _Rewriter:
    """Applies each fusion to a graph, in place."""

    def __init__(self, trace: Trace, joins_shortcuts: bool = True) -> None:
        self._trace, self.graph, self._joins_shortcuts = trace, trace.graph, joins_shortcuts

    def _nodes(self) -> Iterator[Node]:
        """Yield the nodes that the graph has now, but for those that a rewrite removes in the meantime."""
        return (node for node in list(self.graph.nodes) if not node._erased)

    def _call(self, place: Node, function: Callable[..., Any], *arguments: Any, **options: Any) -> Node:
        with self.graph.inserting_before(place):
            return self.graph.call_function(function, arguments, options)

    def _object(self, place: Node, value: object) -> Node:
        with self.graph.inserting_before(place):
            return self._trace.node_for(value, is_constant=True)

    def _replace(self, chain: Sequence[Node], function: Callable[..., Any], *arguments: Any, **options: Any) -> Node:
        """Put one call in place of a chain of nodes, of which only the last has users outside the chain."""
        fused = self._call(chain[-1], function, *arguments, **options)
        fused.meta = dict(chain[-1].meta)
        chain[-1].replace_all_uses_with(fused)
        for node in reversed(chain):
            self.graph.erase_node(node)
        return fused

    def _extend(self, chain: list[Node], has_activation: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
        """Add the activation, the shortcut and the ReLU that follow a layer to its chain.

        Returns:
            The settings of the ``Epilogue``, and the fused call's ``residual`` if it has one.
        """
        settings: dict[str, Any] = {}
        if not has_activation and _packet(node := _next(chain[-1])) in _ACTIVATIONS:
            settings = {"activation": _ACTIVATIONS[_packet(node)], "slope": _arguments(node).get("negative_slope", 0.0)}
            chain.append(node)
        node = _next(chain[-1])
        if not self._joins_shortcuts or _packet(node) is not aten.add or _arguments(node)["alpha"] != 1:
            return settings, {}
        others = [each for each in node.args[:2] if each is not chain[-1]]
        if not (len(others) == 1 and _is_batch(others[0]) and _go_with(node, _value(node).shape, chain[-1], *others)):
            return settings, {}
        chain.append(node)
        if _packet(node := _next(node)) is aten.relu:
            settings["final_relu"] = True
            chain.append(node)
        return settings, {"residual": others[0]}

    def _fuse_convolution(self, node: Node) -> None:
        x, weight, bias = (_arguments(node)[name] for name in ("input", "weight", "bias"))
        geometry, chain, value = _geometry(node), [node], _value(node)
        is_covered = geometry and value.dim() == _value(weight).dim() and value.numel() and value.is_floating_point()
        if not (is_covered and _go_with(node, None, weight) and _go_with(node, value.shape[1:2], bias)):
            # The trace took its result to be contiguous.
            self._replace([node], _call_contiguous, self._object(node, node.target), *node.args, **node.kwargs)
            return
        tensors, settings, options = [bias] if bias else [], dict[str, Any](), dict[str, Any]()
        if not x.meta.get("is_overwritten"):
            if norm := _running_norm(following := _next(node)):
                chain.append(following)
                tensors, settings["eps"] = [norm[name] for name in _NORM_TENSORS], norm["eps"]
                if bias:
                    tensors[2] = self._call(following, torch.sub, tensors[2], bias)
            elif _packet(following) is aten.instance_norm and _arguments(following)["use_input_stats"]:
                tensors = []  # The norm would take the bias away again.
            more, options = self._extend(chain)
            settings |= more
        epilogue = self._call(chain[-1], Epilogue, tensors=tuple(tensors), **settings)
        layer = self._call(
            chain[-1], Convolution, weight, self._object(node, geometry), epilogue, self._object(node, {})
        )
        self._replace(chain, convolve, x, layer, **options).meta["geometry"] = geometry

    def _fuse_running_norm(self, node: Node, norm: dict[str, Any]) -> None:
        settings, options = self._extend(chain := [node])
        tensors = tuple(norm[name] for name in _NORM_TENSORS)
        epilogue = self._call(chain[-1], Epilogue, tensors=tensors, eps=norm["eps"], **settings)
        self._replace(chain, apply_epilogue, norm["input"], epilogue, **options)

    def _fuse_group_norm(self, node: Node) -> None:
        norm, chain, slopes = _arguments(node), [node], None
        x, weight, bias = norm["input"], norm["weight"], norm["bias"]
        if not (_is_batch(x) and _value(x).dtype == torch.float32 and norm.get("use_input_stats", True)):
            return
        if not _go_with(x, _value(x).shape[1:2], weight, bias):
            return
        if _packet(following := _next(node)) is aten.prelu and _go_with(x, None, following.args[1]):
            slopes = following.args[1]
            chain.append(following)
        settings, options = self._extend(chain, has_activation=slopes is not None)
        settings |= {"activation": "leaky_relu"} if slopes else {}
        epilogue, groups = self._call(chain[-1], Epilogue, eps=norm["eps"], **settings), norm.get("num_groups")
        layer = self._call(chain[-1], GroupNorm, groups or _value(x).shape[1], weight, bias, epilogue, slopes)
        self._replace(chain, group_norm, x, layer, **options)

    def fuse_layers(self) -> None:
        """Join each convolution and each norm with what follows it."""
        for node in self._nodes():
            if _packet(node) in CONVOLUTIONS:
                self._fuse_convolution(node)
            elif not (isinstance(_value(node), Tensor) and _value(node).is_contiguous()):
                continue
            elif norm := _running_norm(node):
                self._fuse_running_norm(node, norm)
            elif _packet(node) in (aten.group_norm, aten.instance_norm):
                self._fuse_group_norm(node)

    def fuse_pairs(self) -> None:
        """Join a 2-D convolution with the depthwise one before it, and a 3-D one with the upsampling before it."""
        for node in self._nodes():
            if node.target is not convolve or _next(source := node.args[0]) is not node:
                continue
            geometry, layer, first = node.meta["geometry"], node.args[1], source.meta.get("geometry")
            if source.target is convolve and first.is_square and geometry.is_square:
                is_alone = not source.kwargs and node.kwargs.get("residual") is not source
                if first.groups > 1 and is_alone and not source.args[0].meta.get("is_overwritten"):
                    self._replace([source, node], convolve_separable, *source.args, layer, **node.kwargs)
            elif geometry == _SAME_SIZE_3D and not node.kwargs:
                upsampled, *skips = _joined_channels(source) or [source]
                is_upsampled = _packet(upsampled) is aten.upsample_trilinear3d and _is_doubling(upsampled)
                if is_upsampled and len(upsampled.users) == 1 and len(skips) < 2 and upsampled not in skips:
                    chain, weight, epilogue = dict.fromkeys([upsampled, source, node]), layer.args[0], layer.args[2]
                    skip = skips[0] if skips else None
                    self._replace(list(chain), upsample_and_convolve, upsampled.args[0], skip, weight, epilogue)

    def fuse_pyramids(self) -> None:
        """Join the poolings of one tensor that keep its size, and that stand side by side in a concatenation."""

        def pooled_tensor(part: Node) -> object:
            window, stride, padding = (_value(part).dim() == 4 and _square_pooling(part)) or (0, 0, 0)
            return part.args[0] if stride == 1 and window == 2 * padding + 1 and len(part.users) == 1 else None

        for node in self._nodes():
            old_parts, parts = _joined_channels(node), list[Node]()
            if len(set(old_parts)) < len(old_parts):
                continue
            for source, run in itertools.groupby(old_parts, pooled_tensor):
                if len(pools := list(run)) != 3 or source is None:
                    parts += pools
                    continue
                parts.append(
                    self._call(node, pyramid_pool, source, [_arguments(each)["kernel_size"][0] for each in pools])
                )
                (samples, channels, *sides), like = _value(source).shape, _value(source)
                parts[-1].meta["value"] = like.new_empty(samples, 3 * channels, *sides)
            if parts != old_parts:
                self._replace([*(set(old_parts) - set(parts)), node], aten.cat.default, parts, 1)

    def replace_resampling(self) -> None:
        """Use our poolings and upsamplings."""
        for node in self._nodes():
            if pooling := _square_pooling(node):
                if _packet(node) is aten.max_pool2d:
                    self._replace([node], max_pool2d, node.args[0], *pooling)
                else:
                    self._replace([node], max_pool3d, node.args[0], *pooling[:2])
            elif _is_doubling(node):
                if _packet(node) is aten.upsample_trilinear3d:
                    self._replace([node], upsample_trilinear3d, node.args[0])
                else:
                    self._replace([node], upsample, node.args[0], _UPSAMPLINGS[_packet(node)])

    def write_into_concatenations(self) -> None:
        """Allocate a concatenation before its first part, and let each part write to its own slice of it."""
        for node in self._nodes():
            parts = _joined_channels(node)
            writers = {
                part
                for part in parts
                if part.target in _TAKE_SLICES and "out" not in part.kwargs and parts.count(part) == 1
                if all(user is node or user.target in _TAKE_SLICES for user in part.users)
            }
            # With more copies than one, torch's concatenation takes fewer launches.
            if not writers or len(parts) - len(writers) > 1:
                continue
            first, like = next(each for each in self.graph.nodes if each in writers), _value(node)
            whole = self._call(first, torch.empty, tuple(like.shape), dtype=like.dtype, device=like.device)
            whole.meta = node.meta | {"is_constant": False}
            widths = [_value(part).shape[1] for part in parts]
            for part, start, width in zip(parts, itertools.accumulate(widths, initial=0), widths, strict=False):
                place = self._call(part if part in writers else node, torch.narrow, whole, 1, start, width)
                if part in writers:
                    part.update_kwarg("out", place)
                writer = part if part in writers else self._call(node, aten.copy_.default, place, part)
                writer.meta |= {"has_effect": True, "is_constant": False}
            node.replace_all_uses_with(whole)
            self.graph.erase_node(node)

    def allow_other_layouts(self) -> None:
        """Let a view copy if it must, since a device may lay a result out in another way than the trace assumed."""
        for node in self._nodes():
            if node.target is aten.view.default and not node.meta["is_overwritten"]:
                node.target = aten.reshape.default

    def fold_constants(self) -> None:
        """Compute what depends on shapes alone, such as a detector's grid, only once."""
        for node in self._nodes():
            if node.meta.get("is_constant") and not node.meta.get("is_outside"):
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), _value)
                node.replace_all_uses_with(self._object(node, node.target(*args, **kwargs)))
                self.graph.erase_node(node)

    def drop_unused(self) -> None:
        """Remove the nodes that nothing needs, and free the constants among them."""
        for node in reversed(list(self.graph.nodes)):
            if node.op == "call_function" and not node.users and not node.meta.get("has_effect"):
                if node.meta.get("is_outside"):
                    self._trace.outside[node.args[1]] = None
                self.graph.erase_node(node)


def _call_contiguous(function: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
    contiguous = (each.contiguous() if isinstance(each, Tensor) else each for each in arguments)
    return function(*contiguous, **options).contiguous()


def rewrite_layer_by_layer(trace: Trace) -> None:
    """Apply only the rewrites after which each of our ops reads one feature map through one window, in place."""
    rewriter = _Rewriter(trace, joins_shortcuts=False)
    rewriter.drop_unused()
    rewriter.fuse_layers()
    rewriter.replace_resampling()
    rewriter.drop_unused()


def rewrite(trace: Trace) -> None:
    """Apply all rewrites to a trace, in place."""
    rewriter = _Rewriter(trace)
    rewriter.drop_unused()
    rewriter.fold_constants()
    rewriter.fuse_layers()
    rewriter.fuse_pairs()
    rewriter.fuse_pyramids()
    rewriter.replace_resampling()
    rewriter.write_into_concatenations()
    rewriter.allow_other_layouts()
    rewriter.drop_unused()
