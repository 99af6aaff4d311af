"""Run a traced 3-D network slab by slab along Z, computing each plane of each feature map once.

Each layer keeps only the few planes that its next slab needs. So a tile can be many times larger than one whose feature
maps must fit, and far less of it is overlap. Only what a wanted box of the result needs is computed: along Z in every
layer, and along Y and X after the last upsampling.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...images import apply_epilogue, upsample
from ...runtime import commit
from ...volumes import max_pool3d, upsample_trilinear3d
from ..graph import NotTraceable
from .feature_maps import FeatureMap, Planes
from .layers import Sizes, convolve
from .rewrites import Node, rewrite_layer_by_layer
from .tracing import Trace, arguments_of, trace

aten = torch.ops.aten
# A rectangular part of a map: one slice for each of Z, Y and X, or for the last two.
Box = tuple[slice, ...]

_DOUBLINGS = (upsample, upsample_trilinear3d)
# These work on each voxel by itself, though not every release tags them as pointwise.
_BY_VOXEL = (aten.contiguous, aten.elu, aten.gelu, aten.hardswish, aten.leaky_relu, aten.prelu, aten.softplus)
# These do if they work along the channels. The first two take views of any layout.
_ALONG_AN_AXIS = (aten.cat, aten.slice, aten.softmax, aten.log_softmax)


class _Window(NamedTuple):
    """The inputs that a convolution or a pooling reads for one voxel."""

    size: Sizes
    stride: Sizes
    padding: Sizes

    @property
    def keeps_area(self) -> bool:
        """Whether its result has the height and width of any input."""
        return self.stride[1:] == (1, 1) and self.size[1:] == tuple(2 * each + 1 for each in self.padding[1:])

    def reach(self, axis: int, start: int, stop: int) -> tuple[int, int]:
        """Return the range of inputs, padding included, that a range of results reads."""
        size, stride, padding = (setting[axis] for setting in self)
        return start * stride - padding, (stop - 1) * stride - padding + size


def _sides(node: Node) -> Sizes:
    return tuple(node.meta["value"].shape[2:])


def _window(node: Node) -> _Window | None:
    if node.target is max_pool3d:
        return _Window((node.args[1],) * 3, (node.args[2],) * 3, (0, 0, 0))
    if node.target is convolve and (geometry := node.meta["geometry"]).is_plain:
        window = _Window(*geometry[:3])
        return window if window.size[0] >= max(window.stride[0], window.padding[0] + 1) else None
    return None


def _works_by_voxel(node: Node, maps: Sequence[Node]) -> bool:
    """Return whether a node computes each voxel from the same voxel of its input ``maps``, in the same way."""
    if any(_sides(source) != _sides(node) for source in maps):
        return False
    packet = getattr(node.target, "overloadpacket", None)
    if packet in _ALONG_AN_AXIS:
        return bool(arguments_of(node.target, node.args, node.kwargs)["dim"] % 5 == 1 and maps == node.all_input_nodes)
    if node.target is apply_epilogue or packet in _BY_VOXEL:
        return maps == [node.args[0]]
    others = (each.meta["value"] for each in node.all_input_nodes if each not in maps)
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise and all(math.prod(each.shape[-3:]) == 1 for each in others)


def _is_part_of_concatenations(node: Node) -> bool:
    """Such a slice of the channels gets no map, so that all slices of one map share one read of it."""
    return node.target is aten.slice.Tensor and all(user.target is aten.cat.default for user in node.users)


def _clipped(ranges: Sequence[tuple[int, int]], sides: Sizes) -> Box:
    return tuple(slice(max(start, 0), min(stop, side)) for (start, stop), side in zip(ranges, sides, strict=True))


def _whole(sides: Sizes) -> Box:
    return tuple(slice(0, side) for side in sides)


def _halved(box: Box, coarse_sides: Sizes) -> Box:
    """Return the part of a map that a box of its upsampled version is interpolated from."""
    return _clipped([((side.start - 1) // 2, side.stop // 2 + 1) for side in box], coarse_sides)


def _combined(boxes: Sequence[Box], first: Callable[..., int], last: Callable[..., int]) -> Box:
    """Return the box around all with ``min`` and ``max``, or the part that they share with ``max`` and ``min``."""
    axes = zip(*boxes, strict=True)
    return tuple(slice(first(side.start for side in axis), last(side.stop for side in axis)) for axis in axes)


def _needed_by(node: Node, source: Node, box: Box) -> Box:
    """Return the part of an input that must be right for a box of a node's result to be right."""
    sides = _sides(source)
    if window := _window(node):
        reach = _clipped([window.reach(axis, side.start, side.stop) for axis, side in enumerate(box)], sides)
        return reach if window.keeps_area else (reach[0], *_whole(sides[1:]))
    return (_halved(box, sides)[0], *_whole(sides[1:])) if node.target in _DOUBLINGS else box


def _cropped(planes: Tensor, area: Box, held: Box) -> Tensor:
    """Return a view of an area of Y and X, given planes that hold another area around it."""
    for axis, side, outer in zip((3, 4), area, held, strict=True):
        planes = planes.narrow(axis, side.start - outer.start, side.stop - side.start)
    return planes


class _Sweep:
    """The feature maps of one call."""

    def __init__(self, fixed: dict[Node, Any], needed: dict[Node, Box]) -> None:
        self._fixed, self._needed = fixed, needed
        self.maps: dict[Node, FeatureMap] = {}
        # The part of Y and X that each map's planes hold. They are right at least where they are needed.
        self.areas: dict[Node, Box] = {}

    def _reader(self, node: Node, source: Node, overlap: int = 0) -> Planes:
        return self.maps[source].reader(_needed_by(node, source, self._needed[node])[0].start, overlap)

    def _through_window(self, node: Node, window: _Window) -> Planes:
        """The neighbouring planes take the place of the padding along Z."""
        source, settings = node.args[0], fx.node.map_arg(node.args[1:], self._fixed.__getitem__)
        if node.target is convolve:
            layer: Any = settings[0]
            settings = (layer._replace(geometry=layer.geometry._replace(padding=(0, *window.padding[1:]))),)
        read = self._reader(node, source, window.size[0] - window.stride[0])
        self.areas[node] = self.areas[source] if window.keeps_area else _whole(_sides(node)[1:])

        def compute(start: int, stop: int) -> Tensor:
            slab = node.target(read(*window.reach(0, start, stop)).contiguous(), *settings)
            commit(slab.device)
            return slab

        return compute

    def _doubled(self, node: Node) -> Planes:
        sides, read = _sides(node.args[0]), self._reader(node, node.args[0], overlap=2)
        area, held = _halved(self._needed[node], sides)[1:], self.areas[node.args[0]]
        self.areas[node] = tuple(slice(2 * side.start, 2 * side.stop) for side in area)

        def compute(start: int, stop: int) -> Tensor:
            (coarse,) = _halved((slice(start, stop),), sides[:1])
            doubled = node.target(_cropped(read(coarse.start, coarse.stop), area, held).contiguous(), *node.args[1:])
            return doubled[:, :, start - 2 * coarse.start : stop - 2 * coarse.start]

        return compute

    def _by_voxel(self, node: Node) -> Planes:
        parts = [each for each in node.all_input_nodes if each in self._needed and each not in self.maps]
        sources = dict.fromkeys(each.args[0] if each in parts else each for each in node.all_input_nodes)
        readers = {source: self._reader(node, source) for source in sources if source in self.maps}
        area = self.areas[node] = _combined([self.areas[source] for source in readers], max, min)
        held, fixed = {source: self.areas[source] for source in readers}, self._fixed
        takes_views = getattr(node.target, "overloadpacket", None) in _ALONG_AN_AXIS[:2]

        def compute(start: int, stop: int) -> Tensor:
            views = {source: _cropped(read(start, stop), area, held[source]) for source, read in readers.items()}
            given = views if takes_views else {source: view.contiguous() for source, view in views.items()}
            given |= {part: part.target(given[part.args[0]], *part.args[1:]) for part in parts}
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: given.get(each, fixed.get(each)))
            return node.target(*args, **kwargs)

        return compute

    def computation(self, node: Node) -> Planes:
        """Return what computes slabs of a node, whose inputs have their maps."""
        if window := _window(node):
            return self._through_window(node, window)
        return self._doubled(node) if node.target in _DOUBLINGS else self._by_voxel(node)


class SweptNetwork:
    """A 3-D network for inputs of one shape, which runs in slabs.

    Args:
        network: It takes a tensor of shape ``(batch, channels, Z, Y, X)``, and returns one with five axes.
        like: An input. Only its shape, dtype and device count.

    Attributes:
        operators: The names of the operators that were traced, in order.

    Raises:
        NotTraceable: If the network cannot be traced, or has a layer that needs whole feature maps.
    """

    def __init__(self, network: Callable[[Tensor], Tensor], like: Tensor) -> None:
        with torch.autocast(like.device.type, enabled=False):
            self._trace: Trace = trace(lambda x: [network(x)], [like], tuple)
        self.operators = tuple(str(node.target) for node in self._trace.graph.nodes)
        with torch.no_grad():
            rewrite_layer_by_layer(self._trace)
        self._outside, self._input = self._trace.graph.find_nodes(op="placeholder")
        self._result: Node = self._trace.graph.find_nodes(op="output")[0].all_input_nodes[0]
        # Each node that depends on the input, with those of its inputs that do. The others hold weights and settings.
        self._sources: dict[Node, list[Node]] = {self._input: []}
        self._fixed_nodes: list[Node] = []
        for node in self._trace.graph.nodes:
            if node.op == "call_function":
                self._add(node)

    def _add(self, node: Node) -> None:
        maps, value = [each for each in node.all_input_nodes if each in self._sources], node.meta.get("value")
        is_volume = isinstance(value, Tensor) and value.dim() == 5
        is_spatial = is_volume and maps == [node.args[0]] and (_window(node) or node.target in _DOUBLINGS)
        if node.meta.get("has_effect") or (maps and not (is_spatial or (is_volume and _works_by_voxel(node, maps)))):
            raise NotTraceable(f"its {getattr(node.target, '__name__', node.target)} cannot run in slabs")
        if maps:
            self._sources[node] = maps
        else:
            self._fixed_nodes.append(node)

    def _needed(self, box: Box) -> dict[Node, Box]:
        needed = {self._result: box}
        for node, sources in reversed(self._sources.items()):
            for source in sources:
                part = _needed_by(node, source, needed[node])
                needed[source] = _combined([part, needed.get(source, part)], min, max)
        return needed

    def _result_planes(self, x: Tensor, box: Box, thickness: int) -> tuple[Planes, Box]:
        """Return a reader of the result, and the area that it gives."""
        fixed, needed = {self._outside: self._trace.outside}, self._needed(box)
        for node in self._fixed_nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), fixed.__getitem__)
            fixed[node] = node.target(*args, **kwargs)
        sweep = _Sweep(fixed, needed)
        sweep.areas[self._input] = _whole(_sides(self._input)[1:])
        for node in itertools.filterfalse(_is_part_of_concatenations, self._sources):
            compute = (lambda start, stop: x[:, :, start:stop]) if node is self._input else sweep.computation(node)
            depth = _sides(node)[0]
            sweep.maps[node] = FeatureMap(compute, needed[node][0].start, depth, -(-thickness * depth // x.shape[2]))
        return sweep.maps[self._result].reader(box[0].start), sweep.areas[self._result]

    @torch.no_grad()
    def __call__(self, x: Tensor, box: Box, thickness: int) -> Iterator[Tensor]:
        """Yield a box of the network's result in slabs along Z. Autocast has no effect on it.

        Args:
            x: A tensor like the one that was traced.
            box: The part of the result to compute.
            thickness: The planes in a slab, at the input's resolution.
        """
        read, area = self._result_planes(x, box, thickness)
        for start in range(box[0].start, box[0].stop, thickness):
            with torch.autocast(x.device.type, enabled=False):
                slab = read(start, min(start + thickness, box[0].stop))
            yield _cropped(slab, box[1:], area).contiguous()
