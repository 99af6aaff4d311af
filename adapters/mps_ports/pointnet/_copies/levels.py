"""The forward passes of ``PointNetSetAbstraction`` and ``PointNetSetAbstractionMsg``, with their layers fused.

They sample and search through the functions of the program's module, whether or not those have been replaced.
"""

import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mps_ops.points import take_points

from ..._core.fallback import NotCovered, require_covered
from ..._core.parity import check_once, require_parity, stock_copy
from ..._core.wrapping import Method
from .._fused import Layer, max_over_groups, require_fusable, whole_clouds
from .functions import CPU, example_clouds, require_clouds, serve

_HELPERS = ("farthest_point_sample", "query_ball_point", "sample_and_group", "sample_and_group_all", "index_points")
# The sizes of the parity check.
_EXAMPLE_POINTS, _EXAMPLE_GROUPS, _EXAMPLE_GROUP_SIZE = 24, 5, 6
# It runs in float64, where the two sides differ by about 1e-13.
_TOLERANCE = 1e-7
# The gradient of the coordinates is summed in float32, where they differ by about 1e-7.
_TOLERANCE_WITH_XYZ = 1e-4


class _Scale(NamedTuple):
    """One size of ball and its network."""

    radius: Any
    nsample: Any
    layers: list[Layer]


class _Level(NamedTuple):
    """What a module computes. Without ``npoint``, each cloud is one group."""

    npoint: Any
    scales: list[_Scale]
    xyz_first: bool


Reader = Callable[[Any], _Level]


def _layers(convs: Any, norms: Any) -> list[Layer]:
    return [Layer(*pair) for pair in zip(convs, norms, strict=True)]


def _read_single_scale(module: Any) -> _Level:
    scale = _Scale(module.radius, module.nsample, _layers(module.mlp_convs, module.mlp_bns))
    return _Level(None if module.group_all else int(module.npoint), [scale], xyz_first=True)


def _read_multi_scale(module: Any) -> _Level:
    networks = map(_layers, module.conv_blocks, module.bn_blocks)
    scales = [_Scale(*each) for each in zip(module.radius_list, module.nsample_list, networks, strict=True)]
    return _Level(int(module.npoint), scales, xyz_first=False)


def _run(level: _Level, names: dict[str, Any], xyz: Tensor, points: Tensor | None) -> tuple[Tensor, Tensor]:
    """Compute the level. ``names`` is the namespace of its module, and the tensors have their channels first."""
    xyz, features = xyz.transpose(1, 2), None if points is None else points.transpose(1, 2)
    if level.npoint is None:
        out = max_over_groups(level.scales[0].layers, whole_clouds(xyz), xyz, None, features)
        return xyz.new_zeros(len(xyz), 1, xyz.shape[2]).transpose(1, 2), out
    xyz = xyz.contiguous()
    centres = take_points(xyz, names["farthest_point_sample"](xyz, level.npoint))
    # The host waits for each search, so all of them come before the long work.
    groups = [names["query_ball_point"](scale.radius, scale.nsample, xyz, centres) for scale in level.scales]
    outs = [
        max_over_groups(scale.layers, index, xyz, centres, features, level.xyz_first)
        for scale, index in zip(level.scales, groups, strict=True)
    ]
    return centres.transpose(1, 2), outs[0] if len(outs) == 1 else torch.cat(outs, 1)


def _small_twin(module: nn.Module) -> Any:
    """Return a copy of the module in float64 on the CPU, with few and small groups."""
    twin: Any = stock_copy(module, torch.float64).requires_grad_()
    if twin.npoint is not None:
        twin.npoint = _EXAMPLE_GROUPS
    if hasattr(twin, "nsample_list"):
        twin.nsample_list = [_EXAMPLE_GROUP_SIZE + place for place in range(len(twin.nsample_list))]
    elif twin.nsample is not None:
        twin.nsample = _EXAMPLE_GROUP_SIZE
    for layer in twin.modules():
        if isinstance(layer, nn.Conv2d):
            # The coordinates stay in float32, which is all that the program's sampling takes.
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    return twin


@torch.no_grad()
def _exaggerate(twin: nn.Module) -> None:
    """Give each layer small and large outputs of both signs. A model's own weights can hide an edit such as ReLU6."""
    generator = torch.Generator().manual_seed(0)
    for parameter in twin.parameters():
        parameter.normal_(0, parameter[0].numel() ** -0.5, generator=generator)
    for norm in twin.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.reset_running_stats()
            if norm.bias is not None:
                norm.bias.copy_(torch.linspace(4, -3, len(norm.bias)).sinh())


def _check(module: nn.Module, read: Reader, stock: Method, dim: int, channels: int | None) -> None:
    """Compare the results, the gradients, the running statistics and the attributes that a call leaves behind."""

    def results(forward: Method, is_extreme: bool) -> list[Any]:
        with torch.inference_mode(False), torch.enable_grad():
            twin = _small_twin(module)
            # The cloud is a little larger than the largest ball. A power of two keeps the distances exact.
            extent = 2.0 ** round(
                torch.tensor(max(float(each.radius or 1) for each in read(twin).scales)).log2().item()
            )
            xyz = (extent * example_clouds(2, _EXAMPLE_POINTS, dim)).transpose(1, 2)
            points = None if channels is None else example_clouds(2, channels, _EXAMPLE_POINTS).double()
            leaves: list[Tensor] = list(twin.parameters())
            if is_extreme:
                _exaggerate(twin)
                points = None if points is None else (6 * points).sinh()
                leaves.append(xyz.requires_grad_())
            leaves += [] if points is None else [points.requires_grad_()]
            before = dict(vars(twin))
            centres, out = forward(twin, xyz, points)
            gradients = torch.autograd.grad(out.sin().sum() + centres.sum(), leaves)
            changed = sum(name not in before or value is not before[name] for name, value in vars(twin).items())
        return [centres, out, gradients, list(twin.buffers()), changed, torch.rand(2)]

    def ours(twin: nn.Module, xyz: Tensor, points: Tensor | None) -> tuple[Tensor, Tensor]:
        return _run(read(twin), stock.__globals__, xyz, points)

    require_parity(lambda: results(ours, False), lambda: results(stock, False), _TOLERANCE, CPU, floor=1)
    require_parity(lambda: results(ours, True), lambda: results(stock, True), _TOLERANCE_WITH_XYZ, CPU, floor=1)


def _forward(read: Reader, stock: Method, module: nn.Module, xyz: Tensor, points: Tensor | None) -> Any:
    require_clouds(xyz, *([] if points is None else [points]))
    clouds, dim, size = xyz.shape
    require_covered(points is None or points.shape[2] == size, "its inputs do not match")
    try:
        level = read(module)
    except (AttributeError, TypeError, ValueError) as error:
        raise NotCovered("it has other attributes than yanx27's") from error
    channels = None if points is None else points.shape[1]
    known = {id(each) for scale in level.scales for layer in scale.layers for each in layer}
    is_bare = all(id(each) in known or type(each) is nn.ModuleList for each in list(module.modules())[1:])
    require_covered(is_bare, "it has more layers than yanx27's")
    for scale in level.scales:
        is_whole = level.npoint is None
        require_covered(is_whole or isinstance(scale.nsample, numbers.Integral), "nsample is not a plain number")
        edges = clouds * (size if is_whole else level.npoint * scale.nsample)
        require_fusable(scale.layers, xyz, points, dim + (channels or 0), edges)

    # An edited copy may have switches of its own, and a program may replace the functions that it calls.
    settings = [item for item in vars(module).items() if isinstance(item[1], bool | int | float | str | None)]
    key = stock, dim, channels, *settings, *map(stock.__globals__.get, _HELPERS)

    def check() -> object:
        _check(module, read, stock, dim, channels)
        return key

    # A module that fails at first is not tried again, since its key may change with every call.
    if check_once(module, stock, check) != key:
        check_once(module, key, check)
    return _run(level, stock.__globals__, xyz, points)


def _on_a_gpu(read: Reader) -> Method:
    fused = serve("fused layers, which agreed with the program's")(functools.partial(_forward, read))

    def forward(stock: Method, module: nn.Module, xyz: Tensor, points: Tensor | None) -> Any:
        # On the CPU, torch's own layers are the faster.
        return stock(module, xyz, points) if getattr(xyz, "is_cpu", True) else fused(stock, module, xyz, points)

    return forward


single_scale_level, multi_scale_level = _on_a_gpu(_read_single_scale), _on_a_gpu(_read_multi_scale)
