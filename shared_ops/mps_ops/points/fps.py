"""Farthest point sampling over batches of clouds of different sizes.

Each step takes the point that is farthest from all samples so far. The steps depend on one another, so one threadgroup
samples one cloud. A small cloud stays in its threads' registers, and a large one is cut into blocks, most of which a
step can skip. On the CPU, SciPy's k-d tree finds the points that a step can change in a large cloud.
"""

import dataclasses
import itertools
import math
import operator
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._checks import same_device
from .._registration import registered, unknown_length
from ..runtime import KernelGate, commit, with_commits
from .clouds import MAX_TREE_DIM, ArgumentNames, Clouds, cloud_libraries, fits_scipy, probe_clouds, squared_distances
from .neighbors import TREE_GATE
from .tree import sort_into_cells

Amount = TypeVar("Amount", int, float)

_ANY_DIM_LIBRARY, _THREE_D_LIBRARY = cloud_libraries("fps.metal")
_SIMD_WIDTH = 32
_MAX_SIMD_GROUPS = 8
# The most points that each kernel keeps in the registers of a full threadgroup. Larger clouds go to fps_large.
_REGISTER_CAPACITY = {"fps_small": 1024, "fps_medium": 4096}
# The points in one block of fps_large. It must equal kBlock in fps.metal.
_BLOCK_SIZE = 128
# From this many points and samples of a cloud on, a k-d tree repays its making. On a GPU, one sort by Morton code is
# cheaper, but its grid is too coarse for tight clusters, in which each step then visits every point.
_MIN_POINTS_FOR_TREE, _MIN_SAMPLES_FOR_TREE = 20_000, 1024
# The most cloud starts that the inspection lists. With its three flags, the report has 512 entries.
_MAX_STARTS = 509
# The coordinates that one threadgroup may visit in one launch, which keeps the launch short for macOS's watchdog.
_WORK_PER_LAUNCH = 2 * 10**8
# The most steps in one launch, once each visits only a few blocks.
_LATE_STEPS_PER_LAUNCH = 4096
# The threadgroups that an M1 runs side by side.
_CONCURRENT_GROUPS = 8
_LARGE_CLOUDS_PER_LAUNCH = 8 * _CONCURRENT_GROUPS


class _CloudPlan(NamedTuple):
    """Where one cloud's data lies. It is a row of the table that ``read_cloud`` in fps.metal reads."""

    first_point: int
    size: int
    first_sample: int  # in the output
    samples: int
    first_block: int  # in the buffers of fps_large
    position: int  # among the clouds that have points; it picks the cloud's random number


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def _block_slots(size: int) -> int:
    """Return a cloud's number of blocks, rounded up to an equal number for each SIMD group."""
    return _ceil_div(size, _MAX_SIMD_GROUPS * _BLOCK_SIZE) * _MAX_SIMD_GROUPS


def _repays_tree(plan: _CloudPlan) -> bool:
    return plan.size >= _MIN_POINTS_FOR_TREE and plan.samples >= _MIN_SAMPLES_FOR_TREE


def _counts_by_ratio(sizes: list[int], ratios: Sequence[float]) -> list[int]:
    """Return ``ceil(size * ratio)`` for each cloud, computed in float32 as torch-cluster computes it."""
    products = array("f", map(operator.mul, array("f", sizes), array("f", ratios)))
    return [min(max(math.ceil(product), 1), size) for product, size in zip(products, sizes, strict=True)]


def _for_each_cloud(name: str, values: Sequence[Amount], clouds: Clouds, starts: list[int]) -> list[Amount]:
    """Return a value for each cloud that has points, from one for all or from one for each cloud number."""
    if len(values) == 1:
        return list(values) * len(starts)
    numbers = [0] if clouds.batch is None else clouds.batch[starts].tolist()
    if numbers[-1] >= len(values):
        raise ValueError(f"fps: {name} has {len(values)} entries, but there are {numbers[-1] + 1} clouds.")
    return [values[number] for number in numbers]


def _plan_clouds(
    clouds: Clouds, starts: list[int], ratios: Sequence[float], counts: Sequence[int] | None
) -> list[_CloudPlan]:
    """Lay out the samples and blocks of the clouds that begin at ``starts``. ``counts`` overrules ``ratios``."""
    sizes = [stop - start for start, stop in itertools.pairwise([*starts, clouds.count])]
    if counts is None:
        samples = _counts_by_ratio(sizes, _for_each_cloud("ratio", ratios, clouds, starts))
    else:
        samples = _for_each_cloud("num_points", counts, clouds, starts)
    for wanted, size in zip(samples, sizes, strict=True):
        if not 0 < wanted <= size:
            raise ValueError(f"fps: num_points must be from 1 to a cloud's size, but is {wanted} for {size} points.")
    first_samples = itertools.accumulate(samples, initial=0)
    first_blocks = itertools.accumulate(map(_block_slots, sizes), initial=0)
    return list(map(_CloudPlan, starts, sizes, first_samples, samples, first_blocks, range(len(sizes))))


def _cloud_starts(clouds: Clouds, kernel: bool) -> list[int]:
    """Check the values, and return the index of each cloud's first point. With kernels the host waits once."""
    if kernel:
        report = clouds.points.new_zeros(3 + _MAX_STARTS, dtype=torch.int32)
        clouds.launch_inspection(_ANY_DIM_LIBRARY, report, 0, _MAX_STARTS)
        not_finite, unsorted, later_clouds, *starts = report.tolist()
        clouds.raise_if_faulty(not_finite, unsorted)
        if later_clouds <= _MAX_STARTS:
            return [0, *sorted(starts[:later_clouds])]
    return [indices.start for indices in clouds.index_ranges().values()]


def _sample_padded(points: Tensor, plans: list[_CloudPlan], random: Tensor) -> Tensor:
    """Sample clouds together in plain torch, padded to one size. Returns indices of shape (clouds, most samples)."""
    first_point, size, _, _, _, position = torch.tensor(plans, device=points.device).T.contiguous().unsqueeze(2)
    index = torch.arange(max(plan.size for plan in plans), device=points.device)
    padded = points[first_point + index.minimum(size - 1)].permute(2, 0, 1).contiguous()  # (dim, clouds, points)
    # Each point's squared distance to its nearest sample. Padding and samples have -1, so they are never chosen.
    distances = torch.where(index < size, math.inf, -1.0).to(points.dtype)
    latest = (random[position] * size).long().minimum(size - 1)
    chosen = [latest]
    steps_per_commit = max(1, _WORK_PER_LAUNCH // padded.numel())
    for step in range(1, max(plan.samples for plan in plans)):
        if step % steps_per_commit == 0:
            commit(points.device)
        centre = padded.gather(2, latest.expand(len(padded), -1, -1))
        distances = squared_distances(padded, centre).clamp_(max=distances).scatter_(1, latest, -1.0)
        latest = distances.max(1, keepdim=True).indices
        chosen.append(latest)
    return torch.cat(chosen, 1) + first_point


def _sample_plain(points: Tensor, plans: list[_CloudPlan], random: Tensor, out: Tensor) -> None:
    """Fill ``out`` in plain torch. Clouds of about one size go together, so padding at most doubles the memory."""
    by_size = defaultdict(list)
    for plan in plans:
        by_size[plan.size.bit_length()].append(plan)
    for similar in with_commits(by_size.values(), points.device):
        for plan, chosen in zip(similar, _sample_padded(points, similar, random), strict=True):
            out[plan.first_sample : plan.first_sample + plan.samples] = chosen[: plan.samples]


def _sample_without_kernels(clouds: Clouds, plans: list[_CloudPlan], random: Tensor, out: Tensor) -> None:
    """Fill ``out``: with SciPy for each large cloud that it can serve, and in plain torch for the others."""
    large = set(filter(_repays_tree, plans))
    if large and fits_scipy(clouds):
        from .. import scipy_trees  # The base install has no SciPy.

        for plan in large:
            points = clouds.points[plan.first_point : plan.first_point + plan.size].numpy()
            start = min(int(random[plan.position] * plan.size), plan.size - 1)
            chosen = torch.from_numpy(scipy_trees.farthest_points(points, start, plan.samples))
            out[plan.first_sample : plan.first_sample + plan.samples] = chosen + plan.first_point
        plans = [plan for plan in plans if plan not in large]
    _sample_plain(clouds.points, plans, random, out)


def _table(plans: list[_CloudPlan], device: torch.device) -> Tensor:
    """Return the plans as the kernels' table: int32, six for each cloud."""
    return torch.frombuffer(array("i", itertools.chain(*plans)), dtype=torch.int32).to(device)


def _sample_in_registers(name: str, points: Tensor, plans: list[_CloudPlan], random: Tensor, out: Tensor) -> None:
    """Sample small 3-D clouds with the kernel ``name``, with no more threads than the largest of them needs."""
    size, samples = max(plan.size for plan in plans), max(plan.samples for plan in plans)
    group = _ceil_div(size * _MAX_SIMD_GROUPS, _REGISTER_CAPACITY[name]) * _SIMD_WIDTH
    clouds_per_launch = max(1, _WORK_PER_LAUNCH // (3 * size * samples)) * _CONCURRENT_GROUPS
    for start in with_commits(range(0, len(plans), clouds_per_launch), points.device):
        piece = plans[start : start + clouds_per_launch]
        table = _table(piece, points.device)
        _THREE_D_LIBRARY.launch(name, points, table, random, out, threads=len(piece) * group, group=group)


def _morton_keys(points: Tensor, all_plans: list[_CloudPlan]) -> Tensor:
    """Return int32 keys whose order keeps each cloud in place, and puts points that lie together side by side."""
    count, dim = points.shape
    first_points = torch.tensor([plan.first_point for plan in all_plans], dtype=torch.int32, device=points.device)
    index = torch.arange(count, dtype=torch.int32, device=points.device)
    cloud_of_point = torch.searchsorted(first_points, index, right=True, out_int32=True)
    # The cloud takes the high bits of a positive int32, and three axes share the rest.
    bits_per_axis = (31 - len(all_plans).bit_length()) // 3
    keys = torch.empty_like(index)
    library = _THREE_D_LIBRARY if dim == 3 else _ANY_DIM_LIBRARY
    bounds = points.amin(0), points.amax(0)
    library.launch("fps_order", points, cloud_of_point, *bounds, keys, count, dim, bits_per_axis, threads=count)
    return keys


def _launch_ranges(plans: list[_CloudPlan], dim: int, in_tree_order: bool) -> Iterator[tuple[int, int]]:
    """Yield the first step of each launch of fps_large, and the step after its last.

    An early step may visit every point. In 3-D the samples then pack the cloud, so that in a tree's order step s
    visits about 1 / s of it. There a launch can grow with the steps before it.
    """
    turns = _ceil_div(len(plans), _CONCURRENT_GROUPS)
    early_steps = max(1, _WORK_PER_LAUNCH // (max(plan.size for plan in plans) * dim * turns))
    begin, samples = 0, max(plan.samples for plan in plans)
    while begin < samples:
        steps = early_steps
        if dim == 3 and in_tree_order:
            steps = max(steps, min(begin * early_steps // 64, _LATE_STEPS_PER_LAUNCH // turns))
        yield begin, begin + steps
        begin += steps


def _sample_in_blocks(
    clouds: Clouds, all_plans: list[_CloudPlan], plans: list[_CloudPlan], random: Tensor, out: Tensor
) -> None:
    """Sample the clouds in ``plans`` with fps_large, whose buffers carry its state from one launch to the next."""
    points, dim, device = clouds.points, clouds.dim, clouds.points.device
    library = _THREE_D_LIBRARY if dim == 3 else _ANY_DIM_LIBRARY
    in_tree_order = any(map(_repays_tree, plans)) and dim <= MAX_TREE_DIM and TREE_GATE.is_open(device)
    if in_tree_order:
        sorted_points, keys = sort_into_cells(clouds, _BLOCK_SIZE, max(plan.size for plan in plans))
        order = keys.long()
    else:
        keys = _morton_keys(points, all_plans)
        order = keys.argsort()
        sorted_points = points.index_select(0, order)

    blocks = all_plans[-1].first_block + _block_slots(all_plans[-1].size)
    # The kernel reuses the buffer of keys for its distances.
    state = keys, points.new_empty(2 * dim, 2 * blocks), keys.new_empty(2, 2 * blocks)
    for start in with_commits(range(0, len(plans), _LARGE_CLOUDS_PER_LAUNCH), device):
        piece = plans[start : start + _LARGE_CLOUDS_PER_LAUNCH]
        table = _table(piece, device)
        for begin, end in with_commits(_launch_ranges(piece, dim, in_tree_order), device):
            arguments = points, sorted_points, order, table, random, *state, out, dim, blocks, begin, end
            library.launch("fps_large", *arguments, threads=len(piece) * _MAX_SIMD_GROUPS * _SIMD_WIDTH)


def _kernel_for(size: int, dim: int) -> str:
    """Return the name of the fastest kernel that can sample such a cloud."""
    for name, capacity in _REGISTER_CAPACITY.items():
        if dim == 3 and size <= capacity:
            return name
    return "fps_large"


def _sample_with_kernels(clouds: Clouds, plans: list[_CloudPlan], random: Tensor, out: Tensor) -> None:
    """Fill ``out``, giving each cloud to the kernel that suits its size."""
    points = clouds.points
    if points.shape[1] < 3:
        points = torch.cat([points, points.new_zeros(points.shape[0], 3 - points.shape[1])], 1)
    dim = points.shape[1]
    by_kernel = defaultdict(list)
    for plan in plans:
        by_kernel[_kernel_for(plan.size, dim)].append(plan)
    for name, its_plans in with_commits(by_kernel.items(), points.device):
        if name in _REGISTER_CAPACITY:
            _sample_in_registers(name, points, its_plans, random, out)
        else:
            _sample_in_blocks(dataclasses.replace(clouds, points=points), plans, its_plans, random, out)


def _sample(
    clouds: Clouds, ratios: Sequence[float], counts: Sequence[int] | None, random_start: bool, kernel: bool
) -> Tensor:
    points = clouds.points
    plans = _plan_clouds(clouds, _cloud_starts(clouds, kernel), ratios, counts)
    # A number in [0, 1) for each cloud says how far into the cloud its first sample is.
    draw = torch.rand if random_start else torch.zeros
    random = draw(len(plans), dtype=torch.float32, device=points.device)
    out = points.new_empty(plans[-1].first_sample + plans[-1].samples, dtype=torch.int64)
    sample = _sample_with_kernels if kernel else _sample_without_kernels
    sample(clouds, plans, random, out)
    return out


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Run each kernel with its largest threadgroup, which a GPU may refuse, and fps_large with two regions."""
    return [
        _sample(probe_clouds([1000, 4000, 33_000], 3, device), [], [4, 16, 6], False, kernel),
        _sample(probe_clouds([7, 150], 4, device), [0.1], None, False, kernel),
    ]


GATE = KernelGate("fps", _probe)


@registered("fps", lambda x, *_: x.new_empty(unknown_length(), dtype=torch.int64), random=True)
def _operator(
    x: Tensor, batch: Tensor | None, ratios: Sequence[float], counts: Sequence[int] | None, random_start: bool
) -> Tensor:
    clouds = Clouds.checked("fps", x, batch, ArgumentNames())
    for ratio in ratios:
        if not 0 < ratio <= 1:
            raise ValueError(f"fps: ratio must be above 0 and at most 1, not {ratio}.")
    if clouds.count == 0:
        return x.new_empty(0, dtype=torch.int64)
    kernel = clouds.points.dtype == torch.float32 and GATE.is_open(x.device)
    return _sample(clouds, ratios, counts, random_start, kernel)


def _as_list(values: float | Sequence[float] | Tensor) -> list[Any]:
    """Return the entries of a number, a sequence, a tensor or an array."""
    listed = values.tolist() if hasattr(values, "tolist") else values
    return list(listed) if isinstance(listed, Sequence) else [listed]


def fps(
    x: Tensor,
    batch: Tensor | None = None,
    ratio: float | Sequence[float] | Tensor = 0.5,
    random_start: bool = True,
    *,
    num_points: int | Sequence[int] | Tensor | None = None,
) -> Tensor:
    """Sample points from each cloud, each as far as possible from those before it.

    A tie goes to the lowest index that is not yet chosen, so no index repeats. The host waits once, or twice
    if each cloud has an amount of its own.

    Args:
        x: The points, of shape (n, dim).
        batch: The sorted cloud number of each point, of shape (n,). None means one cloud.
        ratio: The share of each cloud's points to keep, rounded up in float32. It is above 0 and at most 1.
            Give one for all clouds, or one for each cloud number.
        random_start: Whether to draw each cloud's first sample from the device's generator, or take its first point.
        num_points: The exact number of points to keep, in place of ``ratio``: one for all clouds, or one for each.

    Returns:
        Indices into ``x``, int64 of shape (samples,): cloud by cloud, in the order in which they were chosen.

    Raises:
        ValueError: If a coordinate is not finite, ``batch`` is not sorted, ``ratio`` is out of range, a cloud has
            fewer points than ``num_points``, both are given, or the shapes or devices do not fit together.
        TypeError: If ``batch`` or ``num_points`` does not hold integers.
    """
    same_device("fps", x=x, **({} if batch is None else {"batch": batch}))
    ratios = [float(value) for value in _as_list(ratio)]
    counts = None if num_points is None else _as_list(num_points)
    if counts is not None:
        if ratios != [0.5]:
            raise ValueError("fps: give ratio or num_points, not both.")
        if not all(hasattr(count, "__index__") for count in counts):
            raise TypeError(f"fps: num_points must hold integers, not {num_points}.")
    return _operator(x.detach(), batch, ratios, counts, bool(random_start))
